"""What another bundle or policy would have changed on a history."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from lendstream._util.terminal import text_table
from lendstream.analysis.backtest.bands import BandResult, band_results
from lendstream.analysis.backtest.interventions import ContactChanges, contact_changes, known_risks
from lendstream.analysis.backtest.sides import as_it_happened, replayed
from lendstream.analysis.backtest.swaps import DecisionChanges, decision_changes, paired_decisions
from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.history.labels import credit_labels
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.models.credit.profit import PROFIT_HEADERS, CutoffProfit
from lendstream.reports.tables import number, percent
from lendstream.times import NEVER, format_time

Setup = tuple[Bundle, Config]

_IN_SAMPLE = (
    "Warning: a bundle was trained on this period. If on these events, its AUC, default rates and precision here are "
    "too good. Its own report has figures on unseen data."
)
_LIMIT = "A backtest shows who would be reached, not what reaching them achieves: `lendstream lift` measures that."


@dataclass(frozen=True)
class BacktestReport:
    """How the candidate differs from the baseline."""

    baseline: str
    candidate: str
    # Journeys and applications count from this time; null for all.
    since: str | None
    # Whether a model is judged on the period that it was trained on.
    in_sample: bool
    decisions: DecisionChanges
    # The candidate's.
    bands: list[BandResult]
    profit: list[CutoffProfit]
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
    before = replayed(history, labels, *baseline) if baseline else as_it_happened(history, labels)
    after = replayed(history, labels, *candidate)
    notes: list[str] = []
    paired, target = paired_decisions(before, after, labels.filter(counted), notes)
    bands, profit = band_results(history, after, labels.filter(counted), target, candidate[1], notes)
    risks = known_risks(history, settings, labels, target, notes).filter(counted)
    report = BacktestReport(
        before.name,
        after.name,
        format_time(since_ms) if since_ms > history.start_ms else None,
        max(since_ms, history.start_ms) < trained_until_ms,
        decision_changes(paired, target),
        bands,
        profit,
        contact_changes(before, after, risks),
        notes,
    )
    swapped = paired.filter(pl.col("baseline") != pl.col("candidate"))
    return report, swapped.with_columns(pl.col("time").cast(pl.Datetime("ms", "UTC")))


def describe_backtest(report: BacktestReport) -> str:
    sides = f"Baseline:  {report.baseline}\nCandidate: {report.candidate}"
    if report.since:
        sides += f"\nCounted:   from {report.since}; choose another day with --since"
    if report.in_sample:
        sides += f"\n{_IN_SAMPLE}"
    parts = sides, *_decisions(report.decisions), *_bands(report), *_interventions(report.interventions)
    return "\n\n".join([*parts, "\n".join([*report.notes, _LIMIT])])


def _decisions(changes: DecisionChanges) -> Iterator[str]:
    if not changes.swaps:
        yield "No application has a decision on both sides."
        return
    volumes = [
        [role, *(f"{count:,}" for count in counts.values()), number(changes.auc.get(role))]
        for role, counts in changes.volumes.items()
    ]
    yield text_table("Decisions", ["side", *changes.volumes["baseline"], "AUC on known loans"], volumes)
    swaps = [
        [
            *(swap.baseline, swap.candidate, f"{swap.applications:,}", f"{swap.known_loans:,}"),
            *(percent(swap.default_rate), percent(swap.predicted_rate)),
        ]
        for swap in changes.swaps
    ]
    headers = "baseline", "candidate", "applications", "known loans", f"defaulted ({changes.target})", "predicted"
    changed = sum(swap.applications for swap in changes.swaps if swap.baseline != swap.candidate)
    yield text_table(f"Swapped decisions: {changed:,}", headers, swaps, text_columns=2)


def _bands(report: BacktestReport) -> Iterator[str]:
    if report.bands:
        headers = ["rule", "decision", "applications", "share", "known loans", "defaulted", "predicted"]
        headers += ["lent", "expected loss", *["expected profit"] * bool(report.profit)]
        rows = [
            [
                *(each.band, each.decision, f"{each.applications:,}", percent(each.share), f"{each.known_loans:,}"),
                *(percent(each.default_rate), percent(each.predicted_rate)),
                *(number(total, 0) for total in (each.lent, each.expected_loss, each.expected_profit)),
            ][: len(headers)]
            for each in report.bands
        ]
        yield text_table("The candidate by band, with sums as if all were approved", headers, rows, text_columns=2)
    if report.profit:
        rows = [each.cells() for each in report.profit]
        yield text_table("Expected profit by cut-off", list(map(str.lower, PROFIT_HEADERS)), rows)


def _interventions(changes: ContactChanges) -> Iterator[str]:
    results = sorted(
        ((result, role) for role, results in changes.rules.items() for result in results), key=lambda pair: pair[0].rule
    )
    if not results:
        yield "No rule fires on either side."
        return
    rules = [
        [
            *(result.rule, role),
            *(f"{count:,}" for count in (result.fired, result.sent, result.held_out, sum(result.suppressed.values()))),
            *map(percent, (result.precision, result.sent_precision, result.recall)),
        ]
        for result, role in results
    ]
    headers = "rule", "side", "fired", "sent", "held out", "suppressed", "precision", "if sent", "recall"
    yield text_table("Interventions", headers, rules, text_columns=2)
    if suppressions := [
        [result.rule, role, ", ".join(f"{reason} {count:,}" for reason, count in result.suppressed.items())]
        for result, role in results
        if result.suppressed
    ]:
        yield text_table("Suppressions", ["rule", "side", "reasons"], suppressions, text_columns=3)
    if swaps := [
        [swap.risk, swap.reached_by, f"{swap.applications:,}", percent(swap.precision)] for swap in changes.swaps
    ]:
        yield text_table(
            "Who is reached or held out", ["risk", "by", "applications", "precision"], swaps, text_columns=2
        )
