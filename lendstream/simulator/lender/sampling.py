"""Tables as arrays, and the ways of sampling that the simulator's modules share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[Any]
Columns = dict[str, Array]


def sigmoid(log_odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-log_odds)))


def happens(rng: Generator, probability: Array) -> Array:
    return rng.random(len(probability)) < probability


def pick(rng: Generator, shares: Mapping[Any, float], size: int) -> Array:
    return rng.choice(list(shares), size, p=list(shares.values()))


def around(rng: Generator, median: Array | float, spread: float, size: int) -> Array:
    """Log-normal values, where `spread` is the standard deviation of their logarithm."""
    return np.asarray(median * rng.lognormal(0, spread, size))


def take(columns: Columns, rows: Array) -> Columns:
    return {name: values[rows] for name, values in columns.items()}
