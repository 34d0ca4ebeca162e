"""The semi-supervised loss over all stages."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lendstream.models.credit.kernels import Floats, Indexes
from lendstream.models.credit.sample import FOLDS, Sample


@dataclass(frozen=True)
class Objective:
    earlier_stage_weight: float = 0.5
    gamma: float = 0.0
    """The weight of the entropy of the predictions on unlabelled rows."""
    sums_entropy: bool = False
    """Whether gamma weights the sum over a batch's unlabelled rows, as in the paper, or their mean."""


class Loss:
    """A network's output for a target is the log-odds of its share of the next longer one, so their order holds."""

    def __init__(self, sample: Sample, anchor: Floats, objective: Objective) -> None:
        """`anchor` is added to the output for the last target, row by row."""
        self._labels = np.column_stack([sample.target(name) for name in sample.targets])
        self._offsets = np.tile(sample.base_log_odds(), (len(anchor), 1))
        self._offsets[:, -1] = anchor
        self._folds, self._objective = sample.folds, objective
        sizes = [len(targets) for targets in sample.stages.values()]
        self._nesting = torch.block_diag(*(torch.ones(size, size).triu() for size in sizes))
        self._last_targets = sizes[-1]
        stage_weights = np.array([*[objective.earlier_stage_weight] * (len(sizes) - 1), 1.0])
        self._weights = torch.tensor(np.repeat(stage_weights / sizes, sizes), dtype=torch.float32)

    def training(self, outputs: Tensor, rows: Indexes, row_weights: Floats) -> Tensor:
        """Summed over the members, each on the rows outside its own fold."""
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
