"""Keeps a service's view of some topics up to date, and lets it wait until the view is current."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Protocol

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from lendstream._util.progress import notice
from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import CONTROL
from lendstream.streams.async_clients import async_consumer, started
from lendstream.streams.reading import Message
from lendstream.streams.topics import TopicLayout
from lendstream.times import HOUR_MS, now_ms

_CHECK_EVERY_S = 2
_STALE_AFTER_S = 10
_UNHURRIED = {"fetch_min_bytes": 2**16, "fetch_max_wait_ms": 100}


class View(Protocol):
    def note(self, topic: str, record: Message) -> None:
        """Takes in one committed record. The topic has no prefix."""

    def forget(self, before_ms: int) -> None:
        """Drops what came from records with earlier Kafka timestamps."""


class Feed:
    def __init__(self, settings: KafkaSettings, view: View, memory_ms: int, ends: AIOKafkaConsumer) -> None:
        self._settings = settings
        self._view = view
        self._memory_ms = memory_ms
        self._readers: dict[TopicPartition, AIOKafkaConsumer] = {}
        # On its own connection, where a question does not queue behind a waiting fetch.
        self._ends = ends
        self._current_at = 0.0
        self._asking = asyncio.Lock()

    def is_healthy(self) -> bool:
        return time.monotonic() - self._current_at < _STALE_AFTER_S

    async def catch_up(self) -> None:
        """Returns once the view holds every record that was committed before the call. Waits out an outage."""
        called_at = time.monotonic()
        async with self._asking:
            while self._current_at <= called_at:
                asked_at = time.monotonic()
                try:
                    ends = await self._ends.end_offsets(list(self._readers))
                except KafkaError:
                    await asyncio.sleep(0.5)
                    continue
                for partition, end in ends.items():
                    while await self._readers[partition].position(partition) < end:
                        await asyncio.sleep(0.005)
                self._current_at = asked_at

    async def rewind(self, consumer: AIOKafkaConsumer, partition_counts: dict[str, int]) -> None:
        """Makes that consumer the reader of those topics, from the start of the feed's memory."""
        partitions = [
            TopicPartition(self._settings.topic(topic), number)
            for topic, count in partition_counts.items()
            for number in range(count)
        ]
        consumer.assign(partitions)
        self._readers |= dict.fromkeys(partitions, consumer)
        # A command holds however old it is.
        recent = [partition for partition in partitions if partition.topic != self._settings.topic(CONTROL)]
        ends = await consumer.end_offsets(recent)
        firsts = await consumer.offsets_for_times(dict.fromkeys(recent, max(0, now_ms() - self._memory_ms)))
        for partition in recent:
            consumer.seek(partition, first.offset if (first := firsts[partition]) else ends[partition])

    async def follow(self, consumer: AIOKafkaConsumer) -> None:
        prefix = self._settings.topic("")
        while True:
            # Nothing is awaited between taking records and noting them, so positions never run ahead of the view.
            for partition, records in (await consumer.getmany(timeout_ms=1000)).items():
                topic = partition.topic.removeprefix(prefix)
                for record in records:
                    self._view.note(topic, record)

    async def watch(self) -> None:
        """Reports outages, and keeps the view within its memory."""
        swept_ms = now_ms()
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            try:
                await asyncio.wait_for(self.catch_up(), _STALE_AFTER_S)
            except TimeoutError:
                notice(f"Cannot keep up with Kafka at {self._settings.broker}; it may be down. Still trying.")
                await self.catch_up()
                notice("Caught up with Kafka again.")
            if now_ms() - swept_ms > min(HOUR_MS, self._memory_ms):
                swept_ms = now_ms()
                self._view.forget(swept_ms - self._memory_ms)


@asynccontextmanager
async def open_feed(
    settings: KafkaSettings,
    layout: TopicLayout,
    topics: Collection[str],
    view: View,
    memory_ms: int,
    unhurried: Collection[str] = (),
) -> AsyncIterator[Feed]:
    """Fills the view with the last `memory_ms` of those topics, then follows them during the block.

    A fetch for each record is costly, so `unhurried` topics are followed too, but many records at a time.
    """
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        feed = Feed(settings, view, memory_ms, await enter(started(async_consumer(settings, request_timeout_ms=5000))))
        consumers = []
        for names, pace in (topics, {}), (unhurried, _UNHURRIED):
            if names:
                consumers.append(await enter(started(async_consumer(settings, **pace))))
                await feed.rewind(consumers[-1], {name: layout.topics[name].partition_count for name in names})
        tasks = await enter(asyncio.TaskGroup())
        running = [tasks.create_task(feed.follow(consumer)) for consumer in consumers]
        await feed.catch_up()
        running.append(tasks.create_task(feed.watch()))
        yield feed
        for task in running:
            task.cancel()
