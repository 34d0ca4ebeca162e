"""Features that divide one feature by another."""

import math
from collections.abc import Mapping

from lendstream.config.features import FeatureSet, ratios_in_order
from lendstream.events.values import Scalar


def divide(numerator: Scalar | None, denominator: Scalar | None) -> float | None:
    """Null unless both parts and the quotient are numbers."""
    if type(numerator) not in (int, float) or type(denominator) not in (int, float) or denominator == 0:
        return None
    quotient: float = numerator / denominator + 0.0  # type: ignore[operator]
    return quotient if math.isfinite(quotient) else None


def with_ratios(features: FeatureSet, values: Mapping[str, Scalar | None]) -> dict[str, Scalar | None]:
    """Every feature of the set, in its order. A velocity feature that `values` lacks is null."""
    complete = {name: values.get(name) for name in features}
    for name, feature in ratios_in_order(features):
        complete[name] = divide(complete[feature.ratio[0]], complete[feature.ratio[1]])
    return complete
