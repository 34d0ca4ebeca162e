"""The timer queue: a stored queue in time order, of which only the front is in memory."""

import heapq
from collections.abc import Iterator
from typing import Final

import msgspec

from lendstream.engine.time.watermark import END_OF_TIME
from lendstream.store import Store

# The due time of a timer that is not set.
NO_TIMER: Final = END_OF_TIME
# When time jumps, a whole partition may be due at once. One step takes only so much, so that its commit stays small.
MOST_PER_STEP = 5000
LOADED_AT_ONCE = 4096
# Makes negative times sort first as bytes.
_BIAS = 2**63


class Timer(msgspec.Struct, gc=False):
    due_ms: int
    name: bytes
    payload: bytes


class TimerQueue:
    """Timers come out by time, then by name. Adding the same time and name again replaces the timer."""

    def __init__(self, store: Store, prefix: bytes) -> None:
        self._store, self._prefix = store, prefix
        self._end = prefix + b"\xff"
        # A heap of every key before `_loaded_to`, and perhaps of some that were cancelled.
        self._front: list[bytes] = []
        self._loaded_to = prefix
        # Most timers of a replay fire within their step, and never need to be written.
        self._unsaved: dict[bytes, bytes] = {}
        self._changed = False
        # No timer is due before this.
        self.next_due_ms = NO_TIMER
        self._look_ahead()

    def add(self, due_ms: int, name: bytes, payload: bytes = b"-") -> None:
        key = self._key(due_ms, name)
        self._unsaved[key] = payload
        self._changed = True
        if key < self._loaded_to:
            heapq.heappush(self._front, key)
            self.next_due_ms = min(self.next_due_ms, due_ms)
            if len(self._front) > 4 * LOADED_AT_ONCE:
                self._front.sort()
                self._loaded_to = self._front[LOADED_AT_ONCE]
                del self._front[LOADED_AT_ONCE:]

    def move(self, name: bytes, from_ms: int, to_ms: int) -> int:
        """Reschedules a timer, and returns `to_ms`. Either time may be `NO_TIMER`."""
        if from_ms != to_ms:
            if from_ms != NO_TIMER:
                self._remove(self._key(from_ms, name))
            if to_ms != NO_TIMER:
                self.add(to_ms, name)
        return to_ms

    def first(self) -> Timer | None:
        while self._front:
            key = self._front[0]
            if payload := self._unsaved.get(key) or self._store.get(key):
                return Timer(self.next_due_ms, key[len(self._prefix) + 8 :], payload)
            self._advance()
        return None

    def remove_first(self) -> None:
        self._remove(self._front[0])
        self._advance()

    def take_before(self, time_ms: int) -> Iterator[Timer]:
        """Removes and yields the timers that are due before the time, including those that are added meanwhile."""
        while self.next_due_ms < time_ms and (timer := self.first()) and timer.due_ms < time_ms:
            self.remove_first()
            yield timer

    def save(self) -> bool:
        """Writes the new timers to the store. Returns whether the queue has changed since the last call."""
        if not self._changed:
            return False
        self._write()
        self._changed = False
        return True

    def _write(self) -> None:
        while self._unsaved:
            self._store.put(*self._unsaved.popitem())

    def _key(self, due_ms: int, name: bytes) -> bytes:
        return self._prefix + (due_ms + _BIAS).to_bytes(8) + name

    def _remove(self, key: bytes) -> None:
        self._changed = True
        if self._unsaved.pop(key, None) is None or self._store.get(key) is not None:
            self._store.delete(key)

    def _advance(self) -> None:
        heapq.heappop(self._front)
        self._look_ahead()

    def _look_ahead(self) -> None:
        if not self._front and self._loaded_to != self._end:
            self._write()
            self._front = [key for key, _ in self._store.scan(self._loaded_to, self._end, LOADED_AT_ONCE + 1)]
            self._loaded_to = self._front.pop() if len(self._front) > LOADED_AT_ONCE else self._end
        start = len(self._prefix)
        self.next_due_ms = int.from_bytes(self._front[0][start : start + 8]) - _BIAS if self._front else NO_TIMER
