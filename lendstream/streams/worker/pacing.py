"""Spaces polls out. A poll and its commit have a fixed cost, which steady traffic would pay as often as it could."""

import time

CPU_SHARE = 0.2
# Past this, the share gives way.
MAX_SPACING_S = 0.03
# A poll of this many messages is worth its fixed cost, so heavier traffic is spaced less.
FULL_POLL = 200
# Rest that a quiet spell has paid for in advance, so that a short burst does not wait.
MAX_CREDIT_S = 0.25


class Pacer:
    def __init__(self) -> None:
        self._owed_s = 0.0
        self._wall_s, self._cpu_s = time.monotonic(), time.thread_time()
        self._polled_at = self._wall_s

    def rest_s(self, polled_at: float, messages: int) -> float:
        """How long to wait before the next poll, if that is above zero."""
        wall_s, cpu_s = time.monotonic(), time.thread_time()
        owed_s = self._owed_s + (cpu_s - self._cpu_s) / CPU_SHARE - (wall_s - self._wall_s)
        self._owed_s = min(max(owed_s, -MAX_CREDIT_S), MAX_SPACING_S)
        filling_s = (polled_at - self._polled_at) * FULL_POLL / messages if messages else MAX_SPACING_S
        self._wall_s, self._cpu_s, self._polled_at = wall_s, cpu_s, polled_at
        return min(self._owed_s, polled_at + min(filling_s, MAX_SPACING_S) - wall_s)
