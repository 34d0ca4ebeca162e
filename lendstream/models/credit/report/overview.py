"""The headline figures, and the labels behind them."""

from typing import Any

import polars as pl

from lendstream.history.labels import TARGETS
from lendstream.models.credit.book import Book
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.report.writing import day
from lendstream.reports import Section, bullets, figures, tables, warning

_MEANINGS = {
    "credit": "approved, of decided applications",
    "draw_30": "drawn in the short horizon, of approved",
    "draw_90": "drawn in the long horizon, of approved",
    "mob1": "overdue in instalment 1, of loans",
    "mob3": "overdue by instalment 3, of loans",
    "mob6": "overdue by instalment 6, of loans",
}


def overview_section(summary: dict[str, Any], evaluation: Evaluation, warnings: list[str]) -> Section:
    times = evaluation.book.outcomes["time"]
    method = (
        f"The test is out of time. The same recipe was fitted on the applications before {day(times[0])}, and scored "
        f"on those from then to {day(times[-1])}. The model that serves was then fitted on them all."
        if evaluation.is_out_of_time
        else "Each labelled application was scored by parts of the model that had not seen it."
    )
    headline = {
        "Serving": summary["model"],
        "Applications": f"{summary['applications']:,}",
        f"Test AUC, {summary['target']}": tables.number(summary["auc"]),
        "Test KS": tables.number(summary["ks"]),
        "XGBoost alone, AUC": tables.number(summary["xgboost_auc"]),
    }
    return Section("Credit model", [figures(headline), *map(warning, warnings), f"{method} All intervals are 95%."])


def labels_section(book: Book, trained: list[str], notes: list[str]) -> Section:
    rows: list[list[tables.Cell]] = []
    for target in TARGETS:
        labelled = book.outcomes.filter(pl.col(target).is_not_null())
        count, positives = len(labelled), int(labelled[target].sum())
        rate, latest = (positives / count, day(labelled["time"][-1])) if count else (None, tables.MISSING)
        trains = "yes" if target in trained else "no"
        rows.append([target, _MEANINGS[target], count, positives, tables.percent(rate), latest, trains])
    headers = ["Target", "Meaning", "Labelled", "Positive", "Rate", "Mature up to", "Trained"]
    return Section("Labels and maturity", [tables.table(headers, rows), *([bullets(notes)] if notes else [])])
