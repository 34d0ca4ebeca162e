"""Runs a topology as one member of its consumer group, from one assignment to the next, until it is stopped."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import uvloop
from aiokafka.errors import BrokerResponseError, KafkaConnectionError

from lendstream._util.gc_tuning import collect_seldom
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.streams.topics import TopicLayout
from lendstream.streams.wire.cluster import Cluster
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.wire.transactions import Transactions
from lendstream.streams.worker.faust_app import Assignment, WorkerApp
from lendstream.streams.worker.folder import StateFolder
from lendstream.streams.worker.metrics import HostMetrics
from lendstream.streams.worker.runner import AssignmentRunner, WorkerContext
from lendstream.streams.worker.topology import Topology

logger = logging.getLogger(__name__)

RETRY_S = 0.5
LEAVE_TIMEOUT_S = 3.0


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    standbys: int = 1
    # Also the timeout of its transactions.
    session_timeout_ms: int = 10_000
    skip_lost_input: bool = False


def run_host(
    settings: KafkaSettings,
    topology: Topology,
    layout: TopicLayout,
    folder: StateFolder,
    metrics: HostMetrics,
    options: HostOptions,
) -> None:
    """Returns after SIGINT or SIGTERM. `layout` must describe the topology's sources and changelog."""

    async def run() -> None:
        group, timeout_ms = topology.group, options.session_timeout_ms
        app = WorkerApp(settings, topology, folder.path, options.standbys, timeout_ms)
        cluster = Cluster(settings, topology.topics)
        transactions = Transactions(
            cluster, folder.transactional_id(group), timeout_ms, group, topology.outputs, [topology.changelog]
        )
        context = WorkerContext(topology, layout, app, cluster, transactions, metrics, options.skip_lost_input)
        try:
            await Worker(context, folder).run()
        except (BrokerResponseError, KafkaConnectionError, Interrupted) as error:
            raise UserError(f"Kafka at {settings.broker} did not let the worker into {group}: {error}") from None

    metrics.expect_outputs(topology.outputs)
    collect_seldom()
    uvloop.run(run())


class Worker:
    """Starts an `AssignmentRunner` on each assignment, and a new one after each interruption."""

    def __init__(self, context: WorkerContext, folder: StateFolder) -> None:
        self._context = context
        self._folder = folder
        self._work: asyncio.Task[None] | None = None
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self) -> None:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, self._ended.set)
        self._context.app.follow_group(self._stop_work, self._start_work)
        membership = self._spawn(self._stay_in_group())
        await self._ended.wait()
        membership.cancel()
        await self._stop_work()
        await self._leave()
        if self._failure:
            raise self._failure
        logger.info("Stopped.")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._end_on_failure)
        return task

    def _end_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._failure = self._failure or task.exception()
            self._ended.set()

    async def _stay_in_group(self) -> None:
        context = self._context
        await context.cluster.connect()
        # We hold the folder's lock, so its last user is dead.
        if self._folder.last_member_id:
            await context.cluster.remove_member(context.topology.group, self._folder.last_member_id)
        await context.app.start()
        await context.app.watch()

    def _start_work(self, assignment: Assignment) -> None:
        self._context.metrics.rebalances.inc()
        if not self._ended.is_set():
            self._work = self._spawn(self._work_on(assignment))

    async def _stop_work(self) -> None:
        if work := self._work:
            if not work.cancelling():
                work.cancel()
            await asyncio.wait([work])

    async def _work_on(self, assignment: Assignment) -> None:
        self._folder.remember_member(assignment.membership.member_id)
        task = asyncio.current_task()
        # A runner may fail just as it is cancelled, and then raises its failure in place of the cancellation.
        while task and not task.cancelling():
            try:
                await AssignmentRunner(self._context, assignment).run()
            except Interrupted as interruption:
                self._context.metrics.note_interruption(interruption)
                await asyncio.sleep(RETRY_S)
        raise asyncio.CancelledError

    async def _leave(self) -> None:
        """Aborts any open transaction and leaves the group, so that nobody has to wait for a timeout."""
        context = self._context
        context.app.databases.keep_only(frozenset())
        try:
            if context.transactions.is_open:
                with suppress(Interrupted, TimeoutError):
                    await asyncio.wait_for(context.transactions.reset(), LEAVE_TIMEOUT_S)
        except UserError as error:
            self._failure = self._failure or error
        # Never skipped: Faust restarts an agent that is only cancelled, which would keep the process in its group.
        with suppress(TimeoutError):
            async with asyncio.timeout(LEAVE_TIMEOUT_S):
                await context.app.stop()
        await context.cluster.close()
