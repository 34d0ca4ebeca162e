"""The columns of a scanned history."""

from collections.abc import Iterable
from typing import Literal, get_args

import polars as pl

from lendstream.events import topics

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
