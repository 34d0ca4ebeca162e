"""The dispatcher: reads interventions, runs a delivery for each, and commits only past those that have ended."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any

from aiokafka import TopicPartition
from prometheus_client import CollectorRegistry, Gauge
from pydantic import ValidationError

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import describe_invalid
from lendstream.events import Intervention
from lendstream.events.topics import INTERVENTIONS
from lendstream.http_server import Listener, probes, serving
from lendstream.services.dispatcher.sender import DeliveryMetrics, WebhookSender
from lendstream.services.dispatcher.suppression import MEMORY_MS, WATCHED_TOPICS, SuppressionCheck
from lendstream.services.dispatcher.webhook import Webhook, WebhookGoneError
from lendstream.services.views import keep_updated
from lendstream.streams.connecting import KafkaUnavailableError
from lendstream.streams.follower import Follower, Message
from lendstream.streams.group_follower import GroupFollower
from lendstream.streams.publishing import Producer
from lendstream.streams.topics import check_topics

# The session timeout is how long a killed dispatcher's partitions wait. A rebalance waits for the slowest call.
_MEMBERSHIP: dict[str, Any] = {
    "session_timeout_ms": 6000,
    "heartbeat_interval_ms": 1000,
    "rebalance_timeout_ms": 45_000,
    "request_timeout_ms": 60_000,
    "max_poll_records": 1000,
}
# Reading stops while this many deliveries are under way, as when the webhook is down.
_MOST_IN_PROGRESS = 10_000
_COMMIT_EVERY_S = 1
_COMMIT_TIMEOUT_S = 3
_GONE_REMINDER_S = 600

log = logging.getLogger(__name__)


async def dispatch(settings: KafkaSettings, webhook: Webhook, listener: Listener | None = None) -> None:
    """Runs until cancelled. Dispatchers with the same prefix share the partitions."""
    await asyncio.to_thread(check_topics, settings)
    registry, check = CollectorRegistry(), SuppressionCheck()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        updater = await enter(keep_updated(settings, check, WATCHED_TOPICS, MEMORY_MS))
        if listener:
            log.info("Metrics are at %s/metrics.", await enter(serving(probes(registry, updater.is_healthy), listener)))
        client, producer = await enter(webhook.new_client()), await enter(Producer(settings))
        sender = WebhookSender(webhook, client, producer, check, updater, DeliveryMetrics(registry))
        is_gone = Gauge("lendstream_webhook_gone", "1 once the webhook has answered 410.", registry=registry)
        try:
            await _deliver(settings, sender, registry)
        except* WebhookGoneError:
            is_gone.set(1)
        # A supervisor would restart a dispatcher that exits, and each start would call the webhook again.
        while True:
            log.error(
                "The webhook answered 410 Gone, so no more calls are made. What was not delivered stays on Kafka until "
                "it expires. Restart the dispatcher with a --url that is in service."
            )
            await asyncio.sleep(_GONE_REMINDER_S)


async def _deliver(settings: KafkaSettings, sender: WebhookSender, registry: CollectorRegistry) -> None:
    async with (
        GroupFollower(settings, [INTERVENTIONS], settings.dispatcher_group, **_MEMBERSHIP) as follower,
        asyncio.TaskGroup() as tasks,
    ):
        deliveries = Deliveries(settings, follower, sender, tasks)
        gauge = Gauge("lendstream_deliveries_in_progress", "Being sent, or waiting to retry.", registry=registry)
        gauge.set_function(lambda: len(deliveries))
        tasks.create_task(deliveries.keep_committing())
        tasks.create_task(deliveries.keep_taking_resubmitted())
        log.info("Dispatching %s. Ctrl-C stops.", settings.topic(INTERVENTIONS))
        try:
            await deliveries.read()
        finally:
            await follower.release()


class Deliveries:
    """The deliveries that are in progress for the partitions which this dispatcher has."""

    def __init__(
        self, settings: KafkaSettings, follower: GroupFollower, sender: WebhookSender, tasks: asyncio.TaskGroup
    ) -> None:
        self._settings, self._follower, self._sender, self._tasks = settings, follower, sender, tasks
        self._stopping = asyncio.Event()
        self._has_skipped_replay = False
        # By the intervention's id, or by the record's place if it has none.
        self._in_progress: dict[object, asyncio.Task[None]] = {}
        self._unfinished: defaultdict[TopicPartition, set[int]] = defaultdict(set)
        follower.before_revoke = self.hand_over

    def __len__(self) -> int:
        return len(self._in_progress)

    async def read(self) -> None:
        while True:
            self._follower.hold(len(self) >= _MOST_IN_PROGRESS)
            for batch in await self._follower.poll(0.5):
                for record in batch:
                    self._take(record)

    async def keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            await self._commit()

    async def keep_taking_resubmitted(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            with suppress(KafkaUnavailableError):
                await self._take_resubmitted()

    async def hand_over(self) -> None:
        """Lets calls under way end, so that the partitions' next reader repeats none of them."""
        self._stopping.set()
        if self._in_progress:
            _, stuck = await asyncio.wait(self._in_progress.values(), timeout=self._sender.webhook.timeout_s + 2)
            for delivery in stuck:
                delivery.cancel()
        await self._commit()
        self._stopping, self._in_progress, self._unfinished = asyncio.Event(), {}, defaultdict(set)

    async def _take_resubmitted(self) -> None:
        resubmitted, stopping = self._sender.check.resubmitted, self._stopping
        own = {partition.partition for partition in await self._follower.positions()}
        if due := [each for each in resubmitted.values() if each.partition in own and each.id not in self._in_progress]:
            async with Follower(
                self._settings, [INTERVENTIONS], max_partition_fetch_bytes=1, fetch_max_wait_ms=10
            ) as old:
                for receipt in due:
                    record = await old.record_at(INTERVENTIONS, receipt.partition or 0, receipt.offset or 0)
                    if stopping.is_set():
                        return
                    if record:
                        self._take(record)
                    if receipt.id not in self._in_progress and receipt.id in resubmitted:
                        del resubmitted[receipt.id]
                        log.warning("Kafka no longer holds an intervention that was resubmitted.")

    def _take(self, record: Message) -> None:
        try:
            intervention = Intervention.model_validate_json(record.value or b"")
        except ValidationError as error:
            work = self._sender.dead_letter(record, f"not an intervention: {describe_invalid(error):.300}")
            self._start((record.partition, record.offset), record, work)
            return
        if intervention.status != "send" or intervention.id in self._in_progress:
            return
        if not intervention.replayed:
            self._start(intervention.id, record, self._sender.deliver(record, intervention, self._stopping))
            return
        self._sender.metrics.deliveries.labels("skipped", "replayed").inc()
        if not self._has_skipped_replay:
            log.info("Skipping the interventions of a replay: history never contacts anyone.")
        self._has_skipped_replay = True

    def _start(self, name: object, record: Message, work: Coroutine[Any, Any, bool]) -> None:
        unfinished, in_progress = self._unfinished[TopicPartition(record.topic, record.partition)], self._in_progress

        async def finish() -> None:
            if await work:
                unfinished.discard(record.offset)
            del in_progress[name]

        unfinished.add(record.offset)
        in_progress[name] = self._tasks.create_task(finish())

    async def _commit(self) -> None:
        """A missed commit costs only reading again, since receipts tell what has ended beyond the group's offsets."""
        positions = await self._follower.positions()
        offsets = {partition: min([*self._unfinished[partition], end]) for partition, end in positions.items()}
        with suppress(KafkaUnavailableError, TimeoutError):
            await asyncio.wait_for(self._follower.commit(offsets), _COMMIT_TIMEOUT_S)
