"""Reads committed records with kafka-python: a whole topic, a stretch of it or one record."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

from kafka import TopicPartition
from kafka.errors import KafkaTimeoutError, LeaderNotAvailableError

from lendstream.config.kafka import KafkaSettings
from lendstream.streams.connecting import explained, new_consumer
from lendstream.streams.topics import missing_topic

_STALLED_AFTER_S = 30


class Message(Protocol):
    """A record as kafka-python and aiokafka give it."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes]]


class Reader:
    """Reads the topics of these names, without their prefix. One thread at a time may use it."""

    def __init__(self, settings: KafkaSettings, topics: Iterable[str], **options: Any) -> None:
        self._settings = settings
        # A short wait, because a new stretch cannot be fetched until the last fetch has returned.
        self.consumer = new_consumer(settings, **{"fetch_max_wait_ms": 10} | options)
        self.partitions: list[TopicPartition] = []
        with explained(settings):
            for topic in topics:
                if not (numbers := self.consumer.partitions_for_topic(settings.topic(topic))):
                    self.close()
                    raise missing_topic(settings, topic)
                self.partitions += [TopicPartition(settings.topic(topic), number) for number in sorted(numbers)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.consumer.close(timeout_ms=2000)

    def extents(self, partitions: Sequence[TopicPartition] | None = None) -> dict[TopicPartition, range]:
        """The offsets that can be read now: from the oldest one kept, up to any open transaction."""
        partitions = partitions or self.partitions
        with explained(self._settings):
            try:
                starts, ends = self.consumer.beginning_offsets(partitions), self.consumer.end_offsets(partitions)
            except KeyError as error:
                raise LeaderNotAvailableError(f"no broker leads {error}") from None
        return {partition: range(starts[partition], ends[partition]) for partition in partitions}

    def read(self, spans: Mapping[TopicPartition, range]) -> Iterator[list[Message]]:
        """The records at those offsets, in batches of one partition each."""
        # All stay assigned, or the consumer would forget where the others' leaders are.
        if not self.consumer.assignment():
            self.consumer.assign(self.partitions)
        self.consumer.pause(*self.partitions)
        for partition, span in spans.items():
            if span:
                self.consumer.seek(partition, span.start)
                self.consumer.resume(partition)
        return self.read_until({partition: span.stop for partition, span in spans.items()})

    def read_until(self, ends: Mapping[TopicPartition, int]) -> Iterator[list[Message]]:
        """Goes on from the consumer's positions. It ends by position, as a transaction's last offset is no record."""
        moved_at = time.monotonic()
        with explained(self._settings):
            while unread := self._unread(ends):
                for partition, records in self.consumer.poll(timeout_ms=20).items():
                    if records[-1].offset >= ends[partition]:
                        records = [record for record in records if record.offset < ends[partition]]
                    if records:
                        yield records
                    moved_at = time.monotonic()
                if time.monotonic() - moved_at > _STALLED_AFTER_S:
                    raise KafkaTimeoutError(f"no record of {unread[0].topic} came for {_STALLED_AFTER_S} s")

    def first_records(self, spans: Mapping[TopicPartition, range]) -> dict[TopicPartition, Message]:
        """The first record of each span that has one."""
        firsts: dict[TopicPartition, Message] = {}
        for first, *_ in self.read(spans):
            partition = TopicPartition(first.topic, first.partition)
            firsts[partition] = first
            self.consumer.pause(partition)
        return firsts

    def record_at(self, topic: str, partition: int, offset: int) -> Message | None:
        """None once retention has deleted it."""
        place = TopicPartition(self._settings.topic(topic), partition)
        if place not in self.partitions or offset not in self.extents([place])[place]:
            return None
        return self.first_records({place: range(offset, offset + 1)}).get(place)

    def _unread(self, ends: Mapping[TopicPartition, int]) -> list[TopicPartition]:
        """Also stops fetching the partitions that are done."""
        unread = []
        for partition in self.consumer.assignment() - self.consumer.paused():
            if (self.consumer.position(partition, timeout_ms=1000) or 0) < ends[partition]:
                unread.append(partition)
            else:
                self.consumer.pause(partition)
        return unread
