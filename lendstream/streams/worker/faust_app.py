"""The Faust app: its agent, table, group membership and assignor.

Faust's per-message path, commit and recovery cannot give exactly-once results, so they are switched off here, and
one Faust event carries a whole poll. With `table.py`, this module holds every use of Faust's private parts.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import aiokafka
import faust
from faust.app import BootStrategy
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, Message, StreamT
from mode.threads import WorkerThread

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.ports import FetchResult
from lendstream.errors import UserError
from lendstream.events.topics import SOURCE_TOPICS
from lendstream.streams.worker.table import Databases, StateTable
from lendstream.streams.worker.transactions import Membership

HEARTBEAT_MS = 500
REBALANCE_TIMEOUT_MS = 30_000
# How soon a resized topic is noticed.
METADATA_AGE_MS = 15_000
# Heartbeats come from their own thread. It leaves the group when the main loop has been stuck for this long.
STUCK_MS = 120_000


@dataclass(frozen=True)
class Assignment:
    actives: frozenset[int]
    standbys: frozenset[int]
    membership: Membership

    @property
    def partitions(self) -> frozenset[int]:
        return self.actives | self.standbys


class _Poll(Message):
    __slots__ = ("done", "news", "step")
    done: asyncio.Future[None]
    news: list[FetchResult]
    step: Callable[[list[FetchResult]], None]


async def score(stream: StreamT[bytes]) -> None:
    """Runs the engine on each poll."""
    async for event in stream.events():
        poll = cast(_Poll, event.message)
        if poll.done.cancelled():
            continue
        try:
            poll.step(poll.news)
            poll.done.set_result(None)
        except Exception as error:
            # Faust would restart the agent and go on with the next event.
            poll.done.set_exception(error)


class _DaemonThread(WorkerThread):
    def start(self) -> None:
        # A stop must not hang on a broker that is gone.
        self.daemon = True
        super().start()


class _GroupThread(driver.AIOKafkaConsumerThread):
    """Only keeps the worker in its group."""

    Worker = _DaemonThread

    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> aiokafka.AIOKafkaConsumer:
        app = cast(WorkerApp, self.app)
        return aiokafka.AIOKafkaConsumer(
            client_id="lendstream-worker",
            group_id=app.kafka.group,
            partition_assignment_strategy=[app.assignor],
            enable_auto_commit=False,
            session_timeout_ms=app.session_timeout_ms,
            heartbeat_interval_ms=HEARTBEAT_MS,
            rebalance_timeout_ms=REBALANCE_TIMEOUT_MS,
            metadata_max_age_ms=METADATA_AGE_MS,
            max_poll_interval_ms=STUCK_MS,
            **app.kafka.aiokafka(),
        )

    async def on_start(self) -> None:
        await super().on_start()
        await self._ensure_consumer()._fetcher.close()

    def membership(self) -> Membership:
        group = self._ensure_consumer()._coordinator
        return Membership(group.generation, group.member_id)

    def check_in(self) -> None:
        consumer = self._ensure_consumer()
        with consumer._subscription.fetch_context():
            pass
        consumer._coordinator.check_errors()


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> _GroupThread:
        return _GroupThread(self, loop=self.loop, beacon=self.beacon)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would report every partition as stalled, since its own fetcher never runs."""


class _Transport(driver.Transport):
    Consumer = _Consumer


class _Tables(TableManager):
    """Leaves recovery to `changelog.py`, and starts without Faust's one-second sleep."""

    async def on_start(self) -> None:
        await self._update_channels()

    async def on_rebalance(self, *_: Any, **__: Any) -> None:
        pass


class _Boot(BootStrategy):
    enable_kafka_producer = False
    # Faust's server would show every table to anyone, on every address.
    enable_web = False


class WorkerApp(faust.App):
    BootStrategy = _Boot

    def __init__(self, kafka: KafkaSettings, folder: Path, standbys: int, session_timeout_ms: int) -> None:
        self.kafka = kafka
        self.session_timeout_ms = session_timeout_ms
        super().__init__(
            kafka.group,
            broker=[f"kafka://{server}" for server in kafka.servers],
            datadir=folder,
            tabledir=folder / "tables",
            store="rocksdb://",
            table_standby_replicas=standbys,
            topic_disable_leader=True,
            topic_allow_declare=False,
            stream_wait_empty=False,
            web_enabled=False,
            Table=StateTable,
            TableManager=_Tables,
        )
        raw: dict[str, Any] = {"key_serializer": "raw", "value_serializer": "raw", "acks": False}
        self._table = self.Table("state", changelog_topic=self.topic(kafka.changelog_topic, **raw))
        self.agent(self.topic(*map(kafka.topic, SOURCE_TOPICS), **raw))(score)

    async def on_start(self) -> None:
        await super().on_start()
        # It would time and count every poll, for statistics that nothing reads.
        self.sensors.remove(self.monitor)

    def _new_transport(self) -> _Transport:
        return _Transport(self.conf.broker_consumer, self)

    @property
    def databases(self) -> Databases:
        return cast(Databases, self._table.data)

    @property
    def _group(self) -> _GroupThread:
        return cast(_GroupThread, cast(_Consumer, self.consumer)._thread)

    def follow_group(self, revoked: Callable[[], Awaitable[None]], assigned: Callable[[Assignment], None]) -> None:
        """The group waits for `revoked` before it gives this worker's partitions to another."""

        async def on_revoked(*_: Any, **__: Any) -> None:
            await revoked()

        async def on_assigned(*_: Any, **__: Any) -> None:
            actives, standbys = (
                frozenset(tp.partition for tp in assigned_tps)
                for assigned_tps in (self.assignor.assigned_actives(), self.assignor.assigned_standbys())
            )
            self._check_aligned(actives)
            self.flow_control.resume()
            self.on_rebalance_end()
            assigned(Assignment(actives, standbys - actives, self._group.membership()))

        self.on_partitions_revoked.connect(on_revoked)
        self.on_partitions_assigned.connect(on_assigned)

    def _check_aligned(self, actives: frozenset[int]) -> None:
        """The assignor keeps topics together only while their partition counts are equal."""
        if len(self.assignor.assigned_actives()) != len(actives) * (len(SOURCE_TOPICS) + 1):
            raise UserError("a topic was deleted or resized under the workers. Run `lendstream topics` to see which.")

    async def hand_to_agent(
        self, assignment: Assignment, news: list[FetchResult], step: Callable[[list[FetchResult]], None]
    ) -> None:
        """Returns once the agent has run `step`. Faust drops an event only in a rebalance, which cancels the caller."""
        topic, partition = self.kafka.topic(SOURCE_TOPICS[0]), min(assignment.actives)
        poll = _Poll(
            topic, partition, 0, time.time(), 0, None, None, b"", None, generation_id=assignment.membership.generation
        )
        poll.news, poll.step, poll.done = news, step, asyncio.get_running_loop().create_future()
        try:
            await self.topics.on_message(poll)
            await poll.done
        finally:
            poll.done.cancel()

    async def watch(self) -> None:
        """Tells the group's thread that the main loop is alive, and raises what Faust or aiokafka only log."""
        while not self.crashed:
            self._group.check_in()
            await asyncio.sleep(1)
        raise self.crash_reason or RuntimeError("Faust crashed")
