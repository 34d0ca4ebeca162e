"""Trains the members. Each holds back its own fold of the journeys, to stop in time and to be judged on."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lendstream.config.dropoff import DropoffSettings
from lendstream.models.dropoff.codes import ACTION, HOUR, UNKNOWN
from lendstream.models.dropoff.network import MEMBERS, Network
from lendstream.models.dropoff.prefixes import Indices, Prefixes
from lendstream.progress import progress

_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.1
_BATCH_JOURNEYS = 128
_EPOCHS, _FEWEST_UPDATES, _MOST_ROWS = 12, 150, 3_500_000
_AVERAGED_SHARE = 0.1
_CHECKS, _PATIENCE = 12, 4
_MISSING_ATTRIBUTE_SHARE = 0.1
_UNKNOWN_ACTION_SHARE = 0.02
_MOST_CHECKED_JOURNEYS = 3000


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
    network.output.bias.data += objective.base_log_odds
    rows_per_batch = _BATCH_JOURNEYS * prefixes.lengths.mean()
    updates = max(min(_EPOCHS * len(prefixes.codes), _MOST_ROWS) / rows_per_batch, _FEWEST_UPDATES)
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / (_AVERAGED_SHARE * updates)))
    checked = random.permutation(np.flatnonzero(folds < MEMBERS))[:_MOST_CHECKED_JOURNEYS]
    best_weights = [weights.detach().clone() for weights in network.parameters()]
    best_losses, stale_checks = torch.full([MEMBERS], math.inf), 0
    batches = _batches(prefixes, random)
    with progress("Training the drop-off model", _CHECKS) as advance:
        for _ in range(_CHECKS):
            for rows, codes, step_sizes in islice(batches, math.ceil(updates / _CHECKS)):
                optimizer.zero_grad()
                objective.losses(network(codes, step_sizes), rows, held_back=False).sum().backward()
                optimizer.step()
                average.update_parameters(network)
            rows, logits = member_logits(average.module, prefixes, checked)
            losses = objective.losses(logits, rows, held_back=True)
            better = losses < best_losses
            for best, weights in zip(best_weights, average.parameters(), strict=True):
                best[better] = weights.detach()[better]
            best_losses = torch.minimum(losses, best_losses)
            stale_checks = 0 if better.any() else stale_checks + 1
            advance(1)
            if stale_checks == _PATIENCE:
                break
    for weights, best in zip(network.parameters(), best_weights, strict=True):
        weights.data = best


def _batches(prefixes: Prefixes, random: np.random.Generator) -> Iterator[tuple[Indices, Tensor, list[int]]]:
    count = len(prefixes.lengths)
    while True:
        for journeys in np.array_split(random.permutation(count), math.ceil(count / _BATCH_JOURNEYS)):
            rows, step_sizes = prefixes.pack(journeys)
            codes = prefixes.codes[rows]
            # Hiding some inputs teaches the network what to make of unknown actions and missing attributes.
            codes[random.random(len(rows)) < _UNKNOWN_ACTION_SHARE, ACTION] = UNKNOWN
            codes[:, HOUR:][random.random(codes[:, HOUR:].shape) < _MISSING_ATTRIBUTE_SHARE] = UNKNOWN
            yield rows, torch.from_numpy(codes), step_sizes
