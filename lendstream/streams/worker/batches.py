"""Kafka record batches to records and back, on aiokafka's C codec."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiokafka.record.default_records import (
    DefaultRecord,
    DefaultRecordBatch,
    DefaultRecordBatchBuilder,
    _DefaultRecordBatchPy,
)

from lendstream.engine.ports import Record
from lendstream.times import now_ms

Pair = tuple[bytes | None, bytes | None]
# Given an offset and the bytes of its damaged batch, returns the record that stands in for it, or raises.
OnDamage = Callable[[int, bytes], Record]

MAX_BATCH_BYTES = 1_000_000
_FRAME = struct.Struct(">qi")
_ABORT_MARKER = b"\0\0\0\0"
_NO_HEADERS: list[tuple[str, bytes]] = []


def read_committed(
    data: bytes, start: int, aborted: Sequence[tuple[int, int]], on_damage: OnDamage
) -> tuple[list[Record], int]:
    """The committed records from offset `start` on, and the offset to read next.

    `aborted` is the broker's list of (producer, first offset) for the aborted transactions in `data`.
    """
    records: list[Record] = []
    upcoming = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    next_offset = start
    for raw in _whole_batches(data):
        batch = DefaultRecordBatch(raw)
        if not batch.validate_crc():
            # The batch's count cannot be trusted, so only the offset that is known to be inside it is given up.
            first = max(next_offset, batch.base_offset)
            records.append(on_damage(first, raw))
            next_offset = first + 1
            break
        next_offset = batch.next_offset
        while upcoming and upcoming[-1][1] < next_offset:
            aborting.add(upcoming.pop()[0])
        if batch.is_control_batch:
            # Compaction may have emptied the batch.
            if aborting and any(marker.key == _ABORT_MARKER for marker in batch):
                aborting.discard(batch.producer_id)
        elif not (aborting and batch.is_transactional and batch.producer_id in aborting):
            try:
                decoded = list(batch)
            except UnicodeDecodeError:
                decoded = _with_mended_headers(raw)
            records += decoded if batch.base_offset >= start else [r for r in decoded if r.offset >= start]
    return records, next_offset


def _whole_batches(data: bytes) -> Iterator[bytes]:
    """The broker cuts the last batch short at the fetch's size limit."""
    position, size = 0, len(data)
    while position + _FRAME.size <= size:
        end = position + _FRAME.size + _FRAME.unpack_from(data, position)[1]
        if end > size:
            return
        yield data[position:end]
        position = end


class _ForgivingBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _ForgivingBytes(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


def _with_mended_headers(raw: bytes) -> list[Record]:
    """Brokers store a header whose name is not UTF-8. aiokafka would fail on it, and on the rest of its batch."""
    batch = _DefaultRecordBatchPy(raw)
    batch._maybe_uncompress()
    batch._buffer = _ForgivingBytes(batch._buffer)
    return list(batch)


def as_dead_letter(offset: int, raw: bytes) -> Record:
    """A message that is no event, so that the engine publishes it with its place."""
    record: Record = DefaultRecord(offset, now_ms(), 0, None, b"This batch failed its checksum: " + raw, [])
    return record


def build_batch(pairs: Sequence[Pair], producer: tuple[int, int], sequence: int, time_ms: int) -> tuple[bytes, int]:
    """One transactional batch of the first pairs that fit (at least one), and their number."""
    builder = DefaultRecordBatchBuilder(2, 0, 1, *producer, sequence, MAX_BATCH_BYTES)
    append = builder.append
    count = 0
    for key, value in pairs:
        if append(count, time_ms, key, value, _NO_HEADERS) is None:
            break
        count += 1
    return bytes(builder.build()), count
