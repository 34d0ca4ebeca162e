"""Trains the GRUs on encoded journeys.

Each member of the ensemble holds back one fold, which decides when to stop and gives that member's held-out scores.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lendstream._util.progress import progress
from lendstream.config.dropoff import DropoffSettings
from lendstream.history.typed_columns import Reader, columns_of
from lendstream.models.dropoff.action_encoder import Encoder
from lendstream.models.dropoff.gru import MEMBERS, Network
from lendstream.models.dropoff.memory import TRAIL
from lendstream.models.dropoff.trail_kernel import ACTION, HOUR, UNKNOWN, Codes

Indices = NDArray[np.int64]

_LEARNING_RATE, _WEIGHT_DECAY = 0.008, 0.05
_BATCH_ROWS = 1800
_UPDATES_PER_JOURNEY, _FEWEST_UPDATES, _MOST_UPDATES = 0.09, 80, 1600
# The running average of the weights looks back over about this share of the updates.
_AVERAGED_SHARE = 0.1
_CHECKS, _PATIENCE, _MOST_CHECKED_JOURNEYS = 8, 2, 3000
_UNKNOWN_ACTION_SHARE, _MISSING_VALUE_SHARE = 0.02, 0.1


@dataclass(frozen=True)
class Prefixes:
    """Journeys as the network trains on them: a row of codes for each of their first actions."""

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
    """Encodes the steps of `Examples`, which has each journey's rows together and in order."""
    journeys = (steps["step"] == 1).cum_sum().cast(pl.Int64).to_numpy() - 1
    lengths = np.bincount(journeys)
    actions = steps["action"].replace_strict({each: encoder.read_action(each) for each in steps["action"].unique()})
    values = [_values(steps, name, read) for name, read in encoder.readers]
    trails = np.zeros(len(lengths), TRAIL)
    return Prefixes(encoder.encode(trails, journeys, actions.to_numpy(), steps["time"].to_numpy(), values), lengths)


def _values(steps: pl.DataFrame, name: str, read: Reader) -> NDArray[np.float64]:
    """One attribute as a trail keeps it. `Examples` has at most one column for it."""
    for column in columns_of(steps, name):
        if not column.dtype.is_numeric():
            readings = {value: read(value) for value in column.drop_nulls().unique()}
            column = column.replace_strict(readings, default=None, return_dtype=pl.Float64)
        return np.asarray(column.cast(pl.Float64), np.float64)
    return np.full(len(steps), np.nan)


class _Objective:
    def __init__(self, prefixes: Prefixes, labels: NDArray[np.float64], folds: Indices, settings: DropoffSettings):
        smoothed = labels * (1 - settings.label_smoothing) + settings.label_smoothing / 2
        self._targets = torch.tensor(np.repeat(smoothed, prefixes.lengths), dtype=torch.float32)
        self._held_back = torch.tensor(np.repeat(folds, prefixes.lengths) == np.arange(MEMBERS)[:, None])
        self._weight = torch.tensor(settings.class_weight)
        self.base_log_odds = float(self._targets.mean().logit() + self._weight.log())

    def losses(self, logits: Tensor, rows: Indices, *, held_back: bool) -> Tensor:
        """Each member's mean loss, on its own fold or on the rest."""
        targets, counted = self._targets[rows].expand_as(logits), self._held_back[:, rows] == held_back
        each = binary_cross_entropy_with_logits(logits, targets, pos_weight=self._weight, reduction="none")
        return (each * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1)


def member_logits(network: Network, prefixes: Prefixes, journeys: Indices) -> tuple[Indices, Tensor]:
    """These journeys' rows, and each member's log-odds for them."""
    packs = [prefixes.pack(part) for part in np.array_split(journeys, math.ceil(len(journeys) / 256))]
    with torch.no_grad():
        logits = [network(torch.from_numpy(prefixes.codes[rows]), sizes) for rows, sizes in packs]
    return np.concatenate([rows for rows, _ in packs]), torch.cat(logits, dim=1)


def fit(
    network: Network,
    prefixes: Prefixes,
    labels: NDArray[np.float64],
    folds: Indices,
    settings: DropoffSettings,
    random: np.random.Generator,
) -> None:
    """Trains the network in place. Each member keeps the running average of its weights that did best on its fold."""
    objective = _Objective(prefixes, labels, folds, settings)
    network.base_log_odds.data += objective.base_log_odds
    updates = min(max(_UPDATES_PER_JOURNEY * len(labels), _FEWEST_UPDATES), _MOST_UPDATES)
    optimizer = torch.optim.AdamW(network.learned(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    averaged = deepcopy(network)
    checked = random.permutation(np.flatnonzero(folds < MEMBERS))[:_MOST_CHECKED_JOURNEYS]
    best_weights = [weights.detach().clone() for weights in network.learned()]
    best_losses, stale_checks = torch.full([MEMBERS], math.inf), 0
    batches = _batches(prefixes, random)
    with progress("Training the drop-off model", _CHECKS) as advance:
        for _ in range(_CHECKS):
            for rows, codes, step_sizes in islice(batches, math.ceil(updates / _CHECKS)):
                optimizer.zero_grad()
                objective.losses(network(codes, step_sizes), rows, held_back=False).sum().backward()
                optimizer.step()
                for mean, weights in zip(averaged.learned(), network.learned(), strict=True):
                    mean.data.lerp_(weights.data, 1 / (_AVERAGED_SHARE * updates))
            rows, logits = member_logits(averaged, prefixes, checked)
            losses = objective.losses(logits, rows, held_back=True)
            better = losses < best_losses
            for best, weights in zip(best_weights, averaged.learned(), strict=True):
                best[better] = weights.detach()[better]
            best_losses = torch.minimum(losses, best_losses)
            stale_checks = 0 if better.any() else stale_checks + 1
            advance(1)
            if stale_checks == _PATIENCE:
                break
    for weights, best in zip(network.learned(), best_weights, strict=True):
        weights.data = best


def _batches(prefixes: Prefixes, random: np.random.Generator) -> Iterator[tuple[Indices, Tensor, list[int]]]:
    count = len(prefixes.lengths)
    batch_count = math.ceil(len(prefixes.codes) / _BATCH_ROWS)
    while True:
        for journeys in np.array_split(random.permutation(count), batch_count):
            rows, step_sizes = prefixes.pack(journeys)
            codes = prefixes.codes[rows]
            # Hiding some inputs teaches the network what to make of unknown actions and missing attributes.
            codes[random.random(len(rows)) < _UNKNOWN_ACTION_SHARE, ACTION] = UNKNOWN
            codes[:, HOUR:][random.random(codes[:, HOUR:].shape) < _MISSING_VALUE_SHARE] = UNKNOWN
            yield rows, torch.from_numpy(codes), step_sizes
