"""A few small GRUs, side by side. Weights have the members as their first dimension, so one product serves all.

A GRU reads actions and the gaps between them. Everything else enters only the head, so a journey's actions and gaps
are all that another model needs to rebuild the state.
"""

import numpy as np
import torch
from torch import Tensor, nn

from lendstream.models.dropoff.trail_kernel import ACTION, CODE_COUNT, FIRST_ATTRIBUTE, GAP, UNKNOWN, Codes

MEMBERS = 3
_ACTION_SIZE, _CATEGORY_SIZE, _HEAD_SIZE = 16, 4, 32

_RAMPS = 8


def _layer(inputs: int, outputs: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(MEMBERS, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))


class _Lookup(nn.Module):
    """Sets the vectors of some columns' codes side by side, from a table of [member, column, code, size]."""

    def __init__(self, table: Tensor, first_column: int, *, learned: bool) -> None:
        super().__init__()
        members, columns, _, size = table.shape
        self.width = columns * size
        self.table = nn.Parameter(table.flatten(1, 2), requires_grad=learned)
        self._shape = members, -1, self.width
        self._columns = slice(first_column, first_column + columns)
        self._offsets = CODE_COUNT * torch.arange(columns, dtype=torch.int32)

    def forward(self, codes: Tensor) -> Tensor:
        return self.table.index_select(1, (codes[:, self._columns] + self._offsets).view(-1)).view(self._shape)


class Network(nn.Module):
    """The ensemble. Tensors are [member, row, size] unless a method says otherwise."""

    def __init__(self, action_count: int, curves: Tensor, category_count: int, units: int) -> None:
        """`curves` covers the ordered columns of the codes, from the gap on. Categories follow them."""
        super().__init__()
        ordered_count, _, self._curve_size = curves.shape
        self.units = units
        self.actions = nn.Parameter(0.5 * torch.randn(MEMBERS, 1 + action_count, _ACTION_SIZE))
        self.curves = _Lookup(curves[None], GAP, learned=False)
        categories = torch.zeros(MEMBERS, category_count, CODE_COUNT, _CATEGORY_SIZE)
        self.categories = _Lookup(categories, GAP + ordered_count, learned=True)
        self.input_gates = _layer(_ACTION_SIZE + self._curve_size, 3 * units)
        self.state_gates = _layer(units, 3 * units)
        self.hidden = _layer(units + _ACTION_SIZE + self.curves.width + self.categories.width, _HEAD_SIZE)
        self.output = _layer(_HEAD_SIZE, 1)
        self.base_log_odds = nn.Parameter(torch.zeros(MEMBERS, 1, 1))

    def learned(self) -> list[nn.Parameter]:
        return [weights for weights in self.parameters() if weights.requires_grad]

    def embed(self, codes: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each action's input to the gates, and the parts of its input to the head."""
        actions = self.actions.index_select(1, codes[:, ACTION])
        curves: Tensor = self.curves(codes).expand(MEMBERS, -1, -1)
        context = [actions, curves, self.categories(codes)] if self.categories.width else [actions, curves]
        return torch.cat([actions, curves[:, :, : self._curve_size]], dim=2).bmm(self.input_gates), context

    def advance(self, gates: Tensor, state: Tensor) -> Tensor:
        """One GRU step, as `torch.nn.GRUCell` takes it."""
        sizes = [2 * self.units, self.units]
        input_gates, input_candidate = gates.split(sizes, dim=2)
        state_gates, state_candidate = state.bmm(self.state_gates).split(sizes, dim=2)
        reset, keep = torch.sigmoid(input_gates + state_gates).split(self.units, dim=2)
        candidate = torch.tanh(input_candidate + reset * state_candidate)
        advanced: Tensor = candidate + keep * (state - candidate)
        return advanced

    def head(self, states: Tensor, context: list[Tensor]) -> Tensor:
        """Each member's log-odds of dropping off, as [member, row]."""
        hidden = torch.relu(torch.cat([states, *context], dim=2).bmm(self.hidden))
        return (hidden.bmm(self.output) + self.base_log_odds).view(MEMBERS, -1)

    def forward(self, codes: Tensor, step_sizes: list[int]) -> Tensor:
        """The log-odds after each step of whole journeys.

        Rows are packed with the longest journey first: all first actions, then all second ones, and so on.
        """
        gates, context = self.embed(codes)
        states = [torch.zeros(MEMBERS, step_sizes[0], self.units)]
        for step_gates, size in zip(gates.split(step_sizes, dim=1), step_sizes, strict=True):
            state = states[-1]
            states.append(self.advance(step_gates, state if size == state.shape[1] else state[:, :size]))
        return self.head(torch.cat(states[1:], dim=1), context)


def fit_curves(codes: Codes, number_count: int) -> torch.Tensor:
    """The fixed vector for each code of each ordered input, such as a gap or an amount.

    A vector has ramps between the input's quantiles, a mark for "unknown", and a one that serves as the layers' bias.
    Quantiles make the same network fit journeys of minutes and of weeks.
    """
    curves = []
    for column in codes.T[GAP : FIRST_ATTRIBUTE + number_count]:
        counts = np.bincount(column, minlength=CODE_COUNT)
        counts[UNKNOWN] = 0
        shares = counts / max(counts.sum(), 1)
        ranks = shares.cumsum() - shares / 2
        ramps = np.clip(ranks[:, None] * _RAMPS - np.arange(_RAMPS), 0, 1)
        curve = np.pad(ramps - (shares[:, None] * ramps).sum(axis=0), ((0, 0), (0, 1)))
        curve[UNKNOWN] = np.eye(_RAMPS + 1)[-1]
        curves.append(curve)
    return torch.tensor(np.pad(curves, ((0, 0), (0, 0), (0, 1)), constant_values=1), dtype=torch.float32)
