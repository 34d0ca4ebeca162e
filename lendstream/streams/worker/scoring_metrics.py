"""The metrics of the engine: what it applied, scored and decided, and where each partition stands."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from prometheus_client import CollectorRegistry
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from lendstream.engine.ports import PartitionStatus, Tally
from lendstream.events.topics import INPUT_TOPICS
from lendstream.streams.worker.metrics import SECONDS_BUCKETS, HostMetrics
from lendstream.times import now_ms

_PROBABILITY_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_IRREGULAR_KINDS = ("late", "repeated", "rerouted", "dead", "erased", "timed_out")
_DECISIONS = ("approve", "refer", "decline")


class ScoringMetrics:
    def __init__(self, host: HostMetrics) -> None:
        gauge, counter = host.gauge, host.counter
        self._held = gauge("held_events", "Events read, but waiting for earlier ones on other topics.")
        self._parked = gauge("parked_applications", "Applications waiting for features from other partitions.")
        self._replaying = gauge("replaying", "1 while a replay's marks drive the partition's clock.")
        self._clock = gauge("clock_timestamp_seconds", "The partition's event time.")
        self._bundle = gauge("bundle_info", "The versions that score.", "bundle", "policy")
        self._events = counter("events", "Events applied.", topic=INPUT_TOPICS)
        self._irregular = counter("irregular_events", "Events off the usual path.", kind=_IRREGULAR_KINDS)
        self._input_issues = counter("input_issues", "Issues in the fields of scored applications.", field=())
        self._decisions = counter("decisions", "Decisions published.", decision=_DECISIONS)
        self._interventions = counter("interventions", "Interventions published.", rule=(), status=())
        self._latency = BatchHistogram(
            "lendstream_score_latency_seconds",
            "From an event's Kafka timestamp to its score's commit.",
            "topic",
            SECONDS_BUCKETS,
            host.registry,
        )
        self._scores = BatchHistogram(
            "lendstream_score_probability", "Scores issued.", "score", _PROBABILITY_BUCKETS, host.registry
        )

    def count(self, tallies: Sequence[Tally]) -> None:
        committed_ms = now_ms()
        for tally in tallies:
            for counter, counts in (
                (self._events, tally.events),
                (self._irregular, tally.irregular),
                (self._input_issues, tally.input_issues),
                (self._decisions, tally.decisions),
            ):
                for label, amount in counts.items():
                    counter.labels(label).inc(amount)
            for labels, amount in tally.interventions.items():
                self._interventions.labels(*labels).inc(amount)
            for score, values in tally.scores.items():
                self._scores.observe(score, values)
            for topic, arrivals_ms in tally.arrivals_ms.items():
                self._latency.observe(topic, [(committed_ms - arrival_ms) / 1000 for arrival_ms in arrivals_ms])

    def show(self, statuses: Mapping[int, PartitionStatus], policy_version: str) -> None:
        for partition, status in statuses.items():
            self._held.labels(partition).set(status.held)
            self._parked.labels(partition).set(status.parked)
            self._replaying.labels(partition).set(status.replaying)
            if status.clock_ms is not None:
                self._clock.labels(partition).set(status.clock_ms / 1000)
        self._bundle.clear()
        for version in {status.bundle for status in statuses.values() if status.bundle}:
            self._bundle.labels(version, policy_version).set(1)


class _Series(NamedTuple):
    cumulative_counts: list[int]
    total: float


class BatchHistogram(Collector):
    """A Prometheus histogram that takes whole batches, where prometheus_client's costs microseconds per value."""

    def __init__(self, name: str, help: str, label: str, edges: Sequence[float], registry: CollectorRegistry) -> None:
        self._name, self._help, self._label = name, help, label
        self._edges = [*edges, inf]
        # Each is replaced whole, because another thread reads them.
        self._series: dict[str, _Series] = {}
        registry.register(self)

    def observe(self, label_value: str, values: Sequence[float]) -> None:
        ordered = sorted(values)
        counts, total = self._series.get(label_value) or _Series([0] * len(self._edges), 0.0)
        counts = [count + bisect_right(ordered, edge) for count, edge in zip(counts, self._edges, strict=True)]
        self._series[label_value] = _Series(counts, total + sum(ordered))

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._help, labels=[self._label])
        for label_value, (counts, total) in self._series.copy().items():
            family.add_metric([label_value], list(zip(map(floatToGoString, self._edges), counts, strict=True)), total)
        yield family
