"""Reads one file of input events. Plainly typed Parquet is used as it is; the rest is decoded once, to disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import get_args

import polars as pl

from lendstream.events import INPUT_SCHEMAS, inputs, topics
from lendstream.history.columns import EVENT_COLUMNS, KIND_TYPES, attribute_column, kind_of, struct_fields
from lendstream.history.decoded import decode_messages
from lendstream.history.folder import epoch_ms, numbered_lines, reading
from lendstream.history.messages import finite, message_json
from lendstream.history.spool import BATCH_ROWS, scan_parquet, spool

# Escapes make text at most six times longer, so a row with less text than this is within the size limit.
_SURELY_SMALL_BYTES = inputs.MAX_MESSAGE_BYTES // 20
_ROW = pl.col("row")


@dataclass(frozen=True)
class Part:
    """Some rows of a file. `row` counts from 1 and runs on through a topic's files, from `rows_before`."""

    path: Path
    rows_before: int
    first_row: int
    last_row: int
    source: pl.LazyFrame
    columns: list[pl.Expr]
    message: pl.Expr
    problems: pl.DataFrame

    @property
    def events(self) -> pl.LazyFrame:
        return self.source.select("row", *self.columns)


def read_parts(topic: str, path: Path, rows_before: int) -> Iterator[Part]:
    def decoded(rows: list[int], messages: list[bytes]) -> Part:
        table = decode_messages(topic, rows, messages)
        problems = table.select("row", "problem").drop_nulls()
        columns = [pl.exclude("row", "message", "problem")]
        return Part(path, rows_before, rows[0], rows[-1], spool(table), columns, pl.col("message"), problems)

    if path.suffix == ".jsonl":
        lines = numbered_lines(path)
        while batch := list(islice(lines, BATCH_ROWS)):
            yield decoded([rows_before + number for number, _ in batch], [line for _, line in batch])
        return
    with reading(path):
        if not path.stat().st_size or not (count := scan_parquet(path).select(pl.len()).collect().item()):
            return
        source = _scan(topic, path, rows_before)
        schema = source.collect_schema()
        message = message_json(topic, schema).alias("message")
        if _plainly_typed(topic, schema):
            problems = [pl.DataFrame(schema={"row": pl.Int64, "problem": pl.String})]
            for doubtful in source.filter(_doubtful(topic, schema)).select("row", message).collect_batches():
                table = decode_messages(topic, doubtful["row"].to_list(), doubtful["message"].to_list())
                problems.append(table.select("row", "problem").drop_nulls())
            columns = _columns(topic, schema)
            yield Part(
                path, rows_before, rows_before + 1, rows_before + count, source, columns, message, pl.concat(problems)
            )
        else:
            for table in source.select("row", message).collect_batches(chunk_size=BATCH_ROWS):
                yield decoded(table["row"].to_list(), table["message"].to_list())


def _scan(topic: str, path: Path, rows_before: int) -> pl.LazyFrame:
    file = scan_parquet(path)
    schema = file.collect_schema()
    fields = {name: pl.col(name) for name in INPUT_SCHEMAS[topic].model_fields if schema.get(name, pl.Null) != pl.Null}
    if "time" in fields:
        fields["time"] = epoch_ms(path, "time", schema["time"])
    if "period" in fields and schema["period"].is_float():
        # pandas turns whole numbers with gaps into floats. A fraction becomes 0, which is refused.
        period = finite(pl.col("period"))
        fields["period"] = (period.clip(0, 2**31) * (period % 1 == 0)).cast(pl.Int64)
    if "row" in schema:
        file = file.drop("row")
    return file.with_row_index("row").select(_ROW.cast(pl.Int64) + (rows_before + 1), **fields)


def _plainly_typed(topic: str, schema: pl.Schema) -> bool:
    fields = struct_fields("attributes", schema.get("attributes"))
    return (
        topic != topics.APPLICANTS
        and all(name in schema for name, field in INPUT_SCHEMAS[topic].model_fields.items() if field.is_required())
        and all(
            schema[name].is_integer() if dtype.is_integer() else kind_of(schema[name]) == "text"
            for name, dtype in EVENT_COLUMNS[topic].items()
            if name in schema
        )
        and schema.get("attributes", pl.Struct) == pl.Struct
        and all(kind_of(dtype) for _, _, dtype in fields)
        and len(fields) <= inputs.MAX_ATTRIBUTES
        and sum(len(name) for name, _, _ in fields) < _SURELY_SMALL_BYTES
    )


def _columns(topic: str, schema: pl.Schema) -> list[pl.Expr]:
    columns = [
        (pl.col(name) if name in schema else pl.lit(None)).cast(dtype, strict=False).alias(name)
        for name, dtype in EVENT_COLUMNS[topic].items()
    ]
    for name, value, dtype in struct_fields("attributes", schema.get("attributes")):
        kind = kind_of(dtype)
        assert kind is not None
        columns.append(
            (finite(value) if dtype.is_float() else value.cast(KIND_TYPES[kind])).alias(attribute_column(kind, name))
        )
    return columns


def _doubtful(topic: str, schema: pl.Schema) -> pl.Expr:
    """True for every invalid row, and for few others. The decoder has the last word on these."""
    checks = []
    for name in EVENT_COLUMNS[topic].keys() & schema.keys():
        if name == "time":
            fine = pl.col(name).cast(pl.Float64).is_between(inputs.EARLIEST_MS, inputs.LATEST_MS)
        elif name == "period":
            fine = pl.col(name).is_between(1, 100)
        elif name == "outcome":
            fine = pl.col(name).cast(pl.String).is_in(get_args(inputs.OutcomeName))
        else:
            fine = pl.col(name).cast(pl.String).str.len_bytes().is_between(1, inputs.MAX_ID_LENGTH)
        checks.append(fine.fill_null(not INPUT_SCHEMAS[topic].model_fields[name].is_required()))
    fields = struct_fields("attributes", schema.get("attributes"))
    texts = [value.cast(pl.String).str.len_bytes() for _, value, dtype in fields if kind_of(dtype) == "text"]
    checks += [(length < _SURELY_SMALL_BYTES // len(texts)).fill_null(True) for length in texts]
    checks += [
        (value.cast(pl.Float64).abs() < 2**53).fill_null(True) for _, value, dtype in fields if dtype.is_integer()
    ]
    return ~pl.all_horizontal(checks)
