"""The Faust app: its agent, table, group membership and assignor.

Faust's per-message path, commit and recovery cannot give exactly-once results, so they are switched off here, and
the agent receives whole polls on a channel. With `replicas.py`, this module holds every use of Faust's private parts.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import aiokafka
import faust
from faust.app import BootStrategy
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, StreamT
from mode.threads import WorkerThread

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.ports import FetchResult
from lendstream.errors import UserError
from lendstream.streams.connecting import forbid_topic_creation
from lendstream.streams.wire.cluster import CLIENT_ID
from lendstream.streams.wire.transactions import Membership
from lendstream.streams.worker.replicas import FAUST_LOGGER, Databases, StateTable
from lendstream.streams.worker.topology import Topology

HEARTBEAT_MS = 500
REBALANCE_TIMEOUT_MS = 30_000
# How soon a resized topic is noticed.
METADATA_AGE_MS = 15_000
# Heartbeats come from their own thread. It leaves the group when the main loop has been stuck for this long.
STUCK_MS = 120_000


@dataclass(frozen=True)
class Assignment:
    """The partitions that this worker processes, and those of which it keeps a copy."""

    actives: frozenset[int]
    standbys: frozenset[int]
    membership: Membership

    @property
    def partitions(self) -> frozenset[int]:
        return self.actives | self.standbys


class _Sent(NamedTuple):
    """The batches that the agent has been sent, and the outcome of its step on them."""

    batches: list[FetchResult]
    outcome: asyncio.Future[None]


class _DaemonThread(WorkerThread):
    def start(self) -> None:
        # A stop must not hang on a broker that is gone.
        self.daemon = True
        super().start()


class _GroupThread(driver.AIOKafkaConsumerThread):
    """Only keeps the worker in its group."""

    logger = FAUST_LOGGER
    Worker = _DaemonThread

    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> aiokafka.AIOKafkaConsumer:
        app = cast(WorkerApp, self.app)
        consumer = aiokafka.AIOKafkaConsumer(
            client_id=CLIENT_ID,
            group_id=app.topology.group,
            partition_assignment_strategy=[app.assignor],
            enable_auto_commit=False,
            session_timeout_ms=app.session_timeout_ms,
            heartbeat_interval_ms=HEARTBEAT_MS,
            rebalance_timeout_ms=REBALANCE_TIMEOUT_MS,
            metadata_max_age_ms=METADATA_AGE_MS,
            max_poll_interval_ms=STUCK_MS,
            **app.kafka.aiokafka(),
        )
        forbid_topic_creation(consumer._client)
        return consumer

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
    logger = FAUST_LOGGER

    def _new_consumer_thread(self) -> _GroupThread:
        return _GroupThread(self, loop=self.loop, beacon=self.beacon)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would report every partition as stalled, since its own fetcher never runs."""


class _Transport(driver.Transport):
    Consumer = _Consumer


class _Tables(TableManager):
    """Leaves recovery to `changelog.py`, and starts without Faust's one-second sleep."""

    logger = FAUST_LOGGER

    async def on_start(self) -> None:
        await self._update_channels()

    async def on_rebalance(self, *_: Any, **__: Any) -> None:
        pass


class _Boot(BootStrategy):
    enable_kafka_producer = False
    # Faust's server would show every table to anyone, on every address.
    enable_web = False


class WorkerApp(faust.App):
    logger = FAUST_LOGGER
    BootStrategy = _Boot

    # What the agent calls with each poll. The runner of the present assignment sets it.
    step: Callable[[list[FetchResult]], None]

    def __init__(
        self, kafka: KafkaSettings, topology: Topology, folder: Path, standbys: int, session_timeout_ms: int
    ) -> None:
        self.kafka = kafka
        self.topology = topology
        self.session_timeout_ms = session_timeout_ms
        super().__init__(
            topology.group,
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
        self._table = self.Table("state", changelog_topic=self.topic(topology.topics[topology.changelog], **raw))
        # The group subscribes to the sources and shares them out, but `sources.py` fetches them.
        self.topics.add(self.topic(*(topology.topics[name] for name in topology.sources), **raw))
        self._polls = self.channel()
        self._sent: _Sent | None = None
        self.agent(self._polls, name="step")(self._run_steps)

    async def _run_steps(self, polls: StreamT[list[FetchResult]]) -> None:
        """The agent. `self.step` is `AssignmentRunner._step`, which each assignment sets afresh."""
        async for batches in polls:
            # A rebalance may have cancelled the sender, and these partitions may be another worker's by now.
            if (sent := self._sent) and sent.batches is batches and not sent.outcome.done():
                try:
                    self.step(batches)
                    sent.outcome.set_result(None)
                except Exception as error:
                    # Faust would restart the agent and go on with the next poll.
                    sent.outcome.set_exception(error)

    async def send_to_agent(self, batches: list[FetchResult]) -> None:
        """Returns once the agent has run the step. Faust drops a poll only in a rebalance, which cancels the caller."""
        self._sent = sent = _Sent(batches, asyncio.get_running_loop().create_future())
        try:
            await self._polls.put(cast(Any, batches))
            await sent.outcome
        finally:
            self._sent = None

    def on_rebalance_return(self) -> None:
        """Faust would warn that the rebalance has already ended, as it expects its own recovery to follow."""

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
        if len(self.assignor.assigned_actives()) != len(actives) * (len(self.topology.sources) + 1):
            raise UserError("a topic was deleted or resized under the workers. Run `lendstream topics` to see which.")

    async def watch(self) -> None:
        """Tells the group's thread that the main loop is alive, and raises what Faust or aiokafka only log."""
        while not self.crashed:
            self._group.check_in()
            await asyncio.sleep(1)
        raise self.crash_reason or RuntimeError("Faust crashed")
