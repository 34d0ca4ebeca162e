"""Merges the partitions that one process reads by event time, since Kafka gives no order across them."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter

import msgspec

from lendstream.engine.ports import TopicPartition
from lendstream.history.mapping.mapped_events import MappedEvent
from lendstream.times import NEVER

# An input with this many entries waiting is paused.
MOST_WAITING = 20_000
_time, _seen = attrgetter("time_ms"), attrgetter("seen_ms")


class Original(msgspec.Struct, array_like=True):
    """A message as a dead letter names it. `key` is its applicant, if that is known."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes | None], ...] = ()


class Entry(msgspec.Struct, array_like=True, gc=False):
    """What came of one message. Other processes send theirs to the linker's in this form."""

    offset: int
    time_ms: int
    # When it was read, by the wall clock.
    seen_ms: int
    events: list[MappedEvent]
    # Kept only if the message may become a dead letter.
    original: Original | None = None
    problem: str | None = None
    # Marks a report that the sender had passed on everything by `seen_ms`.
    is_caught_up: bool = False


class Input:
    """One partition. Its entries keep their order: each counts as no earlier than the one before."""

    def __init__(self) -> None:
        self.waiting: list[Entry] = []
        self.next_offset: int | None = None
        self.is_at_end = False
        # When it was last read to its end, or None while it has a backlog.
        self.caught_up_ms: int | None = None
        self.reached_ms = -NEVER

    @property
    def position(self) -> int | None:
        """Where to read from after a restart."""
        return self.waiting[0].offset if self.waiting else self.next_offset

    def add(self, entries: list[Entry], next_offset: int) -> None:
        for entry in entries:
            entry.time_ms = self.reached_ms = max(entry.time_ms, self.reached_ms)
        self.waiting += entries
        self.next_offset = next_offset


class Merge:
    def __init__(self, places: Iterable[TopicPartition]) -> None:
        self.inputs = {place: Input() for place in places}

    def paused(self) -> set[TopicPartition]:
        return {place for place, each in self.inputs.items() if len(each.waiting) >= MOST_WAITING}

    @property
    def is_caught_up(self) -> bool:
        return all(each.caught_up_ms is not None and not each.waiting for each in self.inputs.values())

    def release(self) -> dict[TopicPartition, list[Entry]]:
        """The entries that nothing unread can precede.

        An entry waits until every other input has been read to its end since the entry was seen or, if that input has
        a backlog, up to the entry's time.
        """
        inputs = self.inputs.values()
        read_by_ms = min((each.caught_up_ms for each in inputs if each.caught_up_ms is not None), default=NEVER)
        ready = [(each.waiting, bisect_right(each.waiting, read_by_ms, key=_seen)) for each in inputs]
        latest_ms = max((waiting[count - 1].time_ms for waiting, count in ready if count), default=None)
        if latest_ms is None:
            return {}
        until_ms = min([latest_ms, *(each.reached_ms for each in inputs if each.caught_up_ms is None)])
        released = {}
        for place, each in self.inputs.items():
            if count := bisect_right(each.waiting, until_ms, key=_time):
                released[place], each.waiting = each.waiting[:count], each.waiting[count:]
        return released
