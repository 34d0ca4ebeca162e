"""What each cut-off would approve and lose, over a range of beliefs about the rejects."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from lendstream.config.credit import PointsScale
from lendstream.config.decisions import Cutoffs
from lendstream.models.credit.encoding_kernels import Doubles
from lendstream.models.credit.evaluation import Evaluation
from lendstream.reports import Section, charts, tables
from lendstream.reports.tables import ranged_percent
from lendstream.stats import auc, rate_estimate

REJECT_ODDS = (1, 1.5, 2, 4)
_APPROVAL_RATES = np.arange(1, 11) / 10
_DIGITS = 4


class Shipped(NamedTuple):
    """The `p_default` of the model that ships, for a sample of the whole history and of the test's period."""

    history: Doubles
    tested: Doubles
    scale: PointsScale


def assumed_outcomes(evaluation: Evaluation, reject_odds: float) -> Doubles:
    """Each application's outcome where it is known, and else its risk, with a reject's odds multiplied."""
    risk, labels = evaluation.risk, evaluation.labels()
    factor = np.where(evaluation.labels("credit") == 0, reject_odds, 1)
    return np.where(np.isnan(labels), factor * risk / (1 - risk + factor * risk), labels)


def cutoff_section(evaluation: Evaluation, shipped: Shipped, in_force: Cutoffs | None) -> Section:
    """Thresholds and approval rates are the shipped model's. Default rates are the tested model's at the same rate."""
    labels, rejected = evaluation.labels(), evaluation.labels("credit") == 0
    beliefs = {
        f"Expected, reject odds \N{MULTIPLICATION SIGN}{odds}" if rejected.any() else "Expected": assumed_outcomes(
            evaluation, odds
        )
        for odds in ((1, 2, 4) if rejected.any() else (1,))
    }
    marks = {} if in_force is None else {limit: f" ({key}, in force)" for key, limit in in_force}
    # Rounded up, so that the threshold as it is printed approves the application at the quantile.
    deciles = (np.floor(np.quantile(shipped.history, _APPROVAL_RATES) * 10**_DIGITS) + 1) / 10**_DIGITS
    ranks = evaluation.risk.argsort(kind="stable").argsort()
    cutoffs = sorted({*deciles.clip(max=1).tolist(), *marks})
    approvals = {cutoff: ranks < max(round((shipped.tested < cutoff).mean() * len(ranks)), 1) for cutoff in cutoffs}
    rates = [float((shipped.history < cutoff).mean()) for cutoff in approvals]
    expected = {name: [outcomes[rows].mean() for rows in approvals.values()] for name, outcomes in beliefs.items()}
    rows = [
        [
            tables.number(cutoff, _DIGITS) + marks.get(cutoff, ""),
            tables.percent(rates[row], 0),
            tables.percent(approved.mean(), 0),
            tables.number(shipped.scale.points(logit(cutoff)) if 0 < cutoff < 1 else None, 0),
            tables.percent(rejected[approved].mean(), 0),
            ranged_percent(rate_estimate(labels[approved & ~np.isnan(labels)])),
            *(tables.percent(column[row]) for column in expected.values()),
        ]
        for row, (cutoff, approved) in enumerate(approvals.items())
    ]
    headers = ["Approve below p_default", "Approval rate", "In the test", "Points", "Once rejected"]
    headers += ["Default rate, known loans", *expected]
    text = (
        "The thresholds are those of the model that ships. The approval rate is over all the history's applications, "
        "rejected ones too, before any knock-out. The later columns are for the test applications, ranked by the "
        "model that had not seen them. The known loans are those that the old policy approved and that are old enough "
        "to tell. The expected rates cover everyone approved: the outcome where it is known, and else the score."
    )
    chart = charts.line(
        "Approval rate against default rate",
        {name: (rates, column) for name, column in expected.items()},
        "Approval rate",
        "Default rate",
        x_percent=True,
        y_percent=True,
        y_includes=[0],
    )
    return Section("Cut-offs", [text, tables.table(headers, rows), chart])


def rejects_section(evaluation: Evaluation) -> Section:
    risk, decisions = evaluation.risk, evaluation.labels("credit")
    rejected = decisions == 0
    rows: list[list[tables.Cell]] = []
    for odds in REJECT_ODDS:
        outcomes = assumed_outcomes(evaluation, odds)
        rates = (tables.percent(rate) for rate in (outcomes[rejected].mean(), outcomes.mean()))
        rows.append([f"{odds}\N{MULTIPLICATION SIGN} the model's", *rates, auc(outcomes, risk)])
    text = (
        f"Of the test applications, {rejected.sum():,} were rejected. Their mean predicted risk is "
        f"{tables.percent(risk[rejected].mean())}, against {tables.percent(risk[~rejected].mean())} for the rest. No "
        "history can confirm it: if the old policy knew things that the log lacks, rejects are riskier than they "
        "score. Each row assumes how much, and takes the model's ranking of them on trust."
    )
    headers = ["Assumed odds of a reject's default", "Default rate of rejects", "Of all applicants", "Implied AUC"]
    return Section("Risk on rejects", [text, tables.table(headers, rows)])
