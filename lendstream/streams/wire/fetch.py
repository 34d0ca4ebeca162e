"""Reads committed records through incremental fetch sessions (KIP-227), in which a quiet partition costs nothing."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from aiokafka.errors import OffsetOutOfRangeError
from aiokafka.protocol.fetch import FetchRequest_v10

from lendstream.engine.ports import FetchResult, Record, TopicPartition
from lendstream.errors import UserError
from lendstream.streams.wire.batches import OnDamage, read_committed
from lendstream.streams.wire.cluster import COMMAND_PATIENCE_S, LOG_END, LOG_START, Cluster, together
from lendstream.streams.wire.errors import Interrupted, check
from lendstream.streams.wire.requests import FetchRequestRow, FetchRow, Versioned
from lendstream.times import NEVER, now_ms

LONG_POLL_MS = 200
# A fetch ends when every broker has answered, so with several a quiet one must not keep the others waiting.
SHARED_POLL_MS = 15
RETRY_S = 0.2
# A broker that was silent for this long may have been replaced. Until it learns so, it answers that nothing is new.
STALLED_S = 2
_RANGE_BYTES = 4 << 20
_READ_COMMITTED = 1
_NO_SESSION_EPOCH = -1

Batches = dict[TopicPartition, FetchResult]


@dataclass
class _Session:
    id: int = 0
    epoch: int = 0
    # What the broker remembers of our requests.
    offsets: dict[TopicPartition, int] = field(default_factory=dict)


class Fetcher:
    """Reads on from `offsets`. `max_bytes` bounds one broker's answer, but a larger batch still comes whole."""

    def __init__(
        self, cluster: Cluster, channel: str, offsets: Mapping[TopicPartition, int], max_bytes: int, on_damage: OnDamage
    ) -> None:
        self.offsets = dict(offsets)
        self.max_bytes = max_bytes
        # Each partition's last stable offset and high-water mark, as the broker last gave them.
        self.stable_offsets: dict[TopicPartition, int] = {}
        self.end_offsets: dict[TopicPartition, int] = {}
        # The partitions for which those were still true at `sent_ms`, when the last fetch was sent.
        self.readable: set[TopicPartition] = set()
        self.sent_ms = 0
        # Why the last fetch could not read some partition.
        self.trouble: Interrupted | None = None
        self._cluster = cluster
        self._channel = channel
        self._on_damage = on_damage
        self._paused: set[TopicPartition] = set()
        self._by_leader = cluster.by_leader(offsets)
        self._sessions: dict[int, _Session] = {}
        self._stalled: set[int] = set()

    def unread(self, partition: TopicPartition) -> int:
        """How many offsets could be read now."""
        return max(0, self.stable_offsets.get(partition, 0) - self.offsets[partition])

    async def fetch(self, *, wait: bool, paused: Set[TopicPartition] = frozenset()) -> Batches:
        """A result for each partition that has changed, or has become unreadable. May `wait` one long poll for one."""
        if self.trouble:
            await asyncio.sleep(RETRY_S)
        if may_have_moved := self.trouble or self._stalled:
            with suppress(Interrupted):
                await self._cluster.refresh_leaders(self._stalled)
            self._stalled = set()
        if may_have_moved or paused != self._paused:
            self._by_leader = self._cluster.by_leader(self.offsets.keys() - paused)
            self._paused, self.trouble = set(paused), None
        if not wait or len(self._by_leader) == 1:
            return await self._fetch_once(LONG_POLL_MS if wait else 0)
        batches, deadline = await self._fetch_once(0), time.monotonic() + LONG_POLL_MS / 1000
        while not (batches or self.trouble) and time.monotonic() < deadline:
            batches = await self._fetch_once(SHARED_POLL_MS)
        return batches

    async def _fetch_once(self, wait_ms: int) -> Batches:
        by_leader, self.sent_ms = self._by_leader, now_ms()
        answers = await together([self._ask(broker, led, wait_ms) for broker, led in by_leader.items()])
        was_readable, self.readable = self.readable, set()
        batches: Batches = {}
        for (broker, led), rows in zip(by_leader.items(), answers, strict=True):
            if rows is not None:
                self.readable.update(led)
                batches |= self._decode(broker, rows)
        for partition in was_readable - self.readable:
            batches[partition] = FetchResult(*partition, (), self.offsets[partition], NEVER, NEVER)
        # A session that sat out this fetch would later keep silent about partitions that were just called unreadable.
        for broker in self._sessions.keys() - by_leader.keys():
            del self._sessions[broker]
        return batches

    async def _ask(self, broker: int, led: list[TopicPartition], wait_ms: int) -> dict[TopicPartition, FetchRow] | None:
        """The broker's rows, or None if it gave no answer."""
        wanted = {partition: self.offsets[partition] for partition in led}
        while True:
            session, asked_at = self._sessions.pop(broker, None) or _Session(), time.monotonic()
            try:
                response = await _send(self._cluster, broker, self._channel, session, wanted, wait_ms, self.max_bytes)
            except Interrupted as trouble:
                self.trouble = trouble
                return None
            finally:
                if time.monotonic() - asked_at > STALLED_S:
                    self._stalled.add(broker)
            # A broker with no room for a session answers with none.
            if response.session_id:
                self._sessions[broker] = _Session(response.session_id, session.epoch % (2**31 - 1) + 1, wanted)
            if not await _wait_if_throttled(self._cluster, response):
                return self._cluster.by_partition(response.topics, FetchRow)

    def _decode(self, broker: int, rows: dict[TopicPartition, FetchRow]) -> Batches:
        batches: Batches = {}
        for partition, row in rows.items():
            if row.error_code:
                self._mark_unreadable(broker, partition, row.error_code)
                continue
            records, next_offset = read_committed(
                row.data or b"", self.offsets[partition], row.aborted, self._on_damage
            )
            self.offsets[partition] = next_offset
            self.stable_offsets[partition], self.end_offsets[partition] = row.stable_offset, row.end_offset
            batches[partition] = FetchResult(*partition, records, next_offset, row.stable_offset, row.end_offset)
        return batches

    def _mark_unreadable(self, broker: int, partition: TopicPartition, code: int) -> None:
        self.readable.discard(partition)
        self._sessions.pop(broker, None)
        try:
            check(f"read {self._cluster.describe(partition)} at offset {self.offsets[partition]}", [code])
        except Interrupted as trouble:
            # The caller starts over, and the checks that precede reading tell what was lost.
            if code == OffsetOutOfRangeError.errno:
                raise
            self.trouble = trouble


