"""Brings replicas up to date from the changelog: once for active partitions, continually for standbys."""

import asyncio
import time
from collections.abc import Mapping
from typing import NoReturn, cast

from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.streams.store import Changes
from lendstream.streams.wire.cluster import LOG_END, LOG_START, Cluster
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.wire.fetch import Fetcher
from lendstream.streams.worker.metrics import HostMetrics
from lendstream.streams.worker.replicas import Replica
from lendstream.streams.worker.sources import START_AFRESH

RESTORE_BYTES = 8 << 20
# Small, since active partitions wait while a standby's fetch is applied.
STANDBY_BYTES = 512 << 10
STANDBY_REST_S = 0.1
# Longer than a dead worker's transaction usually takes to time out.
OPEN_TRANSACTION_WARNING_S = 30


class ChangelogReader:
    """`replicas` are by their partition of the changelog, which keeps tombstones for `delete_retention_ms`."""

    def __init__(
        self,
        cluster: Cluster,
        replicas: Mapping[TopicPartition, Replica],
        delete_retention_ms: int,
        metrics: HostMetrics,
    ) -> None:
        self._cluster = cluster
        self._replicas = replicas
        self._delete_retention_ms = delete_retention_ms
        self._metrics = metrics

    async def restore(self) -> None:
        """Reads to the log's true end, so that a former owner's open transaction is settled first."""
        ends = await self._checked_ends()
        fetcher = self._fetcher("restore", RESTORE_BYTES)
        warn_at = time.monotonic() + OPEN_TRANSACTION_WARNING_S
        while True:
            remaining = {log.partition: max(0, end - fetcher.offsets[log]) for log, end in ends.items()}
            self._metrics.show_restore(remaining)
            if not any(remaining.values()):
                return
            # Aborted records are no progress: a worker that can never commit would find some after each attempt.
            if await self._read(fetcher) or fetcher.trouble:
                self._metrics.note_fetch(fetcher.trouble)
                warn_at = time.monotonic() + OPEN_TRANSACTION_WARNING_S
            elif time.monotonic() > warn_at:
                waiting = ", ".join(str(partition) for partition, amount in remaining.items() if amount)
                self._metrics.note_fetch(Interrupted(f"a transaction stays open on changelog partitions {waiting}"))

    async def follow(self) -> NoReturn:
        await self._checked_ends()
        fetcher = self._fetcher("standby", STANDBY_BYTES)
        while True:
            await self._read(fetcher)
            unread = {log.partition: fetcher.unread(log) for log in self._replicas}
            self._metrics.show_standbys(unread)
            if not any(unread.values()):
                await asyncio.sleep(STANDBY_REST_S)

    def _fetcher(self, channel: str, max_bytes: int) -> Fetcher:
        offsets = {log: replica.next_offset for log, replica in self._replicas.items()}
        return Fetcher(self._cluster, channel, offsets, max_bytes, _refuse_damage)

    async def _checked_ends(self) -> dict[TopicPartition, int]:
        starts = await self._cluster.log_offsets(self._replicas, LOG_START)
        ends = await self._cluster.log_offsets(self._replicas, LOG_END)
        for log, replica in self._replicas.items():
            if not starts[log] <= replica.next_offset <= ends[log]:
                raise UserError(
                    f"{self._cluster.describe(log)} runs from offset {starts[log]} to {ends[log]}, but this worker "
                    f"must read on from {replica.next_offset}: Kafka has lost part of the state. {START_AFRESH}"
                )
        return ends

    async def _read(self, fetcher: Fetcher) -> int:
        """Applies one fetch, and returns the number of its records."""
        batches = await fetcher.fetch(wait=True)
        for log in fetcher.readable:
            replica = self._replicas[log]
            if replica.is_stale(self._delete_retention_ms):
                raise Interrupted(f"{self._cluster.describe(log)} fell behind by half of its delete.retention.ms")
            if batch := batches.get(log):
                replica.apply(cast(Changes, {record.key: record.value for record in batch.records}), batch.next_offset)
            if not fetcher.unread(log):
                replica.current_ms = fetcher.sent_ms
        count = sum(len(batch.records) for batch in batches.values())
        self._metrics.restored_records.inc(count)
        return count


def _refuse_damage(offset: int, _: bytes) -> NoReturn:
    raise UserError(
        f"a batch at offset {offset} of the changelog failed its checksum. Move the topic's leadership to brokers "
        "with a sound copy, then start the worker again."
    )
