"""The columns of a scanned history."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import polars as pl

from lendstream.events import topics
from lendstream.events.values import MissingCodes, Scalar, comparable, fold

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


def is_word(text: pl.Expr, words: Iterable[str]) -> pl.Expr:
    """Whether the text is one of these words, such as `NO_ID`, whatever its case and padding."""
    return text.str.strip_chars().str.contains(f"(?i)^(?:{'|'.join(map(pl.escape_regex, sorted(words)))})$")


def holds_code(values: pl.Series, codes: Sequence[Scalar]) -> pl.Series:
    """Whether each value is one of these missing codes, in any spelling."""
    if values.dtype.is_float():
        return values.is_in(_numbers_among(codes)).fill_null(False)
    return is_spelling(values, codes, partial(MissingCodes({"": codes}).matches, ""))


def is_spelling(values: pl.Series, known: Sequence[Scalar], test: Callable[[Any], bool]) -> pl.Series:
    """Applies a test from `events.values` to a column, and is false for null.

    The test runs only on the distinct values that resemble one of `known`, so a column of ids costs little.
    """
    texts = values.cast(pl.String).str.strip_chars().str.to_lowercase()
    numbers = texts.cast(pl.Float64, strict=False)
    alike = texts.is_in([fold(str(value)) for value in known]) | numbers.is_in(_numbers_among(known))
    found = pl.Series(list(filter(test, values.filter(alike).unique())), dtype=values.dtype)
    return values.is_in(found.implode()).fill_null(False)


def _numbers_among(values: Iterable[Scalar]) -> pl.Series:
    read = map(comparable, values)
    return pl.Series(
        [float(value) for value in read if isinstance(value, int | float) and not isinstance(value, bool)],
        dtype=pl.Float64,
    ).implode()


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
