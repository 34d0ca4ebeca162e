"""How far the workers are behind, from Kafka alone: it needs no worker to be up."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

from kafka import KafkaAdminClient, TopicPartition
from kafka.errors import RetriableError

from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import OUTPUT_TOPICS, SOURCE_TOPICS
from lendstream.streams.connecting import explained, open_admin
from lendstream.streams.follower import arrived_ms
from lendstream.streams.reading import Reader
from lendstream.times import SECOND_MS, now_ms

_COORDINATOR_TIMEOUT_S = 10


@dataclass(frozen=True)
class Lag:
    """How much of one partition is waiting: for the workers or, on an output topic, for a transaction to end."""

    # Without its prefix.
    topic: str
    partition: int
    # Offsets from the oldest waiting message to the log's end. Transaction markers between messages count too.
    messages: int
    # The age of that message, by its Kafka timestamp.
    seconds: float
    # Offsets that retention deleted before the workers reached them.
    lost: int


class LagMeter:
    """Keeps its connections open, for measuring again and again. One thread at a time may use it."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        # Only the first record of a partition is wanted.
        reader = partial(
            Reader, settings, (*SOURCE_TOPICS, *OUTPUT_TOPICS), skip_marks=False, max_partition_fetch_bytes=2**14
        )
        with ExitStack() as stack:
            self._admin = stack.enter_context(open_admin(settings))
            self._committed = stack.enter_context(reader())
            self._uncommitted = stack.enter_context(reader(isolation_level="read_uncommitted"))
            self._connections = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connections.close()

    def measure(self) -> list[Lag]:
        """One entry for each partition that the workers read, and for each of an output that is held up.

        An open transaction hides all that was written after it began, by any producer. That counts as waiting.
        """
        done = committed_offsets(self._admin, self._settings)
        # In this order, what lies between the two ends was already hidden when the log's end was taken.
        log_ends, extents = self._committed.ends(of_log=True), self._committed.extents()
        sources = {
            each: extent for each, extent in extents.items() if self._settings.unprefixed(each.topic) in SOURCE_TOPICS
        }
        unread = {each: range(max(done.get(each, 0), extent.start), extent.stop) for each, extent in sources.items()}
        hidden = {each: range(extent.stop, log_ends[each]) for each, extent in extents.items()}
        oldest = self._uncommitted.first_records(hidden) | self._committed.first_records(unread)
        return [
            Lag(
                topic=self._settings.unprefixed(each.topic),
                partition=each.partition,
                messages=max(extent.stop, log_ends[each]) - oldest[each].offset if each in oldest else 0,
                seconds=max(0, now_ms() - arrived_ms(oldest[each])) / SECOND_MS if each in oldest else 0.0,
                lost=max(0, extent.start - done.get(each, extent.start)),
            )
            for each, extent in extents.items()
            if each in sources or each in oldest
        ]


def committed_offsets(admin: KafkaAdminClient, settings: KafkaSettings) -> dict[TopicPartition, int]:
    """Where the workers go on. A new or restarting broker has no coordinator for their group at first."""
    deadline = time.monotonic() + _COORDINATOR_TIMEOUT_S
    with explained(settings):
        while True:
            try:
                offsets = admin.list_group_offsets(settings.group)[settings.group]
                return {partition: entry.offset for partition, entry in offsets.items() if entry.offset >= 0}
            except RetriableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def measure_lag(settings: KafkaSettings) -> list[Lag]:
    with LagMeter(settings) as meter:
        return meter.measure()
