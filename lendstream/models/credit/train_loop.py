"""Trains an ensemble of networks on all stages at once.

Each member holds back one fold, which decides when to stop and gives that member's held-out scores.
"""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from lendstream.models.credit.encoding_kernels import Floats, Indexes
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.credit.sample import FOLDS, Sample

_CHECKS, _PATIENCE_CHECKS = 12, 4
_MOST_CHECKED_ROWS = 10_000
_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Objective:
    """The settings of the loss."""

    earlier_stage_weight: float = 0.5
    gamma: float = 0.0
    """The weight of the entropy of the predictions on unlabelled rows."""
    sums_entropy: bool = False
    """Whether gamma weights the sum over a batch's unlabelled rows, as in the paper, or their mean."""


class Loss:
    """The semi-supervised loss over all stages.

    A network's output for a target is the log-odds of its share of the next longer target, so that a shorter target
    is never the likelier one.
    """

    def __init__(self, sample: Sample, prior: Floats, objective: Objective) -> None:
        """`prior` has the log-odds that are added to the output for the last target, one for each row."""
        self._labels = np.column_stack([sample.target(name) for name in sample.targets])
        self._offsets = np.tile(sample.base_log_odds(), (len(prior), 1))
        self._offsets[:, -1] = prior
        self._folds, self._objective = sample.folds, objective
        sizes = [len(targets) for targets in sample.stages.values()]
        self._nesting = torch.block_diag(*(torch.ones(size, size).triu() for size in sizes))
        self._last_targets = sizes[-1]
        stage_weights = np.array([*[objective.earlier_stage_weight] * (len(sizes) - 1), 1.0])
        self._weights = torch.tensor(np.repeat(stage_weights / sizes, sizes), dtype=torch.float32)

    def training(self, outputs: Tensor, rows: Indexes, row_weights: Floats) -> Tensor:
        """The loss to minimise: the sum over the members, each on the rows outside its own fold."""
        log_yes, log_no, labels, held = self._terms(outputs, rows)
        unlabelled = labels.isnan()
        counted = (~held & ~unlabelled) * torch.from_numpy(row_weights)
        counted /= counted.sum(dim=2, keepdim=True).clamp(min=1e-9)
        losses = -(torch.where(labels == 1, log_yes, log_no) * counted).sum(dim=2)
        if self._objective.gamma:
            entropy = -((log_yes.exp() * log_yes + log_no.exp() * log_no) * unlabelled).sum(dim=2)
            count = 1 if self._objective.sums_entropy else unlabelled.sum(dim=1).clamp(min=1)
            losses = losses + self._objective.gamma * entropy / count
        return (losses * self._weights).sum()

    def held_out(self, outputs: Tensor, rows: Indexes) -> float:
        """The last stage's cross-entropy, by each member on its own fold."""
        log_yes, log_no, labels, held = self._terms(outputs, rows)
        losses = -torch.where(labels == 1, log_yes, log_no) * (held & ~labels.isnan())
        return float(losses[:, -self._last_targets :].sum())

    def _terms(self, outputs: Tensor, rows: Indexes) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        log_yes = (self._nesting @ logsigmoid(outputs + torch.from_numpy(self._offsets[rows].T))).clamp(max=-1e-6)
        held = torch.from_numpy(self._folds[rows] == np.arange(FOLDS)[:, None, None])
        return log_yes, (-log_yes.expm1()).log(), torch.from_numpy(self._labels[rows].T), held


@dataclass(frozen=True)
class Schedule:
    """The settings of the optimiser."""

    learning_rate: float = 0.01
    weight_decay: float = 2.0
    batch_rows: int = 256
    epochs: float = 10
    most_steps: int = 360


def outputs_of(network: nn.Module, encoder: Encoder, values: Floats) -> Tensor:
    """The network's log-odds, as `[member, target, row]`."""
    chunks = np.array_split(values, math.ceil(len(values) / _CHUNK_ROWS))
    with torch.no_grad():
        return torch.cat([network(torch.from_numpy(encoder.design(chunk))) for chunk in chunks], dim=2)


def train_network(network: nn.Module, sample: Sample, loss: Loss, schedule: Schedule, seed: int) -> float:
    """Trains the network in place, keeps the weights that did best on the last stage, and returns their loss."""
    random = np.random.default_rng(seed)
    row_count = len(sample.values)
    # Half of each batch has labels for the last stage, however rare those are. Weights undo that for other stages.
    scarce = sample.task(sample.last_stage, row_count).rows
    pools = [pool for pool in (scarce, np.setdiff1d(np.arange(row_count), scarce)) if len(pool)]
    half = schedule.batch_rows // 2
    row_weights = np.repeat([len(pool) / row_count for pool in pools], half).astype(np.float32)
    checked = random.permutation(scarce)[:_MOST_CHECKED_ROWS]
    steps_per_check = max(round(min(schedule.epochs * len(scarce) / half, schedule.most_steps) / _CHECKS), 5)

    optimiser = torch.optim.AdamW(
        network.parameters(), betas=(0.9, 0.99), weight_decay=schedule.weight_decay, fused=True
    )
    best_loss, best_check, best_weights = math.inf, 0, network.state_dict()
    for check in range(_CHECKS):
        optimiser.param_groups[0]["lr"] = schedule.learning_rate * min(1, 2 * (1 - check / _CHECKS))
        for _ in range(steps_per_check):
            rows = np.concatenate([pool[random.integers(len(pool), size=half)] for pool in pools])
            outputs = network(torch.from_numpy(sample.encoder.design(sample.values[rows])))
            optimiser.zero_grad()
            loss.training(outputs, rows, row_weights).backward()
            optimiser.step()
        found = loss.held_out(outputs_of(network, sample.encoder, sample.values[checked]), checked)
        if found < best_loss:
            best_loss, best_check, best_weights = found, check, copy.deepcopy(network.state_dict())
        elif check - best_check >= _PATIENCE_CHECKS:
            break
    network.load_state_dict(best_weights)
    return best_loss
