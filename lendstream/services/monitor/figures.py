"""The monitor itself: takes batches of messages from any source, and assesses what it holds."""

import sqlite3
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lendstream.config import ServingConfig
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.models.bundle import Bundle
from lendstream.models.registry import BundleRegistry
from lendstream.services.monitor import business, cohorts, form, latest, windows
from lendstream.services.monitor.business import (
    Approvals,
    DecisionMix,
    Funnel,
    measure_approvals,
    measure_decisions,
    measure_funnels,
)
from lendstream.services.monitor.cohorts import Accuracy, measure_accuracy
from lendstream.services.monitor.database import KEEP_MS, MonitorStore, Positions
from lendstream.services.monitor.drift import PSI_LIMIT, Drift, measure_drift
from lendstream.services.monitor.erased import drop_expired_totals, erasures_with_rows
from lendstream.services.monitor.form import Form, measure_form
from lendstream.services.monitor.latest import (
    FieldIssues,
    Histogram,
    Latency,
    applicants_to_show,
    input_issues,
    latest_interventions,
    score_histograms,
    score_latency,
)
from lendstream.services.monitor.row_batch import WATCHED_TOPICS, Arrival, FieldReader, RowBatch
from lendstream.services.monitor.trimming import DEFAULT_MAX_ROWS, Sample, count_rows, drop_expired, trim
from lendstream.services.monitor.worklists import AtRisk
from lendstream.times import DAY_MS, NEVER

_SCRUB_EVERY_S = 600


@dataclass(frozen=True)
class Figures:
    """All that the page and the metrics show of the store."""

    clock_ms: int | None
    # The bundle behind the latest score, and whether the monitor has it.
    bundle: str
    has_reference: bool
    # The figures go back this far at most. Null if nothing expires.
    kept_days: int | None
    sample_share: float
    store_rows: int
    store_bytes: int
    drift: list[Drift]
    input_issues: list[FieldIssues]
    decisions: DecisionMix
    approvals: Approvals
    accuracy: list[Accuracy]
    funnels: list[Funnel]
    form: Form
    histograms: list[Histogram]
    latency: Latency | None
    interventions: list[dict[str, Any]]
    applicants: list[str]
    # What `p_default` predicts, in words, if the bundle says.
    default_means: str | None
    psi_limit: float = PSI_LIMIT


