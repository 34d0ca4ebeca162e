"""The compiled loops that turn an application into numbers. Training and serving share them."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Indexes = NDArray[np.intp]

LARGEST_SCORE = 3.0
# Leaves room to subtract any two numbers.
LARGEST_NUMBER = 1e300
# Bins of a normal score or of a category's code, and one more for missing.
BINS = 32
LINE, LOW_TAIL, BEND, HIGH_TAIL, MISSING, EQUALS = range(6)
# The normal scores at which a number's curve has its points.
CURVE_STEP = 0.5
CURVE_SCORES = np.arange(-LARGEST_SCORE, LARGEST_SCORE + CURVE_STEP, CURVE_STEP)
# An application is scored once as it is, and once more for each factor that may be a reason.
COPIES = 8
MOST_REASONS = 4
# In log-odds. A smaller effect is never a reason.
LEAST_EFFECT = 0.005


@njit(cache=True, nogil=True)
def to_values(raw: Doubles, starts: Indexes, knots: Doubles, scores: Doubles) -> Floats:
    """Replaces each number by its normal score. An input with no knots holds category codes, which stay."""
    values = np.empty(raw.shape, np.float32)
    for row in range(raw.shape[0]):
        for column in range(raw.shape[1]):
            number, low, high = raw[row, column], starts[column], starts[column + 1] - 1
            if not np.isfinite(number):
                values[row, column] = np.nan
            elif high < low:
                values[row, column] = number
            elif number <= knots[low]:
                values[row, column] = scores[low]
            elif number >= knots[high]:
                values[row, column] = scores[high]
            else:
                while high - low > 1:
                    middle = (low + high) // 2
                    if knots[middle] <= number:
                        low = middle
                    else:
                        high = middle
                share = (number - knots[low]) / (knots[high] - knots[low])
                values[row, column] = scores[low] + share * (scores[high] - scores[low])
    return values


@njit(cache=True, nogil=True)
def to_design(values: Floats, sources: Indexes, shapes: Indexes, centres: Floats) -> Floats:
    """A piecewise-linear embedding of each number, one-hot categories and missing flags, all centred."""
    design = np.empty((values.shape[0], len(sources)), np.float32)
    for row in range(values.shape[0]):
        for column in range(len(sources)):
            design[row, column] = _term(values[row, sources[column]], shapes[column], centres[column])
    return design


@njit(cache=True, inline="always")
def _term(value: float, shape: int, centre: float) -> float:
    if shape == MISSING:
        return (1.0 if np.isnan(value) else 0.0) - centre
    if shape >= EQUALS:
        return (value == shape - EQUALS) - centre
    if np.isnan(value):
        return 0.0
    if shape == LINE:
        return value - centre
    if shape == BEND:
        return abs(value) / 2 - centre
    return max((value if shape == HIGH_TAIL else -value) - 1, 0) - centre


@njit(cache=True, nogil=True)
def to_probabilities(log_odds: Floats, has_longer: NDArray[np.bool_]) -> Doubles:
    """A target that has a longer one is a share of it, so that no target is ever likelier than a longer one."""
    probabilities = np.empty(log_odds.shape)
    for row in range(log_odds.shape[0]):
        for column in range(log_odds.shape[1] - 1, -1, -1):
            share = 1 / (1 + np.exp(-np.float64(log_odds[row, column])))
            probabilities[row, column] = share * probabilities[row, column + 1] if has_longer[column] else share
    return probabilities


@njit(cache=True, inline="always")
def _bin(value: float, is_category: bool) -> int:
    if np.isnan(value):
        return BINS
    return min(max(int(value if is_category else (value + LARGEST_SCORE) * (BINS / 2 / LARGEST_SCORE)), 0), BINS - 1)


@njit(cache=True, nogil=True)
def to_bins(values: Floats, is_category: NDArray[np.bool_]) -> NDArray[np.uint8]:
    bins = np.empty(values.shape, np.uint8)
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            bins[row, column] = _bin(values[row, column], is_category[column])
    return bins


@njit(cache=True, nogil=True)
def sum_curves(values: Floats, is_category: NDArray[np.bool_], tables: Doubles, bases: Doubles) -> Floats:
    """Adds up each input's curve, for each target. `tables` is `[input, position, target]`.

    A position is a category's code, a point of `CURVE_SCORES`, or `BINS` for missing. A curve is straight between
    its points.
    """
    sums = np.empty((values.shape[0], len(bases)), np.float32)
    total = np.empty(len(bases))
    for row in range(values.shape[0]):
        total[:] = bases
        for column in range(values.shape[1]):
            value = np.float64(values[row, column])
            position = value if is_category[column] else (value + LARGEST_SCORE) / CURVE_STEP
            if np.isnan(position):
                position = np.float64(BINS)
            low = int(position)
            share, high = position - low, min(low + 1, BINS)
            for target in range(len(bases)):
                start = tables[column, low, target]
                total[target] += start + share * (tables[column, high, target] - start)
        for target in range(len(bases)):
            sums[row, target] = total[target]
    return sums


@njit(cache=True, nogil=True)
def with_variants(
    values: Floats,
    bins: NDArray[np.uint8],
    untrusted: NDArray[np.bool_],
    reference: Floats,
    directions: Indexes,
    usual_effects: Floats,
    factor_of: Indexes,
    averages: Floats,
) -> tuple[Floats, Indexes]:
    """Makes `COPIES` of each row: itself, then each with one of its likeliest factors at the reference's values.

    Also gives the input that counts most in each copy's factor, or -1 once no factor is left. An untrusted value is
    never changed, and one on the safe side of the reference never counts most.
    """
    count = COPIES - 1
    variants = np.empty((values.shape[0] * (count + 1), values.shape[1]), np.float32)
    chosen = np.full((values.shape[0], count), -1, np.intp)
    effects, lead_effects = np.empty(len(averages), np.float32), np.empty(len(averages), np.float32)
    leads = np.empty(len(averages), np.intp)
    for row in range(values.shape[0]):
        first = row * (count + 1)
        for factor in range(len(averages)):
            effects[factor], lead_effects[factor], leads[factor] = -averages[factor], -np.inf, -1
        for column in range(values.shape[1]):
            value, usual, factor = values[row, column], reference[column], factor_of[column]
            for copy in range(count + 1):
                variants[first + copy, column] = value
            if factor < 0 or untrusted[row, column] or value == usual or (np.isnan(value) and np.isnan(usual)):
                continue
            effect = usual_effects[column, bins[row, column]]
            effects[factor] += effect
            if effect > lead_effects[factor] and not directions[column] * (value - usual) < 0:
                lead_effects[factor], leads[factor] = effect, column
        for copy in range(count):
            best = -1
            for factor in range(len(averages)):
                if leads[factor] >= 0 and (best < 0 or effects[factor] > effects[best]):
                    best = factor
            if best < 0:
                break
            chosen[row, copy], leads[best] = leads[best], -1
            for column in range(values.shape[1]):
                if factor_of[column] == best and not untrusted[row, column]:
                    variants[first + copy + 1, column] = reference[column]
    return variants, chosen


@njit(cache=True, nogil=True)
def rank_reasons(risks: Floats, leads: Indexes, averages: Doubles, trivial: float) -> tuple[Indexes, Doubles]:
    """Each application's reasons, largest first: the input of each, or -1 past the last, and its effect.

    `risks` and `leads` are of `with_variants`' copies, and `averages` has each input's factor's. A factor is a reason
    if it scores worse than it does both for the average applicant and at typical values. A `trivial` effect is given
    only if it is the largest.
    """
    inputs, effects = np.full((len(leads), MOST_REASONS), -1, np.intp), np.zeros((len(leads), MOST_REASONS))
    left = np.empty(COPIES - 1)
    for row in range(len(leads)):
        own = np.float64(risks[row * COPIES])
        for copy, lead in enumerate(leads[row]):
            risk = np.float64(risks[row * COPIES + copy + 1])
            left[copy] = own - (risk + averages[lead]) if lead >= 0 and own - risk >= LEAST_EFFECT else -np.inf
        for place in range(MOST_REASONS):
            best = 0
            for copy in range(1, COPIES - 1):
                if left[copy] > left[best] or (left[copy] == left[best] and leads[row, copy] < leads[row, best]):
                    best = copy
            if not left[best] >= (trivial if place else LEAST_EFFECT):
                break
            inputs[row, place], effects[row, place], left[best] = leads[row, best], left[best], -np.inf
    return inputs, effects
