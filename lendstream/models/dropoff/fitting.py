"""Trains the members. Each holds back its own fold of the journeys, to stop in time and to be judged on."""

import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lendstream._util.progress import progress
from lendstream.config.dropoff import DropoffSettings
from lendstream.models.dropoff.codes import ACTION, HOUR, UNKNOWN
from lendstream.models.dropoff.network import MEMBERS, Network
from lendstream.models.dropoff.prefixes import Indices, Prefixes

_LEARNING_RATE, _WEIGHT_DECAY = 0.008, 0.05
_BATCH_ROWS = 1800
_UPDATES_PER_JOURNEY, _FEWEST_UPDATES, _MOST_UPDATES = 0.09, 80, 1600
# The running average of the weights looks back over about this share of the updates.
_AVERAGED_SHARE = 0.1
_CHECKS, _PATIENCE, _MOST_CHECKED_JOURNEYS = 8, 2, 3000
_UNKNOWN_ACTION_SHARE, _MISSING_VALUE_SHARE = 0.02, 0.1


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
    """Leaves each member with the running average of its weights that did best on its fold."""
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
