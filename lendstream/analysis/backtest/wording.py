"""The backtest's report, for people to read."""

from collections.abc import Iterator

from lendstream._util.terminal import text_table
from lendstream.analysis.backtest import BacktestReport
from lendstream.analysis.backtest.contacts import ContactChanges
from lendstream.analysis.backtest.decisions import DecisionChanges
from lendstream.reports.tables import number, percent

_IN_SAMPLE = (
    "Warning: a bundle was trained on this period. If on these events, its AUC, default rates and precision here are "
    "too good. Its own report has figures on unseen data."
)
_LIMIT = "A backtest shows who would be reached, not what reaching them achieves: `lendstream lift` measures that."


def describe_backtest(report: BacktestReport) -> str:
    sides = f"Baseline:  {report.baseline}\nCandidate: {report.candidate}"
    if report.since:
        sides += f"\nCounted:   from {report.since}; choose another day with --since"
    if report.in_sample:
        sides += f"\n{_IN_SAMPLE}"
    parts = sides, *_decisions(report.decisions), *_interventions(report.interventions)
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
