"""Starts a worker, runs one shift after another, and stops it."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from aiokafka.errors import BrokerResponseError, KafkaConnectionError

from lendstream._util.gc_tuning import collect_seldom
from lendstream._util.progress import notice
from lendstream.config import load_config
from lendstream.config.kafka import KafkaSettings
from lendstream.engine.engine import Engine
from lendstream.errors import UserError
from lendstream.features.online.window_store import WindowStore
from lendstream.models.bundle import Bundle
from lendstream.store import Store
from lendstream.streams.bundles import UnreachableError, load_published
from lendstream.streams.topics import TopicLayout, check_topics
from lendstream.streams.worker.cluster import Cluster, Interrupted
from lendstream.streams.worker.endpoints import serving
from lendstream.streams.worker.faust_app import Assignment, WorkerApp
from lendstream.streams.worker.folder import StateFolder, locked
from lendstream.streams.worker.metrics import Metrics
from lendstream.streams.worker.options import WorkerOptions
from lendstream.streams.worker.shift import Shift, Workplace
from lendstream.streams.worker.transactions import Transactions

RETRY_S = 0.5
LEAVE_TIMEOUT_S = 3.0


def run_worker(settings: KafkaSettings, options: WorkerOptions) -> None:
    """Returns after SIGINT or SIGTERM."""
    # The worker reports Kafka's troubles itself, once each.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    logging.getLogger("faust").setLevel(logging.CRITICAL)
    logging.getLogger("mode").setLevel(logging.CRITICAL)
    config, bundle = load_config(options.config), Bundle.load(options.bundle)
    layout = check_topics(settings)
    new_engine = partial(
        Engine,
        bundle,
        config,
        partition_count=layout.partition_count,
        set_aside=options.set_aside,
        accept_incomplete=options.accept_incomplete,
        load_bundle=partial(_load_promoted, settings, options.data_dir / "bundles"),
    )
    # Loads the compiled kernels now, so that the group does not wait for it.
    WindowStore(bundle.features, "applicant_id")
    metrics = Metrics(config.policy.version)
    with ExitStack() as stack:
        folder = StateFolder(stack.enter_context(locked(options.data_dir)), settings, layout)
        if options.port is not None:
            stack.enter_context(serving(metrics, options.host, options.port))
        collect_seldom()
        uvloop.run(_serve(settings, options, layout, folder, metrics, new_engine))


def _load_promoted(settings: KafkaSettings, shelf: Path, version: str) -> Bundle:
    try:
        return load_published(settings, shelf, version)
    except UnreachableError as error:
        # Refusing the promotion here would let partitions decide differently.
        raise Interrupted(f"could not fetch bundle {version}: {error}") from error


async def _serve(
    settings: KafkaSettings,
    options: WorkerOptions,
    layout: TopicLayout,
    folder: StateFolder,
    metrics: Metrics,
    new_engine: Callable[[dict[int, Store]], Engine],
) -> None:
    app = WorkerApp(settings, folder.path, options.standbys, options.session_timeout_ms)
    cluster = Cluster(settings)
    transactions = Transactions(cluster, folder.transactional_id, options.session_timeout_ms)
    place = Workplace(app, cluster, layout, transactions, metrics, new_engine, options.skip_lost_input)
    try:
        await Worker(place, folder).run()
    except (BrokerResponseError, KafkaConnectionError) as error:
        raise UserError(f"Kafka at {settings.broker} did not let the worker into {settings.group}: {error}") from None


class Worker:
    def __init__(self, place: Workplace, folder: StateFolder) -> None:
        self._place = place
        self._folder = folder
        self._shifts: asyncio.Task[None] | None = None
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self) -> None:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, self._ended.set)
        self._place.app.follow_group(self._stop_shifts, self._start_shifts)
        membership = self._spawn(self._stay_in_group())
        await self._ended.wait()
        membership.cancel()
        await self._stop_shifts()
        await self._leave()
        if self._failure:
            raise self._failure

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._end_on_failure)
        return task

    def _end_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._failure = self._failure or task.exception()
            self._ended.set()

    async def _stay_in_group(self) -> None:
        await self._place.cluster.connect()
        # We hold the folder's lock, so its last user is dead.
        if self._folder.last_member_id:
            await self._place.cluster.dismiss(self._folder.last_member_id)
        await self._place.app.start()
        await self._place.app.watch()

    def _start_shifts(self, assignment: Assignment) -> None:
        self._place.metrics.rebalances.inc()
        if not self._ended.is_set():
            self._folder.remember_member(assignment.membership.member_id)
            self._shifts = self._spawn(self._work(assignment))

    async def _stop_shifts(self) -> None:
        if shifts := self._shifts:
            if not shifts.cancelling():
                shifts.cancel()
            await asyncio.wait([shifts])

    async def _work(self, assignment: Assignment) -> None:
        task = asyncio.current_task()
        # A shift may fail just as it is cancelled, and then raises its failure in place of the cancellation.
        while task and not task.cancelling():
            try:
                await Shift(self._place, assignment).run()
            except Interrupted as interruption:
                self._place.metrics.note_interruption(interruption)
                await asyncio.sleep(RETRY_S)
        raise asyncio.CancelledError

    async def _leave(self) -> None:
        """Readers and the other workers then need not wait for a timeout."""
        place = self._place
        place.app.databases.keep_only(frozenset())
        with suppress(Interrupted, TimeoutError):
            async with asyncio.timeout(LEAVE_TIMEOUT_S):
                if place.transactions.is_open:
                    await place.transactions.reset()
                await place.app.stop()
        await place.cluster.close()
        if not self._failure:
            notice("Stopped.")
