"""The columns of a scanned history."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar, get_args

import polars as pl

from lendstream.events import topics
from lendstream.events.values import NO_ID, MissingCodes, Scalar, comparable, fold

Kind = Literal["number", "text", "flag"]
Key = TypeVar("Key")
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
# A table may have this many attribute columns however empty they are, and so many more for each value in a mean row.
_FREE_COLUMNS, _COLUMNS_PER_VALUE = 100, 20


class AttributeKey(NamedTuple):
    """An attribute's values of one kind, which make one column."""

    kind: Kind
    name: str


def attribute_column(kind: Kind, name: str) -> str:
    """The column's name. Its prefix also keeps Polars from reading a lender's name as a pattern."""
    return f"{kind}:{name}"


def attributes_among(columns: Iterable[str]) -> list[AttributeKey]:
    """The kind and name of each attribute column."""
    return [
        AttributeKey(kind, column[len(kind) + 1 :])
        for column in columns
        for kind in KINDS
        if column.startswith(f"{kind}:")
    ]


def worth_a_column(counts: Mapping[Key, int], row_count: int) -> list[Key]:
    """The commonest attributes, as many as make a table whose size follows the number of values in it.

    `counts` has the number of rows with each attribute. Attributes that are equally common are all in or all out.
    """
    room = _FREE_COLUMNS + _COLUMNS_PER_VALUE * sum(counts.values()) // max(row_count, 1)
    too_rare = sorted(counts.values(), reverse=True)[room] if len(counts) > room else -1
    return [key for key, count in counts.items() if count > too_rare]


def is_no_id(text: pl.Expr) -> pl.Expr:
    """Whether the text is what programs write where they have no id."""
    return text.str.strip_chars().str.contains(f"(?i)^(?:{'|'.join(map(pl.escape_regex, sorted(NO_ID)))})$")


def holds_code(values: pl.Series, codes: Sequence[Scalar]) -> pl.Series:
    """Whether each value is one of these missing codes, in any spelling."""
    meanings = [comparable(code) for code in codes]
    numbers = [float(code) for code in meanings if isinstance(code, int | float) and not isinstance(code, bool)]
    if values.dtype.is_float():
        return values.is_in(numbers).fill_null(False)
    # `MissingCodes` decides. Polars only spares it the many values that cannot match.
    texts = values.cast(pl.String).str.strip_chars().str.to_lowercase()
    likely = texts.is_in([fold(str(code)) for code in codes]) | texts.cast(pl.Float64, strict=False).is_in(numbers)
    missing = MissingCodes({"": codes})
    found = [value for value in values.filter(likely).unique() if missing.matches("", value)]
    return values.is_in(pl.Series(found, dtype=values.dtype).implode()).fill_null(False)


def without_codes(events: pl.LazyFrame, codes: Mapping[str, list[Scalar]]) -> pl.LazyFrame:
    """The events with null in place of each attribute's missing codes."""
    by_name: dict[str, list[Scalar]] = {}
    for name, each in codes.items():
        by_name.setdefault(fold(name), []).extend(each)

    def drop(name: str, values: pl.Series) -> pl.Series:
        return values.set(holds_code(values, by_name[fold(name)]), None)

    return events.with_columns(
        pl.col(attribute_column(kind, name)).map_batches(partial(drop, name), KIND_TYPES[kind], is_elementwise=True)
        for kind, name in attributes_among(events.collect_schema() if by_name else ())
        if by_name.get(fold(name))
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
