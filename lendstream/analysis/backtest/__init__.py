"""What another bundle or policy would have changed on a history."""

from dataclasses import dataclass

import polars as pl

from lendstream.analysis.backtest.contacts import ContactChanges, contact_changes, known_risks
from lendstream.analysis.backtest.decisions import DecisionChanges, decision_changes, paired_decisions
from lendstream.analysis.backtest.sides import as_it_happened, replayed
from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.history.labels import credit_labels
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.times import NEVER, format_time

Setup = tuple[Bundle, Config]


@dataclass(frozen=True)
class BacktestReport:
    baseline: str
    candidate: str
    # Journeys and applications count from this time; null for all.
    since: str | None
    # Whether a model is judged on the period that it was trained on.
    in_sample: bool
    decisions: DecisionChanges
    interventions: ContactChanges
    notes: list[str]


def backtest(
    history: History, candidate: Setup, baseline: Setup | None = None, since_ms: int | None = None
) -> tuple[BacktestReport, pl.DataFrame]:
    """The report, and the applications whose decision changes. With no baseline, compares with what happened.

    What precedes `since_ms` is replayed, to fill the windows, but not counted. By default that is what the bundles
    were trained on, if the history goes on after it.
    """
    trained_until_ms = max(bundle.trained_until_ms or -NEVER for bundle, _ in (candidate, baseline or candidate))
    if since_ms is None:
        since_ms = trained_until_ms if trained_until_ms < history.complete_until_ms else -NEVER
    elif since_ms >= history.complete_until_ms:
        raise UserError(
            f"--since: expected a day before the history ends at {format_time(history.complete_until_ms)}, "
            f"found {format_time(since_ms)}."
        )
    settings, counted = candidate[0].labels, pl.col("time") >= since_ms
    labels = credit_labels(history, settings).table
    before = replayed(history, *baseline) if baseline else as_it_happened(history, labels)
    after = replayed(history, *candidate)
    notes: list[str] = []
    paired, target = paired_decisions(before, after, labels.filter(counted), notes)
    risks = known_risks(history, settings, labels, target, notes).filter(counted)
    report = BacktestReport(
        before.name,
        after.name,
        format_time(since_ms) if since_ms > history.start_ms else None,
        max(since_ms, history.start_ms) < trained_until_ms,
        decision_changes(paired, target),
        contact_changes(before, after, risks),
        notes,
    )
    swapped = paired.filter(pl.col("baseline") != pl.col("candidate"))
    return report, swapped.with_columns(pl.col("time").cast(pl.Datetime("ms", "UTC")))
