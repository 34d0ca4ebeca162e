"""What a replay or a gateway writes into the input topics besides events: Kafka headers, and progress marks."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal

import msgspec

from lendstream.events.inputs import EpochMs
from lendstream.times import SECOND_MS

# Workers end a replay whose marks stop for this long, so a killed publisher leaves nobody waiting.
REPLAY_LEASE_MS = 30 * SECOND_MS

# One of these Kafka headers is on every replayed event, so live traffic is never mistaken for history, or the reverse.
REPLAYED_HEADER = ("lendstream-replay", b"scored")
WARM_HEADER = ("lendstream-replay", b"warm")
# On a replay's progress marks, which share the input topics but are not events.
MARK_HEADER = ("lendstream-replay", b"mark")
# On a warm event of `applicants`, this attribute says that the person was contacted at its time, and by which channel.
CONTACTED_BY = "lendstream_contacted_by"
# On an application from a gateway, which knows no score from before this time, in epoch milliseconds.
REMEMBERS_FROM_HEADER = "lendstream-remembers-from"


class Mode(IntEnum):
    """How an event came. The numbers are stored."""

    LIVE = 0
    REPLAYED = 1
    # From a warm replay: it changes the state, but has no output and starts no timer. A journey is marked so whenever
    # nothing should wait for it to stall: also after a late action, a submission or an abandonment.
    SILENT = 2


LIVE, REPLAYED, SILENT = Mode


def mode_of(headers: Sequence[tuple[str, bytes | None]]) -> Mode:
    return REPLAYED if REPLAYED_HEADER in headers else SILENT if WARM_HEADER in headers else LIVE


def is_live(headers: Sequence[tuple[str, bytes | None]]) -> bool:
    return mode_of(headers) is LIVE


class Span(msgspec.Struct, frozen=True, order=True, array_like=True):
    """A stretch of event time, which includes its start but not its end."""

    from_ms: int
    until_ms: int


class Mark(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Written into every partition of every input topic: all of the replay's events before `until` precede it.

    After a `progress` mark, workers hold later events back until the next mark, so that scores come out in event-time
    order. A `done` mark holds nothing back. It ends a scoring replay, and is the only kind that a warm replay writes.
    """

    mark: Literal["progress", "done"]
    # The wall time at which the replay began, which tells it from earlier ones.
    replay: int
    until: EpochMs
    # The times for which the history has every event.
    covers: tuple[Span, ...] = ()
