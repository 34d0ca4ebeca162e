"""Decides whether every partition has forwarded what precedes a given event."""

from collections.abc import Sequence

from lendstream.engine.arrivals import LIVE
from lendstream.engine.messages import Reach
from lendstream.events.control import REPLAY_LEASE_MS
from lendstream.times import NEVER, SECOND_MS

REPORT_EVERY_MS = 500
# A partition that was caught up this recently is taken to be so still, so that live traffic does not wait for reports.
TRUSTED_FOR_MS = 2 * SECOND_MS


def wait_after(mode: int, arrived_ms: int) -> int:
    """Replayed events are released by marks. Only if those stop are they released by everyone's being caught up."""
    return -NEVER if mode == LIVE else arrived_ms + REPLAY_LEASE_MS


class Frontier:
    """One stage of all partitions, at one moment."""

    def __init__(self, reaches: Sequence[Reach], now_ms: int) -> None:
        trusted_from_ms = now_ms - TRUSTED_FOR_MS
        lagging = [reach.until_ms for reach in reaches if reach.caught_up_at_ms < trusted_from_ms]
        self._reaches = reaches
        self.until_ms = min(lagging, default=NEVER)
        self.replayed_until_ms = min(reach.replayed_until_ms for reach in reaches)

    def has_passed(self, time_ms: int, mode: int, after_ms: int) -> bool:
        if mode != LIVE and time_ms < self.replayed_until_ms:
            return True
        if time_ms >= self.until_ms:
            return False
        return after_ms == -NEVER or all(
            reach.caught_up_at_ms >= after_ms
            or (mode == LIVE and time_ms < reach.until_ms and reach.caught_up_at_ms == -NEVER)
            for reach in self._reaches
        )

    def least_clock_ms(self) -> int:
        """Nothing that is still to come is much earlier than this."""
        clocks = [reach.until_ms for reach in self._reaches]
        if self.until_ms == NEVER and all(reach.replayed_until_ms == -NEVER for reach in self._reaches):
            # A live partition that has had no event has no clock, and holds nobody back.
            clocks = [clock_ms for clock_ms in clocks if clock_ms != -NEVER]
        return min(clocks, default=-NEVER)
