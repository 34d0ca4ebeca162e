"""Writes records and group offsets in one Kafka transaction, which only a current group member can commit."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from aiokafka.client import CoordinationType
from aiokafka.errors import ConcurrentTransactions, GroupLoadInProgressError, NotCoordinatorForGroupError
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import (
    AddOffsetsToTxnRequest,
    AddPartitionsToTxnRequest,
    EndTxnRequest,
    InitProducerIdRequest,
)

from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.streams.wire.batches import Batch, KeyValue, build_batch
from lendstream.streams.wire.cluster import BACKOFFS_S, REQUEST_TIMEOUT_MS, Cluster, together
from lendstream.streams.wire.commit_audit import CommittedWrite, describe_loss, encode_writes, noted_writes
from lendstream.streams.wire.errors import Interrupted, check
from lendstream.streams.wire.fetch import fate_of
from lendstream.streams.wire.requests import NO_TAGS, ErrorRow, FencedOffsetCommit, Producer, ProduceRow, Versioned
from lendstream.times import now_ms

logger = logging.getLogger(__name__)

# Of batches in one request. With its framing, the request stays within the 8 MiB that managed services allow.
MAX_REQUEST_BYTES = 7 << 20
_ALL_REPLICAS = -1
# The broker is still writing the last transaction's markers, or has only just become the coordinator.
_BUSY = {ConcurrentTransactions.errno, GroupLoadInProgressError.errno}

Records = Mapping[TopicPartition, Sequence[KeyValue]]
_Queues = dict[TopicPartition, deque[Batch]]


class Membership(NamedTuple):
    """A worker's place in its group, as it was when the partitions were assigned."""

    generation: int
    member_id: str


class GroupOffsets(NamedTuple):
    """How far a member has read. Kafka refuses them, and so their transaction, once the group has moved on.

    The first of `offsets` carries the note of the producer's writes, so it should be the same in every commit.
    """

    offsets: Mapping[TopicPartition, int]
    membership: Membership


class _Write(NamedTuple):
    """What one committed transaction wrote to one partition."""

    producer_id: int
    offsets: range
    # None if they cannot safely be written again.
    records: Sequence[KeyValue] | None


