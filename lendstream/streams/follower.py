"""The topic follower, through which every service and command reads Kafka.

It gives only committed records, leaves out a replay's marks, reports input that retention deleted before it was read,
and stops if a topic is deleted and created again. `streams.reading.Reader` is the same for code that is not async.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, Protocol, Self

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from anyio import to_thread

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.control import MARK_HEADER
from lendstream.events.topics import INPUT_TOPICS
from lendstream.streams.connecting import KafkaUnavailableError, connect_admin, explained, open_consumer
from lendstream.streams.record_batches import mend_headers_in_consumers
from lendstream.streams.topics import describe_topics, missing_topic
from lendstream.times import SECOND_MS, now_ms

_STALLED_AFTER_S = 30
_QUERY_TIMEOUT_S = 15
_CHECK_TOPICS_EVERY_S = 5

log = logging.getLogger(__name__)


class Message(Protocol):
    """A Kafka record. Its topic has the prefix."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes]]


@dataclass(frozen=True)
class Loss:
    """Offsets that retention deleted before they were read."""

    partition: TopicPartition
    offsets: range
    # The Kafka timestamp of the oldest record left, or the present if none is.
    until_ms: int

    def __str__(self) -> str:
        return (
            f"retention deleted offsets {self.offsets.start} to {self.offsets.stop - 1} of {self.partition.topic} "
            f"partition {self.partition.partition} before they were read"
        )


class TopicReplacedError(UserError):
    """A topic no longer holds what was read from it, so offsets into it mean nothing."""


def log_loss(loss: Loss) -> None:
    log.warning("Input was lost: %s.", loss)


