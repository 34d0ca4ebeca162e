"""How a model reads its attributes: by name in any letter case, and each by its kind."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING

from lendstream.events.values import Value, as_category, fold
from lendstream.history.typed_columns import Reader, read_or_none

if TYPE_CHECKING:
    from lendstream.history.reader import History

_PLAIN_NUMBERS = frozenset({float, int, type(None)})
_MOST_REMEMBERED_NAMES = 4096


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


class RowReader:
    """Takes values by their exact names, each through its own reader. Every reader must read None as None."""

    def __init__(self, readers: Sequence[tuple[str, Reader]]) -> None:
        self._names, self._readers = [name for name, _ in readers], [read for _, read in readers]
        self._is_number = [read is number_or_none for read in self._readers]
        self._others = [(index, read) for index, read in enumerate(self._readers) if read is not number_or_none]

    def read(self, values: Mapping[str, Value]) -> list[Value]:
        row = list(map(values.get, self._names))
        # Numbers nearly always come as numbers, which need no reading.
        are_plain = _PLAIN_NUMBERS.issuperset(map(type, compress(row, self._is_number)))
        for index, read in self._others if are_plain else enumerate(self._readers):
            row[index] = read(row[index])
        return row


class AttributeReader:
    """Takes some attributes from an event, each through its own reader. A name's exact spelling wins over others."""

    def __init__(self, readers: Sequence[tuple[str, Reader]]) -> None:
        self._row = RowReader(readers)
        exact: dict[str, list[tuple[int, Reader]]] = {}
        for index, (name, read) in enumerate(readers):
            exact.setdefault(name, []).append((index, read))
        self._folded = {fold(name): places for name, places in reversed(exact.items())}
        # The names that are known to be no other spelling of one that is read.
        self._plain_names = set(exact)

    def read(self, attributes: Mapping[str, Value]) -> list[Value]:
        row = self._row.read(attributes)
        if self._plain_names.issuperset(attributes):
            return row
        # Sorted, since a history does not keep the order in which attributes were sent.
        for name in sorted(attributes.keys() - self._plain_names):
            places = self._folded.get(fold(name), ())
            if not places and len(self._plain_names) < _MOST_REMEMBERED_NAMES:
                self._plain_names.add(name)
            for index, read in places:
                if row[index] is None:
                    row[index] = read(attributes[name])
        return row


def names_to_read(history: "History", topic: str, named: Iterable[str]) -> list[str]:
    """The attributes that training reads: all but the very rare ones, and also any that the config names."""
    common, wanted = history.common_attributes(topic), set(map(fold, named))
    return [name for name in history.attributes(topic) if name in common or fold(name) in wanted]
