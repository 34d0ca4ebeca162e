"""One search's record: what it has evaluated, and the best candidates that are not near-copies of one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lendstream.features.kernels import Floats
from lendstream.features.offline import in_threads
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.rewards import Reward
from lendstream.features.search.space import Candidate, Space

BATCH = 32
# Two candidates whose ranks correlate this much are near-copies.
NEAR_COPY = 0.9
_LEADERS, _SAMPLED_LOANS = 100, 1024
# A ratio takes three places in the set, and forwarding slows the worker, so each has to beat a plain feature clearly.
_COST_DISCOUNT = 0.85
_COPY_DISCOUNT = 0.5
# Below this, threads cost more than they save.
_THREADED_LOANS = 4000


class Strategy(Protocol):
    def step(self) -> None:
        """Evaluates about one batch of candidates."""


def unit_ranks(values: Floats) -> NDArray[np.float32]:
    """Ranks, scaled so that the dot product of two columns is their rank correlation. Missing values rank lowest."""
    _, group, sizes = np.unique(np.nan_to_num(values, nan=-np.inf), return_inverse=True, return_counts=True)
    ranks = (sizes.cumsum() - sizes / 2)[group] - len(values) / 2
    return (ranks / (np.linalg.norm(ranks) or 1)).astype(np.float32)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Evaluated:
    candidate: Candidate
    worth: float
    # The worth, discounted for what the candidate costs to serve.
    score: float
    # A sample of its values, to compare with the leaders'.
    sample: Floats


class CurvePoint(NamedTuple):
    evaluations: int
    # Of the `top` leaders.
    mean_worth: float


class SearchRun:
    """Evaluates one strategy's candidates, and keeps the best of them as `leaders`."""

    def __init__(self, evaluator: Evaluator, reward: Reward, top: int) -> None:
        self._evaluator, self._reward, self._top = evaluator, reward, top
        # Each evaluated candidate's reward: its worth, discounted if it is costly or nearly copies a better one.
        self.rewards: dict[Candidate, float] = {}
        self.worths: dict[Candidate, float] = {}
        # Best first.
        self.leaders: list[Evaluated] = []
        # A point after each batch.
        self.curve: list[CurvePoint] = []
        bad = evaluator.loans.bad
        halves = [rows[:: len(rows) * 2 // _SAMPLED_LOANS + 1] for rows in (np.flatnonzero(bad), np.flatnonzero(~bad))]
        self._sampled = np.concatenate(halves)
        # A row for each leader.
        self._ranks = np.empty((0, len(self._sampled)), np.float32)

    def evaluate(self, candidates: Sequence[Candidate]) -> list[float]:
        """Each candidate's reward. One that was evaluated before costs nothing, and is not counted again."""
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self.rewards]
        threaded = len(self._evaluator.loans) >= _THREADED_LOANS
        for evaluated in in_threads(self._measure, new) if threaded else map(self._measure, new):
            self.worths[evaluated.candidate] = evaluated.worth
            discount = 1 if self._admit(evaluated) else _COPY_DISCOUNT
            self.rewards[evaluated.candidate] = max(evaluated.score, 0.0) * discount
        best = sum(leader.worth for leader in self.leaders[: self._top]) / self._top
        self.curve.append(CurvePoint(len(self.rewards), best))
        return [self.rewards[candidate] for candidate in candidates]

    def evaluations_to_reach(self, mean_worth: float) -> int | None:
        return next((count for count, value in self.curve if value >= mean_worth), None)

    def _measure(self, candidate: Candidate) -> Evaluated:
        values = self._evaluator.values(candidate)
        value = self._reward(values)
        costs = (candidate.versus is not None) + candidate.forwards_activity
        return Evaluated(candidate, value, value * _COST_DISCOUNT**costs, values[self._sampled])

    def _admit(self, evaluated: Evaluated) -> bool:
        """Adds it to the leaders if it ranks among them. False if it nearly copies one that is at least as good."""
        most = max(_LEADERS, self._top)
        if evaluated.score <= (self.leaders[-1].score if len(self.leaders) == most else 0):
            return True
        ranks = unit_ranks(evaluated.sample)
        copies = np.abs(self._ranks @ ranks) >= NEAR_COPY
        if copies.any() and self.leaders[copies.argmax()].score >= evaluated.score:
            return False
        everyone = [*self.leaders, evaluated]
        order = sorted([*np.flatnonzero(~copies).tolist(), len(copies)], key=lambda at: -everyone[at].score)[:most]
        self.leaders, self._ranks = [everyone[at] for at in order], np.vstack([self._ranks, ranks])[order]
        return True


class RandomSearch:
    def __init__(self, space: Space, run: SearchRun, seed: int) -> None:
        self._space, self._run, self._chance = space, run, Random(seed)

    def step(self) -> None:
        self._run.evaluate([self._space.draw(self._chance) for _ in range(BATCH)])


def advance(strategy: Strategy, run: SearchRun, evaluations: int) -> bool:
    """Steps until the run has that many distinct evaluations. False if the space has run out of new ones."""
    idle_steps = 0
    while (before := len(run.rewards)) < evaluations:
        strategy.step()
        idle_steps = idle_steps + 1 if len(run.rewards) == before else 0
        if idle_steps == 10:
            return False
    return True
