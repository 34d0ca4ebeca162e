"""The metrics and probes of any worker. Counters count only what was committed, and no label holds personal data."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lendstream.engine.ports import TopicPartition
from lendstream.http_server import Listener, probes, serving_in_thread
from lendstream.streams.wire.errors import Fenced, Interrupted
from lendstream.streams.worker.replicas import Replica
from lendstream.streams.worker.sources import SourceReader
from lendstream.times import now_ms

logger = logging.getLogger(__name__)

STALLED_AFTER_S = 60
SECONDS_BUCKETS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)


class HostMetrics:
    """A processor adds its own metrics with `gauge` and `counter`."""

    def __init__(self) -> None:
        self.is_ready = False
        self.registry = registry = CollectorRegistry()
        self._progress_at = time.time()
        self._last_trouble = ""
        self._gauges: list[Gauge] = []
        ProcessCollector(registry=registry)

        gauge = self.gauge
        self._lag_messages = gauge("lag_messages", "Offsets not yet processed, to the log's end.", "topic", "partition")
        self._lag_seconds = gauge("lag_seconds", "How long the oldest unprocessed message has been in Kafka.")
        self._restore_remaining = gauge("restore_remaining_messages", "Changelog offsets still to restore.")
        self._standby_lag = gauge("standby_lag_messages", "Changelog offsets that a standby has yet to read.")
        self._state_bytes = gauge("state_bytes", "The size of RocksDB's tables, on disk and in memory.")
        self._state_keys = gauge("state_keys", "RocksDB's estimate of its keys.")
        self._needs_compaction = gauge("erasure_pending", "1 while RocksDB's files may still hold erased data.")
        self._partitions = gauge("partitions", "Partitions that this worker holds.", "role")
        ready = Gauge("lendstream_ready", "1 once the assigned partitions are restored.", registry=registry)
        ready.set_function(lambda: self.is_ready)
        progress = Gauge("lendstream_last_progress_timestamp_seconds", "The last good poll.", registry=registry)
        progress.set_function(lambda: self._progress_at)

        counter = self.counter
        self._outputs = counter("outputs", "Records published.", topic=())
        self._interruptions = counter(
            "interruptions", "Times that uncommitted work was dropped.", cause=(Interrupted.cause, Fenced.cause)
        )
        self.restored_records = counter("restored_records", "Changelog records read.")
        self.rebalances = counter("rebalances", "Assignments received.")
        self._commit_duration = Histogram(
            "lendstream_commit_duration_seconds", "One transaction.", buckets=SECONDS_BUCKETS, registry=registry
        )

    def gauge(self, name: str, help: str, *labels: str) -> Gauge:
        """A gauge that is cleared when the assignment ends. Its label is `partition`, unless others are given."""
        gauge = Gauge(f"lendstream_{name}", help, labels or ["partition"], registry=self.registry)
        self._gauges.append(gauge)
        return gauge

    def counter(self, name: str, help: str, **known_values: Sequence[str]) -> Counter:
        """A counter with these labels. A series of a known value starts at zero, so that its first increase shows."""
        counter = Counter(f"lendstream_{name}_total", help, known_values, registry=self.registry)
        for values in known_values.values():
            for value in values:
                counter.labels(value)
        return counter

    @contextmanager
    def served(self, host: str, port: int | None) -> Iterator[None]:
        """Serves /metrics, /healthz and /readyz during the block, if there is a port."""
        if port is None:
            yield
            return
        app = probes(self.registry, lambda: self.is_progressing, lambda: self.is_ready)
        with serving_in_thread(app, Listener(host=host, port=port, public=True)) as url:
            logger.info("Serving /metrics, /healthz and /readyz on %s", url)
            yield

    def expect_outputs(self, topics: Iterable[str]) -> None:
        for topic in topics:
            self._outputs.labels(topic)

    @property
    def is_progressing(self) -> bool:
        return time.time() - self._progress_at < STALLED_AFTER_S

    def note_fetch(self, trouble: Interrupted | None) -> None:
        if trouble:
            self._warn_once(f"Waiting for Kafka: {trouble}")
        else:
            self._progress_at = time.time()

    def note_interruption(self, interruption: Interrupted) -> None:
        self._interruptions.labels(interruption.cause).inc()
        self._warn_once(f"Going back to the last commit: {interruption}")

    def _warn_once(self, trouble: str) -> None:
        if trouble != self._last_trouble:
            logger.warning("%s", trouble)
        self._last_trouble = trouble

    def count_commit(self, duration_s: float, outputs: Mapping[TopicPartition, Sized]) -> None:
        self._last_trouble = ""
        self._commit_duration.observe(duration_s)
        published: dict[str, int] = {}
        for (topic, _), records in outputs.items():
            published[topic] = published.get(topic, 0) + len(records)
        for topic, amount in published.items():
            self._outputs.labels(topic).inc(amount)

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
        for gauge in self._gauges:
            gauge.clear()

    def show_state(self, replicas: Mapping[int, Replica]) -> None:
        for partition, replica in replicas.items():
            measure = replica.database.property_int_value
            sizes = measure("rocksdb.total-sst-files-size"), measure("rocksdb.cur-size-all-mem-tables")
            self._state_bytes.labels(partition).set(sum(filter(None, sizes)))
            self._state_keys.labels(partition).set(measure("rocksdb.estimate-num-keys") or 0)
            self._needs_compaction.labels(partition).set(replica.needs_compaction)

    def show_lag(
        self, reader: SourceReader, positions: Mapping[TopicPartition, int], oldest_held_ms: Mapping[int, int]
    ) -> None:
        now = now_ms()
        oldest_ms = dict(oldest_held_ms)
        for source, position in positions.items():
            self._lag_messages.labels(*source).set(max(0, reader.fetcher.end_offsets.get(source, 0) - position))
            unread_since_ms = reader.unread_since_ms.get(source, now)
            oldest_ms[source.partition] = min(oldest_ms.get(source.partition, now), unread_since_ms)
        for partition, since_ms in oldest_ms.items():
            self._lag_seconds.labels(partition).set(max(0, now - since_ms) / 1000)
