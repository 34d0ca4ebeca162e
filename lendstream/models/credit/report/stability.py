"""Whether scores, outcomes and accuracy hold from period to period."""

import numpy as np

from lendstream.models.credit.book import Book
from lendstream.models.credit.evaluation import Evaluation
from lendstream.models.credit.kernels import Doubles
from lendstream.models.credit.report.writing import day
from lendstream.reports import Section, charts, tables
from lendstream.stats import Numbers, auc, psi, rate_estimate

_MOST_PERIODS, _LEAST_PERIOD_ROWS = 12, 200


def stability_section(book: Book, scores: Doubles, evaluation: Evaluation) -> Section:
    """`scores` are the serving model's, for the rows of `book`."""
    target = evaluation.target
    labels, decisions, times = book.target(target), book.target("credit"), book.outcomes["time"]
    edges = np.unique(np.quantile(scores, np.arange(1, 10) / 10))
    overall = _counts(scores, edges)
    test_times, test_labels = evaluation.book.outcomes["time"].to_numpy(), evaluation.labels()
    rows: list[list[tables.Cell]] = []
    predicted, observed = [], []
    for period in np.array_split(np.arange(len(book)), int(np.clip(len(book) // _LEAST_PERIOD_ROWS, 2, _MOST_PERIODS))):
        start_ms, end_ms = times[int(period[0])], times[int(period[-1])]
        known = period[~np.isnan(labels[period])]
        tested = (test_times >= start_ms) & (test_times <= end_ms) & ~np.isnan(test_labels)
        predicted.append(scores[known].mean() if len(known) else np.nan)
        observed.append(rate_estimate(labels[known]).value)
        rows.append(
            [
                day(start_ms),
                tables.percent(rate_estimate(decisions[period][~np.isnan(decisions[period])]).value),
                tables.percent(scores[period].mean()),
                psi(_counts(scores[period], edges), overall).value,
                len(known),
                tables.percent(predicted[-1]),
                tables.percent(observed[-1]),
                auc(test_labels[tested], evaluation.risk[tested]),
            ]
        )
    headers = ["From", "Approved", "Mean score", "Score PSI", "Labelled", "Predicted", "Observed", "Test AUC"]
    text = (
        f"Periods with equal numbers of applications, scored for {target} by the model that serves. The population "
        "stability index (PSI) compares a period's scores with all; above 0.1 is usually read as a shift, and above "
        "0.25 as a large one. Only the AUC is from the test."
    )
    chart = charts.line(
        f"Predicted and observed {target}",
        {"Predicted": (range(len(rows)), predicted), "Observed": (range(len(rows)), observed)},
        "Period from",
        "Rate among the labelled",
        y_percent=True,
        y_includes=[0],
        x_names=[str(row[0]) for row in rows],
    )
    return Section("Stability over time", [text, tables.table(headers, rows), chart])


def _counts(scores: Doubles, edges: Doubles) -> Numbers:
    return np.bincount(np.searchsorted(edges, scores), minlength=len(edges) + 1)
