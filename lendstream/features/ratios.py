"""Features that divide one feature by another."""

import math
from collections.abc import Mapping

import numpy as np

from lendstream.config.features import FeatureSet, ratios_in_order
from lendstream.events.values import UnreadableError, Value, as_number


def ratio_part(value: Value) -> float | None:
    """A feature's value as a ratio reads it. A `first` or a `last` may give a number as text."""
    try:
        return as_number(value)
    except UnreadableError:
        return None


def divide(numerator: Value, denominator: Value) -> float | None:
    """Null unless both parts and the quotient are numbers."""
    top, bottom = ratio_part(numerator), ratio_part(denominator)
    if top is None or not bottom:
        return None
    quotient = top / bottom + 0.0
    return quotient if math.isfinite(quotient) else None


def divide_columns(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """`divide` for whole columns of numbers, with NaN for null."""
    with np.errstate(all="ignore"):
        quotient = numerator / denominator + 0.0
    return np.where(np.isfinite(quotient), quotient, np.nan)


def with_ratios(features: FeatureSet, values: Mapping[str, Value]) -> dict[str, Value]:
    """Every feature of the set, in its order. A velocity feature that `values` lacks is null."""
    complete = {name: values.get(name) for name in features}
    for name, feature in ratios_in_order(features):
        numerator, denominator = feature.ratio
        complete[name] = divide(complete[numerator], complete[denominator])
    return complete
