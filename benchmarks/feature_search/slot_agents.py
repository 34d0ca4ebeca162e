"""An agent for each slot, which the FDRL paper leaves as future work."""

import torch

from lendstream.features.search.agent import FORBIDDEN, Agent, Policy


class SlotPolicies(torch.nn.Module):
    """One network picks the slot to change, and that slot's own network picks its value. They share only the reward."""

    def __init__(self, moves):
        super().__init__()
        names = list(dict.fromkeys(move.slot for move in moves))
        self.belongs = torch.tensor([[move.slot == name for move in moves] for name in names])
        self.chooser, self.agents = Policy(moves), torch.nn.ModuleList(Policy(moves) for _ in names)

    def forward(self, slots, allowed):
        offered = allowed[:, None, :] & self.belongs
        which = self.chooser.preferences(slots)[:, self.belongs.float().argmax(dim=1)]
        which = which.masked_fill(~offered.any(dim=2), FORBIDDEN).log_softmax(dim=1)
        values = torch.stack([agent.preferences(slots) for agent in self.agents], dim=1)
        values = values.masked_fill(~offered, FORBIDDEN).log_softmax(dim=2)
        return ((which[:, :, None] + values) * self.belongs).sum(dim=1).masked_fill(~allowed, FORBIDDEN)


class SlotAgents(Agent):
    policy_kind = SlotPolicies
