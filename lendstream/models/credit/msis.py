"""MSIS: a shared layer, a tower per target, and the Information Corridor from each stage to the next.

The layers hold a whole ensemble. Tensors are `[member, tower, unit, row]`, so one batched product runs every tower of
every member, and the long axis is last, where vector instructions work.
"""

import math

import torch
from torch import Generator, Tensor, nn

from lendstream.models.credit.description import Stages

SHARED_UNITS = 32
EMBEDDING_SIZE = 8


def _initial(generator: Generator, fan_in: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, generator=generator) / math.sqrt(fan_in))


class Entry(nn.Module):
    """The first hidden layer of every member, which reads the design matrix."""

    def __init__(self, members: int, width: int, units: int, generator: Generator) -> None:
        super().__init__()
        self.weight = _initial(generator, 4 * width, width, members * units)
        self.bias = nn.Parameter(torch.zeros(members * units))
        self._shape = (members, 1, units, -1)

    def forward(self, design: Tensor) -> Tensor:
        return torch.addmm(self.bias, design, self.weight).relu().T.reshape(self._shape)


class Dense(nn.Module):
    """A linear layer for each tower of each member."""

    def __init__(self, members: int, towers: int, width: int, units: int, generator: Generator) -> None:
        super().__init__()
        self.weight = _initial(generator, width, members, towers, units, width)
        self.bias = nn.Parameter(torch.zeros(members, towers, units, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.weight @ hidden + self.bias


def heads(members: int, towers: int, width: int, generator: Generator) -> Dense:
    """The output layers. Their weights start small, so that training starts from the base rates."""
    layer = Dense(members, towers, width, 1, generator)
    layer.weight.data *= 0.1
    return layer


class Attention(nn.Module):
    """Gives a vector `h` the weight `<g1(h), g2(h)> / sqrt(k)`, before the softmax, and the value `g3(h)`."""

    def __init__(self, members: int, towers: int, size: int, generator: Generator) -> None:
        super().__init__()
        self.projections = Dense(members, towers, size, 3 * size, generator)
        self._size = size

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = self.projections(vectors).tanh().split(self._size, dim=2)
        return (query * key).sum(dim=2, keepdim=True) / math.sqrt(self._size), value

    def pool(self, vectors: Tensor) -> Tensor:
        """Combines a stage's towers into one vector."""
        weights, values = self.forward(vectors)
        return (weights.softmax(dim=1) * values).sum(dim=1, keepdim=True)

    def pair(self, incoming: Tensor, own: Tensor) -> Tensor:
        """Combines what came down the corridor with each tower's own vector."""
        (weight_in, value_in), (weight, value) = self.forward(incoming), self.forward(own)
        return value + (weight_in - weight).sigmoid() * (value_in - value)


class Stage(nn.Module):
    """The towers of one stage, with their part of the corridor."""

    def __init__(self, members: int, towers: int, size: int, generator: Generator, *, first: bool, last: bool) -> None:
        super().__init__()
        self.towers = Dense(members, towers, SHARED_UNITS, size, generator)
        self.bridge = None if first else Dense(members, 1, size, size, generator)
        self.entrance = None if first else Attention(members, towers, size, generator)
        self.exit = None if last or towers == 1 else Attention(members, 1, size, generator)
        self.heads = heads(members, towers, size, generator)

    def forward(self, shared: Tensor, corridor: Tensor) -> tuple[Tensor, Tensor]:
        """Each tower's output, and what goes on down the corridor."""
        vectors = self.towers(shared).tanh()
        if self.bridge and self.entrance:
            vectors = self.entrance.pair(self.bridge(corridor).tanh(), vectors)
        return self.heads(vectors), self.exit.pool(vectors) if self.exit else vectors


class Msis(nn.Module):
    """An ensemble of MSIS networks."""

    def __init__(
        self, width: int, stages: Stages, members: int, generator: Generator, size: int = EMBEDDING_SIZE
    ) -> None:
        super().__init__()
        self.shared = Entry(members, width, SHARED_UNITS, generator)
        self.stages = nn.ModuleList(
            Stage(members, len(targets), size, generator, first=index == 0, last=index == len(stages) - 1)
            for index, targets in enumerate(stages.values())
        )

    @property
    def target_count(self) -> int:
        return sum(stage.heads.weight.shape[1] for stage in self.stages if isinstance(stage, Stage))

    def forward(self, design: Tensor) -> Tensor:
        """Log-odds as `[member, target, row]`."""
        corridor = shared = self.shared(design)
        outputs = []
        for stage in self.stages:
            output, corridor = stage(shared, corridor)
            outputs.append(output)
        return torch.cat(outputs, dim=1).squeeze(2)
