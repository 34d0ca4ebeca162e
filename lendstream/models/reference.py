"""How scores, fields and features were distributed in training: what drift is measured against."""

import bisect
import math
from functools import cached_property

import numpy as np
import polars as pl
from pydantic import BaseModel

from lendstream.events.values import UnreadableError, Value
from lendstream.history.typed_columns import READERS
from lendstream.models.attributes import Categories

_BINS = 10
_MOST_CATEGORIES = 20
# Rarer values may name a person, and do not belong in a bundle.
LEAST_CATEGORY_ROWS = 10


class Distribution(BaseModel, frozen=True):
    """Shares of rows by bin: ranges or categories first, then any other value, then missing."""

    edges: list[float] | None = None
    """For numbers. Bin i holds the values up to and including edge i, and one more bin holds the rest."""
    categories: list[bool | str] = []
    shares: list[float]
    rows: int

    @classmethod
    def of(cls, values: pl.Series) -> "Distribution":
        present = values.drop_nulls()
        edges, categories = None, []
        if values.dtype.is_numeric():
            numbers = present.cast(pl.Float64).to_numpy()
            numbers = numbers[np.isfinite(numbers)]
            levels = np.arange(1, _BINS) / _BINS
            edges = np.unique(np.quantile(numbers, levels, method="lower")).tolist() if len(numbers) else []
            counts = [*np.bincount(np.searchsorted(edges, numbers), minlength=len(edges) + 1), 0]
        else:
            common = common_values(present, _MOST_CATEGORIES, LEAST_CATEGORY_ROWS)
            categories, counts = list(common), [*common.values(), len(present) - sum(common.values())]
        shares = np.array([*counts, len(values) - sum(counts)]) / max(len(values), 1)
        return cls(edges=edges, categories=categories, shares=shares.tolist(), rows=len(values))

    def bin(self, value: Value) -> int:
        """The index of the share that a live value belongs to, in any spelling. An unreadable one is "other"."""
        other, missing = len(self.shares) - 2, len(self.shares) - 1
        if (category := self._categories.find(value) if self.categories else None) is not None:
            return self.categories.index(category) if category in self.categories else other
        try:
            read = READERS["text" if self.edges is None else "number"](value)
        except UnreadableError:
            return other
        if isinstance(read, str):
            return other
        return bisect.bisect_left(self.edges or [], read) if read is not None and math.isfinite(read) else missing

    @cached_property
    def _categories(self) -> Categories:
        return Categories(self.categories)


class Reference(BaseModel, frozen=True):
    scores: dict[str, Distribution] = {}
    """By the names in the output: `p_approve`, `p_draw`, `p_default` and `p_dropoff`, where trained."""
    fields: dict[str, Distribution] = {}
    features: dict[str, Distribution] = {}


def common_values(values: pl.Series, most: int, least_rows: int) -> dict[bool | str, int]:
    """The most frequent values with their counts, most frequent first."""
    counts = values.drop_nulls().rename("value").value_counts().filter(pl.col("count") >= least_rows)
    return dict(counts.sort("count", "value", descending=[True, False]).head(most).iter_rows())
