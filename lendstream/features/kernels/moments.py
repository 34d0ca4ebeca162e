"""Count, sum, spread and range of some numbers, in a form that can be merged.

Sums are carried as pairs of floats (about 32 digits), and squares are taken around one of the numbers themselves.
So nothing cancels, and the rounded result does not depend on how the numbers were split into parts.
"""

import numpy as np

from lendstream.features.kernels import Floats, Ints, helper
from lendstream.features.kernels.cells import to_number

Pair = tuple[float, float]
Moments = tuple[float, float, float, float, float, float, float, float]
COUNT, SUM, SUM_ERROR, PIVOT, SQUARES, SQUARES_ERROR, LEAST, GREATEST = range(8)
WIDTH = 8
NOTHING: Moments = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@helper
def _exact_sum(a: float, b: float) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@helper
def _exact_product(a: float, b: float) -> Pair:
    """Dekker's method: halves of 26 bits multiply without rounding."""
    a_split, b_split = a * 134217729.0, b * 134217729.0
    a_high, b_high = a_split - (a_split - a), b_split - (b_split - b)
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


@helper
def _plus(a: Pair, b: Pair) -> Pair:
    total, error = _exact_sum(a[0], b[0])
    return _exact_sum(total, error + (a[1] + b[1]))


@helper
def _times(a: Pair, b: Pair) -> Pair:
    product, error = _exact_product(a[0], b[0])
    return _exact_sum(product, error + (a[0] * b[1] + a[1] * b[0]))


@helper
def add_product(total: Pair, a: float, b: float) -> Pair:
    return _plus(total, _exact_product(a, b))


@helper
def _deviations(moments: Moments) -> Pair:
    """The sum of the numbers' distances from the pivot."""
    return _plus((moments[SUM], moments[SUM_ERROR]), _exact_product(-moments[COUNT], moments[PIVOT]))


@helper
def measure(numbers: Ints, start: int, stop: int, with_squares: bool) -> Moments:
    if start >= stop:
        return NOTHING
    pivot = least = greatest = to_number(numbers[start])
    total = total_error = squares = squares_error = 0.0
    for row in range(start, stop):
        number = to_number(numbers[row])
        total, error = _exact_sum(total, number)
        total_error += error
        least = number if number < least else least
        greatest = number if number > greatest else greatest
        if with_squares:
            distance, distance_error = _exact_sum(number, -pivot)
            square, square_error = _exact_product(distance, distance)
            squares, error = _exact_sum(squares, square)
            squares_error += error + (square_error + 2 * distance * distance_error)
    total, total_error = _exact_sum(total, total_error)
    return float(stop - start), total, total_error, pivot, squares, squares_error, least, greatest


@helper
def merge(a: Moments, b: Moments) -> Moments:
    if b[COUNT] == 0:
        return a
    if a[COUNT] == 0:
        return b
    total = _plus((a[SUM], a[SUM_ERROR]), (b[SUM], b[SUM_ERROR]))
    shift, deviations = _exact_sum(b[PIVOT], -a[PIVOT]), _deviations(b)
    moved = _times(shift, _plus(_plus(deviations, deviations), _times(shift, (b[COUNT], 0.0))))
    squares = _plus(_plus((a[SQUARES], a[SQUARES_ERROR]), (b[SQUARES], b[SQUARES_ERROR])), moved)
    least = a[LEAST] if a[LEAST] < b[LEAST] else b[LEAST]
    greatest = a[GREATEST] if a[GREATEST] > b[GREATEST] else b[GREATEST]
    return a[COUNT] + b[COUNT], total[0], total[1], a[PIVOT], squares[0], squares[1], least, greatest


@helper
def standard_deviation(moments: Moments) -> float:
    if moments[LEAST] == moments[GREATEST]:
        return 0.0
    deviations = _deviations(moments)
    scaled = _times((moments[SQUARES], moments[SQUARES_ERROR]), (moments[COUNT], 0.0))
    spread = _plus(scaled, _times(deviations, (-deviations[0], -deviations[1])))[0]
    return np.sqrt(abs(spread)) / moments[COUNT]  # type: ignore[no-any-return]


@helper
def load(table: Floats, row: int) -> Moments:
    at = row * WIDTH
    return (
        table[at], table[at + 1], table[at + 2], table[at + 3],
        table[at + 4], table[at + 5], table[at + 6], table[at + 7],
    )  # fmt: skip


@helper
def save(table: Floats, row: int, moments: Moments) -> None:
    for part in range(WIDTH):
        table[row * WIDTH + part] = moments[part]
