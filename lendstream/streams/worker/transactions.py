"""Writes records and group offsets in one Kafka transaction, which only a current group member can commit.

Nothing is sent twice. After any failure the caller calls `reset`, and learns the outcome from the changelog.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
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
from lendstream.streams.worker.batches import Pair, build_batch
from lendstream.streams.worker.cluster import PATIENT_WAITS_S, REQUEST_TIMEOUT_MS, Cluster, Interrupted, check, together
from lendstream.streams.worker.requests import NO_TAGS, FencedOffsetCommit, Versioned
from lendstream.times import now_ms

MAX_REQUEST_BYTES = 8 << 20
_ALL_REPLICAS = -1
# The broker is still writing the last transaction's markers, or has only just become the coordinator.
_BUSY = {ConcurrentTransactions.errno, GroupLoadInProgressError.errno}

# Each lane's record batches in order, with their numbers of records.
Batches = dict[TopicPartition, deque[tuple[bytes, int]]]


class Membership(NamedTuple):
    """As it was when the partitions were assigned."""

    generation: int
    member_id: str


class Transactions:
    def __init__(self, cluster: Cluster, transactional_id: str, timeout_ms: int) -> None:
        self.is_open = False
        self._cluster = cluster
        self._group = cluster.settings.group
        self._id = transactional_id
        self._timeout_ms = timeout_ms
        self._coordinator = self._group_coordinator = -1
        # The producer's id and epoch.
        self._producer = (-1, -1)
        self._sequences: dict[TopicPartition, int] = {}

    async def reset(self) -> None:
        """Aborts whatever this worker, or the last one on its folder, left open."""
        for wait_s in PATIENT_WAITS_S:
            self._coordinator = await self._cluster.coordinator(CoordinationType.TRANSACTION, self._id)
            response = await self._cluster.send(self._coordinator, InitProducerIdRequest(self._id, self._timeout_ms))
            # A new cluster names the coordinator a moment before that broker knows of its role.
            if response.error_code not in (*_BUSY, NotCoordinatorForGroupError.errno):
                break
            await asyncio.sleep(wait_s)
        check("start transactions", [response.error_code])
        self._group_coordinator = await self._cluster.coordinator(CoordinationType.GROUP, self._group)
        self._producer = response.producer_id, response.producer_epoch
        self._sequences = {}
        self.is_open = False

    async def commit(
        self,
        records: Mapping[TopicPartition, Sequence[Pair]],
        offsets: Mapping[TopicPartition, int],
        membership: Membership,
    ) -> dict[TopicPartition, int]:
        """Returns the offset after the last record written to each lane."""
        self.is_open = True
        # The batches are built while the coordinator answers.
        steps: list[Awaitable[Any]] = [self._begin(records), self._build(records)]
        _, batches = await together(steps)
        ends = await self._send_records(batches)
        # Only now that the records are in the log: a later owner then finds them, and waits for their fate.
        await self._send_offsets(offsets, membership)
        await self._end()
        self.is_open = False
        return ends

    async def _begin(self, lanes: Iterable[TopicPartition]) -> None:
        if topics := self._cluster.by_topic({lane: lane[1] for lane in lanes}):
            await self._coordinate(
                "begin a transaction",
                AddPartitionsToTxnRequest(self._id, *self._producer, topics),
                lambda response: [code for _, rows in response.errors for _, code in rows],
            )

    async def _build(self, records: Mapping[TopicPartition, Sequence[Pair]]) -> Batches:
        batches: Batches = {}
        time_ms = now_ms()
        for lane, pairs in records.items():
            batches[lane] = deque()
            while pairs:
                sequence = self._sequences.get(lane, 0)
                batch, count = build_batch(pairs, self._producer, sequence, time_ms)
                batches[lane].append((batch, count))
                self._sequences[lane], pairs = (sequence + count) % 2**31, pairs[count:]
        return batches

    async def _send_records(self, batches: Batches) -> dict[TopicPartition, int]:
        ends: dict[TopicPartition, int] = {}
        writes = [
            self._produce(broker, {lane: batches[lane] for lane in lanes}, ends)
            for broker, lanes in self._cluster.by_leader(batches).items()
        ]
        # The coordinator is told of the offsets meanwhile, which saves a round trip.
        add_offsets = AddOffsetsToTxnRequest(self._id, *self._producer, self._group)
        await together([self._coordinate("begin a transaction", add_offsets), *writes])
        return ends

    async def _produce(self, broker: int, unsent: Batches, ends: dict[TopicPartition, int]) -> None:
        """A request takes one batch for each lane, so it is usually the only one."""
        while unsent := {lane: queue for lane, queue in unsent.items() if queue}:
            rows, counts, size = {}, {}, 0
            for lane, queue in unsent.items():
                batch, counts[lane] = queue.popleft()
                rows[lane] = lane[1], batch
                if (size := size + len(batch)) > MAX_REQUEST_BYTES:
                    break
            request = ProduceRequest(self._id, _ALL_REPLICAS, REQUEST_TIMEOUT_MS, self._cluster.by_topic(rows))
            answers = self._cluster.by_lane((await self._cluster.send(broker, request, "records")).topics)
            for lane, count in counts.items():
                _, code, first_offset, *_ = answers[lane]
                if code:
                    check(f"write to {lane[0]} partition {lane[1]}", [code])
                ends[lane] = first_offset + count

    async def _send_offsets(self, offsets: Mapping[TopicPartition, int], membership: Membership) -> None:
        rows = {lane: (lane[1], offset, -1, "", NO_TAGS) for lane, offset in offsets.items()}
        topics = [(*topic, NO_TAGS) for topic in self._cluster.by_topic(rows)]
        request = FencedOffsetCommit(self._id, self._group, *self._producer, *membership, None, topics, NO_TAGS)
        response = await self._cluster.send(self._group_coordinator, Versioned(request))
        check("commit offsets", (row[1] for row in self._cluster.by_lane(response.topics).values()))

    async def _end(self) -> None:
        await self._coordinate("commit", EndTxnRequest(self._id, *self._producer, True))

    async def _coordinate(
        self, action: str, request: object, codes_of: Callable[[Any], list[int]] = lambda answer: [answer.error_code]
    ) -> None:
        for wait_s in PATIENT_WAITS_S:
            response = await self._cluster.send(self._coordinator, request)
            if _BUSY.isdisjoint(codes := codes_of(response)):
                check(action, codes)
                return
            await asyncio.sleep(wait_s)
        raise Interrupted(f"could not {action}: the coordinator stays busy")
