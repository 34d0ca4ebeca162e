"""The kernel that adds actions to their journeys' trails and writes the network's inputs.

Every input is a small whole number, so no value, however large or odd, can take the network outside what it knows.
"""

import math

import numpy as np
from numba import float64, from_dtype, int32, int64, njit, uint32
from numpy.typing import NDArray

from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.models.dropoff.memory import TRAIL, Records
from lendstream.times import HOUR_MS

# The columns of the codes. Numeric attributes follow them, then categories.
ACTION, GAP, STEP, ELAPSED, HOUR, FIRST_ATTRIBUTE = range(6)
UNKNOWN = 0
# Every column but the action stays below this.
CODE_COUNT = 256
_LARGEST_VALUE = float(np.finfo(np.float32).max)

Codes = NDArray[np.int32]


@njit(cache=True)
def _duration_code(duration_ms: int) -> int:
    """A logarithmic scale with steps of a tenth, which reaches past 90 days."""
    return min(1 + int(10 * math.log1p(duration_ms)), CODE_COUNT - 1)


@njit(cache=True)
def _count_up_to(ordered: NDArray[np.float64], value: float) -> int:
    # Numba takes seconds to compile np.searchsorted.
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] <= value:
            low = middle + 1
        else:
            high = middle
    return low


@njit(cache=True)
def _known_code(ordered: NDArray[np.float64], fingerprint: float) -> int:
    place = _count_up_to(ordered, fingerprint)
    return place if place and ordered[place - 1] == fingerprint else UNKNOWN


# Spelt out, so that one compilation at import serves every layout of the trails, and none happens in mid-stream.
_SIGNATURE = (
    from_dtype(TRAIL)[:], int64[::1], int64[::1], int64[::1], float64[:, ::1],
    float64[::1], uint32[::1], float64[:, ::1], int64, int32[:, ::1],
)  # fmt: skip


@njit(_SIGNATURE, cache=True, boundscheck=True)
def extend_trails(
    trails: Records,
    journeys: NDArray[np.int64],
    actions: NDArray[np.int64],
    times_ms: NDArray[np.int64],
    values: NDArray[np.float64],
    known_actions: NDArray[np.float64],
    names: NDArray[np.uint32],
    levels: NDArray[np.float64],
    number_count: int,
    codes: Codes,
) -> None:
    """Adds each action to its journey's trail, and writes the network's inputs for it into `codes`.

    `values` and `levels` have a row for each attribute. A NaN value leaves the journey's last one in force.
    """
    for row in range(len(journeys)):
        trail, time_ms = trails[journeys[row]], times_ms[row]
        step = trail["steps"]
        if step == 0:
            trail["first_ms"] = trail["last_ms"] = time_ms
        # An action that arrives late counts as following the one before it at once.
        gap_ms = max(time_ms - trail["last_ms"], 0)
        trail["last_ms"] += gap_ms
        gap = _duration_code(gap_ms) if step else UNKNOWN
        if step < MAX_JOURNEY_STEPS:
            trail["actions"][step], trail["gaps"][step], trail["steps"] = actions[row], gap, step + 1
        codes[row, ACTION] = _known_code(known_actions, float(actions[row]))
        codes[row, GAP] = gap
        codes[row, STEP] = trail["steps"]
        codes[row, ELAPSED] = _duration_code(trail["last_ms"] - trail["first_ms"]) if step else UNKNOWN
        codes[row, HOUR] = 1 + time_ms // HOUR_MS % 24
        for slot in range(len(names)):
            if not math.isnan(values[slot, row]):
                trail["names"][slot] = names[slot]
                trail["values"][slot] = min(max(values[slot, row], -_LARGEST_VALUE), _LARGEST_VALUE)
            value = np.float64(trail["values"][slot])
            if trail["names"][slot] == 0:
                codes[row, FIRST_ATTRIBUTE + slot] = UNKNOWN
            elif slot < number_count:
                codes[row, FIRST_ATTRIBUTE + slot] = 1 + _count_up_to(levels[slot], value)
            else:
                codes[row, FIRST_ATTRIBUTE + slot] = _known_code(levels[slot], value)