class Follower:
    """Reads the topics of these names, given without their prefix. Use it with `async with`, from one task at a time.

    `topic_ids` are those that the caller's stored offsets belong to. `on_loss` may raise; if it returns, reading goes
    on at the oldest record left. Other options go to aiokafka's consumer. An outage raises `KafkaUnavailableError`,
    except in `poll`, which waits it out.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        topics: Iterable[str],
        *,
        topic_ids: Mapping[str, str] | None = None,
        on_loss: Callable[[Loss], None] = log_loss,
        skip_marks: bool = True,
        **options: Any,
    ) -> None:
        self._settings, self._topics, self._on_loss, self._options = settings, list(topics), on_loss, options
        self._marked_topics = set(map(settings.topic, INPUT_TOPICS)) if skip_marks else set()
        self._failure: UserError | None = None
        self._connections = AsyncExitStack()
        self._queries: dict[str, AIOKafkaConsumer] = {}
        self.topic_ids = dict(topic_ids or {})
        self.partitions: list[TopicPartition] = []

    async def __aenter__(self) -> Self:
        mend_headers_in_consumers()
        try:
            self._admin = await to_thread.run_sync(connect_admin, self._settings)
            self._connections.push_async_callback(to_thread.run_sync, self._admin.close)
            self.partitions = await self._check_topics()
            self._consumer = await self._connections.enter_async_context(open_consumer(self._settings, **self._options))
            self._connections.callback(asyncio.create_task(self._keep_checking_topics()).cancel)
            await self._assign()
        except BaseException:
            await self._connections.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connections.aclose()

    async def extents(self, partitions: Sequence[TopicPartition] | None = None) -> dict[TopicPartition, range]:
        """The offsets that can be read now: from the oldest one kept, up to any open transaction."""
        await self._check_topics()
        partitions = partitions or self.partitions
        with explained(self._settings):
            starts = await (await self._query_client()).beginning_offsets(partitions)
        ends = await self.ends(partitions)
        return {partition: range(starts[partition], ends[partition]) for partition in partitions}

    async def ends(
        self, partitions: Sequence[TopicPartition] | None = None, *, of_log: bool = False
    ) -> dict[TopicPartition, int]:
        """Where reading would stop now or, `of_log`, where each log ends, beyond any open transaction."""
        isolation = "read_uncommitted" if of_log else self._options.get("isolation_level", "read_committed")
        with explained(self._settings):
            return dict(await (await self._query_client(isolation)).end_offsets(partitions or self.partitions))

    async def offsets_since(self, time_ms: int) -> dict[TopicPartition, int]:
        """In each partition, the first offset with that Kafka timestamp or a later one, or else the end."""
        ends = await self.ends()
        with explained(self._settings):
            firsts = await (await self._query_client()).offsets_for_times(dict.fromkeys(ends, max(0, time_ms)))
        return {each: min(first.offset, end) if (first := firsts[each]) else end for each, end in ends.items()}

    async def unread(self, positions: Mapping[TopicPartition, int]) -> dict[TopicPartition, range]:
        """What there is to read after stored positions. A partition that has none starts at its oldest record."""
        spans = {}
        for partition, extent in (await self.extents()).items():
            start = await self._checked_position(partition, positions.get(partition, extent.start), extent)
            spans[partition] = range(start, max(start, extent.stop))
        return spans

    def seek(self, positions: Mapping[TopicPartition, int]) -> None:
        """From now on, reads these partitions from these offsets, and no others."""
        self._consumer.pause(*self._consumer.assignment())
        for partition, offset in positions.items():
            # The admin client has a `TopicPartition` of its own, which aiokafka refuses.
            self._consumer.seek(partition := TopicPartition(*partition), offset)
            self._consumer.resume(partition)

    async def positions(self) -> dict[TopicPartition, int]:
        """The next offset of each partition. It may be past the last record, as transaction markers take offsets."""
        return {partition: await self._consumer.position(partition) for partition in self._consumer.assignment()}

    async def poll(self, timeout_s: float) -> list[list[Message]]:
        """The next records, in batches of one partition each, or none if the time runs out."""
        if self._failure:
            raise self._failure
        with explained(self._settings):
            try:
                fetched = await self._consumer.getmany(timeout_ms=timeout_s * SECOND_MS)
            except errors.NoOffsetForPartitionError:
                return []  # The partition has just been assigned, and is about to get its position.
            except errors.OffsetOutOfRangeError as error:
                await self._skip_lost(*error.args)
                return []
        batches = (
            [record for record in records if MARK_HEADER not in record.headers]
            if partition.topic in self._marked_topics
            else records
            for partition, records in fetched.items()
        )
        return [batch for batch in batches if batch]

    def read(self, spans: Mapping[TopicPartition, range]) -> AsyncIterator[list[Message]]:
        """The records at those offsets, in batches of one partition each."""
        self.seek({partition: span.start for partition, span in spans.items() if span})
        return self.read_until({partition: span.stop for partition, span in spans.items() if span})

    async def read_until(self, ends: Mapping[TopicPartition, int]) -> AsyncIterator[list[Message]]:
        """Goes on from the present positions up to those offsets."""
        before, moved_at = None, time.monotonic()
        while (unfinished := await self._pause_finished(ends)) is None or unfinished:
            if unfinished != before:
                before, moved_at = unfinished, time.monotonic()
            elif unfinished and time.monotonic() - moved_at > _STALLED_AFTER_S:
                raise KafkaUnavailableError(
                    f"Kafka at {self._settings.broker} sent no record of {next(iter(unfinished)).topic} for "
                    f"{_STALLED_AFTER_S} s. Check it, and try again."
                )
            for batch in await self.poll(0.02):
                if batch[-1].offset >= (end := ends[partition_of_batch(batch)]):
                    batch = [record for record in batch if record.offset < end]
                if batch:
                    yield batch

    async def first_records(self, spans: Mapping[TopicPartition, range]) -> dict[TopicPartition, Message]:
        """The first record of each span that has one."""
        firsts = {}
        async for batch in self.read(spans):
            firsts[partition := partition_of_batch(batch)] = batch[0]
            self._consumer.pause(partition)
        return firsts

    async def record_at(self, topic: str, partition: int, offset: int) -> Message | None:
        """One record, or None once retention has deleted it. The topic has no prefix."""
        place = TopicPartition(self._settings.topic(topic), partition)
        if place not in self.partitions or offset not in (await self.extents([place]))[place]:
            return None
        return (await self.first_records({place: range(offset, offset + 1)})).get(place)

    async def _assign(self) -> None:
        self._consumer.assign(self.partitions)
        self.seek(dict.fromkeys(self.partitions, 0))
        self._consumer.pause(*self.partitions)

    async def _pause_finished(self, ends: Mapping[TopicPartition, int]) -> dict[TopicPartition, int] | None:
        """Returns the positions of the other partitions, or None if it is not known yet which are to be read."""
        positions, paused = await self.positions(), self._consumer.paused()
        unfinished = {each: at for each, at in positions.items() if each not in paused and at < ends.get(each, 0)}
        self._consumer.pause(*positions.keys() - unfinished.keys())
        return unfinished

    async def _query_client(self, isolation: str = "read_committed") -> AIOKafkaConsumer:
        """Offsets are asked for on a connection of their own, where no waiting fetch holds them up."""
        if isolation not in self._queries:
            options = {"isolation_level": isolation, "request_timeout_ms": _QUERY_TIMEOUT_S * SECOND_MS}
            client = await self._connections.enter_async_context(open_consumer(self._settings, **options))
            # Otherwise it learns of the topics one by one, and waits 0.1 s after each.
            await client._client.set_topics([self._settings.topic(name) for name in self._topics])
            self._queries[isolation] = client
        return self._queries[isolation]

    async def _skip_lost(self, positions: Mapping[TopicPartition, int]) -> None:
        # After an outage the fetch fails again, and so comes back here.
        with suppress(KafkaUnavailableError):
            for partition, extent in (await self.extents(list(positions))).items():
                offset = await self._checked_position(partition, positions[partition], extent)
                # A replaced leader gives this error too, and a rebalance may have moved the position back meanwhile.
                if offset > positions[partition] and partition in self._consumer.assignment():
                    self._consumer.seek(partition, offset)

    async def _checked_position(self, partition: TopicPartition, position: int, extent: range) -> int:
        if position > extent.stop and position > (await self.ends([partition], of_log=True))[partition]:
            raise TopicReplacedError(
                f"{partition.topic} partition {partition.partition} ends before offset {position}, which was read "
                "earlier. Kafka has lost records, as it does in an unclean leader election or a restore from backup."
            )
        if position < extent.start:
            with explained(self._settings):
                oldest = (await (await self._query_client()).offsets_for_times({partition: 0}))[partition]
            self._on_loss(Loss(partition, range(position, extent.start), oldest.timestamp if oldest else now_ms()))
        return max(position, extent.start)

    async def _check_topics(self) -> list[TopicPartition]:
        """Returns the topics' partitions, if the topics are still the same ones."""
        with explained(self._settings):
            found = await to_thread.run_sync(
                describe_topics, self._admin, self._settings, self._topics, abandon_on_cancel=True
            )
        for name in self._topics:
            if name not in found:
                raise missing_topic(self._settings, name)
            if self.topic_ids.setdefault(name, found[name].id) != found[name].id:
                raise TopicReplacedError(
                    f"{self._settings.topic(name)} is not the topic that was read before: it was deleted and created "
                    "again, or this is another cluster or --prefix."
                )
        return [
            TopicPartition(self._settings.topic(name), number)
            for name in self._topics
            for number in range(found[name].partition_count)
        ]

    async def _keep_checking_topics(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_TOPICS_EVERY_S)
            try:
                await self._check_topics()
            except TopicReplacedError as error:
                self._failure = error
            except UserError as error:
                log.debug("Could not check the topics: %s", error)


def arrived_ms(record: Message) -> int:
    """The record's Kafka timestamp or, if its producer gave it none, the present."""
    return record.timestamp if (record.timestamp or 0) > 0 else now_ms()


def partition_of_batch(batch: Sequence[Message]) -> TopicPartition:
    return TopicPartition(batch[0].topic, batch[0].partition)
