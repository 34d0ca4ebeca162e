"""Typed values over a partition's store. Each is decoded at most once in a step, and encoded once at its end."""

from collections.abc import Collection
from typing import Generic, TypeVar

import msgspec

from lendstream.engine.state import keys
from lendstream.store import Store
from lendstream.times import NEVER

Value = TypeVar("Value")

encode = msgspec.msgpack.Encoder().encode


class Table(Generic[Value]):
    """A per-step cache of decoded records. Change them in place: `save` writes back every one that was read.

    Between one and two times `keep` of the latest records stay decoded for later steps.
    """

    def __init__(self, store: Store, kind: type[Value], keep: int = 0) -> None:
        self._store, self._keep = store, keep
        self._decode = msgspec.msgpack.Decoder(kind).decode
        # None stands for absent or deleted.
        self.open: dict[bytes, Value | None] = {}
        self._new: set[bytes] = set()
        self._recent: dict[bytes, Value | None] = {}
        self._older: dict[bytes, Value | None] = {}

    def get(self, key: bytes) -> Value | None:
        if key not in self.open:
            if (kept := self._recent.pop(key, None) or self._older.pop(key, None)) is None:
                self._admit(key, self._store.get(key))
            else:
                self.open[key] = kept
        return self.open[key]

    def prefetch(self, wanted: Collection[bytes]) -> list[bytes]:
        """Opens the keys in one read, and returns those that have no stored value."""
        opened, recent, older, unknown = self.open, self._recent, self._older, []
        for key in wanted:
            if (kept := recent.pop(key, None) or older.pop(key, None)) is not None:
                opened[key] = kept
            elif key not in opened:
                unknown.append(key)
        for key, stored in zip(unknown, self._store.get_many(unknown) if unknown else (), strict=True):
            self._admit(key, stored)
        return [key for key in unknown if opened[key] is None]

    def put(self, key: bytes, value: Value) -> None:
        """Sets a record. The key must have been read in this step, or be known to be absent."""
        if key not in self.open:
            self._new.add(key)
        self.open[key] = value

    def delete(self, key: bytes) -> None:
        """Deletes a record that has been read in this step."""
        self.open[key] = None

    def under(self, prefix: bytes) -> dict[bytes, Value]:
        """Opens every record whose key goes on from the prefix. This is a scan, so keep it off hot paths."""
        start, stop = keys.span(prefix)
        stored = {key for key, _ in self._store.scan(start, stop, NEVER)}
        found = {key: self.get(key) for key in sorted(stored.union(key for key in self.open if start <= key < stop))}
        return {key: value for key, value in found.items() if value is not None}

    def save(self) -> bool:
        """Returns whether any record was open."""
        if not self.open:
            return False
        put = self._store.put
        for key, value in self.open.items():
            if value is not None:
                put(key, encode(value))
            elif key not in self._new:
                self._store.delete(key)
        if self._keep:
            if len(self._recent) > self._keep:
                self._recent, self._older = {}, self._recent
            self._recent.update(self.open)
        self.open.clear()
        self._new.clear()
        return True

    def _admit(self, key: bytes, stored: bytes | None) -> None:
        if stored is None:
            self._new.add(key)
        self.open[key] = None if stored is None else self._decode(stored)


class Cell(Generic[Value]):
    """A record that stays in memory between steps. Change it in place: `save` writes it if it differs."""

    def __init__(self, store: Store, key: bytes, kind: type[Value]) -> None:
        self._store, self._key = store, key
        self._saved = store.get(key)
        self.value = kind() if self._saved is None else msgspec.msgpack.decode(self._saved, type=kind)

    def save(self) -> None:
        if (encoded := encode(self.value)) != self._saved:
            self._store.put(self._key, encoded)
            self._saved = encoded
