"""Ranking measures and their 95% intervals. Each is NaN unless both outcomes occur."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest, rankdata
from scipy.stats.contingency import relative_risk

Numbers = NDArray[Any]
_Z_95 = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def auc(labels: Numbers, scores: Numbers) -> float:
    positives = int((labels == 1).sum())
    if positives in (0, len(labels)):
        return math.nan
    return float((rankdata(scores)[labels == 1].mean() - (positives + 1) / 2) / (len(labels) - positives))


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


def caught_shares(labels: Numbers, scores: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """From the highest score down: the shares of all rows, of the negatives and of the positives at or above it.

    A label may be a probability.
    """
    _, groups = np.unique(-scores, return_inverse=True)
    everyone, negatives, positives = (
        np.append(0, np.bincount(groups, weights).cumsum() / weights.sum(dtype=np.float64))
        for weights in (np.ones(len(labels)), 1 - labels, labels)
    )
    return everyone, negatives, positives


def ks(labels: Numbers, scores: Numbers) -> float:
    if len(np.unique(labels)) < 2:
        return math.nan
    _, negatives, positives = caught_shares(labels, scores)
    return float(np.abs(positives - negatives).max())


def _placements(labels: Numbers, scores: Numbers) -> list[Numbers]:
    """For each positive, then each negative: the share of the other class that it is rightly ranked against."""
    positive, ranks = labels == 1, rankdata(scores)
    return [
        (ranks[positive] - rankdata(scores[positive])) / (~positive).sum(),
        1 - (ranks[~positive] - rankdata(scores[~positive])) / positive.sum(),
    ]
