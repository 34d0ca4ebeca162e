"""Reads the Parquet files of an input topic. Where their columns have the right types, nothing needs decoding."""

import zoneinfo
from pathlib import Path
from typing import get_args

import polars as pl

from lendstream.events import INPUT_SCHEMAS, inputs, topics
from lendstream.events.values import NO_ID
from lendstream.history.columns import EVENT_COLUMNS, KIND_TYPES, AttributeKey, is_word, kind_of, struct_fields
from lendstream.history.folder import epoch_ms
from lendstream.history.row_json import finite
from lendstream.history.spool import scan_parquet

# Escapes make text at most six times longer, so a row with less text than this is within the size limit.
_SURELY_SMALL_BYTES = inputs.MAX_MESSAGE_BYTES // 20
_ROW_INDEX = "lendstream:row"
# What ties a recorded event to its dead letter.
KAFKA_PLACE = ["applicant_id", "partition", "offset"]


def scan_events(topic: str, paths: list[Path], first_row: int) -> pl.LazyFrame:
    """The topic's fields in files of one schema, with `row` counted from `first_row`."""
    schema = scan_parquet(*paths).collect_schema()
    fields = {name: pl.col(name) for name in INPUT_SCHEMAS[topic].model_fields if schema.get(name, pl.Null) != pl.Null}
    if "time" in fields:
        fields["time"] = epoch_ms(paths[0], "time", schema["time"])
    if "period" in fields and schema["period"].is_float():
        # pandas turns whole numbers with gaps into floats. A fraction becomes 0, which is refused.
        period = finite(pl.col("period"))
        fields["period"] = (period.clip(0, 2**31) * (period % 1 == 0)).cast(pl.Int64)
    # Only a scan that numbers its own rows can skip to a slice. Otherwise each slice reads all the rows before it.
    numbered = scan_parquet(*paths).with_row_index(_ROW_INDEX)
    return numbered.select(row=pl.col(_ROW_INDEX).cast(pl.Int64) + first_row, **fields)


def has_known_unit(path: Path) -> bool:
    """Whether the file's times are timestamps or text, or were checked by the recorder, which adds `arrived`."""
    schema = scan_parquet(path).collect_schema()
    return "arrived" in schema or not schema.get("time", pl.Int64()).is_integer()


def scan_kafka_places(paths: list[Path], first_row: int) -> pl.LazyFrame | None:
    """Each `row` with the columns of `KAFKA_PLACE`, or None unless the recorder wrote the files."""
    file = scan_parquet(*paths)
    if not {"arrived", *KAFKA_PLACE} <= set(file.collect_schema()):
        return None
    return file.select(KAFKA_PLACE).with_row_index("row").with_columns(pl.col("row").cast(pl.Int64) + first_row)


def plainly_typed(topic: str, schema: pl.Schema) -> bool:
    """Whether the columns have the types of an event's fields, so that they can be used without decoding."""
    fields = struct_fields("attributes", schema.get("attributes"))
    return (
        all(name in schema for name, field in INPUT_SCHEMAS[topic].model_fields.items() if field.is_required())
        and all(
            schema[name].is_integer() if dtype.is_integer() else kind_of(schema[name]) == kind_of(dtype)
            for name, dtype in EVENT_COLUMNS[topic].items()
            if name in schema
        )
        and schema.get("attributes", pl.Struct) == pl.Struct
        and all(kind_of(dtype) for _, _, dtype in fields)
        and len(fields) <= inputs.MAX_ATTRIBUTES
        and sum(len(name) for name, _, _ in fields) < _SURELY_SMALL_BYTES
        and ("consent" not in schema or _plain_consent(schema["consent"]))
    )


def _plain_consent(dtype: pl.DataType) -> bool:
    channels = struct_fields("consent", dtype)
    return (
        dtype == pl.Struct
        and all(of == pl.Boolean and 0 < len(name) <= inputs.MAX_ID_LENGTH for name, _, of in channels)
        and sum(len(name) for name, _, _ in channels) < _SURELY_SMALL_BYTES // 10
    )


def event_columns(topic: str, schema: pl.Schema) -> list[pl.Expr]:
    """The topic's own fields, as the decoder would give them."""
    columns = {
        name: (pl.col(name) if name in schema else pl.lit(None)).cast(dtype, strict=False)
        for name, dtype in EVENT_COLUMNS[topic].items()
    }
    if topic == topics.ACTIVITY:
        columns["application_id"] = pl.when(~is_word(columns["application_id"], NO_ID)).then(columns["application_id"])
    return [column.alias(name) for name, column in columns.items()]


def attribute_values(schema: pl.Schema) -> dict[AttributeKey, pl.Expr]:
    return {
        AttributeKey(kind, name): finite(value) if dtype.is_float() else value.cast(KIND_TYPES[kind])
        for name, value, dtype in struct_fields("attributes", schema.get("attributes"))
        if (kind := kind_of(dtype))
    }


def doubtful(topic: str, schema: pl.Schema) -> pl.Expr:
    """Whether a row has to go through the decoder. That is every invalid row, and few others."""
    checks = []
    for name in EVENT_COLUMNS[topic].keys() & schema.keys() - {"erase"}:
        if name == "time":
            fine = pl.col(name).cast(pl.Float64).is_between(inputs.EARLIEST_MS, inputs.LATEST_MS)
        elif name == "period":
            fine = pl.col(name).is_between(1, 100)
        elif name == "outcome":
            fine = pl.col(name).cast(pl.String).is_in(get_args(inputs.OutcomeName))
        elif name == "time_zone":
            fine = pl.col(name).cast(pl.String).is_in(list(zoneinfo.available_timezones()))
        else:
            fine = pl.col(name).cast(pl.String).str.len_bytes().is_between(1, inputs.MAX_ID_LENGTH)
            if name == "applicant_id" or (name == "application_id" and topic != topics.ACTIVITY):
                fine &= ~is_word(pl.col(name).cast(pl.String), NO_ID)
        checks.append(fine.fill_null(not INPUT_SCHEMAS[topic].model_fields[name].is_required()))
    fields = struct_fields("attributes", schema.get("attributes"))
    texts = [value.cast(pl.String).str.len_bytes() for _, value, dtype in fields if kind_of(dtype) == "text"]
    checks += [(length < _SURELY_SMALL_BYTES // len(texts)).fill_null(True) for length in texts]
    checks += [
        (value.cast(pl.Float64).abs() < 2**53).fill_null(True) for _, value, dtype in fields if dtype.is_integer()
    ]
    return ~pl.all_horizontal(checks)
