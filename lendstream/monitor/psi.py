"""The population stability index, and how large chance alone makes it."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

_FLOOR_EXCEEDED_BY_CHANCE = 0.001


def psi_with_floor(live: NDArray[np.float64], trained: NDArray[np.float64]) -> tuple[float, float]:
    """From two samples' counts by bin. One pair in 1,000 from the same population has a PSI above the floor."""
    seen = (live + trained) > 0
    if (bins := int(seen.sum())) < 2:
        return 0.0, 0.0
    live, trained = live[seen], trained[seen]
    # A few rows in the pooled shares keep an empty bin's logarithm finite, and favour no bin.
    prior = bins * (live + trained) / (live + trained).sum()
    now, then = ((counts + prior) / (counts.sum() + bins) for counts in (live, trained))
    floor = chdtri(bins - 1, _FLOOR_EXCEEDED_BY_CHANCE) * (1 / live.sum() + 1 / trained.sum())
    return float(((now - then) * np.log(now / then)).sum()), float(floor)
