"""How far the workers are behind, from Kafka alone: it needs no worker to be up."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from kafka import KafkaAdminClient, TopicPartition
from kafka.errors import RetriableError

from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import SOURCE_TOPICS
from lendstream.streams.connecting import explained, open_admin
from lendstream.streams.reading import Reader
from lendstream.times import SECOND_MS, now_ms

_COORDINATOR_TIMEOUT_S = 10


@dataclass(frozen=True)
class Lag:
    # Without its prefix.
    topic: str
    partition: int
    # Offsets from the oldest unprocessed message to the end. Transaction markers between messages count too.
    messages: int
    # The age of that message, by its Kafka timestamp.
    seconds: float
    # Offsets that retention deleted before the workers reached them.
    lost: int


class LagMeter:
    """Keeps its connections open, for measuring again and again. One thread at a time may use it."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        with ExitStack() as stack:
            self._admin = stack.enter_context(open_admin(settings))
            # Only the first record of a partition is wanted.
            self._reader = stack.enter_context(
                Reader(settings, SOURCE_TOPICS, skip_marks=False, max_partition_fetch_bytes=2**14)
            )
            self._connections = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connections.close()

    def measure(self) -> list[Lag]:
        """One entry for each partition of each topic that the workers read."""
        committed = committed_offsets(self._admin, self._settings)
        extents = self._reader.extents()
        oldest = self._reader.first_records(
            {
                partition: range(max(committed.get(partition, 0), extent.start), extent.stop)
                for partition, extent in extents.items()
            }
        )
        measured_ms = now_ms()
        return [
            Lag(
                topic=partition.topic.removeprefix(self._settings.topic("")),
                partition=partition.partition,
                messages=extent.stop - oldest[partition].offset if partition in oldest else 0,
                seconds=max(0, measured_ms - oldest[partition].timestamp) / SECOND_MS if partition in oldest else 0.0,
                lost=max(0, extent.start - committed.get(partition, extent.start)),
            )
            for partition, extent in extents.items()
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
