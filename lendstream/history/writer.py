"""Writes a history."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl
import tomli_w

from lendstream.events.values import Codes
from lendstream.history.folder import FORMAT, MANIFEST
from lendstream.history.spool import BATCH_ROWS
from lendstream.times import format_time


def write_history(
    folder: Path,
    tables: Mapping[str, pl.DataFrame | pl.LazyFrame],
    complete_until_ms: int | None = None,
    *,
    missing: Codes | None = None,
    whole_from_start: bool = False,
) -> None:
    """Writes each topic's rows in the order given; replay is fastest in time order. Commands stage the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for topic, table in tables.items():
        schema = table.collect_schema()
        times = [
            pl.col(name).cast(pl.Datetime("ms", "UTC"))
            for name in ("time", "expires")
            if name in schema and (schema[name].is_integer() or schema[name] == pl.Datetime)
        ]
        # Parquet cannot hold a struct with no fields.
        fieldless = [name for name, dtype in schema.items() if dtype == pl.Struct([])]
        rows = table.lazy().with_columns(times).drop(fieldless)
        rows.sink_parquet(folder / f"{topic}.parquet", compression_level=1, row_group_size=BATCH_ROWS // 2)
    write_manifest(folder, complete_until_ms, missing=missing, whole_from_start=whole_from_start)


def write_manifest(
    folder: Path, complete_until_ms: int | None, *, missing: Codes | None = None, whole_from_start: bool = False
) -> None:
    """Replaces history.toml in one step, so that it can be kept up to date while others read."""
    end = "" if complete_until_ms is None else f"complete_until = {format_time(complete_until_ms)}\n"
    start = "whole_from_start = true\n" if whole_from_start else ""
    codes = "\n" + tomli_w.dumps({"missing": missing}) if missing else ""
    draft = folder / f".{MANIFEST}"
    draft.write_text(f"format = {FORMAT}\n{end}{start}{codes}", encoding="utf-8")
    draft.replace(folder / MANIFEST)
