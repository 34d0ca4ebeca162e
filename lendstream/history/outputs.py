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
from lendstream.events.encoding import plain_type
from lendstream.history.folder import epoch_ms, numbered_lines, parquet_groups, reading
from lendstream.history.row_json import object_json
from lendstream.history.spool import BATCH_ROWS, scan_parquet, spool
from lendstream.times import NEVER, to_ms

_NESTED = (dict, list)
_WHOLE = Annotated[int, msgspec.Meta(ge=-NEVER, le=NEVER)]
_COLUMN_TYPES: dict[type, type] = {datetime: int, bytes: str, dict: str, list: str}
# Looser than the published schema, since a lender writes its own past contacts in these files.
_JSON_TYPES: dict[type, Any] = {
    datetime: _WHOLE | Annotated[datetime, msgspec.Meta(tz=True)],
    int: _WHOLE,
    bytes: str,
}


def output_schema(topic: str) -> pl.Schema:
    """Times are epoch milliseconds, and objects and lists are JSON text."""
    return pl.Schema({name: _COLUMN_TYPES.get(kind, kind) for name, kind in _field_types(topic).items()})


def scan_outputs(topic: str, paths: Sequence[Path], *, defaults: bool = True) -> pl.LazyFrame:
    """An absent field is null or, with `defaults`, the schema's default. A record that was stored twice comes once."""
    schema = output_schema(topic)
    tables = [
        pl.LazyFrame(schema=schema),
        *(_scan_table(topic, list(group)) for group in parquet_groups(paths)),
        *map(spool, _decode_lines(topic, [path for path in paths if path.suffix != ".parquet"])),
    ]
    distinct = pl.concat(tables, how="diagonal").filter(pl.col("id").is_null() | pl.col("id").is_first_distinct())
    return _with_defaults(topic, distinct) if defaults else distinct


def standing_scores(scores: pl.LazyFrame, applications: pl.LazyFrame | None = None) -> pl.LazyFrame:
    """One score for each application, in time order: that of its highest revision, and the first if there are several.

    With `applications`, only those count, and none of their revisions that is dated after their `time`. A table of
    labels thus gets the scores of the versions that it was made from.
    """
    key = "applicant_id", "application_id"
    if applications is not None:
        until = applications.select(*key, until_ms="time")
        scores = scores.join(until, on=key).filter(pl.col("time") <= pl.col("until_ms")).drop("until_ms")
    ranked = scores.sort("revision", "time", descending=[True, False], maintain_order=True)
    return ranked.unique(key, keep="first").sort("time", *key)


@cache
def _field_types(topic: str) -> dict[str, type]:
    return {name: plain_type(field.annotation) for name, field in OUTPUT_SCHEMAS[topic].model_fields.items()}


def _with_defaults(topic: str, table: pl.LazyFrame) -> pl.LazyFrame:
    """Fills the fields that an earlier release did not write, such as a score's `revision`."""
    return table.with_columns(
        pl.col(name).fill_null(pl.lit(_cells(_field_types(topic)[name], [field.default])[0]))
        for name, field in OUTPUT_SCHEMAS[topic].model_fields.items()
        if not field.is_required() and field.default is not None
    )


def _scan_table(topic: str, paths: list[Path]) -> pl.LazyFrame:
    schema, kinds = output_schema(topic), _field_types(topic)

    def column(name: str, found: pl.DataType) -> pl.Expr:
        if kinds[name] in _NESTED:
            return object_json(name, found)
        if kinds[name] is datetime and found == pl.String:
            return pl.col(name).str.to_datetime("%+", time_zone="UTC").dt.epoch("ms")
        return epoch_ms(paths[0], name, found).cast(schema[name])

    with reading(*paths):
        file = scan_parquet(*paths)
        found = {name: dtype for name, dtype in file.collect_schema().items() if name in schema}
        table = file.select(column(name, dtype).alias(name) for name, dtype in found.items())
        # A column of another type is converted now, while an error can still name the file.
        return table if all(schema[name] == dtype for name, dtype in found.items()) else spool(table)


def decode_outputs(topic: str, messages: Iterable[bytes], names: Sequence[str] | None = None) -> pl.DataFrame:
    """The named columns, or all. Raises ValueError at the first message that is not a record of the topic."""
    schema, decode = output_schema(topic), _decoder(topic)
    try:
        records = list(map(decode, messages))
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None
    columns = [
        pl.Series(name, _cells(_field_types(topic)[name], [getattr(record, name) for record in records]), schema[name])
        for name in names or schema
    ]
    return pl.DataFrame(columns)


@cache
def _decoder(topic: str) -> Callable[[bytes], Any]:
    fields: list[Any] = [
        (name, Any if kind in _NESTED else _JSON_TYPES.get(kind, kind) | None, None)
        for name, kind in _field_types(topic).items()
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


def _cells(kind: type, values: list[Any]) -> list[Any]:
    if kind in _NESTED:
        return [None if value is None else msgspec.json.encode(value).decode() for value in values]
    return [to_ms(value) if isinstance(value, datetime) else value for value in values] if kind is datetime else values
