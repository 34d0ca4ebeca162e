"""Reads one attribute of a scanned table as a single column of one kind, for the models and the feature search."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import polars as pl

from lendstream.events.values import UnreadableError, Value, as_category, as_flag, as_number
from lendstream.history.columns import KIND_TYPES, Kind, attribute_column, attributes_among, kind_of

Reader = Callable[[Value], Value]
READERS: dict[Kind, Reader] = {"number": as_number, "flag": as_flag, "text": as_category}

# A column of several kinds is read as numbers or flags if that loses no more than this share of its values.
_MOST_LOST_SHARE = 0.01
# With more different numbers than this it is a quantity, whatever texts are among them.
_MOST_NUMBERED_CATEGORIES = 30


class Column(NamedTuple):
    """One attribute of a table, read as one kind."""

    values: pl.Series
    kind: Kind
    unreadable: int
    """How many values became null because they are not of that kind."""


def read_or_none(kind: Kind, value: Value) -> Value:
    """Reads a value as a model does, for which an unreadable value is a missing one."""
    try:
        return READERS[kind](value)
    except UnreadableError:
        return None


def split_kinds(column: pl.Series) -> list[pl.Series]:
    """A column as one for each kind. Values of several kinds are held as a struct of `number`, `text` and `flag`."""
    return column.struct.unnest().get_columns() if column.dtype == pl.Struct else [column]


def columns_of(table: pl.DataFrame, name: str) -> list[pl.Series]:
    """The columns of every kind that a scanned table has for one attribute."""
    found = (table.get_column(attribute_column(kind, name), default=None) for kind in KIND_TYPES)
    return [column for column in found if column is not None]


def map_distinct(column: pl.Series, read: Callable[[Value], object], dtype: pl.DataType) -> pl.Series:
    """Applies `read` to every value, calling it once for each distinct one."""
    distinct = column.drop_nulls().unique()
    if distinct.is_empty():
        return column.cast(pl.Null).cast(dtype)
    return column.replace_strict(distinct, pl.Series(map(read, distinct.to_list()), dtype=dtype), default=None)


def rows_of(columns: Mapping[str, Sequence[pl.Series]], height: int) -> list[dict[str, Value]]:
    """Each row's value under each name, from a column for each kind of value."""
    rows: list[dict[str, Value]] = [dict.fromkeys(columns) for _ in range(height)]
    for name, parts in columns.items():
        for part in parts:
            for row, value in zip(rows, part.to_list(), strict=True):
                if value is not None:
                    row[name] = value
    return rows


def attributes_of(table: pl.DataFrame) -> list[dict[str, Value]]:
    """Each row's attributes, as an event would hold them."""
    rows = rows_of({name: columns_of(table, name) for _, name in attributes_among(table.columns)}, len(table))
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def read_column(parts: Sequence[pl.Series], kind: Kind | None = None) -> Column:
    """Merges one attribute's columns of different kinds into one. Each text takes its commonest spelling."""
    parts = [part for part in parts if part.count()] or parts[:1]
    kind = kind or _usual_kind(parts)
    read = _as_texts(parts) if kind == "text" else [_as_kind(part, kind) for part in parts]
    merged = reduce(pl.Series.fill_null, (column.values for column in read))
    return Column(merged, kind, sum(column.unreadable for column in read))


def _counts(part: pl.Series) -> Iterable[tuple[Value, int]]:
    return part.drop_nulls().rename("value").value_counts().iter_rows()


def _replaced(part: pl.Series, replacements: Mapping[Value, Value], kind: Kind) -> pl.Series:
    old, new = pl.Series(list(replacements), dtype=part.dtype), [*replacements.values()]
    return part.replace_strict(old, pl.Series(new, dtype=KIND_TYPES[kind]), default=None, return_dtype=KIND_TYPES[kind])


def _as_kind(part: pl.Series, kind: Kind) -> Column:
    if kind_of(part.dtype) == kind:
        return Column(part, kind, 0)
    readings, unreadable = {}, 0
    for value, count in _counts(part):
        try:
            readings[value] = READERS[kind](value)
        except UnreadableError:
            unreadable += count
    return Column(_replaced(part, readings, kind), kind, unreadable)


def _as_texts(parts: Sequence[pl.Series]) -> list[Column]:
    counted = [list(_counts(part)) for part in parts]
    texts: Counter[str] = Counter()
    for counts in counted:
        texts.update({value: count for value, count in counts if isinstance(value, str)})
    usual: dict[str | None, str | None] = {None: None}
    for text in sorted(texts, key=lambda text: (-texts[text], text)):
        usual.setdefault(as_category(text), text)
    spelt = [{value: usual.get(folded := as_category(value), folded) for value, _ in counts} for counts in counted]
    return [Column(_replaced(part, texts, "text"), "text", 0) for part, texts in zip(parts, spelt, strict=True)]


def _usual_kind(parts: Sequence[pl.Series]) -> Kind:
    """The kind to read an attribute as. One that was only ever sent as text stays text: digits may be a code."""
    sent = {kind_of(part.dtype) or "number" for part in parts}
    if len(sent) == 1:
        return sent.pop()
    total = sum(part.count() for part in parts)
    as_numbers, as_flags = (read_column(parts, kind) for kind in ("number", "flag"))
    best = as_numbers if "number" in sent and as_numbers.unreadable <= as_flags.unreadable else as_flags
    is_quantity = best.values.n_unique() > _MOST_NUMBERED_CATEGORIES and best.unreadable < total / 2
    return best.kind if is_quantity or best.unreadable <= _MOST_LOST_SHARE * total else "text"
