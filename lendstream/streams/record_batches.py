"""Reads record batches whose header names are not UTF-8. Brokers store them, and aiokafka fails on the whole batch."""

import struct
from collections import deque
from collections.abc import Iterator
from typing import Any

import aiokafka.consumer.fetcher
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

# A batch's first offset, and the length of the rest.
_FRAME = struct.Struct(">qi")


def whole_batches(data: bytes) -> Iterator[bytes]:
    """Splits a fetch into its batches, but for a last one that the broker cut short at the size limit."""
    position, size = 0, len(data)
    while position + _FRAME.size <= size:
        _, length = _FRAME.unpack_from(data, position)
        if (end := position + _FRAME.size + length) > size:
            return
        yield data[position:end]
        position = end


def with_mended_headers(raw: bytes) -> list[Any]:
    """The batch's records, with U+FFFD in place of what is not UTF-8 in their headers' names. Slow."""
    batch = _DefaultRecordBatchPy(raw)
    batch._maybe_uncompress()
    batch._buffer = _LenientBytes(batch._buffer)
    return list(batch)


def mend_headers_in_consumers() -> None:
    """Has every aiokafka consumer in this process read such batches. It has no setting or hook for that."""
    aiokafka.consumer.fetcher.MemoryRecords = _LenientRecords


class _LenientBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _LenientBytes(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class _LenientBatch:
    def __init__(self, raw: bytes) -> None:
        self._raw, self._batch = raw, MemoryRecords(raw).next_batch()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __next__(self) -> Any:
        return next(self._batch)

    def __iter__(self) -> Iterator[Any]:
        try:
            return iter(list(self._batch))
        except UnicodeDecodeError:
            return iter(with_mended_headers(self._raw))


class _LenientRecords:
    def __init__(self, data: bytes) -> None:
        self._size, self._batches = len(data), deque(whole_batches(data))

    def size_in_bytes(self) -> int:
        return self._size

    def has_next(self) -> bool:
        return bool(self._batches)

    def next_batch(self) -> _LenientBatch:
        return _LenientBatch(self._batches.popleft())
