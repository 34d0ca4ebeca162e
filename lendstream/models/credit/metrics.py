"""Estimates with their 95% intervals. One that the data cannot give is `UNKNOWN`."""

import math
from typing import NamedTuple

from scipy.stats import binomtest, rankdata
from scipy.stats.contingency import relative_risk

from lendstream.stats import Numbers

_Z_95 = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def auc_estimate(labels: Numbers, scores: Numbers, less: Numbers | None = None) -> Estimate:
    """By DeLong's method. With `less`, the gain over those scores of the same rows."""
    if min((labels == 1).sum(), (labels == 0).sum()) < 2:
        return UNKNOWN
    placements = _placements(labels, scores)
    if less is not None:
        placements = [own - other for own, other in zip(placements, _placements(labels, less), strict=True)]
    value = float(placements[0].mean())
    margin = _Z_95 * math.sqrt(sum(side.var(ddof=1) / len(side) for side in placements))
    return Estimate(value, max(value - margin, 0 if less is None else -1), min(value + margin, 1))


def rate_estimate(happened: Numbers) -> Estimate:
    """By Wilson's method."""
    if not len(happened):
        return UNKNOWN
    test = binomtest(int(happened.sum()), len(happened))
    return Estimate(test.statistic, *test.proportion_ci(method="wilson"))


def ratio_estimate(happened: Numbers, baseline: Numbers) -> Estimate:
    """One rate over another, by Katz's method."""
    if not baseline.any():
        return UNKNOWN
    risk = relative_risk(int(happened.sum()), len(happened), int(baseline.sum()), len(baseline))
    return Estimate(risk.relative_risk, *risk.confidence_interval())


def _placements(labels: Numbers, scores: Numbers) -> list[Numbers]:
    """For each positive, then each negative: the share of the other class that it is rightly ranked against."""
    positive, ranks = labels == 1, rankdata(scores)
    return [
        (ranks[positive] - rankdata(scores[positive])) / (~positive).sum(),
        1 - (ranks[~positive] - rankdata(scores[~positive])) / positive.sum(),
    ]
