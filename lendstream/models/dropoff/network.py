"""A few small GRUs, side by side. Weights have the members as their first dimension, so one product serves all.

A GRU reads actions and the gaps between them. Everything else enters only the head, so a journey's actions and gaps
are all that another model needs to rebuild the state.
"""

import torch
from torch import Tensor, nn

from lendstream.models.dropoff.codes import ACTION, CODE_COUNT, GAP

MEMBERS = 3
_ACTION_SIZE, _CATEGORY_SIZE, _HEAD_SIZE = 16, 4, 32


class Dense(nn.Module):
    """Each member's own linear layer, over [member, row, input]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(MEMBERS, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.bias = nn.Parameter(torch.zeros(MEMBERS, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows, self.weight)


class Network(nn.Module):
    curves: Tensor
    offsets: Tensor

    def __init__(self, action_count: int, curves: Tensor, category_count: int, units: int) -> None:
        """`curves[column, code]` is the fixed vector that stands for a code of an ordered column, from the gap on."""
        super().__init__()
        self.units = units
        self._ordered, _, self._curve_size = curves.shape
        self._category_count = category_count
        self.register_buffer("curves", curves.flatten(0, 1))
        self.register_buffer("offsets", CODE_COUNT * torch.arange(self._ordered + category_count, dtype=torch.int32))
        self.actions = nn.Parameter(0.5 * torch.randn(MEMBERS, 1 + action_count, _ACTION_SIZE))
        self.categories = nn.Parameter(torch.zeros(MEMBERS, category_count * CODE_COUNT, _CATEGORY_SIZE))
        self.input_gates = Dense(_ACTION_SIZE + self._curve_size, 3 * units)
        self.state_gates = Dense(units, 3 * units)
        context_size = _ACTION_SIZE + self._ordered * self._curve_size + category_count * _CATEGORY_SIZE
        self.hidden = Dense(units + context_size, _HEAD_SIZE)
        self.output = Dense(_HEAD_SIZE, 1)

    def embed(self, codes: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each action's input to the gates, and the parts of its input to the head."""
        places = codes[:, GAP:] + self.offsets
        actions = self.actions.index_select(1, codes[:, ACTION])
        curves = self.curves.index_select(0, places[:, : self._ordered].flatten())
        curves = curves.view(1, -1, self._ordered * self._curve_size).expand(MEMBERS, -1, -1)
        context = [actions, curves]
        if self._category_count:
            categories = (places[:, self._ordered :] - self._ordered * CODE_COUNT).flatten()
            context.append(
                self.categories.index_select(1, categories).view(MEMBERS, -1, self._category_count * _CATEGORY_SIZE)
            )
        return self.input_gates(torch.cat([actions, curves[:, :, : self._curve_size]], dim=2)), context

    def advance(self, gates: Tensor, state: Tensor) -> Tensor:
        """One GRU step, as `torch.nn.GRUCell` takes it."""
        sizes = [2 * self.units, self.units]
        (input_gates, input_news), (state_gates, state_news) = (
            gates.split(sizes, 2),
            self.state_gates(state).split(sizes, 2),
        )
        reset, keep = torch.sigmoid(input_gates + state_gates).split(self.units, 2)
        news = torch.tanh(input_news + reset * state_news)
        return news + keep * (state - news)

    def judge(self, states: Tensor, context: list[Tensor]) -> Tensor:
        """Each member's log-odds of dropping off, as [member, row]."""
        hidden = torch.relu(self.hidden(torch.cat([states, *context], dim=2)))
        return self.output(hidden).squeeze(2)  # type: ignore[no-any-return]

    def forward(self, codes: Tensor, step_sizes: list[int]) -> Tensor:
        """Whole journeys, longest first, packed: all first actions, then all second ones, and so on."""
        gates, context = self.embed(codes)
        states = [torch.zeros(MEMBERS, step_sizes[0], self.units)]
        for step_gates in gates.split(step_sizes, dim=1):
            state = states[-1]
            size = step_gates.shape[1]
            states.append(self.advance(step_gates, state if size == state.shape[1] else state[:, :size]))
        return self.judge(torch.cat(states[1:], dim=1), context)
