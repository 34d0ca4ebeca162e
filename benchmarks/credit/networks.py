"""The rival networks, from the same blocks as MSIS. Each gives log-odds as `[member, target, row]`."""

import torch
from torch import Generator, Tensor, nn

from lendstream.models.credit.description import Stages
from lendstream.models.credit.msis import EMBEDDING_SIZE, SHARED_UNITS, Attention, Dense, Entry, heads

_EXPERTS, _EXPERT_UNITS = 4, 16


def _count(stages: Stages) -> int:
    return sum(map(len, stages.values()))


class Mlp(nn.Module):
    def __init__(self, width: int, stages: Stages, members: int, generator: Generator) -> None:
        super().__init__()
        self.shared = Entry(members, width, SHARED_UNITS, generator)
        self.towers = Dense(members, _count(stages), SHARED_UNITS, EMBEDDING_SIZE, generator)
        self.heads = heads(members, _count(stages), EMBEDDING_SIZE, generator)

    def forward(self, design: Tensor) -> Tensor:
        return self.heads(self.towers(self.shared(design)).tanh()).squeeze(2)


class Mmoe(nn.Module):
    """Multi-gate mixture of experts: each target mixes the same experts through a gate of its own."""

    def __init__(self, width: int, stages: Stages, members: int, generator: Generator) -> None:
        super().__init__()
        self.shared = Entry(members, width, SHARED_UNITS, generator)
        self.experts = Dense(members, _EXPERTS, SHARED_UNITS, _EXPERT_UNITS, generator)
        self.gates = Dense(members, _count(stages), SHARED_UNITS, _EXPERTS, generator)
        self.towers = Dense(members, _count(stages), _EXPERT_UNITS, EMBEDDING_SIZE, generator)
        self.heads = heads(members, _count(stages), EMBEDDING_SIZE, generator)

    def forward(self, design: Tensor) -> Tensor:
        shared = self.shared(design)
        mixed = (self.gates(shared).softmax(dim=2).unsqueeze(3) * self.experts(shared).relu().unsqueeze(1)).sum(dim=2)
        return self.heads(self.towers(mixed).tanh()).squeeze(2)


class Aitm(nn.Module):
    """Each target attends to the one before. AITM's ordering penalty is left out, as the heads are conditional."""

    def __init__(self, width: int, stages: Stages, members: int, generator: Generator) -> None:
        super().__init__()
        count, size = _count(stages), EMBEDDING_SIZE
        self.shared = Entry(members, width, SHARED_UNITS, generator)
        self.towers = Dense(members, count, SHARED_UNITS, size, generator)
        self.bridges = nn.ModuleList(Dense(members, 1, size, size, generator) for _ in range(count - 1))
        self.attentions = nn.ModuleList(Attention(members, 1, size, generator) for _ in range(count - 1))
        self.heads = heads(members, count, size, generator)

    def forward(self, design: Tensor) -> Tensor:
        first, *later = self.towers(self.shared(design)).tanh().split(1, dim=1)
        vectors = [first]
        for own, bridge, attention in zip(later, self.bridges, self.attentions, strict=True):
            vectors.append(attention.pair(bridge(vectors[-1]).tanh(), own))
        return self.heads(torch.cat(vectors, dim=1)).squeeze(2)
