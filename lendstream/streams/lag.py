"""How far the workers are behind, from Kafka alone: it needs no worker to be up."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Self

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.errors import RetriableError

from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import APPLICANTS, OUTPUT_TOPICS, SOURCE_TOPICS
from lendstream.streams.connecting import connect, explained, open_admin
from lendstream.streams.follower import Message, arrived_ms
from lendstream.streams.reading import Reader
from lendstream.streams.topics import INBOX, INGEST_EXCHANGE, describe_topics, source_name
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


def ingest_lag(settings: KafkaSettings) -> list[Lag]:
    """One entry for each partition of the lender's topics and of the inbox that ingest has read, if it has run."""
    with open_admin(settings) as admin:
        if not describe_topics(admin, settings, [INBOX]):
            return []
        # The exchange always holds reports, and `applicants` is the workers' to catch up with.
        skipped = settings.topic(INGEST_EXCHANGE), settings.topic(APPLICANTS)
        offsets = committed_offsets(admin, settings, settings.ingest_group)
        done = {each: offset for each, offset in offsets.items() if each.topic not in skipped}
    if not done:
        return []
    with closing(
        connect(KafkaConsumer, settings, isolation_level="read_committed", allow_auto_create_topics=False)
    ) as reader:
        starts, ends = reader.beginning_offsets(list(done)), reader.end_offsets(list(done))
        lags = []
        for each, offset in sorted(done.items()):
            oldest = _first_record(reader, each, range(max(offset, starts[each]), ends[each]))
            messages = ends[each] - oldest.offset if oldest else 0
            seconds = max(0, now_ms() - arrived_ms(oldest)) / SECOND_MS if oldest else 0.0
            name = INBOX if each.topic == settings.topic(INBOX) else source_name(each.topic)
            lags.append(Lag(name, each.partition, messages, seconds, max(0, starts[each] - offset)))
    return lags


def _first_record(reader: KafkaConsumer, partition: TopicPartition, offsets: range) -> Message | None:
    reader.assign([partition])
    reader.seek(partition, offsets.start)
    deadline = time.monotonic() + _COORDINATOR_TIMEOUT_S
    while reader.position(partition) < offsets.stop and time.monotonic() < deadline:
        for record in reader.poll(100, max_records=1).get(partition, ()):
            return record if record.offset < offsets.stop else None
    return None


def committed_offsets(
    admin: KafkaAdminClient, settings: KafkaSettings, group: str | None = None
) -> dict[TopicPartition, int]:
    """Where a group goes on, by default the workers'. A new or restarting broker has no coordinator at first."""
    group = group or settings.group
    deadline = time.monotonic() + _COORDINATOR_TIMEOUT_S
    with explained(settings):
        while True:
            try:
                offsets = admin.list_group_offsets(group)[group]
                return {partition: entry.offset for partition, entry in offsets.items() if entry.offset >= 0}
            except RetriableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def measure_lag(settings: KafkaSettings) -> list[Lag]:
    with LagMeter(settings) as meter:
        return meter.measure() + ingest_lag(settings)
