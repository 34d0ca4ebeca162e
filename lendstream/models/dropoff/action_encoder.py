"""Turns actions into the network's inputs, in the same way for training and for serving."""

from collections.abc import Sequence
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from lendstream.events.decoding import Event
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.values import Value, as_category
from lendstream.history.typed_columns import Reader
from lendstream.models.attributes import AttributeReader, Categories, number_or_none
from lendstream.models.dropoff.memory import Records
from lendstream.models.dropoff.trail_kernel import ACTION, FIRST_ATTRIBUTE, GAP, UNKNOWN, Codes, extend_trails

# A trail keeps values as 32-bit floats, which hold whole numbers of up to 24 bits.
_CATEGORY_MASK = 2**24 - 1


class Vocabulary(msgspec.Struct, frozen=True):
    """The actions, attributes and categories that a model knows."""

    actions: list[str]
    numbers: dict[str, list[float]]
    """Each numeric attribute's bin edges."""
    categories: dict[str, list[str | bool]]


def fingerprint(text: str) -> int:
    return crc32(text.encode())


def category_value(category: str | bool) -> int:
    """A text or a flag as a trail keeps it."""
    return fingerprint(category) & _CATEGORY_MASK if isinstance(category, str) else category


def category_reader(known: list[str | bool], skips_numbers: bool) -> Reader:
    """Reads a value as a trail keeps it. An unknown text stays as it was sent, for a later model that may know it.

    A model of format 1 may read one attribute's numbers and its texts as two inputs: hence `skips_numbers`.
    """
    categories, only_flags = Categories(known), all(isinstance(category, bool) for category in known)

    def read(value: Value) -> Value:
        if skips_numbers and not isinstance(value, str | bool):
            return None
        if (found := categories.find(value)) is not None:
            return category_value(found)
        if only_flags or (text := as_category(value)) is None:
            return None
        return category_value(value if isinstance(value, str | bool) else text)

    return read


class Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._actions = np.unique(np.array([fingerprint(action) for action in vocabulary.actions], np.float64))
        names = [f"number:{name}" for name in vocabulary.numbers] + [f"text:{name}" for name in vocabulary.categories]
        self._names = np.array([fingerprint(name) | 1 for name in names], np.uint32)
        levels = [*vocabulary.numbers.values()]
        levels += [sorted(map(category_value, known)) for known in vocabulary.categories.values()]
        self._levels = np.full((len(levels), max(map(len, levels), default=0)), np.inf)
        for slot, row in enumerate(levels):
            self._levels[slot, : len(row)] = row
        self.width = FIRST_ATTRIBUTE + len(names)
        self._known_actions = Categories(vocabulary.actions)
        self._action_hashes = {action: fingerprint(action) for action in vocabulary.actions}
        self.readers: list[tuple[str, Reader]] = [(name, number_or_none) for name in vocabulary.numbers]
        self.readers += [
            (name, category_reader(known, name in vocabulary.numbers)) for name, known in vocabulary.categories.items()
        ]
        self._attributes = AttributeReader(self.readers)

    def read_action(self, action: str) -> int:
        """The fingerprint of the action as the model spells it."""
        return self._action_hashes.get(action) or fingerprint(str(self._known_actions.find(action) or action))

    def encode(
        self, trails: Records, journeys: NDArray[np.int64], actions: ArrayLike, times_ms: ArrayLike, values: ArrayLike
    ) -> Codes:
        """Adds each action, by its fingerprint, to `trails[journeys[i]]`. `values` has a row per attribute."""
        codes = np.empty((len(journeys), self.width), np.int32)
        extend_trails(
            trails,
            journeys,
            np.array(actions, np.int64),
            np.array(times_ms, np.int64),
            np.array(values, np.float64).reshape(len(self._names), len(journeys)),
            self._actions,
            self._names,
            self._levels,
            len(self.vocabulary.numbers),
            codes,
        )
        return codes

    def encode_events(self, trails: Records, journeys: NDArray[np.int64], events: Sequence[Event]) -> Codes:
        values = np.full((len(self._names), len(events)), np.nan)
        if self.readers and (rows := [row for row, event in enumerate(events) if event.attributes]):
            read = self._attributes.read
            values[:, rows] = np.array([read(events[row].attributes or {}) for row in rows], np.float64).T
        actions = [self.read_action(event.action or "") for event in events]
        return self.encode(trails, journeys, actions, [event.time for event in events], values)

    def adopt(self, trails: Records, foreign: list[int]) -> tuple[NDArray[np.int64], Codes]:
        """Takes over trails that another model wrote. Returns their past actions, as far as the GRU reads them."""
        theirs = trails[foreign]
        # Attributes move to this model's slots. One that the other did not keep is missing until it is sent again.
        same = theirs["names"][:, None, :] == self._names[None, :, None]
        slots = len(self._names)
        trails["names"][foreign] = trails["values"][foreign] = 0
        trails["names"][foreign, :slots] = same.any(axis=2) * self._names
        trails["values"][foreign, :slots] = (same * theirs["values"][:, None, :]).sum(axis=2)

        taken = np.arange(MAX_JOURNEY_STEPS) < theirs["steps"][:, None]
        actions = theirs["actions"][taken]
        codes = np.full((len(actions), self.width), UNKNOWN, np.int32)
        codes[:, ACTION] = np.where(np.isin(actions, self._actions), 1 + self._actions.searchsorted(actions), UNKNOWN)
        codes[:, GAP] = theirs["gaps"][taken]
        return np.repeat(foreign, theirs["steps"]), codes
