"""Building blocks for ensembles of small networks.

Tensors are `[member, tower, unit, row]`. One batched product then runs every tower of every member, and the long axis
is last, where vector instructions work.
"""

import math

import torch
from torch import Generator, Tensor, nn


def _initial(generator: Generator, fan_in: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, generator=generator) / math.sqrt(fan_in))


class Entry(nn.Module):
    """From the design's rows to each member's first hidden layer."""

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
    """They start small, so that training starts from the base rates."""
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
        """Across the towers."""
        weights, values = self.forward(vectors)
        return (weights.softmax(dim=1) * values).sum(dim=1, keepdim=True)

    def pair(self, incoming: Tensor, own: Tensor) -> Tensor:
        """Between what came down the corridor and each tower's own vector."""
        (weight_in, value_in), (weight, value) = self.forward(incoming), self.forward(own)
        return value + (weight_in - weight).sigmoid() * (value_in - value)
