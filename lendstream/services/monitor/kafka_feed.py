"""Feeds the monitor from Kafka, in rounds: each reads every topic to where it ended when the round began."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from aiokafka import TopicPartition

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.deployment import read_deployment
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.services.monitor.figures import Monitor
from lendstream.services.monitor.row_batch import INPUTS, OUTPUTS, WATCHED_TOPICS, Arrival
from lendstream.streams.connecting import KafkaUnavailableError
from lendstream.streams.follower import Loss, TopicReplacedError, arrived_ms, log_loss
from lendstream.streams.lag import Lag, LagMeter
from lendstream.streams.reading import Reader
from lendstream.streams.topics import DELIVERIES, check_topics
from lendstream.times import MINUTE_MS, format_time, now_ms

STALLED_AFTER_S = 120
_READ_TOPICS = (*WATCHED_TOPICS, topics.CONTROL)
# An erasure or a receipt is read after the messages that it concerns.
_READ_LAST = (topics.APPLICANTS, DELIVERIES)
_ROUND_PAUSE_S = 0.5
_BATCH_MESSAGES = 20_000
_LAG_EVERY_S = 2
_LAG_POINTS = 150
# An assessment waits this many times its own length for the next, so that reading keeps most of the core.
_REST_PER_ASSESSMENT = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LagPoint:
    time_ms: int
    messages: int
    seconds: float


class KafkaFeed:
    """Reads Kafka into a monitor, and measures the workers' lag.

    One thread calls `run`. Others may read the public attributes.
    """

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
        # These are not stored, so the control topic is read whole on each connection.
        self._control_positions: dict[TopicPartition, int] = {}
        self._deployment_number = 0
        self._check_origin()

    def is_healthy(self) -> bool:
        return time.monotonic() - self._progress_at < STALLED_AFTER_S

    def run(self) -> None:
        """Waits out an outage. Raises `UserError` for what waiting cannot mend, such as replaced topics."""
        while not self.stop.is_set():
            try:
                topic_ids = self._check_origin()
                # A replay's marks say how far its history goes, which lets cohorts mature.
                with (
                    Reader(
                        self._settings, _READ_TOPICS, topic_ids=topic_ids, on_loss=self._note_loss, skip_marks=False
                    ) as reader,
                    LagMeter(self._settings) as meter,
                ):
                    self._control_positions, self._deployment_number = {}, 0
                    self._rewind_truncated(reader)
                    while not self.stop.is_set():
                        self._read_round(reader, meter)
                        self.stop.wait(_ROUND_PAUSE_S)
            except (KafkaUnavailableError, TopicReplacedError) as error:
                if self.trouble is None and not self.stop.is_set():
                    log.warning("Waiting for Kafka: %s", error)
                self.trouble, self.lags = str(error), []
                self.stop.wait(_LAG_EVERY_S)

    def _check_origin(self) -> dict[str, str]:
        """Returns the topics' ids, if they are the topics that filled the store."""
        layout, store = check_topics(self._settings), self._monitor.store
        topic_ids = {name: layout.topics[name].id for name in (*INPUTS, *OUTPUTS)}
        origin = " ".join([layout.cluster_id, *topic_ids.values()])
        if store.facts.origin not in ("", origin):
            raise UserError(
                f"{store.folder} was filled from other topics: another cluster or --prefix, or topics that have since "
                "been created again. Check --broker and --prefix, or name an empty --data-dir."
            )
        with store.transaction():
            store.facts.origin = origin
        return topic_ids

    def _rewind_truncated(self, reader: Reader) -> None:
        """A log that has lost its end is read again from its start, since a repeat changes no figure."""
        positions, ends = self._positions(), reader.ends(of_log=True)
        if truncated := [partition for partition, end in ends.items() if positions.get(partition, 0) > end]:
            self._store([], {partition: extent.start for partition, extent in reader.extents(truncated).items()})

    def _read_round(self, reader: Reader, meter: LagMeter) -> None:
        # Whatever happened before this time was published before the round's ends are taken.
        clock_ms = self._monitor.store.facts.clock_ms
        earlier_ends = reader.ends()
        # A new store, too, must hear of erasures that Kafka has already deleted.
        from_start = dict.fromkeys(self._of(earlier_ends, topics.APPLICANTS), 0)
        spans = reader.unread(from_start | self._positions() | self._control_positions)
        self._read_deployments(reader, {each: spans.pop(each) for each in self._of(spans, topics.CONTROL)})
        self.unread, self.trouble = sum(map(len, spans.values())), None
        last = {each: spans.pop(each) for each in self._of(spans, *_READ_LAST)}
        last = {each: range(span.start, max(span.start, earlier_ends[each])) for each, span in last.items()}
        if not (self._read_spans(reader, meter, spans) and self._read_spans(reader, meter, last)):
            return
        if clock_ms > self._monitor.store.facts.watched_until_ms:
            self._monitor.note_watched(clock_ms)
        self.unread = 0
        self._keep_up_to_date(meter)

    def _of(self, partitions: Iterable[TopicPartition], *names: str) -> list[TopicPartition]:
        return [each for each in partitions if self._settings.unprefixed(each.topic) in names]

    def _read_spans(self, reader: Reader, meter: LagMeter, spans: dict[TopicPartition, range]) -> bool:
        """Returns False if it was told to stop before their end."""
        batch: list[Arrival] = []
        positions: dict[TopicPartition, int] = {}
        for records in reader.read(spans):
            last = records[-1]
            topic = self._settings.unprefixed(last.topic)
            batch += [Arrival(topic, record.value, arrived_ms(record), record.headers) for record in records]
            positions[TopicPartition(last.topic, last.partition)] = last.offset + 1
            self.unread = max(0, self.unread - len(records))
            if self.stop.is_set():
                return False
            if len(batch) >= _BATCH_MESSAGES or time.monotonic() >= self._progress_at + _LAG_EVERY_S:
                self._store(batch, positions)
                batch = []
                self._keep_up_to_date(meter)
        if any(spans.values()):
            self._store(batch, {partition: span.stop for partition, span in spans.items()})
        return True

    def _read_deployments(self, reader: Reader, spans: dict[TopicPartition, range]) -> None:
        for records in reader.read(spans):
            for deployment in filter(None, (read_deployment(record.value) for record in records)):
                if deployment.number > self._deployment_number:
                    self._deployment_number = deployment.number
                    self._monitor.config = deployment.config
        self._control_positions = {partition: span.stop for partition, span in spans.items()}

    def _positions(self) -> dict[TopicPartition, int]:
        stored = self._monitor.store.positions().items()
        return {TopicPartition(self._settings.topic(topic), number): offset for (topic, number), offset in stored}

    def _store(self, batch: list[Arrival], positions: dict[TopicPartition, int]) -> None:
        unprefixed = self._settings.unprefixed
        self._monitor.add(batch, {(unprefixed(topic), number): offset for (topic, number), offset in positions.items()})

    def _note_loss(self, loss: Loss) -> None:
        topic = self._settings.unprefixed(loss.partition.topic)
        if loss.partition in self._positions():
            log_loss(loss)
            self.lost += len(loss.offsets)
        if topic == topics.APPLICANTS:
            log.warning(
                "Kafka may have deleted requests for erasure, so nothing before %s is kept.", format_time(loss.until_ms)
            )
        self._monitor.note_lost(topic, loss.until_ms, {(topic, loss.partition.partition): loss.offsets.stop})

    def _keep_up_to_date(self, meter: LagMeter) -> None:
        started = self._progress_at = time.monotonic()
        if started >= self._lag_due:
            self._lag_due = started + _LAG_EVERY_S
            self.lags = lags = meter.measure()
            self.lag_points.append(
                LagPoint(now_ms(), sum(lag.messages for lag in lags), max(lag.seconds for lag in lags))
            )
        facts = self._monitor.store.facts
        # Journeys fall silent with no message to say so.
        minute = self._monitor.store.now_ms // MINUTE_MS
        as_of = self._monitor.read.total(), self.lost, facts.watched_until_ms, minute
        has_work = as_of != self._assessed_as_of or facts.needs_scrub or not self._monitor.latest.has_reference
        if has_work and started >= self._assessment_due:
            started = time.monotonic()
            self._monitor.assess()
            self._assessed_as_of = as_of
            self._assessment_due = time.monotonic() + _REST_PER_ASSESSMENT * (time.monotonic() - started)
