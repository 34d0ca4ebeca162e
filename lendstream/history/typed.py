"""The fast path for Parquet whose columns have the types of an event's fields: nothing needs decoding."""

import zoneinfo
from typing import get_args

import polars as pl

from lendstream.events import INPUT_SCHEMAS, inputs
from lendstream.history.columns import EVENT_COLUMNS, KIND_TYPES, attribute_column, kind_of, struct_fields
from lendstream.history.messages import finite

# Escapes make text at most six times longer, so a row with less text than this is within the size limit.
_SURELY_SMALL_BYTES = inputs.MAX_MESSAGE_BYTES // 20


def plainly_typed(topic: str, schema: pl.Schema) -> bool:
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


def doubtful(topic: str, schema: pl.Schema) -> pl.Expr:
    """True for every invalid row, and for few others. The decoder has the last word on these."""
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
        checks.append(fine.fill_null(not INPUT_SCHEMAS[topic].model_fields[name].is_required()))
    fields = struct_fields("attributes", schema.get("attributes"))
    texts = [value.cast(pl.String).str.len_bytes() for _, value, dtype in fields if kind_of(dtype) == "text"]
    checks += [(length < _SURELY_SMALL_BYTES // len(texts)).fill_null(True) for length in texts]
    checks += [
        (value.cast(pl.Float64).abs() < 2**53).fill_null(True) for _, value, dtype in fields if dtype.is_integer()
    ]
    return ~pl.all_horizontal(checks)
