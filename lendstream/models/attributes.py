"""How a model reads its attributes: by name in any letter case, and by kind, in one event or in a whole table."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from lendstream.events.values import UnreadableError, Value, as_category, as_flag, as_number, fold
from lendstream.history.columns import KIND_TYPES, Kind, attribute_column, kind_of

if TYPE_CHECKING:
    from lendstream.history.reader import History

Reader = Callable[[Value], Value]
READERS: dict[Kind, Reader] = {"number": as_number, "flag": as_flag, "text": as_category}

# A column of several kinds is read as numbers or flags if that loses no more than this share of its values.
_MOST_LOST_SHARE = 0.01
# With more different numbers than this it is a quantity, whatever texts are among them.
_MOST_NUMBERED_CATEGORIES = 30


def read_or_none(kind: Kind, value: Value) -> Value:
    """Reads a value as a model does, for which an unreadable value is a missing one."""
    try:
        return READERS[kind](value)
    except UnreadableError:
        return None


def number_or_none(value: Value) -> Value:
    return value if type(value) is float or type(value) is int else read_or_none("number", value)


class Categories:
    """The texts and flags that a model knows, commonest first, found by any of their spellings.

    A bundle of format 1 may know several spellings of one text. The exact one wins, as it did in training.
    """

    def __init__(self, known: Sequence[str | bool]) -> None:
        texts = [category for category in known if isinstance(category, str)]
        self._exact = frozenset(texts)
        self._folded = {as_category(text): text for text in reversed(texts)}
        self._flags = [category for category in known if isinstance(category, bool)]

    def find(self, value: Value) -> str | bool | None:
        """The category as the model spells it, or None if it knows none such."""
        if type(value) is str and value in self._exact:
            return value
        if self._flags and isinstance(flag := read_or_none("flag", value), bool):
            return flag
        return None if (text := as_category(value)) is None else self._folded.get(text)


class AttributeReader:
    """Takes some attributes from an event, each through its own reader. A name's exact spelling wins over others."""

    def __init__(self, readers: Sequence[tuple[str, Reader]]) -> None:
        self._width = len(readers)
        self._exact: dict[str, list[tuple[int, Reader]]] = {}
        for index, (name, read) in enumerate(readers):
            self._exact.setdefault(name, []).append((index, read))
        self._folded = {fold(name): places for name, places in reversed(self._exact.items())}

    def read(self, attributes: Mapping[str, Value]) -> list[Value]:
        row: list[Value] = [None] * self._width
        respelt = []
        for name, value in attributes.items():
            if places := self._exact.get(name):
                for index, read in places:
                    row[index] = read(value)
            elif fold(name) in self._folded:
                respelt.append(name)
        # Sorted, since a history does not keep the order in which attributes were sent.
        for name in sorted(respelt) if respelt else ():
            for index, read in self._folded[fold(name)]:
                if row[index] is None:
                    row[index] = read(attributes[name])
        return row


class Column(NamedTuple):
    """One attribute of a table, read as one kind."""

    values: pl.Series
    kind: Kind
    unreadable: int
    """How many values became null because they are not of that kind."""


def names_to_read(history: "History", topic: str, named: Iterable[str]) -> list[str]:
    """The attributes that training reads: all but the very rare ones, and also any that the config names."""
    common, wanted = history.common_attributes(topic), set(map(fold, named))
    return [name for name in history.attributes(topic) if name in common or fold(name) in wanted]


def columns_of(table: pl.DataFrame, name: str) -> list[pl.Series]:
    """The columns of every kind that a scanned table has for one attribute."""
    found = (table.get_column(attribute_column(kind, name), default=None) for kind in KIND_TYPES)
    return [column for column in found if column is not None]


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
