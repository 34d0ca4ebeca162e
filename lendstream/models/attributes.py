"""How a model reads its attributes: by name in any letter case, and each by its kind."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from lendstream.events.values import Value, as_category, fold
from lendstream.history.typed_columns import Reader, read_or_none

if TYPE_CHECKING:
    from lendstream.history.reader import History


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


def names_to_read(history: "History", topic: str, named: Iterable[str]) -> list[str]:
    """The attributes that training reads: all but the very rare ones, and also any that the config names."""
    common, wanted = history.common_attributes(topic), set(map(fold, named))
    return [name for name in history.attributes(topic) if name in common or fold(name) in wanted]