async def read_range(
    cluster: Cluster, partition: TopicPartition, offsets: range | None = None
) -> AsyncIterator[Record]:
    """The committed records at these offsets, or else in the whole log. It waits for open transactions among them."""

    def refuse_damage(offset: int, _: bytes) -> NoReturn:
        raise UserError(f"a batch at offset {offset} of {cluster.describe(partition)} failed its checksum")

    start = (await cluster.log_offsets([partition], LOG_START))[partition]
    if offsets is None:
        offsets = range(start, (await cluster.log_offsets([partition], LOG_END))[partition])
    fetcher = Fetcher(cluster, "ranges", {partition: max(start, offsets.start)}, _RANGE_BYTES, refuse_damage)
    moved_at = time.monotonic()
    while (position := fetcher.offsets[partition]) < offsets.stop:
        batches = await fetcher.fetch(wait=True)
        if fetcher.trouble:
            raise fetcher.trouble
        for batch in batches.values():
            for record in batch.records:
                if record.offset < offsets.stop:
                    yield record
        if fetcher.offsets[partition] > position:
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > COMMAND_PATIENCE_S:
            raise Interrupted(f"a transaction stays open at offset {position} of {cluster.describe(partition)}")


class Fate(NamedTuple):
    """What became of a transaction on one partition."""

    is_settled: bool
    # Its first offset, if it was aborted.
    aborted_from: int | None = None


async def fate_of(cluster: Cluster, partition: TopicPartition, producer_id: int, offset: int) -> Fate:
    """The fate of the transaction in which that producer wrote that offset."""
    (broker,) = cluster.by_leader([partition])
    while True:
        response = await _send(cluster, broker, "ranges", _Session(epoch=_NO_SESSION_EPOCH), {partition: offset}, 0, 4)
        if not await _wait_if_throttled(cluster, response):
            break
    row = cluster.by_partition(response.topics, FetchRow)[partition]
    if row.error_code == OffsetOutOfRangeError.errno:
        return Fate(is_settled=True)
    check(f"read {cluster.describe(partition)}", [row.error_code])
    starts = (each.first_offset for each in row.aborted if each.producer_id == producer_id)
    return Fate(offset < row.stable_offset, next((start for start in starts if start <= offset), None))


async def _send(
    cluster: Cluster,
    broker: int,
    channel: str,
    session: _Session,
    wanted: Mapping[TopicPartition, int],
    wait_ms: int,
    max_bytes: int,
) -> Any:
    """Tells the broker only how `wanted` differs from what its session holds."""
    moved = {
        each: FetchRequestRow(each.partition, -1, offset, -1, max_bytes // 4)
        for each, offset in wanted.items()
        if session.offsets.get(each) != offset
    }
    forgotten = {each: each.partition for each in session.offsets.keys() - wanted.keys()}
    request = FetchRequest_v10(
        replica_id=-1,
        max_wait_time=wait_ms,
        min_bytes=1,
        max_bytes=max_bytes,
        isolation_level=_READ_COMMITTED,
        session_id=session.id,
        session_epoch=session.epoch,
        topics=cluster.by_topic(moved),
        forgotten_topics_data=cluster.by_topic(forgotten),
    )
    response = await cluster.send(broker, Versioned(request), channel)
    check("fetch", [response.error_code])
    return response


async def _wait_if_throttled(cluster: Cluster, response: Any) -> bool:
    """Over its quota, a client gets an empty answer with no error (KIP-219). That does not mean "nothing new"."""
    if response.topics or response.throttle_time_ms <= 0:
        return False
    cluster.note_throttle("read", response.throttle_time_ms)
    await asyncio.sleep(response.throttle_time_ms / 1000)
    return True
