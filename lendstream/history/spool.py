"""Temporary files, which let a history be larger than memory."""

import tempfile
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import polars as pl

BATCH_ROWS = 200_000


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    # Removed at exit and no sooner, since a lazy frame may outlive the history that it came from.
    return tempfile.TemporaryDirectory(prefix="lendstream-")


def spool(table: pl.DataFrame | pl.LazyFrame) -> pl.LazyFrame:
    """Computes the table once, and keeps it on disk."""
    path = Path(_folder().name, f"{uuid.uuid4().hex}.parquet")
    table.lazy().sink_parquet(path, compression="lz4", row_group_size=BATCH_ROWS // 4, statistics=False)
    return scan_parquet(path)


def scan_parquet(*paths: Path) -> pl.LazyFrame:
    return pl.scan_parquet(list(paths), glob=False, hive_partitioning=False)


def height(table: pl.LazyFrame) -> int:
    return int(table.select(pl.len()).collect().item())


def in_batches(table: pl.LazyFrame, rows: int = BATCH_ROWS // 4) -> Iterator[pl.DataFrame]:
    return iter(table.collect_batches(chunk_size=rows))
