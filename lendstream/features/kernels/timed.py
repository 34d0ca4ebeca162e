"""`decayed_sum` and `trend`, which weigh each number by its time.

The weights depend on the window, so each read goes through all of the window's events.
"""

import numpy as np

from lendstream.features.kernels import Ints, helper
from lendstream.features.kernels.cells import MISSING, to_cell, to_number
from lendstream.features.kernels.moments import add_product
from lendstream.features.kernels.sliding import Windows
from lendstream.times import DAY_MS


@helper
def places_in(windows: Windows, query: int, into: Ints) -> int:
    """Lists the places of a window's events in the series, and returns their number."""
    gap, count = windows.first_gap[query], 0
    for at in range(windows.starts[query], windows.stops[query]):
        if gap < windows.first_gap[query + 1] and windows.gaps[gap] == at:
            gap += 1
        else:
            into[count] = at
            count += 1
    return count


@helper
def decayed_sum(numbers: Ints, times: Ints, places: Ints, time_ms: int, half_life_ms: int) -> int:
    total = (0.0, 0.0)
    for at in places:
        total = add_product(total, to_number(numbers[at]), np.exp2((times[at] - time_ms) / half_life_ms))
    return to_cell(total[0])


@helper
def trend(numbers: Ints, times: Ints, places: Ints) -> int:
    """The least-squares slope, for each day. It is missing unless the events have at least two different times."""
    count, elapsed_ms = len(places), 0
    for at in places:
        elapsed_ms += times[at] - times[places[0]]
    products = squares = (0.0, 0.0)
    for at in places:
        # The distance from the mean time, multiplied by the count so that it is a whole number.
        distance = float(count * (times[at] - times[places[0]]) - elapsed_ms)
        products = add_product(products, distance, to_number(numbers[at]))
        squares = add_product(squares, distance, distance)
    return to_cell(products[0] / squares[0] * (count * DAY_MS)) if squares[0] else MISSING
