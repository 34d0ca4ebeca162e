"""Finds where a stream's mean changed, with River's ADWIN."""

import numpy as np
from numpy.typing import NDArray
from river.drift import ADWIN

# Far below River's default, since a hundred streams are examined again and again.
_CHANCE_OF_FALSE_ALARM = 1e-4


def change_points(values: NDArray[np.float64]) -> list[int]:
    """The index of the first value after each change. Values lie between 0 and 1.

    The detector is run afresh over stored rows each time, so it has no state of its own to lose in a restart.
    """
    detector = ADWIN(delta=_CHANCE_OF_FALSE_ALARM)
    starts = [0]
    for index, value in enumerate(values.tolist()):
        detector.update(value)
        if detector.drift_detected:
            starts.append(starts[-1] + _likeliest_split(values[starts[-1] : index + 1]))
    return starts[1:]


def _likeliest_split(values: NDArray[np.float64]) -> int:
    """ADWIN knows that there was a change some time after it. This finds where."""
    before = np.arange(1, len(values))
    surplus = np.cumsum(values - values.mean())[:-1]
    return int(np.argmax(surplus**2 / (before * (len(values) - before)))) + 1
