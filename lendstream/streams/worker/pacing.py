"""Spaces polls out. A poll and its commit have a fixed cost, which steady traffic would pay as often as it could."""

import math
import time

CPU_SHARE = 0.2
# Past this, the share gives way.
MAX_SPACING_S = 0.03
# A poll of this many messages is worth its fixed cost, so heavier traffic is spaced less.
FULL_POLL = 200
# Below this many messages a second, a rest would gather too few to be worth their wait.
SPARSE_RATE = 150
# Rest that a quiet spell has paid for in advance, so that a short burst does not wait.
MAX_CREDIT_S = 0.25
_RATE_MEMORY_S = 0.5


class Pacer:
    def __init__(self) -> None:
        self._owed_s = self._rate = 0.0
        self._wall_s, self._cpu_s = time.monotonic(), time.thread_time()

    def rest_s(self, polled_at: float, messages: int) -> float:
        """How long to wait before the next poll, if that is above zero."""
        wall_s, cpu_s = time.monotonic(), time.thread_time()
        elapsed_s = wall_s - self._wall_s
        owed_s = self._owed_s + (cpu_s - self._cpu_s) / CPU_SHARE - elapsed_s
        self._owed_s = min(max(owed_s, -MAX_CREDIT_S), MAX_SPACING_S)
        self._rate = self._rate * math.exp(-elapsed_s / _RATE_MEMORY_S) + messages / _RATE_MEMORY_S
        self._wall_s, self._cpu_s = wall_s, cpu_s
        if self._rate < SPARSE_RATE:
            return 0
        return min(self._owed_s, polled_at + min(FULL_POLL / self._rate, MAX_SPACING_S) - wall_s)
