"""The monitor's web app: the page's static files, the JSON routes that they read, and the Prometheus metrics."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lendstream.events.inputs import MAX_ID_LENGTH
from lendstream.services.monitor import worklists
from lendstream.services.monitor.database import export_person
from lendstream.services.monitor.figures import Figures, Monitor
from lendstream.services.monitor.kafka_feed import KafkaFeed
from lendstream.services.runtime import new_app
from lendstream.times import HOUR_MS

_HEADERS = {
    # The browser itself then refuses other hosts, inline scripts, and any text turned into markup.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
Page = Annotated[int, Query(ge=1, le=1_000_000)]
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


def page_app(monitor: Monitor, feed: KafkaFeed | None) -> FastAPI:
    """With no feed, the page shows a finished replay."""
    app = new_app("Lendstream monitor", _registry(monitor, feed), lambda: not feed or feed.is_healthy())

    @app.middleware("http")
    async def add_headers(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await respond(request)
        response.headers.update(_HEADERS)
        return response

    @app.get("/api/overview")
    async def overview() -> Response:
        stream = feed and {
            "trouble": feed.trouble,
            "lags": feed.lags,
            "lag_points": list(feed.lag_points),
            "unread": feed.unread,
        }
        return _json({"assessment": monitor.latest, "stream": stream, "now_ms": monitor.store.now_ms})

    @app.get("/api/applicant")
    def applicant(id: Annotated[str, Query(min_length=1, max_length=MAX_ID_LENGTH)]) -> Response:
        return _json(export_person(monitor.store.folder, id))

    @app.get("/api/search")
    def search(text: Annotated[str, Query(max_length=2 * MAX_ID_LENGTH)]) -> Response:
        return _json(worklists.search(monitor.store.folder, text))

    @app.get("/api/referrals")
    def referrals(page: Page = 1) -> Response:
        return _json(worklists.referrals(monitor.store.folder, page))

    @app.get("/api/journeys")
    def journeys(hours: Annotated[int, Query(ge=1, le=7 * 24)] = 24, page: Page = 1) -> Response:
        at_risk = worklists.AtRisk.under(monitor.config.policy)
        found = worklists.journeys_at_risk(monitor.store.folder, at_risk, monitor.store.now_ms, hours * HOUR_MS, page)
        return _json(asdict(found) | asdict(at_risk))

    @app.get("/vendor/chart.js")
    def chart_library() -> Response:
        return FileResponse(str(files("lendstream.reports") / "vendor/chart.umd.min.js"))

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _json(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def _registry(monitor: Monitor, feed: KafkaFeed | None) -> CollectorRegistry:
    """Labels hold the names of fields and features, never their values."""

    class Snapshot(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from _of_models(monitor.latest)
            yield from _of_store(monitor)
            if feed:
                yield from _of_kafka(feed)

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
    mix = latest.decisions
    help = "Of the latest applications, those that the policy decided so."
    yield _metric("decisions", help, list(mix.counts.items()), "decision")
    help = "Of those approved or declined that have a final decision, the share where it goes the other way."
    yield _metric("override_ratio", help, [] if mix.override_rate is None else [(mix.override_rate,)])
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


def _of_kafka(feed: KafkaFeed) -> Iterator[Metric]:
    lags, labels = feed.lags, ("topic", "partition")
    messages = [(lag.topic, lag.partition, lag.messages) for lag in lags]
    yield _metric("worker_lag_messages", "Offsets that the workers have not committed.", messages, *labels)
    seconds = [(lag.topic, lag.partition, lag.seconds) for lag in lags]
    yield _metric("worker_lag_seconds", "The age of the oldest of them.", seconds, *labels)
    yield _metric("unread_messages", "Offsets that the monitor has yet to read.", [(feed.unread,)])
    yield _metric("lost_messages_total", "Offsets that retention deleted before it read them.", [(feed.lost,)])
    yield _metric("connected", "1 while Kafka answers.", [(feed.trouble is None,)])
