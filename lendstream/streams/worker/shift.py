"""One stretch of work on an assignment, from its restore to a rebalance, a stop or an interruption."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from lendstream._util.progress import notice
from lendstream.engine.engine import Engine
from lendstream.engine.ports import FetchResult
from lendstream.errors import UserError
from lendstream.store import Store
from lendstream.streams.store import RocksStore
from lendstream.streams.topics import TopicLayout
from lendstream.streams.worker.changelog import ChangelogReader, is_stale
from lendstream.streams.worker.cluster import Cluster, Interrupted
from lendstream.streams.worker.faust_app import Assignment, WorkerApp
from lendstream.streams.worker.ledger import Ledger
from lendstream.streams.worker.metrics import Metrics
from lendstream.streams.worker.origin import START_AFRESH, check_origin
from lendstream.streams.worker.pacing import Pacer
from lendstream.streams.worker.sources import SourceReader, starting_offsets
from lendstream.streams.worker.table import Replica
from lendstream.streams.worker.transactions import Transactions

LAST_COMMIT_TIMEOUT_S = 5.0
# One partition's cache is written at a time, which keeps both the pause and the next restore short.
FLUSH_EVERY_S = 5
# Live, a cache is written once it holds this many keys, which takes a few milliseconds.
LIVE_FLUSH_KEYS = 2000


@dataclass(frozen=True)
class Workplace:
    """What outlives a shift."""

    app: WorkerApp
    cluster: Cluster
    layout: TopicLayout
    transactions: Transactions
    metrics: Metrics
    new_engine: Callable[[dict[int, Store]], Engine]
    skip_lost_input: bool


class Shift:
    def __init__(self, place: Workplace, assignment: Assignment) -> None:
        self._place = place
        self._assignment = assignment
        self._replicas: dict[int, Replica] = {}
        self._engine: Engine
        self._reader: SourceReader
        self._ledger: Ledger

    async def run(self) -> None:
        """Ends only by cancellation, which commits what is done, or by an error, which commits nothing more."""
        place, assignment = self._place, self._assignment
        if any(partition >= place.layout.partition_count for partition in assignment.partitions):
            raise UserError(f"the topics were given more partitions, which moves applicants. {START_AFRESH}")
        await place.cluster.refresh_leaders()
        await place.transactions.reset()
        with self._open_replicas():
            await self._changelog(assignment.actives).restore()
            if assignment.actives:
                await self._start_engine()
            place.metrics.show_assignment(assignment.actives, assignment.standbys)
            notice(f"Ready: active partitions {_listed(assignment.actives)}; standbys {_listed(assignment.standbys)}")
            duties = [self._keep_house()]
            if assignment.actives:
                duties.append(self._process())
            if assignment.standbys:
                duties.append(self._changelog(assignment.standbys).follow())
            await _until_one_fails(duties)

    @contextmanager
    def _open_replicas(self) -> Iterator[None]:
        databases, partitions = self._place.app.databases, self._assignment.partitions
        databases.keep_only(partitions)
        for partition in partitions:
            replica = Replica(databases.open(partition), len(partitions))
            if is_stale(replica, self._place.layout):
                notice(f"Partition {partition} may have missed deletions: restoring it afresh.")
                databases.wipe(partition)
                replica = Replica(databases.open(partition), len(partitions))
            self._replicas[partition] = replica
        try:
            yield
        finally:
            self._place.metrics.clear_assignment()
            for replica in self._replicas.values():
                replica.flush()

    def _replicas_of(self, partitions: frozenset[int]) -> dict[int, Replica]:
        return {partition: self._replicas[partition] for partition in sorted(partitions)}

    def _changelog(self, partitions: frozenset[int]) -> ChangelogReader:
        place = self._place
        return ChangelogReader(place.cluster, place.layout, self._replicas_of(partitions), place.metrics)

    async def _start_engine(self) -> None:
        place, replicas = self._place, self._replicas_of(self._assignment.actives)
        for replica in replicas.values():
            check_origin(replica.store, place.cluster.settings, place.layout)
        self._engine = place.new_engine({partition: replica.store for partition, replica in replicas.items()})
        offsets, lost = await starting_offsets(place.cluster, replicas, self._engine.positions(), place.skip_lost_input)
        for (topic, partition), gap in lost.items():
            notice(f"Skipping {topic}:{partition}:{gap[0]}-{gap[-1]}, which retention deleted unread.")
            self._engine.note_gap(partition)
        self._reader = SourceReader(place.cluster, offsets)
        self._ledger = Ledger(place.transactions, self._assignment.membership, replicas, offsets, place.metrics)

    async def _process(self) -> None:
        reader, ledger, pacer = self._reader, self._ledger, Pacer()
        stores = [replica.store for replica in self._replicas_of(self._assignment.actives).values()]
        try:
            while True:
                news = await reader.poll(self._engine.paused)
                polled_at = time.monotonic()
                await self._place.app.hand_to_agent(self._assignment, news, self._step)
                await ledger.commit(overlap=reader.backlog)
                self._place.metrics.note_fetch(reader.fetcher.trouble)
                if news and not reader.backlog:
                    if (fullest := max(stores, key=RocksStore.unwritten_keys)).unwritten_keys() > LIVE_FLUSH_KEYS:
                        fullest.flush()
                    if (rest_s := pacer.rest_s(polled_at, sum(len(fetched.records) for fetched in news))) > 0:
                        await asyncio.sleep(rest_s)
        except asyncio.CancelledError:
            await self._commit_last()
            raise
        finally:
            ledger.abandon()

    async def _commit_last(self) -> None:
        try:
            async with asyncio.timeout(LAST_COMMIT_TIMEOUT_S):
                await self._ledger.close()
        except Interrupted as interruption:
            self._place.metrics.note_interruption(interruption)
        except TimeoutError:
            self._place.metrics.note_interruption(Interrupted("Kafka did not answer in time"))

    def _step(self, news: list[FetchResult]) -> None:
        try:
            self._ledger.record(self._engine.step(news, self._reader.fetcher.sent_ms))
        except Exception as error:
            self._ledger.spoil()
            if not isinstance(error, UserError | Interrupted):
                error.add_note(self._offsets_in_hand())
            raise

    def _offsets_in_hand(self) -> str:
        read = self._reader.fetcher.offsets
        ranges = [
            f"{t}:{p}:{first}-{read[t, p] - 1}"
            for (t, p), first in self._ledger.positions.items()
            if first < read[t, p]
        ]
        return (
            f"Nothing of this step was committed. Offsets in hand: {' '.join(ranges) or 'none'}\n"
            "If a message is the cause, start the worker with --dead-letter TOPIC:PARTITION:OFFSET to set it aside."
        )

    async def _keep_house(self) -> None:
        place, replicas = self._place, list(self._replicas.values())
        for second in count(1):
            place.metrics.show_state(self._replicas)
            if self._assignment.actives:
                place.metrics.show_progress(self._engine.status(), self._reader, self._ledger.positions)
            else:
                place.metrics.note_fetch(None)
            if second % FLUSH_EVERY_S == 0:
                place.app.databases.keep_only(self._assignment.partitions)
                if replicas:
                    replicas[second // FLUSH_EVERY_S % len(replicas)].flush()
            await asyncio.sleep(1)


async def _until_one_fails(duties: list[Coroutine[Any, Any, None]]) -> None:
    """Not a TaskGroup, which before Python 3.13 leaves its caller marked as cancelled."""
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if failures := [error for task in tasks if not task.cancelled() and (error := task.exception())]:
            raise min(failures, key=lambda error: isinstance(error, Interrupted))


def _listed(partitions: frozenset[int]) -> str:
    return ", ".join(map(str, sorted(partitions))) or "none"
