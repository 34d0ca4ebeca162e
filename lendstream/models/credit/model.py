"""A fitted credit model: the sum of a direct path, boosted trees and the MSIS ensemble, each with its weight."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lendstream.models.credit import kernels
from lendstream.models.credit.encoder import Encoder
from lendstream.models.credit.kernels import Doubles, Floats
from lendstream.models.credit.scorecard import Linear
from lendstream.models.credit.targets import Stages, has_longer
from lendstream.models.credit.trees import Trees

_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Mix:
    """One target's log-odds."""

    direct: Linear
    network_weight: float = 0.0
    trees: Trees | None = None
    trees_weight: float = 0.0


class Blend(nn.Module):
    """The graph that serves."""

    def __init__(self, mixes: list[Mix], network: nn.Module | None) -> None:
        super().__init__()
        self.network = network
        self.direct = _constant(np.column_stack([mix.direct.weights for mix in mixes]))
        self.biases = _constant([mix.direct.bias for mix in mixes])
        self.network_weights = _constant([mix.network_weight for mix in mixes])
        self.trees_weights = _constant(np.diag([mix.trees_weight for mix in mixes])[[bool(mix.trees) for mix in mixes]])

    def forward(self, design: Tensor, margins: Tensor) -> Tensor:
        log_odds = torch.addmm(self.biases, design, self.direct) + margins @ self.trees_weights
        if self.network is None:
            return log_odds
        outputs: Tensor = self.network(design)
        return log_odds + outputs.mean(dim=0).T * self.network_weights


@dataclass(frozen=True)
class Model:
    name: str
    encoder: Encoder
    stages: Stages
    blend: Blend
    trees: list[Trees]
    held_out: Floats
    """The last stage's log-odds for each row of the sample, from parts that did not see it. NaN where there is none."""
    facts: dict[str, float]
    """The weights that the report shows."""

    def log_odds(self, values: Floats) -> Floats:
        margins = np.column_stack([trees.margins(values) for trees in self.trees])
        count = math.ceil(len(values) / _CHUNK_ROWS)
        chunks = zip(np.array_split(values, count), np.array_split(margins, count), strict=True)
        with torch.no_grad():
            parts = [self.blend(torch.from_numpy(self.encoder.design(a)), torch.from_numpy(b)) for a, b in chunks]
        return torch.cat(parts).numpy()

    def predict(self, values: Floats) -> dict[str, Doubles]:
        """Each target's probabilities."""
        probabilities = kernels.to_probabilities(self.log_odds(values), has_longer(self.stages))
        names = [name for targets in self.stages.values() for name in targets]
        return dict(zip(names, probabilities.T, strict=True))


def _constant(values: object) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values, dtype=torch.float32), requires_grad=False)
