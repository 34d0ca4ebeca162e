"""Feeds the monitor from Kafka, in rounds: each reads every topic to where it ended when the round began."""

import threading
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass

from kafka import TopicPartition

from lendstream._util.progress import notice
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.services.monitor.core import Monitor
from lendstream.services.monitor.intake import WATCHED_TOPICS, Arrival
from lendstream.streams.lag import Lag, LagMeter
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics
from lendstream.times import now_ms

STALLED_AFTER_S = 120
_ROUND_PAUSE_S = 0.5
_BATCH_MESSAGES = 20_000
_LAG_EVERY_S = 2
_LAG_POINTS = 150
# An assessment waits this many times its own length for the next, so that reading keeps most of the core.
_REST_PER_ASSESSMENT = 5


@dataclass(frozen=True)
class LagPoint:
    time_ms: int
    messages: int
    seconds: float


class Follower:
    """One thread calls `run`. Others may read the public attributes."""

    def __init__(self, settings: KafkaSettings, monitor: Monitor) -> None:
        self._settings, self._monitor = settings, monitor
        self.stop = threading.Event()
        self.trouble: str | None = None
        # The workers' lag, and the monitor's own.
        self.lags: list[Lag] = []
        self.lag_points: deque[LagPoint] = deque(maxlen=_LAG_POINTS)
        self.unread = 0
        self.lost = 0
        self._progress_at = self._lag_due = self._assessment_due = time.monotonic()
        self._assessed_as_of: object = None
        self._check_origin(self._origin())

    def is_healthy(self) -> bool:
        return time.monotonic() - self._progress_at < STALLED_AFTER_S

    def run(self) -> None:
        """Waits out an outage. Raises `UserError` if the topics have been replaced."""
        while not self.stop.is_set():
            with ExitStack() as connections:
                try:
                    origin = self._origin()
                    if origin == self._monitor.store.facts.origin:
                        reader = connections.enter_context(Reader(self._settings, WATCHED_TOPICS))
                        self._follow(reader, connections.enter_context(LagMeter(self._settings)))
                except UserError as error:
                    if self.trouble is None and not self.stop.is_set():
                        notice(f"Waiting for Kafka: {error}")
                    self.trouble, self.lags = str(error), []
                    self.stop.wait(_LAG_EVERY_S)
                    continue
            self._check_origin(origin)

    def _origin(self) -> str:
        layout = check_topics(self._settings)
        return " ".join([layout.cluster_id, *(layout.topics[name].id for name in WATCHED_TOPICS)])

    def _check_origin(self, origin: str) -> None:
        store = self._monitor.store
        if store.facts.origin not in ("", origin):
            raise UserError(
                f"{store.folder} was filled from other topics: another cluster or --prefix, or topics that have since "
                "been created again. Check --broker and --prefix, or name an empty --data-dir."
            )
        with store.transaction():
            store.facts.origin = origin

    def _follow(self, reader: Reader, meter: LagMeter) -> None:
        while not self.stop.is_set():
            # Whatever happened before this time was published before the round's ends are taken.
            clock_ms = self._monitor.store.facts.clock_ms
            spans = self._unread_spans(reader)
            self.unread, self.trouble = sum(map(len, spans.values())), None
            batch: list[Arrival] = []
            positions: dict[TopicPartition, int] = {}
            for records in reader.read(spans):
                lane = topic, _ = self._lane(TopicPartition(records[0].topic, records[0].partition))
                batch += [Arrival(topic, record.value, record.timestamp, record.headers) for record in records]
                positions[lane] = records[-1].offset + 1
                self.unread = max(0, self.unread - len(records))
                if self.stop.is_set():
                    return
                if len(batch) >= _BATCH_MESSAGES or time.monotonic() >= self._progress_at + _LAG_EVERY_S:
                    self._monitor.add(batch, positions)
                    batch = []
                    self._keep_up_to_date(meter)
            if any(spans.values()):
                self._monitor.add(batch, {self._lane(partition): span.stop for partition, span in spans.items()})
            if clock_ms > self._monitor.store.facts.watched_until_ms:
                self._monitor.note_watched(clock_ms)
            self.unread = 0
            self._keep_up_to_date(meter)
            self.stop.wait(_ROUND_PAUSE_S)

    def _lane(self, partition: TopicPartition) -> TopicPartition:
        return partition.topic.removeprefix(self._settings.topic("")), partition.partition

    def _unread_spans(self, reader: Reader) -> dict[TopicPartition, range]:
        positions, spans = self._monitor.store.positions(), {}
        for partition, extent in reader.extents().items():
            position = positions.get(self._lane(partition), extent.start)
            if position > extent.stop:
                # Reading again does no harm, but first see whether the topic is still the same one.
                self._monitor.add([], {self._lane(partition): extent.start})
                raise UserError(f"{partition.topic} ends before offset {position}, which was read earlier.")
            if position < extent.start:
                self._note_loss(reader, partition, position, extent)
            spans[partition] = range(max(position, extent.start), extent.stop)
        return spans

    def _note_loss(self, reader: Reader, partition: TopicPartition, position: int, extent: range) -> None:
        store, lane = self._monitor.store, self._lane(partition)
        notice(f"Retention deleted {extent.start - position:,} messages of {lane[0]}:{lane[1]} before they were read.")
        self.lost += extent.start - position
        first = reader.first_records({partition: extent}).get(partition)
        with store.transaction():
            store.move({lane: extent.start})
            if lane[0] in (topics.APPLICATIONS, topics.OUTCOMES):
                # A loan whose default went unread would pass for a good one.
                store.facts.watched_from_ms = max(store.facts.watched_from_ms, first.timestamp if first else now_ms())

    def _keep_up_to_date(self, meter: LagMeter) -> None:
        started = self._progress_at = time.monotonic()
        if started >= self._lag_due:
            self._lag_due = started + _LAG_EVERY_S
            self.lags = lags = meter.measure()
            self.lag_points.append(
                LagPoint(now_ms(), sum(lag.messages for lag in lags), max(lag.seconds for lag in lags))
            )
        facts = self._monitor.store.facts
        as_of = self._monitor.read.total(), facts.watched_until_ms, facts.watched_from_ms
        has_work = as_of != self._assessed_as_of or facts.needs_scrub or not self._monitor.latest.has_reference
        if has_work and started >= self._assessment_due:
            self._monitor.assess()
            self._assessed_as_of = as_of
            self._assessment_due = time.monotonic() + _REST_PER_ASSESSMENT * (time.monotonic() - started)
