"""What the search is paid for: a candidate's own information value, or what it adds to the present model."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from lendstream.features.kernels import Floats
from lendstream.features.search.information import Binning
from lendstream.features.search.loan_split import Flags

RewardName = Literal["gain", "iv"]
Reward = Callable[[Floats], float]
"""The worth of a candidate, from its value for each searched loan."""

# As XGBoost's `lambda`: it keeps a few surprising loans from making a large gain.
_SHRINKAGE = 1.0


def information_reward(bad: Flags) -> Reward:
    return lambda values: Binning.fit(values, bad).information_value()


def gain_reward(bad: Flags, risks: Floats) -> Reward:
    """Rewards the fall in mean log loss that one split on the candidate would bring, as a booster estimates it.

    `risks` are the present model's, each from a model that was not fitted on that loan.
    """
    errors, curvatures = bad - risks, risks * (1 - risks)
    # A shift that all loans need is no candidate's merit.
    errors -= curvatures * errors.sum() / curvatures.sum()

    def reward(values: Floats) -> float:
        binning = Binning.fit(values, bad)
        bins = binning.bins_of(values)
        sums = np.array([np.bincount(bins, weights, len(binning.bads)) for weights in (errors, curvatures)])
        lower = sums[:, :-1].cumsum(axis=1)
        # The last bin, of missing values, may go to either side.
        error, curvature = np.hstack([lower, lower + sums[:, -1:]])
        gains = error**2 * (1 / (curvature + _SHRINKAGE) + 1 / (sums[1].sum() - curvature + _SHRINKAGE))
        return float(gains.max() / (2 * len(values)))

    return reward
