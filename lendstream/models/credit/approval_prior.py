"""The approval prior: a first estimate of default, made from the old approval policy alone.

Approval is known for every applicant, so its log-odds (the policy's margin) are learnt well even where default never
is. If the policy was any good, that margin ranks the rejects too, and only one slope is left to learn from the few
defaults.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from scipy.stats import norm

from lendstream.models.credit.linear import Linear
from lendstream.models.credit.logistic import FREE_VARIANCE, fit_logistic
from lendstream.models.credit.sample import Task

# The prior of the slope, in log-odds of default for one deviation of the margin. Three times in four the policy worked,
# and else it was of no use. The fewer the defaults, the more this counts; a poor policy leaves enough to overrule it.
_CHANCES = np.array([0.75, 0.25])
_MEANS = np.array([-1.1, 0.0])
_VARIANCES = np.array([0.35, 0.25]) ** 2


class ApprovalPrior(NamedTuple):
    log_odds: Linear
    """Of default, given only the policy's margin."""
    slope: float


def fit_approval_prior(approval: Linear, task: Task) -> ApprovalPrior:
    # A policy that could hardly be predicted has a margin that hardly varies, and it stays that small.
    deviation = max(float(approval.held_out.std()), 1.0)
    margin = approval.scaled(1 / deviation, -float(approval.held_out.mean()) / deviation)
    margins = margin.held_out[task.rows]
    columns, intercept = np.column_stack([np.ones_like(margins), margins]), (task.base, FREE_VARIANCE)

    free = fit_logistic(columns, task.labels, task.offsets, [intercept, (0.0, FREE_VARIANCE)])
    found, noise = free.weights[1], free.posterior_variances[1]
    chances = softmax(np.log(_CHANCES) + norm.logpdf(found, _MEANS, np.sqrt(noise + _VARIANCES)))
    slope = float(chances @ ((found * _VARIANCES + _MEANS * noise) / (noise + _VARIANCES)))

    level = fit_logistic(columns[:, :1], task.labels, task.offsets + slope * margins, [intercept])
    return ApprovalPrior(margin.scaled(slope, float(level.weights[0])), slope)
