"""The lender's present score, read as a ranking of risk."""

from typing import NamedTuple

import numpy as np
import polars as pl

from lendstream.history.typed_columns import read_column
from lendstream.stats import Numbers


class Benchmark(NamedTuple):
    name: str
    risk: Numbers
    """The score, negated if higher is safer. NaN where it is missing."""
    higher_is_safer: bool


def read_benchmark(name: str, parts: list[pl.Series], risks: Numbers) -> Benchmark:
    """Its direction is the one that agrees with the model's `risks`, so the outcomes that judge it play no part."""
    values = read_column(parts, "number").values.to_numpy().astype(np.float64) if parts else np.full(len(risks), np.nan)
    both = ~np.isnan(values + risks)
    ranks = [pl.Series(each[both]).rank().to_numpy() - (both.sum() + 1) / 2 for each in (values, risks)]
    higher_is_safer = bool(np.dot(*ranks) < 0)
    return Benchmark(name, -values if higher_is_safer else values, higher_is_safer)
