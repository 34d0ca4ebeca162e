"""The columns of a scanned history."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Literal, get_args

import polars as pl

from lendstream.events import topics
from lendstream.events.values import MissingCodes, Scalar, comparable, fold

Kind = Literal["number", "text", "flag"]
KINDS: tuple[Kind, ...] = get_args(Kind)
KIND_TYPES: dict[Kind, pl.DataType] = {"number": pl.Float64(), "text": pl.String(), "flag": pl.Boolean()}

_COMMON: dict[str, pl.DataType] = {"event_id": pl.String(), "applicant_id": pl.String(), "time": pl.Int64()}
_OF_APPLICATION = _COMMON | {"application_id": pl.String()}
EVENT_COLUMNS: dict[str, dict[str, pl.DataType]] = {
    topics.ACTIVITY: _OF_APPLICATION | {"action": pl.String()},
    topics.APPLICATIONS: _OF_APPLICATION,
    topics.OUTCOMES: _OF_APPLICATION | {"outcome": pl.String(), "period": pl.Int64()},
    topics.APPLICANTS: _COMMON | {"time_zone": pl.String(), "erase": pl.Boolean()},
}


def attribute_column(kind: Kind, name: str) -> str:
    """The prefix also keeps Polars from reading a lender's name as a pattern."""
    return f"{kind}:{name}"


def attributes_among(columns: Iterable[str]) -> list[tuple[Kind, str]]:
    """The kind and name of each attribute column."""
    return [(kind, column[len(kind) + 1 :]) for column in columns for kind in KINDS if column.startswith(f"{kind}:")]


def without_codes(events: pl.LazyFrame, codes: Mapping[str, list[Scalar]]) -> pl.LazyFrame:
    """The events with null in place of each attribute's missing codes."""
    if not (missing := MissingCodes(codes)):
        return events
    coded = set(map(fold, codes))
    numbers = {
        float(code) for each in codes.values() for code in map(comparable, each) if isinstance(code, int | float)
    }

    def drop(name: str, values: pl.Series) -> pl.Series:
        # Numbers are mostly distinct, so the codes are the shorter list to go through.
        candidates = numbers if values.dtype.is_float() else values.drop_nulls().unique()
        found = pl.Series([value for value in candidates if missing.matches(name, value)], dtype=values.dtype)
        return values.set(values.is_in(found.implode()).fill_null(False), None) if len(found) else values

    return events.with_columns(
        pl.col(attribute_column(kind, name)).map_batches(partial(drop, name), KIND_TYPES[kind], is_elementwise=True)
        for kind, name in attributes_among(events.collect_schema())
        if fold(name) in coded
    )


def kind_of(dtype: pl.DataType) -> Kind | None:
    if dtype.is_numeric():
        return "number"
    return "flag" if dtype == pl.Boolean else "text" if dtype in (pl.String, pl.Categorical, pl.Enum) else None


def struct_fields(column: str, dtype: pl.DataType | None) -> list[tuple[str, pl.Expr, pl.DataType]]:
    """The name, value and type of each field, even if Polars would read its name as a pattern."""
    fields = pl.Schema(dtype.to_schema() if isinstance(dtype, pl.Struct) else {})
    numbered = pl.col(column).struct.rename_fields([str(index) for index in range(len(fields))])
    return [
        (name, numbered.struct.field(str(index)), field_type)
        for index, (name, field_type) in enumerate(fields.items())
        if field_type != pl.Null
    ]