class Monitor:
    """Stores messages and computes the figures. `bundle` is used until a score names another one in `registry`.

    One thread feeds it and calls `assess`. Others may read `latest`, `read` and `skipped`.
    """

    def __init__(
        self,
        bundle: Bundle,
        data_dir: Path,
        max_rows: int = DEFAULT_MAX_ROWS,
        *,
        registry: BundleRegistry | None = None,
        keep_ms: int = KEEP_MS,
    ) -> None:
        self.store = MonitorStore(data_dir, keep_ms)
        self.read = Counter(dict.fromkeys(WATCHED_TOPICS, 0))
        self.skipped = self.read.copy()
        # Whoever feeds the monitor keeps this up to date.
        self.config = ServingConfig()
        self._fields = FieldReader(bundle, self.config)
        self._given = bundle
        self._bundles = registry or BundleRegistry([bundle])
        self._max_rows = max_rows
        self._rows = count_rows(self.store)
        self._scrub_after = time.monotonic()
        self.latest = self.assess()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with closing(self.store) as store:
            if isinstance(error, sqlite3.OperationalError):
                raise UserError(f"cannot write to {store.folder}: {error}. Check its disk, and start again.") from None
            if store.facts.needs_scrub:
                store.scrub()

    def add(self, batch: Iterable[Arrival], positions: Positions | None = None) -> None:
        """Stores the batch and the offsets after it in one transaction. Messages may come again, and in any order.

        But a receipt counts only if its intervention came no later, and an erased person is counted in the totals
        only for what came no later than the erasure.
        """
        store = self.store
        serving = self._bundles.find(self._serving_version()) or self._given
        if self._fields.bundle is not serving or self._fields.config is not self.config:
            self._fields = FieldReader(serving, self.config)
        rows = RowBatch(self._bundles, self._fields)
        for arrival in batch:
            rows.add(arrival)
            self.read[arrival.topic] += 1
        with store.transaction():
            self._rows += store.insert(rows.tables, rows.actions, rows.people)
            store.note_deliveries(rows.deliveries)
            for erasure in erasures_with_rows(store, rows.erasures):
                for figures in business, form, latest, windows:
                    figures.count_erased(store, erasure)
                cohorts.count_erased(store, erasure, serving.labels)
            for applicant_id, until_ms in rows.erasures.items():
                self._rows -= store.erase(applicant_id, until_ms)
            if self._rows > self._max_rows:
                self._rows = trim(store, self._rows, self._max_rows)
            store.move(positions or {})
            store.facts.clock_ms = max(store.facts.clock_ms, rows.clock_ms)
            store.facts.has_replayed |= rows.has_replayed
            store.facts.has_live |= rows.has_live
        self.skipped.update(rows.skipped)

    def note_lost(self, topic: str, until_ms: int, positions: Positions) -> None:
        """Says that Kafka deleted some of the topic's messages before that time unread, and where it goes on."""
        store = self.store
        with store.transaction():
            store.move(positions)
            if topic in (topics.APPLICATIONS, topics.OUTCOMES):
                # A loan whose default went unread would pass for a good one.
                store.facts.watched_from_ms = max(store.facts.watched_from_ms, until_ms)
            elif topic == topics.APPLICANTS:
                # Anyone may have asked to be erased.
                self._rows -= store.erase_everyone_before(until_ms)

    def note_watched(self, until_ms: int) -> None:
        """Says that every event before that time has been added, which is what lets cohorts mature."""
        with self.store.transaction():
            self.store.facts.watched_until_ms = max(self.store.facts.watched_until_ms, until_ms)

    def assess(self) -> Figures:
        store = self.store
        with store.transaction():
            self._rows -= drop_expired(store)
            drop_expired_totals(store)
        if store.facts.needs_scrub and time.monotonic() >= self._scrub_after:
            store.scrub()
            self._scrub_after = time.monotonic() + _SCRUB_EVERY_S
        version = self._serving_version()
        serving = self._bundles.find(version)
        known = serving or self._given
        sample, histograms = Sample(store), score_histograms(store, version)
        self.latest = Figures(
            clock_ms=None if store.facts.clock_ms == -NEVER else store.facts.clock_ms,
            bundle=version,
            has_reference=serving is not None,
            kept_days=None if store.keep_ms == NEVER else store.keep_ms // DAY_MS,
            sample_share=sample.share,
            store_rows=self._rows,
            store_bytes=store.size_bytes(),
            drift=measure_drift(store, serving, known),
            input_issues=input_issues(store),
            decisions=measure_decisions(store),
            approvals=measure_approvals(store, next((one.mean for one in histograms if one.name == "p_approve"), None)),
            accuracy=measure_accuracy(store, sample, known.labels),
            funnels=measure_funnels(store, sample),
            form=measure_form(store, sample, AtRisk.under(self.config.policy).silence_ms),
            histograms=histograms,
            latency=score_latency(store),
            interventions=latest_interventions(store),
            applicants=applicants_to_show(store),
            default_means=known.summary.get("credit", {}).get("default_means"),
        )
        return self.latest

    def _serving_version(self) -> str:
        latest = "SELECT * FROM (SELECT time, bundle FROM {} ORDER BY time DESC LIMIT 1)".format
        query = f"SELECT bundle FROM ({latest('credit_scores')} UNION {latest('dropoff_scores WHERE picked')})"
        return self.store.value(f"{query} ORDER BY time DESC") or self._given.version
