"""Works on one assignment of partitions: restore, then poll, step and commit until it ends."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from lendstream.engine.ports import FetchResult, Tally, TopicPartition
from lendstream.errors import UserError
from lendstream.streams.store import RocksStore
from lendstream.streams.topics import TopicLayout
from lendstream.streams.wire.cluster import Cluster
from lendstream.streams.wire.commit_audit import confirm_writes
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.wire.transactions import Records, Transactions
from lendstream.streams.worker.changelog import ChangelogReader
from lendstream.streams.worker.checkpoint import Checkpoint
from lendstream.streams.worker.faust_app import Assignment, WorkerApp
from lendstream.streams.worker.metrics import HostMetrics
from lendstream.streams.worker.replicas import Replica
from lendstream.streams.worker.sources import START_AFRESH, SourceReader, check_origin, starting_offsets
from lendstream.streams.worker.topology import Processor, Topology

logger = logging.getLogger(__name__)

LAST_COMMIT_TIMEOUT_S = 5.0
# One partition's cache is written at a time, which keeps both the pause and the next restore short.
FLUSH_EVERY_S = 5
# Live, a cache is written once it holds this many keys, which takes a few milliseconds.
LIVE_FLUSH_KEYS = 2000


@dataclass(frozen=True)
class WorkerContext:
    """What a worker keeps from one assignment to the next."""

    topology: Topology
    layout: TopicLayout
    app: WorkerApp
    cluster: Cluster
    transactions: Transactions
    metrics: HostMetrics
    skip_lost_input: bool


class AssignmentRunner:
    """Runs once. It ends by cancellation, which commits what is done, or by an error, which commits nothing more."""

    def __init__(self, context: WorkerContext, assignment: Assignment) -> None:
        self._context = context
        self._assignment = assignment
        self._changelog = context.layout.topics[context.topology.changelog]
        self._delete_retention_ms = self._changelog.delete_retention_ms
        self._replicas: dict[int, Replica] = {}
        self._has_more_to_do = False
        self._processor: Processor
        self._reader: SourceReader
        self._checkpoint: Checkpoint

    async def run(self) -> None:
        context, actives, standbys = self._context, self._assignment.actives, self._assignment.standbys
        if any(partition >= self._changelog.partition_count for partition in self._assignment.partitions):
            raise UserError(f"the topics were given more partitions, which moves applicants. {START_AFRESH}")
        await context.cluster.refresh_leaders()
        await context.transactions.reset()
        with self._open_replicas():
            await self._changelog_reader(actives).restore()
            if actives:
                await self._start_processor()
            context.metrics.show_assignment(actives, standbys)
            logger.info("Ready: active partitions %s; standbys %s", _listed(actives), _listed(standbys))
            duties = [self._maintain()]
            if actives:
                duties += [self._process(), self._confirm_inherited()]
            if standbys:
                duties.append(self._changelog_reader(standbys).follow())
            await _until_one_fails(duties)

    async def _process(self) -> None:
        context, reader, processor = self._context, self._reader, self._processor
        stores = [self._replicas[partition].store for partition in self._assignment.actives]
        context.app.step = self._step
        try:
            while True:
                batches = await reader.poll(processor.paused(), wait=not self._has_more_to_do)
                await processor.prepare(batches)
                await context.app.send_to_agent(batches)
                await self._checkpoint.commit_if_due(backlog=reader.only_backlog)
                context.metrics.note_fetch(reader.fetcher.trouble)
                if batches and not reader.only_backlog:
                    fullest = max(stores, key=RocksStore.unwritten_keys)
                    if fullest.unwritten_keys() > LIVE_FLUSH_KEYS:
                        fullest.flush()
        except asyncio.CancelledError:
            await self._commit_last()
            raise
        finally:
            self._checkpoint.abandon()

    async def _confirm_inherited(self) -> None:
        context = self._context
        await confirm_writes(context.cluster, context.transactions.inherited, skip_lost=context.skip_lost_input)
        # The end of any duty ends the others.
        await asyncio.Event().wait()

    def _step(self, batches: list[FetchResult]) -> None:
        """The agent calls this. It never yields, so no commit can hold a step's state without its outputs."""
        try:
            result = self._processor.step(batches, self._reader.fetcher.sent_ms)
            self._checkpoint.add(result)
        except Exception as error:
            self._checkpoint.mark_failed()
            if not isinstance(error, UserError):
                error.add_note(self._offsets_in_hand())
            raise
        self._has_more_to_do = result.unfinished

    def _note_commit(self, duration_s: float, outputs: Records, tallies: Sequence[Tally]) -> None:
        self._context.metrics.count_commit(duration_s, outputs)
        self._processor.note_commit(tallies)

    async def _commit_last(self) -> None:
        try:
            async with asyncio.timeout(LAST_COMMIT_TIMEOUT_S):
                await self._checkpoint.close()
        except Interrupted as interruption:
            self._context.metrics.note_interruption(interruption)
        except TimeoutError:
            self._context.metrics.note_interruption(Interrupted("Kafka did not answer in time"))

    def _offsets_in_hand(self) -> str:
        read = self._reader.fetcher.offsets
        ranges = [
            f"{source.topic}:{source.partition}:{first}-{read[source] - 1}"
            for source, first in self._checkpoint.positions.items()
            if first < read[source]
        ]
        return (
            f"Nothing of this step was committed. Offsets in hand: {' '.join(ranges) or 'none'}\n"
            "If a message is the cause, start the worker with --dead-letter TOPIC:PARTITION:OFFSET to set it aside."
        )

    @contextmanager
    def _open_replicas(self) -> Iterator[None]:
        databases, partitions = self._context.app.databases, self._assignment.partitions
        erasure_keys = self._context.topology.erasure_keys
        databases.keep_only(partitions)
        for partition in partitions:
            replica = Replica(databases.open(partition), len(partitions), erasure_keys)
            if replica.is_stale(self._delete_retention_ms):
                logger.warning("Partition %d may have missed deletions: restoring it afresh.", partition)
                databases.wipe(partition)
                replica = Replica(databases.open(partition), len(partitions), erasure_keys)
            self._replicas[partition] = replica
        try:
            yield
        finally:
            self._context.metrics.clear_assignment()
            for replica in self._replicas.values():
                replica.flush()

    def _by_changelog_partition(self, partitions: Set[int]) -> Mapping[TopicPartition, Replica]:
        topic = self._context.topology.changelog
        return {TopicPartition(topic, partition): self._replicas[partition] for partition in sorted(partitions)}

    def _changelog_reader(self, partitions: Set[int]) -> ChangelogReader:
        context, replicas = self._context, self._by_changelog_partition(partitions)
        return ChangelogReader(context.cluster, replicas, self._delete_retention_ms, context.metrics)

    async def _start_processor(self) -> None:
        context, topology, actives = self._context, self._context.topology, self._assignment.actives
        stores = {partition: self._replicas[partition].store for partition in sorted(actives)}
        for store in stores.values():
            check_origin(store, topology, context.layout)
        self._processor = topology.new_processor(stores)
        sources = topology.source_partitions(actives)
        await context.transactions.inherit(sources)
        aligned = topology.partitions_to_read is None
        offsets = await starting_offsets(context.cluster, sources, self._processor, context.skip_lost_input, aligned)
        self._reader = SourceReader(context.cluster, offsets, topology.read_last)
        replicas, membership = self._by_changelog_partition(actives), self._assignment.membership
        self._checkpoint = Checkpoint(context.transactions, membership, replicas, offsets, self._note_commit)

    async def _maintain(self) -> None:
        """Each second, updates the gauges and looks after the databases."""
        metrics, databases, replicas = self._context.metrics, self._context.app.databases, list(self._replicas.values())
        for second in count(1):
            metrics.show_state(self._replicas)
            if self._assignment.actives:
                metrics.show_lag(self._reader, self._checkpoint.positions, self._processor.report())
            else:
                metrics.note_fetch(None)
            databases.compact_erased(self._replicas)
            if second % FLUSH_EVERY_S == 0:
                databases.keep_only(self._assignment.partitions)
                if replicas:
                    replicas[second // FLUSH_EVERY_S % len(replicas)].flush()
            await asyncio.sleep(1)


async def _until_one_fails(duties: list[Coroutine[Any, Any, None]]) -> None:
    """Runs them at once. Not a TaskGroup, which before Python 3.13 leaves its caller marked as cancelled."""
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if failures := [error for task in tasks if not task.cancelled() and (error := task.exception())]:
            raise min(failures, key=lambda error: isinstance(error, Interrupted))


def _listed(partitions: Set[int]) -> str:
    return ", ".join(map(str, sorted(partitions))) or "none"
