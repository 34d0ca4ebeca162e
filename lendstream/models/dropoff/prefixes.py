"""Journeys as the network trains on them: a row of codes for each of the first actions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.models.attributes import Reader, columns_of
from lendstream.models.dropoff.codes import Codes
from lendstream.models.dropoff.encoder import Encoder
from lendstream.models.dropoff.memory import TRAIL

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Prefixes:
    codes: Codes
    """Journey after journey, each in order."""
    lengths: Indices

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    def pack(self, journeys: Indices) -> tuple[Indices, list[int]]:
        """These journeys' rows in the order that the network takes, and the number of rows at each step."""
        journeys = journeys[np.argsort(-self.lengths[journeys], kind="stable")]
        steps = np.arange(self.lengths[journeys[0]])[:, None]
        taken = steps < self.lengths[journeys]
        return (self.starts[journeys] + steps)[taken], taken.sum(axis=1).tolist()


def encode_steps(steps: pl.DataFrame, encoder: Encoder) -> Prefixes:
    """`steps` holds each journey's rows together and in order, as `Examples` has them."""
    journeys = (steps["step"] == 1).cum_sum().cast(pl.Int64).to_numpy() - 1
    lengths = np.bincount(journeys)
    actions = steps["action"].replace_strict({each: encoder.read_action(each) for each in steps["action"].unique()})
    values = [_values(steps, name, read) for name, read in encoder.readers]
    trails = np.zeros(len(lengths), TRAIL)
    return Prefixes(encoder.encode(trails, journeys, actions.to_numpy(), steps["time"].to_numpy(), values), lengths)


def _values(steps: pl.DataFrame, name: str, read: Reader) -> NDArray[np.float64]:
    """One attribute as a trail keeps it. `Examples` has at most one column for it."""
    for column in columns_of(steps, [name]):
        if not column.dtype.is_numeric():
            readings = {value: read(value) for value in column.drop_nulls().unique()}
            column = column.replace_strict(readings, default=None, return_dtype=pl.Float64)
        return np.asarray(column.cast(pl.Float64), np.float64)
    return np.full(len(steps), np.nan)
