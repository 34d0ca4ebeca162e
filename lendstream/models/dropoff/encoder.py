"""Turns actions into the network's inputs, in the same way for training and for serving."""

import math
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from lendstream.events.decoding import Event
from lendstream.events.inputs import Attributes
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.models.dropoff.codes import ACTION, FIRST_ATTRIBUTE, GAP, UNKNOWN, Codes, extend_trails
from lendstream.models.dropoff.memory import Records

# A trail keeps values as 32-bit floats, which hold whole numbers of up to 24 bits.
_CATEGORY_MASK = 2**24 - 1
_NO_ATTRIBUTES: Attributes = {}


class Vocabulary(msgspec.Struct, frozen=True):
    """What a model knows. Anything else is unknown to it."""

    actions: list[str]
    numbers: dict[str, list[float]]
    """Each numeric attribute's bin edges."""
    categories: dict[str, list[str | bool]]


def fingerprint(text: str) -> int:
    return crc32(text.encode())


def category_value(value: object) -> float:
    """A text or a flag as a trail keeps it. Anything else counts as missing."""
    if value.__class__ is str:
        return fingerprint(value) & _CATEGORY_MASK
    return value if value.__class__ is bool else math.nan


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
        attributes = [event.attributes or _NO_ATTRIBUTES for event in events]
        values: list[Any] = [
            found[name] if name in found and found[name].__class__ in (int, float) else math.nan
            for name in self.vocabulary.numbers
            for found in attributes
        ]
        values += [
            category_value(found[name]) if name in found else math.nan
            for name in self.vocabulary.categories
            for found in attributes
        ]
        actions = [fingerprint(event.action or "") for event in events]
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
