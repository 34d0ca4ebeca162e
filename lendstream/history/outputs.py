"""Reads the scores and interventions that a history holds, whether recorded or written by the lender."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
import polars as pl

from lendstream.errors import UserError
from lendstream.events import OUTPUT_SCHEMAS
from lendstream.history.folder import epoch_ms, numbered_lines, parquet_groups, reading
from lendstream.history.messages import object_json
from lendstream.history.spool import BATCH_ROWS, scan_parquet, spool
from lendstream.times import NEVER, to_ms

_TIMES = ("time", "expires")
_NESTED = ("targets", "features", "incomplete_features", "input_issues", "reasons")
_PYTHON_TYPES: dict[str, type] = {
    **dict.fromkeys(("p_approve", "p_draw", "p_default", "p_dropoff"), float),
    **dict.fromkeys(("revision", "step", "partition", "offset", "length", *_TIMES), int),
    "replayed": bool,
}


def output_schema(topic: str) -> pl.Schema:
    """Times are epoch milliseconds, and objects and lists are JSON text."""
    return pl.Schema({name: _PYTHON_TYPES.get(name, str) for name in OUTPUT_SCHEMAS[topic].model_fields})


def scan_outputs(topic: str, paths: Sequence[Path]) -> pl.LazyFrame:
    """Absent fields are null. A record that was stored twice comes once."""
    schema = output_schema(topic)
    tables = [
        pl.LazyFrame(schema=schema),
        *(_scan_table(list(group), schema) for group in parquet_groups(paths)),
        *map(spool, _decode_lines(topic, [path for path in paths if path.suffix != ".parquet"])),
    ]
    return pl.concat(tables, how="diagonal").filter(pl.col("id").is_null() | pl.col("id").is_first_distinct())


def _scan_table(paths: list[Path], schema: pl.Schema) -> pl.LazyFrame:
    def column(name: str, found: pl.DataType) -> pl.Expr:
        if name in _NESTED:
            return object_json(name, found)
        if name in _TIMES and found == pl.String:
            return pl.col(name).str.to_datetime("%+", time_zone="UTC").dt.epoch("ms")
        return epoch_ms(paths[0], name, found).cast(schema[name])

    with reading(*paths):
        file = scan_parquet(*paths)
        found = {name: dtype for name, dtype in file.collect_schema().items() if name in schema}
        table = file.select(column(name, dtype).alias(name) for name, dtype in found.items())
        # A column of another type is converted now, while an error can still name the file.
        return table if all(schema[name] == dtype for name, dtype in found.items()) else spool(table)


def decode_outputs(topic: str, messages: Iterable[bytes]) -> pl.DataFrame:
    """Raises ValueError at the first message that is not a record of the topic."""
    schema, decode = output_schema(topic), _decoder(topic)
    try:
        records = list(map(decode, messages))
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None
    return pl.DataFrame({name: _cells(name, records) for name in schema}, schema=schema)


@cache
def _decoder(topic: str) -> Callable[[bytes], Any]:
    whole = Annotated[int, msgspec.Meta(ge=-NEVER, le=NEVER)]
    types: dict[str, Any] = {name: whole if kind is int else kind for name, kind in _PYTHON_TYPES.items()}
    types |= dict.fromkeys(_TIMES, whole | Annotated[datetime, msgspec.Meta(tz=True)])
    fields: list[Any] = [
        (name, Any if name in _NESTED else types.get(name, str) | None, None) for name in output_schema(topic)
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Record", fields, gc=False)).decode


def _decode_lines(topic: str, paths: list[Path]) -> Iterator[pl.DataFrame]:
    place = ""

    def messages() -> Iterator[bytes]:
        nonlocal place
        for path in paths:
            for number, line in numbered_lines(path):
                place = f"{path} row {number:,}"
                yield line

    lines = messages()
    try:
        while len(table := decode_outputs(topic, islice(lines, BATCH_ROWS))):
            yield table
    except ValueError as error:
        raise UserError(f"{place}: {error}. Mend or remove the row.") from None


def _cells(name: str, records: list[Any]) -> list[Any]:
    values = [getattr(record, name) for record in records]
    if name in _NESTED:
        return [None if value is None else msgspec.json.encode(value).decode() for value in values]
    return [to_ms(value) if isinstance(value, datetime) else value for value in values] if name in _TIMES else values
