"""Every metric of the worker. Counters count only what was committed, and no label holds personal data."""

import time
from collections import Counter as Counts
from collections.abc import Mapping, Sequence, Set, Sized

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lendstream._util.progress import notice
from lendstream.engine.ports import PartitionStatus, Tally, TopicPartition
from lendstream.events.topics import INPUT_TOPICS, OUTPUT_TOPICS
from lendstream.streams.worker.cluster import Fenced, Interrupted
from lendstream.streams.worker.histogram import BatchHistogram
from lendstream.streams.worker.sources import SourceReader
from lendstream.streams.worker.table import Replica
from lendstream.times import now_ms

STALLED_AFTER_S = 60
_SECONDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)
_PROBABILITIES = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_IRREGULAR_KINDS = ("late", "repeated", "rerouted", "dead", "erased", "timed_out")


class Metrics:
    def __init__(self, policy_version: str) -> None:
        self.is_ready = False
        self.registry = registry = CollectorRegistry()
        self._policy_version = policy_version
        self._progress_at = time.time()
        self._last_trouble = ""
        self._assignment_gauges: list[Gauge] = []
        ProcessCollector(registry=registry)

        gauge = self._assignment_gauge
        self._lag_messages = gauge("lag_messages", "Offsets not yet processed.", "topic", "partition")
        self._lag_seconds = gauge("lag_seconds", "How long the oldest unprocessed message has been in Kafka.")
        self._restore_remaining = gauge("restore_remaining_messages", "Changelog offsets still to restore.")
        self._standby_lag = gauge("standby_lag_messages", "Changelog offsets that a standby has yet to read.")
        self._state_bytes = gauge("state_bytes", "The size of RocksDB's tables, on disk and in memory.")
        self._state_keys = gauge("state_keys", "RocksDB's estimate of its keys.")
        self._held = gauge("held_events", "Events read, but waiting for earlier ones on other topics.")
        self._parked = gauge("parked_applications", "Applications waiting for features from other partitions.")
        self._replaying = gauge("replaying", "1 while a replay's marks drive the partition's clock.")
        self._clock = gauge("clock_timestamp_seconds", "The partition's event time.")
        self._partitions = gauge("partitions", "Partitions that this worker holds.", "role")
        self._bundle = gauge("bundle_info", "The versions that score.", "bundle", "policy")
        ready = Gauge("lendstream_ready", "1 once the assigned partitions are restored.", registry=registry)
        ready.set_function(lambda: self.is_ready)
        progress = Gauge("lendstream_last_progress_timestamp_seconds", "The last good poll.", registry=registry)
        progress.set_function(lambda: self._progress_at)

        counter = self._counter
        self._events = counter("events", "Events applied.", topic=INPUT_TOPICS)
        self._irregular = counter("irregular_events", "Events off the usual path.", kind=_IRREGULAR_KINDS)
        self._outputs = counter("outputs", "Records published.", topic=OUTPUT_TOPICS)
        self._interventions = counter("interventions", "Interventions published.", rule=(), status=())
        self._interruptions = counter(
            "interruptions", "Times that uncommitted work was dropped.", cause=(Interrupted.cause, Fenced.cause)
        )
        self.restored_records = counter("restored_records", "Changelog records read.")
        self.rebalances = counter("rebalances", "Assignments received.")

        self._commit_duration = Histogram(
            "lendstream_commit_duration_seconds", "One transaction.", buckets=_SECONDS, registry=registry
        )
        self._latency = BatchHistogram(
            "lendstream_score_latency_seconds",
            "From an event's Kafka timestamp to its score's commit.",
            "topic",
            _SECONDS,
            registry,
        )
        self._scores = BatchHistogram(
            "lendstream_score_probability", "Scores issued.", "score", _PROBABILITIES, registry
        )

    def _assignment_gauge(self, name: str, help: str, *labels: str) -> Gauge:
        gauge = Gauge(f"lendstream_{name}", help, labels or ["partition"], registry=self.registry)
        self._assignment_gauges.append(gauge)
        return gauge

    def _counter(self, name: str, help: str, **known_values: Sequence[str]) -> Counter:
        counter = Counter(f"lendstream_{name}_total", help, known_values, registry=self.registry)
        # A series that starts at zero shows its first increase.
        for values in known_values.values():
            for value in values:
                counter.labels(value)
        return counter

    @property
    def is_progressing(self) -> bool:
        return time.time() - self._progress_at < STALLED_AFTER_S

    def note_fetch(self, trouble: Interrupted | None) -> None:
        if trouble:
            self._report(f"Waiting for Kafka: {trouble}")
        else:
            self._progress_at = time.time()

    def note_interruption(self, interruption: Interrupted) -> None:
        self._interruptions.labels(interruption.cause).inc()
        self._report(f"Going back to the last commit: {interruption}")

    def _report(self, trouble: str) -> None:
        if trouble != self._last_trouble:
            notice(trouble)
        self._last_trouble = trouble

    def count_commit(
        self, duration_s: float, outputs: Mapping[TopicPartition, Sized], tallies: Sequence[Tally]
    ) -> None:
        self._last_trouble = ""
        self._commit_duration.observe(duration_s)
        published: Counts[str] = Counts()
        for (topic, _), records in outputs.items():
            published[topic] += len(records)
        for topic, amount in published.items():
            self._outputs.labels(topic).inc(amount)
        committed_ms = now_ms()
        for tally in tallies:
            for topic, amount in tally.events.items():
                self._events.labels(topic).inc(amount)
            for kind, amount in tally.irregular.items():
                self._irregular.labels(kind).inc(amount)
            for labels, amount in tally.interventions.items():
                self._interventions.labels(*labels).inc(amount)
            for score, values in tally.scores.items():
                self._scores.observe(score, values)
            for topic, arrivals_ms in tally.arrivals_ms.items():
                self._latency.observe(topic, [(committed_ms - arrival_ms) / 1000 for arrival_ms in arrivals_ms])

    def show_restore(self, remaining: Mapping[int, int]) -> None:
        for partition, amount in remaining.items():
            self._restore_remaining.labels(partition).set(amount)

    def show_standbys(self, unread: Mapping[int, int]) -> None:
        for partition, amount in unread.items():
            self._standby_lag.labels(partition).set(amount)

    def show_assignment(self, actives: Set[int], standbys: Set[int]) -> None:
        self._partitions.labels("active").set(len(actives))
        self._partitions.labels("standby").set(len(standbys))
        self.is_ready = True

    def clear_assignment(self) -> None:
        self.is_ready = False
        for gauge in self._assignment_gauges:
            gauge.clear()

    def show_state(self, replicas: Mapping[int, Replica]) -> None:
        for partition, replica in replicas.items():
            measure = replica.database.property_int_value
            sizes = measure("rocksdb.total-sst-files-size"), measure("rocksdb.cur-size-all-mem-tables")
            self._state_bytes.labels(partition).set(sum(filter(None, sizes)))
            self._state_keys.labels(partition).set(measure("rocksdb.estimate-num-keys") or 0)

    def show_progress(
        self, statuses: Mapping[int, PartitionStatus], reader: SourceReader, positions: Mapping[TopicPartition, int]
    ) -> None:
        now = now_ms()
        oldest_ms = {partition: status.oldest_held_ms or now for partition, status in statuses.items()}
        for lane, position in positions.items():
            self._lag_messages.labels(*lane).set(max(0, reader.fetcher.stable_offsets.get(lane, 0) - position))
            if reader.fetcher.unread(lane):
                oldest_ms[lane[1]] = min(oldest_ms[lane[1]], reader.timestamps_ms.get(lane, now))
        for partition, status in statuses.items():
            self._lag_seconds.labels(partition).set(max(0, now - oldest_ms[partition]) / 1000)
            self._held.labels(partition).set(status.held)
            self._parked.labels(partition).set(status.parked)
            self._replaying.labels(partition).set(status.replaying)
            if status.clock_ms is not None:
                self._clock.labels(partition).set(status.clock_ms / 1000)
        self._bundle.clear()
        for version in {status.bundle for status in statuses.values()}:
            self._bundle.labels(version, self._policy_version).set(1)
