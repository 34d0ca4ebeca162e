"""MSIS: a shared layer, a tower per target, and the Information Corridor from each stage to the next."""

import torch
from torch import Generator, Tensor, nn

from lendstream.models.credit.layers import Attention, Dense, Entry, heads
from lendstream.models.credit.targets import Stages

SHARED_UNITS = 32
EMBEDDING_SIZE = 8


class Stage(nn.Module):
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
    def __init__(
        self, width: int, stages: Stages, members: int, generator: Generator, size: int = EMBEDDING_SIZE
    ) -> None:
        super().__init__()
        self.shared = Entry(members, width, SHARED_UNITS, generator)
        self.stages = nn.ModuleList(
            Stage(members, len(targets), size, generator, first=index == 0, last=index == len(stages) - 1)
            for index, targets in enumerate(stages.values())
        )

    def forward(self, design: Tensor) -> Tensor:
        """Log-odds as `[member, target, row]`."""
        corridor = shared = self.shared(design)
        outputs = []
        for stage in self.stages:
            output, corridor = stage(shared, corridor)
            outputs.append(output)
        return torch.cat(outputs, dim=1).squeeze(2)
