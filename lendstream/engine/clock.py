"""Decides how far a partition's timers may run in a step."""

from lendstream.engine.arrivals import Arrival
from lendstream.engine.progress import Progress
from lendstream.times import NEVER, SECOND_MS

QUIET_AFTER_MS = SECOND_MS


class Clock:
    def __init__(self, progress: Progress, max_lateness_ms: int) -> None:
        self._progress, self._max_lateness_ms = progress, max_lateness_ms
        self._busy_at_ms: int | None = None

    def advance(self, last: Arrival | None, bound_ms: int, replayed_until_ms: int, now_ms: int) -> int:
        """Moves the clock past the step's last event, and returns the time before which timers are due.

        That is never past `bound_ms`, where unread events may begin, even if the clock already is.
        """
        progress, until_ms = self._progress, -NEVER
        if last:
            arrived_ms = last[7].timestamp
            until_ms = min(last[0], arrived_ms)
            self._note(until_ms, arrived_ms)
        if replayed_until_ms > progress.replayed_until_ms:
            progress.replayed_until_ms = replayed_until_ms
            until_ms = max(until_ms, replayed_until_ms)
            self._note(replayed_until_ms, progress.last_mark_at_ms)
        if bound_ms != NEVER:
            until_ms = max(until_ms, bound_ms)
        if until_ms != -NEVER or self._busy_at_ms is None:
            self._busy_at_ms = now_ms
        elif bound_ms == NEVER and progress.latest_ms != -NEVER and now_ms - self._busy_at_ms >= QUIET_AFTER_MS:
            # Old data goes on from where it stopped. Jumping to today would expire it, and refuse what follows it.
            until_ms = now_ms - (progress.latest_age_ms if progress.latest_age_ms > self._max_lateness_ms else 0)
        progress.clock_ms = max(progress.clock_ms, until_ms)
        return until_ms

    def _note(self, time_ms: int, arrived_ms: int) -> None:
        if time_ms >= self._progress.latest_ms:
            self._progress.latest_ms, self._progress.latest_age_ms = time_ms, arrived_ms - time_ms
