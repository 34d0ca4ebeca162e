"""The key-value state of one partition, as the engine and the window stores see it."""

from collections.abc import Sequence
from typing import Protocol


class Store(Protocol):
    """Reads see all earlier writes. The host decides when writes become durable."""

    def get(self, key: bytes, /) -> bytes | None: ...

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def put(self, key: bytes, value: bytes) -> None: ...

    def delete(self, key: bytes) -> None: ...

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """The first `limit` entries with `start <= key < stop`, in key order. Slow: keep it off hot paths."""
        ...


class MemoryStore(dict[bytes, bytes]):
    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self.get(key) for key in keys]

    def put(self, key: bytes, value: bytes) -> None:
        self[key] = value

    def delete(self, key: bytes) -> None:
        self.pop(key, None)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        return sorted((key, value) for key, value in self.items() if start <= key < stop)[:limit]