class Transactions:
    """A transactional producer. It never retries a request that may have worked: after a failure, call `reset`.

    `group` is the consumer group whose offsets it commits. `outputs` are the topics on which a record may come late,
    so that one which Kafka loses can be published again. Topics are `compressed` only if no other program reads them.
    """

    def __init__(
        self,
        cluster: Cluster,
        transactional_id: str,
        timeout_ms: int,
        group: str = "",
        outputs: Collection[str] = (),
        compressed: Collection[str] = (),
    ) -> None:
        # Whether the last transaction's outcome has yet to be settled by `reset`.
        self.is_open = False
        # Earlier producers' writes whose fate is not yet known. Each commit notes them again, after its own.
        self.inherited: set[CommittedWrite] = set()
        self._cluster = cluster
        self._id = transactional_id
        self._timeout_ms = timeout_ms
        self._group = group
        self._outputs, self._compressed = outputs, compressed
        self._coordinator = self._group_coordinator = -1
        self._producer = Producer(-1, -1)
        self._sequences: dict[TopicPartition, int] = {}
        self._last_writes: dict[TopicPartition, _Write] = {}
        self._throttled_until = 0.0

    @property
    def is_throttled(self) -> bool:
        return time.monotonic() < self._throttled_until

    async def reset(self) -> None:
        """Fences every earlier producer with this id, and aborts the transaction that one left open."""
        for wait_s in BACKOFFS_S:
            self._coordinator = await self._cluster.coordinator(CoordinationType.TRANSACTION, self._id)
            response = await self._cluster.send(self._coordinator, InitProducerIdRequest(self._id, self._timeout_ms))
            # A new cluster names the coordinator a moment before that broker knows of its role.
            if response.error_code not in (*_BUSY, NotCoordinatorForGroupError.errno):
                break
            await asyncio.sleep(wait_s)
        check(f"start transactions as {self._id}", [response.error_code])
        if self._group:
            self._group_coordinator = await self._cluster.coordinator(CoordinationType.GROUP, self._group)
        self._producer = Producer(response.producer_id, response.producer_epoch)
        self._sequences = {}
        if self.is_open:
            await self._republish_discarded()
        self.is_open = False

    async def inherit(self, sources: Iterable[TopicPartition]) -> None:
        """Takes over what the last commits on these partitions noted, which this producer's first commit replaces."""
        known = {(*partition, write.producer_id) for partition, write in self._last_writes.items()}
        for write in await noted_writes(self._cluster, self._group, sources):
            if (write.topic, write.partition, write.producer_id) not in known:
                self.inherited.add(write)

    async def commit(self, records: Records, read: GroupOffsets | None = None) -> dict[TopicPartition, range]:
        """Returns the offsets written on each partition."""
        written = await self._write(records, with_offsets=read is not None)
        if read:
            # Only now that the records are in the log: a later owner then finds them, and waits for their fate.
            await self._send_offsets(read, self._writes_to_note(written))
        await self._end()
        self._remember(records, written)
        self.is_open = False
        return written

    async def _write(self, records: Records, *, with_offsets: bool) -> dict[TopicPartition, range]:
        if self.is_throttled:
            await asyncio.sleep(self._throttled_until - time.monotonic())
        self.is_open = True
        # The batches are built while the coordinator answers.
        steps: list[Awaitable[Any]] = [self._begin(records), self._build(records)]
        _, queues = await together(steps)
        return await self._send_records(queues, with_offsets)

    async def _begin(self, partitions: Iterable[TopicPartition]) -> None:
        if topics := self._cluster.by_topic({each: each.partition for each in partitions}):
            await self._coordinate(
                "begin a transaction",
                AddPartitionsToTxnRequest(self._id, *self._producer, topics),
                lambda response: self._error_codes(response.errors),
            )

    async def _build(self, records: Records) -> _Queues:
        queues: _Queues = {}
        time_ms = now_ms()
        for partition, unbuilt in records.items():
            queues[partition], compress = deque(), partition.topic in self._compressed
            while unbuilt:
                sequence = self._sequences.get(partition, 0)
                batch = build_batch(unbuilt, self._producer, sequence, time_ms, compress=compress)
                queues[partition].append(batch)
                self._sequences[partition] = (sequence + batch.record_count) % 2**31
                unbuilt = unbuilt[batch.record_count :]
        return queues

    async def _send_records(self, queues: _Queues, with_offsets: bool) -> dict[TopicPartition, range]:
        written: dict[TopicPartition, range] = {}
        requests = [
            self._produce(broker, {partition: queues[partition] for partition in led}, written)
            for broker, led in self._cluster.by_leader(queues).items()
        ]
        if with_offsets:
            # The coordinator is told of the offsets meanwhile, which saves a round trip.
            add_offsets = AddOffsetsToTxnRequest(self._id, *self._producer, self._group)
            requests.insert(0, self._coordinate("begin a transaction", add_offsets))
        await together(requests)
        return written

    async def _produce(self, broker: int, unsent: _Queues, written: dict[TopicPartition, range]) -> None:
        """Sends one broker's batches. A request takes one batch for each partition, so it is usually the only one."""
        connection = 0
        while batches := _take_request(unsent):
            rows = {each: (each.partition, batch.data) for each, batch in batches.items()}
            request = ProduceRequest(self._id, _ALL_REPLICAS, REQUEST_TIMEOUT_MS, self._cluster.by_topic(rows))
            response = await self._cluster.send(broker, request, f"records-{connection}")
            if response.throttle_time_ms > 0:
                # The broker now ignores this connection for that long, and the transaction would time out. So it
                # ends on another, and the quota's whole wait is served before the next one begins.
                connection += 1
                self._throttled_until = max(self._throttled_until, time.monotonic() + response.throttle_time_ms / 1000)
                self._cluster.note_throttle("write", response.throttle_time_ms)
            for partition, row in self._cluster.by_partition(response.topics, ProduceRow).items():
                if row.error_code:
                    check(f"write to {self._cluster.describe(partition)}", [row.error_code])
                start = written[partition].start if partition in written else row.first_offset
                written[partition] = range(start, row.first_offset + batches[partition].record_count)

    async def _send_offsets(self, read: GroupOffsets, writes: list[CommittedWrite]) -> None:
        metadata = {each: encode_writes(writes) for each in islice(read.offsets, 1)}
        rows = {
            each: (each.partition, offset, -1, metadata.get(each, ""), NO_TAGS) for each, offset in read.offsets.items()
        }
        topics = [(*topic, NO_TAGS) for topic in self._cluster.by_topic(rows)]
        request = FencedOffsetCommit(self._id, self._group, *self._producer, *read.membership, None, topics, NO_TAGS)
        response = await self._cluster.send(self._group_coordinator, Versioned(request))
        check("commit offsets", self._error_codes(response.topics))

    async def _end(self) -> None:
        await self._coordinate("commit", EndTxnRequest(self._id, *self._producer, True))

    async def _coordinate(
        self, action: str, request: object, codes_of: Callable[[Any], list[int]] = lambda answer: [answer.error_code]
    ) -> None:
        for wait_s in BACKOFFS_S:
            response = await self._cluster.send(self._coordinator, request)
            if _BUSY.isdisjoint(codes := codes_of(response)):
                check(action, codes)
                return
            await asyncio.sleep(wait_s)
        raise Interrupted(f"could not {action}: the coordinator stays busy")

    def _error_codes(self, topics: Iterable[Sequence[Any]]) -> list[int]:
        return [row.error_code for row in self._cluster.by_partition(topics, ErrorRow).values()]

    def _writes_to_note(self, written: Mapping[TopicPartition, range]) -> list[CommittedWrite]:
        """The latest on each partition, newest first."""
        earlier = [
            CommittedWrite(*partition, write.producer_id, write.offsets.start)
            for partition, write in reversed(self._last_writes.items())
            if partition not in written
        ]
        new = [CommittedWrite(*partition, self._producer.id, offsets.start) for partition, offsets in written.items()]
        return [*new, *earlier, *self.inherited]

    def _remember(self, records: Records, written: Mapping[TopicPartition, range]) -> None:
        for partition, offsets in written.items():
            kept = records[partition] if partition.topic in self._outputs else None
            self._last_writes.pop(partition, None)
            self._last_writes[partition] = _Write(self._producer.id, offsets, kept)

    async def _republish_discarded(self) -> None:
        """Checks that an abort took nothing with it that was committed before. `commit_audit` says how it can."""
        discarded: dict[TopicPartition, Sequence[KeyValue]] = {}
        for partition, write in self._last_writes.items():
            fate = await fate_of(self._cluster, partition, write.producer_id, write.offsets.start)
            if (aborted_from := fate.aborted_from) is None:
                continue
            if write.records is None or aborted_from < write.offsets.start:
                raise UserError(
                    f"{describe_loss(self._cluster, partition, aborted_from)} They cannot be written again safely, so "
                    "the state or the outputs are incomplete. Move to a Kafka version without that fault, and fill a "
                    "new --prefix with `lendstream replay --warm`."
                )
            discarded[partition] = write.records
        if discarded:
            # Remembered before the commit, so that if its answer is lost the next check tells its outcome.
            self._remember(discarded, await self._write(discarded, with_offsets=False))
            await self._end()
            places = ", ".join(map(self._cluster.describe, discarded))
            logger.error("Kafka discarded committed records on %s (KAFKA-20734). They are published again.", places)


def _take_request(unsent: _Queues) -> dict[TopicPartition, Batch]:
    """Removes and returns the first batch of as many partitions as fit in one request."""
    batches: dict[TopicPartition, Batch] = {}
    size = 0
    for partition, queue in unsent.items():
        if queue and (not batches or size + len(queue[0].data) <= MAX_REQUEST_BYTES):
            batches[partition] = queue.popleft()
            size += len(batches[partition].data)
    return batches
