"""The population stability index, and how large chance alone makes it."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

_FLOOR_EXCEEDED_BY_CHANCE = 0.001


def psi_with_floor(live: NDArray[np.float64], trained: NDArray[np.float64]) -> tuple[float, float]:
    """From two samples' counts by bin. About one pair in 1,000 from one population has a PSI above the floor."""
    seen = (live + trained) > 0
    if (bins := int(seen.sum())) < 2:
        return 0.0, 0.0
    live, trained = live[seen], trained[seen]
    # One row of the smaller sample is added to each share of both, or a nearly empty bin would dwarf the rest.
    row = 1 / min(live.sum(), trained.sum())
    now, then = ((counts / counts.sum() + row) / (1 + bins * row) for counts in (live, trained))
    floor = chdtri(bins - 1, _FLOOR_EXCEEDED_BY_CHANCE) * (1 / live.sum() + 1 / trained.sum())
    return float(((now - then) * np.log(now / then)).sum()), float(floor)
