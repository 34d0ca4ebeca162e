"""Carries a declared direction over to the ratios and expressions that are computed from that input."""

import numpy as np
import polars as pl

from lendstream.config.credit import CreditSettings
from lendstream.config.features import TIME, FeatureSet, velocities
from lendstream.events.values import fold
from lendstream.features.derived import DerivedFeatures

_ROWS, _LEVELS = 200, 12


def implied_directions(
    fields: dict[str, pl.Series],
    values: dict[str, pl.Series],
    times: pl.Series,
    features: FeatureSet,
    settings: CreditSettings,
) -> dict[str, int]:
    """The direction that each derived feature must have for the declared ones to hold, or 0 if neither would do.

    It is found by moving each declared input over its range, for a sample of the applications.
    """
    given = {fold(name): column for name, column in fields.items()}
    given |= {fold(name): values[name] for name in velocities(features)}
    declared = {name: column for name, column in given.items() if settings.direction(name) and column.count()}
    rows = np.arange(len(times))[:: 1 + len(times) // _ROWS].repeat(_LEVELS)
    wanted: dict[str, set[int]] = {}
    for name, column in declared.items():
        ordered = column.drop_nulls().sort()
        levels = np.resize(np.linspace(0, len(ordered) - 1, _LEVELS).astype(np.intp), len(rows))
        trial = {key: each[rows] for key, each in (given | {TIME: times}).items()} | {name: ordered[levels]}
        for feature, results in _derive(features, trial, len(rows)).items():
            steps = np.diff(results.to_numpy().reshape(-1, _LEVELS)) * settings.direction(name)
            wanted.setdefault(feature, set()).update(sign for sign in (1, -1) if (steps * sign > 0).any())
    return {feature: sum(signs) for feature, signs in wanted.items() if signs}


def _derive(features: FeatureSet, columns: dict[str, pl.Series], height: int) -> dict[str, pl.Series]:
    absent = pl.Series(dtype=pl.Float64).clear(height)
    return DerivedFeatures(features).on_columns(lambda name: [columns.get(fold(name), absent)], height)
