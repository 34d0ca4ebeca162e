"""The monitor's Prometheus metrics. Labels hold the names of fields and features, never their values."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lendstream.services.monitor.core import Figures, Monitor
from lendstream.services.monitor.following import Follower

# The labels' values, then the sample's.
Samples = Iterable[tuple[str | int | float, ...]]

_ACCURACY = {
    "auc": ("auc", "AUC on the latest mature scores."),
    "auc_margin": ("auc_margin", "Half the width of that AUC's 95% interval."),
    "brier_score": ("brier", "Their mean squared error."),
    "calibration_error_ratio": ("calibration_error", "The mean distance between score and observed rate, by group."),
    "predicted_ratio": ("predicted_rate", "Their mean score."),
    "observed_ratio": ("observed_rate", "The share of them for which the target came true."),
    "mature_scores": ("rows", "How many they are."),
}


def new_registry(monitor: Monitor, follower: Follower | None) -> CollectorRegistry:
    class Snapshot(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from _of_models(monitor.latest)
            yield from _of_store(monitor)
            if follower:
                yield from _of_kafka(follower)

    registry = CollectorRegistry()
    registry.register(Snapshot())
    ProcessCollector(registry=registry)
    return registry


def _metric(name: str, help: str, samples: Samples, *labels: str) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"lendstream_monitor_{name}", help, labels=labels)
    for *values, value in samples:
        family.add_metric([str(text) for text in values], float(value))
    return family


def _of_models(latest: Figures) -> Iterator[Metric]:
    measured = [one for one in latest.drift if one.status != "waiting"]
    drifted: list[tuple[str, str, bool]] = [(one.kind, one.name, one.status == "drifted") for one in measured]
    drifted.append(("decisions", "approval_rate", latest.approvals.drifted))
    subject = "kind", "name"
    yield _metric("drifted", "1 while it has drifted.", drifted, *subject)
    yield _metric("psi", "PSI against training.", [(one.kind, one.name, one.psi) for one in measured], *subject)
    floors = [(one.kind, one.name, one.noise_floor) for one in measured]
    yield _metric("psi_noise_floor", "The PSI that chance exceeds about once in 1,000 times.", floors, *subject)
    issues = latest.input_issues
    help = "Of the latest applications, those with an input issue on the field."
    yield _metric("input_issues", help, [(one.field, one.applications) for one in issues], "field")
    yield _metric("input_issue_ratio", "Their share.", [(one.field, one.share) for one in issues], "field")
    regimes = latest.approvals.regimes
    yield _metric("approval_ratio", "The approval rate since its last change.", [(one.rate,) for one in regimes[-1:]])
    changes = [(one.from_ms / 1000,) for one in regimes[1:][-1:]]
    yield _metric("approval_change_timestamp_seconds", "The event time of that change.", changes)
    for name, (field, help) in _ACCURACY.items():
        samples = [(one.bundle, one.target, getattr(one, field)) for one in latest.accuracy]
        yield _metric(name, help, samples, "bundle", "target")
    known = [(latest.bundle, latest.has_reference)]
    yield _metric("has_reference", "1 if the monitor has the bundle that serves.", known, "bundle")


def _of_store(monitor: Monitor) -> Iterator[Metric]:
    latest = monitor.latest
    yield _metric("messages_total", "Messages read.", monitor.read.items(), "topic")
    yield _metric("skipped_messages_total", "Messages that were not valid.", monitor.skipped.items(), "topic")
    yield _metric("store_rows", "Rows in the store.", [(latest.store_rows,)])
    yield _metric("store_bytes", "The store's size on disk.", [(latest.store_bytes,)])
    yield _metric("sample_ratio", "The share of applicants who are followed to the end.", [(latest.sample_share,)])


def _of_kafka(follower: Follower) -> Iterator[Metric]:
    lags, labels = follower.lags, ("topic", "partition")
    messages = [(lag.topic, lag.partition, lag.messages) for lag in lags]
    yield _metric("worker_lag_messages", "Offsets that the workers have not committed.", messages, *labels)
    seconds = [(lag.topic, lag.partition, lag.seconds) for lag in lags]
    yield _metric("worker_lag_seconds", "The age of the oldest of them.", seconds, *labels)
    yield _metric("unread_messages", "Offsets that the monitor has yet to read.", [(follower.unread,)])
    yield _metric("lost_messages_total", "Offsets that retention deleted before it read them.", [(follower.lost,)])
    yield _metric("connected", "1 while Kafka answers.", [(follower.trouble is None,)])
