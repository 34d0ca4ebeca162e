"""How well scores put the positives first. A label may be a probability."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]


def caught_shares(labels: Numbers, scores: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """From the highest score down: the shares of all rows, of the negatives and of the positives at or above it."""
    _, groups = np.unique(-scores, return_inverse=True)
    everyone, negatives, positives = (
        np.append(0, np.bincount(groups, weights).cumsum() / weights.sum(dtype=np.float64))
        for weights in (np.ones(len(labels)), 1 - labels, labels)
    )
    return everyone, negatives, positives


def auc(labels: Numbers, scores: Numbers) -> float:
    """NaN unless both outcomes occur."""
    if not _has_both_outcomes(labels):
        return math.nan
    _, negatives, positives = caught_shares(labels, scores)
    return float(np.trapezoid(positives, negatives))


def ks(labels: Numbers, scores: Numbers) -> float:
    """NaN unless both outcomes occur."""
    if not _has_both_outcomes(labels):
        return math.nan
    _, negatives, positives = caught_shares(labels, scores)
    return float(np.abs(positives - negatives).max())


def _has_both_outcomes(labels: Numbers) -> bool:
    return bool((labels > 0).any() and (labels < 1).any())
