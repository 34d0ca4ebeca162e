"""The reinforcement learner: a policy that changes one slot a step, trained by REINFORCE on the rise in reward."""

from collections.abc import Sequence
from random import Random

import numpy as np
import torch

from lendstream.features.search.search_run import BATCH, SearchRun
from lendstream.features.search.space import Candidate, Move, Part, Space

_STEPS_PER_CHAIN = 2
_HIDDEN = 32
_LEARNING_RATE, _DISCOUNT, _ENTROPY_BONUS = 0.06, 0.5, 0.02
# The other chains start from a random candidate.
_LEADER_STARTS = 0.9
_RANDOM_BATCHES = 3
# Chains start from the leader at this power of a random share of the ranking: mostly near the top.
_RANK_BIAS = 5
FORBIDDEN = -1e9


class Policy(torch.nn.Module):
    """Scores every move, given the moves that would set a candidate's present slots."""

    def __init__(self, moves: Sequence[Move]) -> None:
        super().__init__()
        self.slots = torch.nn.EmbeddingBag(len(moves), _HIDDEN, mode="mean")
        self.scores = torch.nn.Linear(_HIDDEN, len(moves))
        torch.nn.init.zeros_(self.scores.weight)
        torch.nn.init.zeros_(self.scores.bias)
        slots = np.array([move.slot for move in moves])
        self._same_slot = torch.from_numpy(slots[:, None] == slots).float()

    def forward(self, slots: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
        # Untrained, each slot is as likely to change as any other, however many values it has.
        evenly = -(allowed.float() @ self._same_slot).clamp(min=1).log()
        return (self.preferences(slots) + evenly).masked_fill(~allowed, FORBIDDEN)

    def preferences(self, slots: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.scores(torch.tanh(self.slots(slots)))
        return scores


class Agent:
    """Runs a batch of short chains of moves side by side, and updates the policy from them when they end."""

    policy_kind = Policy

    def __init__(self, space: Space, run: SearchRun, seed: int) -> None:
        self._space, self._run, self._chance = space, run, Random(seed)
        self._numbers = {move: number for number, move in enumerate(space.moves)}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._policy = self.policy_kind(space.moves)
        self._optimiser = torch.optim.Adam(self._policy.parameters(), _LEARNING_RATE)
        self._chains: list[Candidate] = []
        self._rewards: list[list[float]] = []
        self._log_chances: list[torch.Tensor] = []
        self._entropies: list[torch.Tensor] = []

    def step(self) -> None:
        if self._chains:
            self._chains = self._move()
        else:
            self._chains = [self._start() for _ in range(BATCH)]
        self._rewards.append(self._run.evaluate(self._chains))
        if len(self._run.curve) < _RANDOM_BATCHES:
            self._chains, self._rewards = [], []
        elif len(self._rewards) > _STEPS_PER_CHAIN:
            self._learn()
            self._chains, self._rewards, self._log_chances, self._entropies = [], [], [], []

    def _start(self) -> Candidate:
        leaders = self._run.leaders
        if leaders and len(self._run.curve) >= _RANDOM_BATCHES and self._chance.random() < _LEADER_STARTS:
            return leaders[int(len(leaders) * self._chance.random() ** _RANK_BIAS)].candidate
        return self._space.draw(self._chance)

    def _move(self) -> list[Candidate]:
        options = [self._options(candidate) for candidate in self._chains]
        allowed = torch.tensor([[option is not None for option in row] for row in options])
        slots = torch.tensor([[self._numbers[move] for move in _slots(candidate)] for candidate in self._chains])
        policy = torch.distributions.Categorical(logits=self._policy(slots, allowed))
        picks = [self._chance.choices(range(len(row)), row)[0] for row in policy.probs.tolist()]
        self._log_chances.append(policy.log_prob(torch.tensor(picks)))
        self._entropies.append(policy.entropy())
        return [row[pick] or candidate for row, pick, candidate in zip(options, picks, self._chains, strict=True)]

    def _options(self, candidate: Candidate) -> list[Candidate | None]:
        """The candidate that each move leads to, or None if it is out of the space or already evaluated."""
        known = self._run.rewards
        return [None if option in known else option for option in self._space.neighbours(candidate)]

    def _learn(self) -> None:
        rewards = np.array(self._rewards)
        returns = np.diff(rewards, axis=0)
        for step in reversed(range(len(returns) - 1)):
            returns[step] += _DISCOUNT * returns[step + 1]
        # The baseline is linear in the reward that a step starts from: the higher that is, the less there is to gain.
        line = np.column_stack([np.ones(returns.size), rewards[:-1].ravel()])
        advantages = returns.ravel() - line @ np.linalg.lstsq(line, returns.ravel())[0]
        weights = torch.from_numpy(advantages / (advantages.std() or 1))
        objective = (weights * torch.cat(self._log_chances)).mean() + _ENTROPY_BONUS * torch.cat(self._entropies).mean()
        self._optimiser.zero_grad()
        (-objective).backward()
        self._optimiser.step()


def _slots(candidate: Candidate) -> list[Move]:
    return [*map(Move, Part._fields, candidate.part), Move("versus", candidate.versus)]
