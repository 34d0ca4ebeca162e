"""A stored queue in time order, of which only the front is in memory."""

import heapq
from collections.abc import Iterator

from lendstream.store import Store
from lendstream.times import NEVER

WINDOW = 4096
# When time jumps, a whole partition may be due at once. One step takes only so much, so that its commit stays small.
MOST_PER_STEP = 5000
_BIAS = 2**63


class Agenda:
    """Entries come out by time, then by name. Adding the same time and name again replaces the entry."""

    def __init__(self, store: Store, prefix: bytes) -> None:
        self._store, self._prefix = store, prefix
        self._end = prefix + b"\xff"
        # Holds every key before `_loaded_to`, and perhaps some that were cancelled.
        self._front: list[bytes] = []
        self._loaded_to = prefix
        # Most entries of a replay are done within their step, and never need to be written.
        self.unsaved: dict[bytes, bytes] = {}
        # No entry is due before this.
        self.next_due_ms = NEVER
        self._look_ahead()

    def add(self, due_ms: int, name: bytes, payload: bytes = b"-") -> None:
        key = self._key(due_ms, name)
        self.unsaved[key] = payload
        if key < self._loaded_to:
            heapq.heappush(self._front, key)
            self.next_due_ms = min(self.next_due_ms, due_ms)
            if len(self._front) > 4 * WINDOW:
                self._front.sort()
                self._loaded_to = self._front[WINDOW]
                del self._front[WINDOW:]

    def move(self, name: bytes, from_ms: int, to_ms: int) -> int:
        """Reschedules an entry, where NEVER means none, and returns `to_ms`."""
        if from_ms != to_ms:
            if from_ms != NEVER:
                self._remove(self._key(from_ms, name))
            if to_ms != NEVER:
                self.add(to_ms, name)
        return to_ms

    def first(self) -> tuple[int, bytes, bytes] | None:
        """The earliest entry's time, name and payload."""
        while self._front:
            key = self._front[0]
            if payload := self.unsaved.get(key) or self._store.get(key):
                return self.next_due_ms, key[len(self._prefix) + 8 :], payload
            self._advance()
        return None

    def remove_first(self) -> None:
        self._remove(self._front[0])
        self._advance()

    def take_before(self, time_ms: int) -> Iterator[tuple[int, bytes]]:
        """Removes and yields what is due before the time, including entries that are added meanwhile."""
        while self.next_due_ms < time_ms and (entry := self.first()) and entry[0] < time_ms:
            self.remove_first()
            yield entry[:2]

    def save(self) -> None:
        while self.unsaved:
            self._store.put(*self.unsaved.popitem())

    def _key(self, due_ms: int, name: bytes) -> bytes:
        return self._prefix + (due_ms + _BIAS).to_bytes(8) + name

    def _remove(self, key: bytes) -> None:
        if self.unsaved.pop(key, None) is None or self._store.get(key) is not None:
            self._store.delete(key)

    def _advance(self) -> None:
        heapq.heappop(self._front)
        self._look_ahead()

    def _look_ahead(self) -> None:
        if not self._front and self._loaded_to != self._end:
            self.save()
            self._front = [key for key, _ in self._store.scan(self._loaded_to, self._end, WINDOW + 1)]
            self._loaded_to = self._front.pop() if len(self._front) > WINDOW else self._end
        start = len(self._prefix)
        self.next_due_ms = int.from_bytes(self._front[0][start : start + 8]) - _BIAS if self._front else NEVER
