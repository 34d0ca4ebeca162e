"""Renders the rows of a table as the JSON messages that they stand for."""

import json

import polars as pl
from polars.datatypes import DataTypeClass

from lendstream.events import INPUT_SCHEMAS
from lendstream.history.columns import kind_of, struct_fields

_OBJECTS = ("attributes", "consent")
_ESCAPES = {character: json.dumps(character)[1:-1] for character in ('"', "\\", *map(chr, range(32)))}


def message_json(topic: str, schema: pl.Schema) -> pl.Expr:
    """Each row as a message. Wrong types are kept, so that the decoder can say what is wrong."""
    names = [name for name in INPUT_SCHEMAS[topic].model_fields if name in schema]
    scalars = [_encodable(pl.col(name), schema[name]).alias(name) for name in names if name not in _OBJECTS]
    if not scalars:
        return pl.lit(b"{}")
    objects = [_joined(_key(name), object_json(name, schema[name]), ",") for name in names if name in _OBJECTS]
    # Objects come first, so that stray JSON text in them can never replace a field.
    rest = pl.struct(scalars).struct.json_encode().str.strip_prefix("{")
    return pl.concat_str(pl.lit("{"), *objects, rest, ignore_nulls=True).cast(pl.Binary)


def object_json(name: str, dtype: pl.DataType) -> pl.Expr:
    """A column of objects as JSON, without missing values. It is a struct, a map, or text that is JSON already."""
    column = pl.col(name)
    if isinstance(dtype, pl.Struct):
        members = [_member(_key(key), value, of) for key, value, of in struct_fields(name, dtype)]
        body = pl.concat_str(pl.lit(None, pl.String), *members, separator=",", ignore_nulls=True)
    elif isinstance(dtype, pl.Map):
        key, value = pl.element().struct[0], pl.element().struct[1]
        body = column.map.entries().list.eval(_member(_json(key) + ":", value, dtype.value)).list.join(",")
    elif dtype == pl.Binary or kind_of(dtype) == "text":
        return column.cast(pl.String).replace("", None)
    else:
        return _json(column)
    # `when` would compute the body twice.
    return _joined("{", body.replace("", None), "}")


def finite(number: pl.Expr) -> pl.Expr:
    """The number, with null for NaN and infinity. JSON has neither, and pandas writes NaN for what is missing."""
    number = number.cast(pl.Float64)
    return pl.when(number.is_finite()).then(number)


def _key(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) + ":"


def _joined(*pieces: pl.Expr | str) -> pl.Expr:
    """The pieces end to end, or null if any is null. Faster than `+` and `concat_str`."""
    return pl.format("{}" * len(pieces), *(pl.lit(piece) if isinstance(piece, str) else piece for piece in pieces))


def _member(key: pl.Expr | str, value: pl.Expr, dtype: pl.DataType | DataTypeClass) -> pl.Expr:
    """A key with its value as JSON, or null if the value is null."""
    value = _encodable(value, dtype)
    if dtype == pl.String:
        # Faster than the general encoder.
        return _joined(key, '"', value.str.replace_many(_ESCAPES), '"')
    return _joined(key, value.cast(pl.String) if dtype.is_numeric() or dtype == pl.Boolean else _json(value))


def _encodable(value: pl.Expr, dtype: pl.DataType | DataTypeClass) -> pl.Expr:
    if dtype.is_float() or dtype.is_decimal():
        return finite(value)
    if dtype == pl.Binary:
        return value.bin.encode("hex")
    return value.cast(pl.String) if dtype in (pl.Categorical, pl.Enum, pl.Null) else value


def _json(value: pl.Expr) -> pl.Expr:
    encoded = pl.struct(v=value).struct.json_encode().str.strip_prefix('{"v":').str.strip_suffix("}")
    return pl.when(value.is_not_null()).then(encoded)
