"""Brings replicas up to date from the changelog: once for active partitions, continually for standbys."""

import asyncio
from collections.abc import Mapping
from typing import NoReturn, cast

from lendstream.config.kafka import CHANGELOG
from lendstream.errors import UserError
from lendstream.streams.store import Changes
from lendstream.streams.topics import TopicLayout
from lendstream.streams.worker.cluster import LOG_END, LOG_START, Cluster, Interrupted
from lendstream.streams.worker.fetcher import Fetcher
from lendstream.streams.worker.metrics import Metrics
from lendstream.streams.worker.origin import START_AFRESH
from lendstream.streams.worker.table import Replica
from lendstream.times import now_ms

RESTORE_BYTES = 16 << 20
# Small, since active partitions wait while a standby's fetch is applied.
STANDBY_BYTES = 1 << 20
STANDBY_REST_S = 0.1


def is_stale(replica: Replica, layout: TopicLayout) -> bool:
    """Whether compaction may have removed the record of a deletion that this copy has not seen."""
    return replica.next_offset > 0 and now_ms() - replica.current_ms > layout.delete_retention_ms // 2


class ChangelogReader:
    def __init__(
        self, cluster: Cluster, layout: TopicLayout, replicas: Mapping[int, Replica], metrics: Metrics
    ) -> None:
        self._cluster = cluster
        self._layout = layout
        self._replicas = {(CHANGELOG, partition): replica for partition, replica in replicas.items()}
        self._metrics = metrics

    async def restore(self) -> None:
        """Reads to the log's true end, so that a former owner's open transaction is settled first."""
        ends = await self._checked_ends()
        fetcher = self._fetcher("restore", RESTORE_BYTES)
        while True:
            remaining = {lane[1]: max(0, end - fetcher.offsets[lane]) for lane, end in ends.items()}
            self._metrics.show_restore(remaining)
            if not any(remaining.values()):
                return
            # Aborted records are no progress: a worker that can never commit would find some after each attempt.
            if await self._read(fetcher) or fetcher.trouble:
                self._metrics.note_fetch(fetcher.trouble)

    async def follow(self) -> NoReturn:
        await self._checked_ends()
        fetcher = self._fetcher("standby", STANDBY_BYTES)
        while True:
            await self._read(fetcher)
            unread = {lane[1]: fetcher.unread(lane) for lane in self._replicas}
            self._metrics.show_standbys(unread)
            if not any(unread.values()):
                await asyncio.sleep(STANDBY_REST_S)

    def _fetcher(self, channel: str, max_bytes: int) -> Fetcher:
        offsets = {lane: replica.next_offset for lane, replica in self._replicas.items()}
        return Fetcher(self._cluster, channel, offsets, max_bytes, self._refuse_damage)

    async def _checked_ends(self) -> dict[tuple[str, int], int]:
        starts = await self._cluster.log_offsets(self._replicas, LOG_START)
        ends = await self._cluster.log_offsets(self._replicas, LOG_END)
        for lane, replica in self._replicas.items():
            if not starts[lane] <= replica.next_offset <= ends[lane]:
                raise UserError(
                    f"{self._cluster.settings.changelog_topic} partition {lane[1]} runs from offset {starts[lane]} to "
                    f"{ends[lane]}, but this worker must read on from {replica.next_offset}: Kafka has lost part of "
                    f"the state. {START_AFRESH}"
                )
        return ends

    async def _read(self, fetcher: Fetcher) -> int:
        """Returns the number of records applied."""
        news = await fetcher.fetch(wait=True)
        for lane in fetcher.readable:
            replica = self._replicas[lane]
            if is_stale(replica, self._layout):
                raise Interrupted(f"partition {lane[1]} fell behind by half of the changelog's delete.retention.ms")
            if fetched := news.get(lane):
                replica.apply(cast(Changes, {r.key: r.value for r in fetched.records}), fetched.next_offset)
            if not fetcher.unread(lane):
                replica.current_ms = fetcher.sent_ms
        count = sum(len(fetched.records) for fetched in news.values())
        self._metrics.restored_records.inc(count)
        return count

    def _refuse_damage(self, offset: int, _: bytes) -> NoReturn:
        raise UserError(
            f"a batch at offset {offset} of {self._cluster.settings.changelog_topic} failed its checksum. Move the "
            "topic's leadership to brokers with a sound copy, then start the worker again."
        )
