"""The statistics that training, the monitor and the analyses share, so that their figures agree.

Labels are 0 or 1. `auc`, `ks` and `calibration` also take a probability as a label. Intervals are 95% ones.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri
from scipy.stats import binomtest, rankdata
from scipy.stats.contingency import relative_risk

Numbers = NDArray[Any]

_Z_95 = 1.96
_FLOOR_EXCEEDED_BY_CHANCE = 0.001
_FEWEST_GROUPS, _MOST_GROUPS = 3, 10
_RARER_OUTCOMES_PER_GROUP = 10


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


UNKNOWN = Estimate(math.nan, math.nan, math.nan)
"""The estimate that too little data gives."""


class Calibration(NamedTuple):
    """Groups of rows by rising score: each one's mean score, mean label and size."""

    predicted: Numbers
    observed: Numbers
    rows: Numbers

    @property
    def error(self) -> float:
        """The mean distance between the predicted and the observed rate, weighted by the groups' sizes."""
        return float(np.average(np.abs(self.predicted - self.observed), weights=self.rows))


class Psi(NamedTuple):
    """A population stability index. About one pair of samples in 1,000 from one population is above the floor."""

    value: float
    noise_floor: float


def caught_shares(labels: Numbers, scores: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """From the highest score down: the shares of all rows, of the negatives and of the positives at or above it."""
    _, groups = np.unique(-scores, return_inverse=True)
    everyone, negatives, positives = (
        np.append(0, np.bincount(groups, weights).cumsum() / weights.sum(dtype=np.float64))
        for weights in (np.ones(len(labels)), 1 - labels, labels)
    )
    return everyone, negatives, positives


def auc(labels: Numbers, scores: Numbers) -> float:
    """The area under the ROC curve. NaN unless both outcomes occur."""
    if not _has_both_outcomes(labels):
        return math.nan
    _, negatives, positives = caught_shares(labels, scores)
    return float(np.trapezoid(positives, negatives))


def ks(labels: Numbers, scores: Numbers) -> float:
    """The Kolmogorov-Smirnov distance between the two outcomes' scores. NaN unless both outcomes occur."""
    if not _has_both_outcomes(labels):
        return math.nan
    _, negatives, positives = caught_shares(labels, scores)
    return float(np.abs(positives - negatives).max())


def auc_estimate(labels: Numbers, scores: Numbers, less: Numbers | None = None) -> Estimate:
    """The AUC, with its interval by DeLong's method. With `less`, the gain over those scores of the same rows."""
    if min((labels == 1).sum(), (labels == 0).sum()) < 2:
        return UNKNOWN
    placements = _placements(labels, scores)
    if less is not None:
        placements = [own - other for own, other in zip(placements, _placements(labels, less), strict=True)]
    value = float(placements[0].mean())
    margin = _Z_95 * math.sqrt(sum(side.var(ddof=1) / len(side) for side in placements))
    return Estimate(value, max(value - margin, 0 if less is None else -1), min(value + margin, 1))


def rate_estimate(happened: Numbers) -> Estimate:
    """A rate, with its interval by Wilson's method."""
    if not len(happened):
        return UNKNOWN
    test = binomtest(int(happened.sum()), len(happened))
    return Estimate(test.statistic, *test.proportion_ci(method="wilson"))


def ratio_estimate(happened: Numbers, baseline: Numbers) -> Estimate:
    """One rate over another, with its interval by Katz's method."""
    if not baseline.any():
        return UNKNOWN
    risk = relative_risk(int(happened.sum()), len(happened), int(baseline.sum()), len(baseline))
    return Estimate(risk.relative_risk, *risk.confidence_interval())


def brier(labels: Numbers, scores: Numbers) -> float:
    return float(np.square(scores - labels).mean())


def calibration(labels: Numbers, scores: Numbers) -> Calibration:
    """Up to ten groups of about equal size, and fewer where an outcome is rare. Equal scores share a group."""
    rarer = min(labels.sum(dtype=np.float64), (1 - labels).sum(dtype=np.float64))
    count = int(np.clip(rarer // _RARER_OUTCOMES_PER_GROUP, _FEWEST_GROUPS, _MOST_GROUPS))
    lower = np.searchsorted(np.sort(scores), scores)
    _, groups, rows = np.unique(lower * count // max(1, len(scores)), return_inverse=True, return_counts=True)
    return Calibration(np.bincount(groups, scores) / rows, np.bincount(groups, labels) / rows, rows)


def psi(counts: Numbers, reference_counts: Numbers) -> Psi:
    """How far one sample has shifted from another, from their counts in the same bins."""
    seen = (counts + reference_counts) > 0
    if (bins := int(seen.sum())) < 2:
        return Psi(0.0, 0.0)
    counts, reference_counts = counts[seen], reference_counts[seen]
    # One row of the smaller sample is added to each share of both, or a nearly empty bin would dwarf the rest.
    row = 1 / min(counts.sum(), reference_counts.sum())
    now, then = ((sample / sample.sum() + row) / (1 + bins * row) for sample in (counts, reference_counts))
    floor = chdtri(bins - 1, _FLOOR_EXCEEDED_BY_CHANCE) * (1 / counts.sum() + 1 / reference_counts.sum())
    return Psi(float(((now - then) * np.log(now / then)).sum()), float(floor))


def _placements(labels: Numbers, scores: Numbers) -> list[Numbers]:
    """For each positive, then each negative: the share of the other class that it is rightly ranked against."""
    positive, ranks = labels == 1, rankdata(scores)
    return [
        (ranks[positive] - rankdata(scores[positive])) / (~positive).sum(),
        1 - (ranks[~positive] - rankdata(scores[~positive])) / positive.sum(),
    ]


def _has_both_outcomes(labels: Numbers) -> bool:
    return bool((labels > 0).any() and (labels < 1).any())
