"""Reads many lanes through incremental fetch sessions, so that a quiet lane costs nothing (KIP-227)."""

import asyncio
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiokafka.errors import OffsetOutOfRangeError
from aiokafka.protocol.fetch import FetchRequest_v10

from lendstream.engine.ports import FetchResult, TopicPartition
from lendstream.streams.worker.batches import OnDamage, read_committed
from lendstream.streams.worker.cluster import Cluster, Interrupted, check, together
from lendstream.streams.worker.requests import Versioned
from lendstream.times import NEVER, now_ms

LONG_POLL_MS = 200
# A fetch ends when every broker has answered, so with several a quiet one must not keep the others waiting.
SHARED_POLL_MS = 15
RETRY_S = 0.2
_READ_COMMITTED = 1


@dataclass
class _Session:
    id: int = 0
    epoch: int = 0
    # What the broker remembers of our requests.
    offsets: dict[TopicPartition, int] = field(default_factory=dict)


class Fetcher:
    def __init__(
        self, cluster: Cluster, channel: str, offsets: dict[TopicPartition, int], max_bytes: int, on_damage: OnDamage
    ) -> None:
        """`max_bytes` bounds one broker's answer, but a larger batch still comes whole."""
        self.offsets = dict(offsets)
        # The last stable offset of each lane, when last heard of.
        self.stable_offsets: dict[TopicPartition, int] = {}
        # The lanes that the last fetch vouches for, as of the time it was sent.
        self.readable: set[TopicPartition] = set()
        self.sent_ms = 0
        self.trouble: Interrupted | None = None
        self._cluster = cluster
        self._channel = channel
        self._max_bytes = max_bytes
        self._on_damage = on_damage
        self._paused: set[TopicPartition] = set()
        self._groups = cluster.by_leader(offsets)
        self._sessions: dict[int, _Session] = {}

    def unread(self, lane: TopicPartition) -> int:
        return max(0, self.stable_offsets.get(lane, 0) - self.offsets[lane])

    async def fetch(
        self, *, wait: bool, paused: Set[TopicPartition] = frozenset()
    ) -> dict[TopicPartition, FetchResult]:
        """News of the lanes that have any, which includes becoming unreadable. May `wait` one long poll for some."""
        if self.trouble:
            await asyncio.sleep(RETRY_S)
            with suppress(Interrupted):
                await self._cluster.refresh_leaders()
        if self.trouble or paused != self._paused:
            self._groups = self._cluster.by_leader(self.offsets.keys() - paused)
            self._paused, self.trouble = set(paused), None
        if not wait or len(self._groups) == 1:
            return await self._fetch_once(LONG_POLL_MS if wait else 0)
        news, deadline = await self._fetch_once(0), time.monotonic() + LONG_POLL_MS / 1000
        while not (news or self.trouble) and time.monotonic() < deadline:
            news = await self._fetch_once(SHARED_POLL_MS)
        return news

    async def _fetch_once(self, wait_ms: int) -> dict[TopicPartition, FetchResult]:
        groups, self.sent_ms = self._groups, now_ms()
        answers = await together([self._ask(broker, lanes, wait_ms) for broker, lanes in groups.items()])
        was_readable, self.readable = self.readable, set()
        news: dict[TopicPartition, FetchResult] = {}
        for (broker, lanes), rows in zip(groups.items(), answers, strict=True):
            if rows is not None:
                self.readable.update(lanes)
                self._read(broker, rows, news)
        for lane in was_readable - self.readable:
            news[lane] = FetchResult(*lane, (), self.offsets[lane], NEVER, NEVER)
        # A session that sat out this fetch would later keep silent about lanes that were just called unreadable.
        for broker in self._sessions.keys() - groups.keys():
            del self._sessions[broker]
        return news

    async def _ask(self, broker: int, lanes: list[TopicPartition], wait_ms: int) -> dict[TopicPartition, Any] | None:
        session = self._sessions.pop(broker, None) or _Session()
        wanted = {lane: self.offsets[lane] for lane in lanes}
        lane_bytes = self._max_bytes // 4
        moved = {
            lane: (lane[1], -1, offset, -1, lane_bytes)
            for lane, offset in wanted.items()
            if session.offsets.get(lane) != offset
        }
        forgotten = {lane: lane[1] for lane in session.offsets.keys() - wanted.keys()}
        request = FetchRequest_v10(
            *(-1, wait_ms, 1, self._max_bytes, _READ_COMMITTED, session.id, session.epoch),
            self._cluster.by_topic(moved),
            self._cluster.by_topic(forgotten),
        )
        try:
            response = await self._cluster.send(broker, Versioned(request), self._channel)
            check("fetch", [response.error_code])
        except Interrupted as trouble:
            self.trouble = trouble
            return None
        # A broker with no room for a session answers with none.
        if response.session_id:
            self._sessions[broker] = _Session(response.session_id, session.epoch % (2**31 - 1) + 1, wanted)
        return self._cluster.by_lane(response.topics)

    def _read(self, broker: int, rows: dict[TopicPartition, Any], news: dict[TopicPartition, FetchResult]) -> None:
        for lane, (_, code, end_offset, stable_offset, _, aborted, data) in rows.items():
            if code:
                self._give_up(broker, lane, code)
                continue
            records, next_offset = read_committed(data or b"", self.offsets[lane], aborted or (), self._on_damage)
            self.offsets[lane] = next_offset
            self.stable_offsets[lane] = stable_offset
            news[lane] = FetchResult(*lane, records, next_offset, stable_offset, end_offset)

    def _give_up(self, broker: int, lane: TopicPartition, code: int) -> None:
        self.readable.discard(lane)
        self._sessions.pop(broker, None)
        try:
            check(f"read {lane[0]} partition {lane[1]} at offset {self.offsets[lane]}", [code])
        except Interrupted as trouble:
            # The checks that precede reading tell what was lost.
            if code == OffsetOutOfRangeError.errno:
                raise
            self.trouble = trouble
