"""Decodes and builds Kafka's record batches, with aiokafka's C codec."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from aiokafka.record.default_records import (
    DefaultRecord,
    DefaultRecordBatch,
    DefaultRecordBatchBuilder,
)

from lendstream.engine.ports import Record
from lendstream.streams.record_batches import whole_batches, with_mended_headers
from lendstream.streams.wire.requests import AbortedTransaction, Producer
from lendstream.times import now_ms

KeyValue = tuple[bytes | None, bytes | None]
# Given an offset and the bytes of its damaged batch, returns the record that stands in for it, or raises.
OnDamage = Callable[[int, bytes], Record]

MAX_BATCH_BYTES = 1_000_000
_SNAPPY = 2
_ABORT_MARKER = b"\0\0\0\0"
_NO_HEADERS: list[tuple[str, bytes]] = []
_timestamp = attrgetter("timestamp")


class Batch(NamedTuple):
    data: bytes
    record_count: int


def read_committed(
    data: bytes, start: int, aborted: Sequence[AbortedTransaction], on_damage: OnDamage
) -> tuple[list[Record], int]:
    """The committed records from offset `start` on, and the offset to read next.

    `aborted` is the broker's list of the aborted transactions in `data`.
    """
    records: list[Record] = []
    upcoming = sorted(aborted, key=lambda transaction: -transaction.first_offset)
    aborting: set[int] = set()
    next_offset = start
    for raw in whole_batches(data):
        batch = DefaultRecordBatch(raw)
        if not batch.validate_crc():
            # The batch's count cannot be trusted, so only the offset that is known to be inside it is given up.
            first = max(next_offset, batch.base_offset)
            records.append(on_damage(first, raw))
            next_offset = first + 1
            break
        next_offset = batch.next_offset
        while upcoming and upcoming[-1].first_offset < next_offset:
            aborting.add(upcoming.pop().producer_id)
        if batch.is_control_batch:
            # Compaction may have emptied the batch.
            if aborting and any(marker.key == _ABORT_MARKER for marker in batch):
                aborting.discard(batch.producer_id)
        elif not (aborting and batch.is_transactional and batch.producer_id in aborting):
            try:
                decoded = list(batch)
            except UnicodeDecodeError:
                decoded = with_mended_headers(raw)
            records += decoded if batch.base_offset >= start else [r for r in decoded if r.offset >= start]
    if records and min(map(_timestamp, records)) < 0:
        records = list(map(_with_timestamp, records))
    return records, next_offset


def _with_timestamp(record: Record) -> Record:
    """A producer may leave the timestamp out. Such a record counts as arriving when it is read."""
    if record.timestamp < 0:
        record = DefaultRecord(record.offset, now_ms(), 0, record.key, record.value, list(record.headers))
    return record


def as_dead_letter(offset: int, raw: bytes) -> Record:
    """Stands in for a damaged batch. It is no valid event, so the engine makes it a dead letter with its offset."""
    record: Record = DefaultRecord(offset, now_ms(), 0, None, b"This batch failed its checksum: " + raw, [])
    return record


def build_batch(
    records: Sequence[KeyValue], producer: Producer, sequence: int, time_ms: int, *, compress: bool = False
) -> Batch:
    """One transactional batch of the first records that fit, and of at least one."""
    builder = DefaultRecordBatchBuilder(2, _SNAPPY if compress else 0, 1, *producer, sequence, MAX_BATCH_BYTES)
    append = builder.append
    count = 0
    for key, value in records:
        if append(count, time_ms, key, value, _NO_HEADERS) is None:
            break
        count += 1
    return Batch(bytes(builder.build()), count)
