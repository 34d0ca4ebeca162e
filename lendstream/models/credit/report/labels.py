"""The report's section on labels: what each means, how many are known, and the vintage curves."""

from typing import NamedTuple

import polars as pl

from lendstream.models.credit.training_set import TrainingSet
from lendstream.reports import Section, bullets, charts, tables
from lendstream.reports.page import Block
from lendstream.reports.tables import day

_MOST_VINTAGES, _LEAST_VINTAGE_LOANS, _MOST_INSTALMENTS = 8, 20, 120
_TABLED_INSTALMENTS = (1, 3, 6, 9, 12, 18, 24, 36)


def labels_section(dataset: TrainingSet, trained: list[str], notes: list[str]) -> Section:
    rows: list[list[tables.Cell]] = []
    for target, meaning in dataset.meanings.items():
        labelled = dataset.outcomes.filter(pl.col(target).is_not_null())
        if count := len(labelled):
            positives, latest = int(labelled[target].sum()), day(labelled["time"][-1])
            trains = "yes" if target in trained else "no"
            rows.append([target, meaning, count, positives, tables.percent(positives / count), latest, trains])
    headers = ["Target", "Meaning", "Labelled", "Positive", "Rate", "Mature up to", "Trained"]
    blocks: list[Block] = [tables.table(headers, rows)] if rows else []
    return Section("Labels and maturity", [*blocks, *([bullets(notes)] if notes else []), *_vintages(dataset.loans)])


class Vintage(NamedTuple):
    loans: int
    rates: list[float]
    """The share overdue by each instalment that all of them have reached."""


def vintage_curves(loans: pl.DataFrame) -> dict[str, Vintage]:
    """By the period in which the loans were drawn. The curves end at the latest instalment that any loan missed."""
    curves, latest = {}, loans.select(pl.max("overdue_period")).item()
    for name, cohort in _cohorts(loans).items():
        periods = range(1, min(cohort.select(pl.min("instalments_seen")).item(), latest, _MOST_INSTALMENTS) + 1)
        if rates := [int((cohort["overdue_period"] <= period).sum()) / len(cohort) for period in periods]:
            curves[name] = Vintage(len(cohort), rates)
    return curves


def _cohorts(loans: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """By month, quarter or year: the shortest that gives few enough. Of many years, the latest are kept."""
    drawn = pl.from_epoch("drawn_ms", "ms")
    for pattern in ("%Y-%m", "%Y Q%q", "%Y"):
        cohorts = loans.sort("drawn_ms").with_columns(name=drawn.dt.strftime(pattern)).partition_by("name")
        if len(cohorts) <= _MOST_VINTAGES:
            break
    return {each["name"][0]: each for each in cohorts[-_MOST_VINTAGES:] if len(each) >= _LEAST_VINTAGE_LOANS}


def _vintages(loans: pl.DataFrame) -> list[Block]:
    if loans.is_empty() or not loans["is_overdue"].any():
        return []
    if not loans["overdue_period"].count():
        rates = {name: int(cohort["is_overdue"].sum()) / len(cohort) for name, cohort in _cohorts(loans).items()}
        text = "There are no vintage curves, since no default has a `period`. Younger loans have had less time."
        return [text, charts.bars("Ever overdue, by when drawn", rates, percent=True)] if rates else []
    if not (curves := vintage_curves(loans)):
        return []
    shown = [period for period in _TABLED_INSTALMENTS if any(period <= len(rates) for _, rates in curves.values())]
    rows: list[list[tables.Cell]] = [
        [name, count, *(tables.percent(rates[period - 1] if period <= len(rates) else None) for period in shown)]
        for name, (count, rates) in curves.items()
    ]
    chart = charts.line(
        "Vintage curves",
        {name: (range(1, len(rates) + 1), rates) for name, (_, rates) in curves.items()},
        "Instalment",
        "Overdue by then",
        y_percent=True,
        y_includes=[0],
    )
    text = "Where the curves still climb after the last target's instalment, `labels.horizon` is too short."
    headers = ["Drawn in", "Loans", *(f"By {period}" for period in shown)]
    return [text, tables.table(headers, rows, "Share overdue, by instalment", half=True), chart]
