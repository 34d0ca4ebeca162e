"""Trains an ensemble of networks. Each member holds back one fold, to stop in time and to be judged on."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lendstream.models.credit.encoder import Encoder
from lendstream.models.credit.kernels import Floats
from lendstream.models.credit.losses import Loss
from lendstream.models.credit.sample import Sample

_CHECKS, _PATIENCE_CHECKS = 12, 4
_MOST_CHECKED_ROWS = 10_000
_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Schedule:
    learning_rate: float = 0.01
    weight_decay: float = 2.0
    batch_rows: int = 256
    epochs: float = 10
    most_steps: int = 360


def outputs_of(network: nn.Module, encoder: Encoder, values: Floats) -> Tensor:
    """As `[member, target, row]`."""
    chunks = np.array_split(values, math.ceil(len(values) / _CHUNK_ROWS))
    with torch.no_grad():
        return torch.cat([network(torch.from_numpy(encoder.design(chunk))) for chunk in chunks], dim=2)


def descend(network: nn.Module, sample: Sample, loss: Loss, schedule: Schedule, seed: int) -> float:
    """Leaves the network with the weights that did best on the last stage, and gives their held-out loss."""
    random = np.random.default_rng(seed)
    row_count = len(sample.values)
    # Half of each batch has labels for the last stage, however rare those are. Weights undo that for other stages.
    scarce = sample.task(sample.last_stage, row_count, seed).rows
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
