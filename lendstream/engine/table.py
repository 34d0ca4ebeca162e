"""Typed values over a partition's store: each is decoded at most once in a step, and encoded once at its end."""

from collections.abc import Collection
from typing import Generic, TypeVar

import msgspec

from lendstream.store import Store

Value = TypeVar("Value")

encode = msgspec.msgpack.Encoder().encode


class Table(Generic[Value]):
    """Whatever is read is taken to have changed."""

    def __init__(self, store: Store, kind: type[Value]) -> None:
        self._store = store
        self._decode = msgspec.msgpack.Decoder(kind).decode
        # None stands for absent or deleted.
        self.open: dict[bytes, Value | None] = {}
        self._new: set[bytes] = set()

    def get(self, key: bytes) -> Value | None:
        if key not in self.open:
            self._admit(key, self._store.get(key))
        return self.open[key]

    def prefetch(self, keys: Collection[bytes]) -> list[bytes]:
        """Opens the keys in one read, and returns those that have no stored value."""
        wanted = [key for key in keys if key not in self.open] if self.open else list(keys)
        opened, decode, absent = self.open, self._decode, []
        for key, stored in zip(wanted, self._store.get_many(wanted), strict=True):
            if stored is None:
                self._admit(key, None)
                absent.append(key)
            else:
                opened[key] = decode(stored)
        return absent

    def put(self, key: bytes, value: Value) -> None:
        """For a key that is open, or known to be absent."""
        if key not in self.open:
            self._new.add(key)
        self.open[key] = value

    def delete(self, key: bytes) -> None:
        self.open[key] = None

    def save(self) -> None:
        if not self.open:
            return
        put = self._store.put
        for key, value in self.open.items():
            if value is not None:
                put(key, encode(value))
            elif key not in self._new:
                self._store.delete(key)
        self.open.clear()
        self._new.clear()

    def _admit(self, key: bytes, stored: bytes | None) -> None:
        if stored is None:
            self._new.add(key)
        self.open[key] = None if stored is None else self._decode(stored)
