"""Stacking: blends and calibrates a stage's models in one regression on their held-out log-odds."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.logistic import FREE_VARIANCE, fit_logistic
from lendstream.models.credit.sample import Task

# The parts start with equal weights, and move about this far unless the evidence is strong.
_WEIGHT_VARIANCE, _FIXED_VARIANCE = 0.15**2, 1e-8
_LATEST_SHARE, _LEAST_LATEST_ROWS = 0.25, 1000


@dataclass(frozen=True)
class Stack:
    """The fitted blend of one stage's models."""

    bias: float
    weights: dict[str, float]
    """By the name of each part. One whose weight came out negative is left out."""
    log_odds: Floats
    """The held-out blend for each of the task's rows; NaN where a part has none."""


def fit_stack(
    task: Task, start: Floats, parts: dict[str, Floats], *, follows_latest: bool, fixed: Mapping[str, float] = {}
) -> Stack:
    """Fits a weight for each part's log-odds, on top of `start`.

    `follows_latest` takes the intercept from the latest rows, since a policy tightens and loosens over time.
    `fixed` has the weights of any parts that are not to be fitted.
    """
    columns = np.column_stack([np.ones_like(start), *parts.values()])
    scored = np.flatnonzero(~np.isnan(columns).any(axis=1))
    share = (1 - sum(fixed.get(name, 0) for name in parts)) / max(len(parts.keys() - fixed.keys()), 1)
    priors = [
        (0.0, FREE_VARIANCE),
        *((fixed[name], _FIXED_VARIANCE) if name in fixed else (share, _WEIGHT_VARIANCE) for name in parts),
    ]
    found = fit_logistic(columns[scored], task.labels[scored], (start + task.offsets)[scored], priors).weights
    bias, weights = float(found[0]), dict(zip(parts, found[1:].tolist(), strict=True))
    if min(weights.values(), default=0) < 0:
        worst = min(weights, key=weights.__getitem__)
        others = {name: part for name, part in parts.items() if name != worst}
        return fit_stack(task, start, others, follows_latest=follows_latest, fixed=fixed)
    log_odds = start + columns @ found.astype(np.float32)
    if follows_latest:
        latest = scored[-max(int(_LATEST_SHARE * len(scored)), _LEAST_LATEST_ROWS) :]
        bias += float(fit_logistic(columns[latest, :1], task.labels[latest], log_odds[latest], priors[:1]).weights[0])
    return Stack(bias, weights, log_odds)
