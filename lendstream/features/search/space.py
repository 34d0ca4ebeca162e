"""The features that the search can reach, and the moves between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from random import Random
from typing import Any, NamedTuple

from lendstream.config.features import APPLICANT, FIELDLESS_AGGREGATES, NUMERIC_AGGREGATES, Velocity
from lendstream.events.topics import ACTIVITY
from lendstream.events.values import Scalar
from lendstream.features.program import PICKING_AGGREGATES

Filter = tuple[tuple[str, tuple[Scalar, ...]], ...]
_RATIO_SHARE = 0.25


class Move(NamedTuple):
    """Sets one slot of a `Part`, or a candidate's `versus`."""

    slot: str
    value: Any


class Source(NamedTuple):
    """A topic's events, grouped by one kind of entity."""

    on: str
    by: str


class Part(NamedTuple):
    """A velocity feature, as five slots. It is a candidate alone, or one part of a ratio."""

    source: Source
    where: Filter
    field: str | None
    aggregate: str
    window: str

    def definition(self) -> Velocity:
        where = {field: values[0] if len(values) == 1 else list(values) for field, values in self.where}
        slots = {"aggregate": self.aggregate, "field": self.field, "where": where, "window": self.window}
        return Velocity.model_validate(slots | self.source._asdict())


_SLOTS = {slot: at for at, slot in enumerate(Part._fields)}


class Candidate(NamedTuple):
    """A part alone, or divided by the part that differs from it by the move `versus`."""

    part: Part
    versus: Move | None = None

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.part,) if self.versus is None else (self.part, _changed(self.part, self.versus))

    @property
    def forwards_activity(self) -> bool:
        """Whether serving it means sending every action to another partition as well."""
        return any(part.source.on == ACTIVITY and part.source.by != APPLICANT for part in self.parts)


@dataclass(frozen=True)
class SourceOptions:
    """The windows, filters, fields and aggregates that one source can be searched with."""

    # Shortest first.
    windows: Sequence[str]
    # For each filter, the aggregates of each field that its events carry. The field None is always there.
    aggregates: Mapping[Filter, Mapping[str | None, Sequence[str]]]


class _Neighbours(NamedTuple):
    """For each move of a slot: the part that it gives, and the ratio to that part. None if out of the space."""

    parts: list[Part | None]
    ratios: list[Candidate | None]


class Space:
    def __init__(self, sources: Mapping[Source, SourceOptions]) -> None:
        self.sources = sources
        settings: dict[tuple[str, Any], None] = {}
        for source, options in sources.items():
            settings |= dict.fromkeys([("source", source), *(("window", window) for window in options.windows)])
            for where, fields in options.aggregates.items():
                settings["where", where] = None
                for field, aggregates in fields.items():
                    settings |= dict.fromkeys([("field", field), *(("aggregate", name) for name in aggregates)])
        self._part_moves = moves = [Move(slot, value) for slot, value in settings]
        self.moves: list[Move] = [*moves, Move("versus", None), *(Move("versus", move) for move in moves)]
        self.parts = {
            Part(source, where, field, aggregate, window)
            for source, options in sources.items()
            for where, fields in options.aggregates.items()
            for field, aggregates in fields.items()
            for aggregate, window in product(aggregates, options.windows)
        }
        self._part_neighbours = lru_cache(2000)(self._move_part)
        self.neighbours = lru_cache(1000)(self._neighbours)
        self._families = [(source, where) for source, options in sources.items() for where in options.aggregates]

    def draw(self, chance: Random) -> Candidate:
        """A random candidate, with each slot drawn evenly. Ratios far outnumber the rest, so they get a fixed share."""
        source, where = chance.choice(self._families)
        fields = self.sources[source].aggregates[where]
        field, aggregate = chance.choice([(field, name) for field, names in fields.items() for name in names])
        part = Part(source, where, field, aggregate, chance.choice(self.sources[source].windows))
        if chance.random() < _RATIO_SHARE and (ratios := list(filter(None, self._part_neighbours(part).ratios))):
            return chance.choice(ratios)
        return Candidate(part)

    def _neighbours(self, candidate: Candidate) -> list[Candidate | None]:
        """Where each of `moves` leads; None if out of the space."""
        (parts, ratios), versus = self._part_neighbours(candidate.part), candidate.versus
        moved = (
            Candidate(part, versus) if part and (versus is None or self._divides(part, versus)) else None
            for part in parts
        )
        return [*moved, Candidate(candidate.part), *ratios]

    def _move_part(self, part: Part) -> _Neighbours:
        moved = (self._settled(_changed(part, move), move.slot) for move in self._part_moves)
        ratios = [Candidate(part, move) if self._divides(part, move) else None for move in self._part_moves]
        return _Neighbours([each if each in self.parts else None for each in moved], ratios)

    def _settled(self, part: Part, changed: str) -> Part:
        """The part with a field and an aggregate that suit each other, after a change to one of its slots."""
        options = self.sources[part.source]
        fields = options.aggregates.get(part.where, {})
        if part.aggregate in fields.get(part.field, ()):
            return part
        if changed == "aggregate":
            suited = (field for field, aggregates in fields.items() if part.aggregate in aggregates)
            return part._replace(field=next(suited, None))
        if changed == "field":
            return part._replace(aggregate=fields.get(part.field, [""])[0])
        return part._replace(field=None, aggregate="count")

    def _divides(self, part: Part, versus: Move) -> bool:
        """Whether the ratio compares like with like."""
        slot, value = versus
        if value == getattr(part, slot) or (other := _changed(part, versus)) not in self.parts:
            return False
        if self._is_category(part) or self._is_category(other):
            return False
        if slot == "window":
            windows = self.sources[part.source].windows
            return windows.index(value) > windows.index(part.window)
        if slot == "aggregate":
            return _unit(part.aggregate) == _unit(value)
        return slot != "source" or bool(value.on == part.source.on)

    def _is_category(self, part: Part) -> bool:
        return part.aggregate in PICKING_AGGREGATES and _changed(part, Move("aggregate", "sum")) not in self.parts


def _changed(part: Part, move: Move) -> Part:
    slots = list(part)
    slots[_SLOTS[move.slot]] = move.value
    return Part._make(slots)


def _unit(aggregate: str) -> str:
    if aggregate in NUMERIC_AGGREGATES + PICKING_AGGREGATES:
        return "the field's"
    return "seconds" if aggregate in FIELDLESS_AGGREGATES and aggregate != "count" else aggregate
