"""How far event time has come: the watermark of a stream, and the clock that a partition's timers follow."""

from collections.abc import Sequence
from typing import Final

import msgspec

from lendstream.times import NEVER, SECOND_MS

START_OF_TIME: Final = -NEVER
END_OF_TIME: Final = NEVER
# Another partition's word that it is caught up is good for this long, so that live traffic need not wait for the next.
TRUSTED_FOR_MS = 2 * SECOND_MS
# A caught-up partition that has had no event for this long lets its clock follow the wall clock.
QUIET_AFTER_MS = SECOND_MS


class Watermark(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A stream's promise that it has passed on every event before `time_ms`.

    A live stream that has read all there is promises `END_OF_TIME`. That is only true until the next event is sent,
    so the promise also says when it was made.
    """

    time_ms: int = START_OF_TIME
    # How far replays have come. Marks make this promise exact, so it never goes stale.
    replayed_ms: int = START_OF_TIME
    # The wall time at which `time_ms` was true.
    as_of_ms: int = START_OF_TIME
    # While live traffic is behind, the arrival time that reading has reached. An unread event from a slow clock is
    # dated before `time_ms`, but it arrived after this.
    arrived_ms: int = END_OF_TIME

    @property
    def caught_up(self) -> bool:
        return self.time_ms == END_OF_TIME

    @classmethod
    def lowest(cls, watermarks: Sequence["Watermark"]) -> "Watermark":
        """The watermark of several streams taken together."""
        return cls(
            min([each.time_ms for each in watermarks]),
            min([each.replayed_ms for each in watermarks]),
            min([each.as_of_ms for each in watermarks]),
            min([each.arrived_ms for each in watermarks]),
        )

    def has_passed(self, time_ms: int, *, replayed: bool, newer_than_ms: int) -> bool:
        """Whether everything before `time_ms` is in, by a promise made after the wall time `newer_than_ms`."""
        is_fresh = self.as_of_ms > newer_than_ms and self.arrived_ms >= newer_than_ms
        return (replayed and time_ms < self.replayed_ms) or (time_ms < self.time_ms and is_fresh)


class Clock(msgspec.Struct, array_like=True, gc=False):
    """A partition's event time. It never goes back, and it decides what is late and what has expired."""

    time_ms: int = START_OF_TIME
    replayed_ms: int = START_OF_TIME
    # The latest event or replay mark, and how long after its time it arrived.
    latest_ms: int = START_OF_TIME
    latest_age_ms: int = 0

    def observe(self, time_ms: int, arrived_ms: int) -> int:
        """Notes an event or a mark. Returns the time that it vouches for, which is never after its arrival."""
        time_ms = min(time_ms, arrived_ms)
        if time_ms >= self.latest_ms:
            self.latest_ms, self.latest_age_ms = time_ms, arrived_ms - time_ms
        return time_ms

    def idle_time(self, now_ms: int, max_lateness_ms: int) -> int:
        """The event time of a partition that is caught up and quiet: normally the wall time.

        After old data it goes on from where that stopped. Jumping to today would expire the data, and refuse the rest.
        """
        if self.latest_ms == START_OF_TIME:
            return START_OF_TIME
        return now_ms - self.latest_age_ms if self.latest_age_ms > max_lateness_ms else now_ms


class ClockDriver:
    """Moves one partition's clock at the end of each step."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._busy_at_ms: int | None = None

    def advance(self, watermark: Watermark, seen_ms: int, marked_at_ms: int, now_ms: int, max_lateness_ms: int) -> int:
        """Returns the time before which timers are due. `seen_ms` is what the step's last event vouched for.

        That is never past the watermark, where unread events may begin, even if the clock already is.
        """
        clock, due_before_ms = self._clock, seen_ms
        if watermark.replayed_ms > clock.replayed_ms:
            clock.replayed_ms = watermark.replayed_ms
            clock.observe(watermark.replayed_ms, marked_at_ms)
            due_before_ms = max(due_before_ms, watermark.replayed_ms)
        if not watermark.caught_up:
            due_before_ms = watermark.time_ms
        if due_before_ms != START_OF_TIME or self._busy_at_ms is None:
            self._busy_at_ms = now_ms
        elif watermark.caught_up and now_ms - self._busy_at_ms >= QUIET_AFTER_MS:
            due_before_ms = clock.idle_time(now_ms, max_lateness_ms)
        clock.time_ms = max(clock.time_ms, due_before_ms)
        return due_before_ms
