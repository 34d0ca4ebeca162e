"""One search's record: what it has evaluated, and the best candidates that are not near-copies of one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lendstream.features.kernels import Floats
from lendstream.features.offline import in_threads
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.information import Binning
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
    """The dot product of two of these is their rank correlation. Missing values rank lowest."""
    _, group, sizes = np.unique(np.nan_to_num(values, nan=-np.inf), return_inverse=True, return_counts=True)
    ranks = (sizes.cumsum() - sizes / 2)[group] - len(values) / 2
    return (ranks / (np.linalg.norm(ranks) or 1)).astype(np.float32)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Finding:
    candidate: Candidate
    information_value: float
    merit: float
    # A sample of its values, to compare with the leaders'.
    sample: Floats


class Trial:
    def __init__(self, evaluator: Evaluator, top: int) -> None:
        self._evaluator, self._top = evaluator, top
        # What each evaluated candidate was worth when found: its IV, less if it only copied a better one.
        self.worth: dict[Candidate, float] = {}
        self.information_values: dict[Candidate, float] = {}
        # Best first.
        self.leaders: list[Finding] = []
        # After each batch: the number of distinct evaluations, and the mean IV of the `top` leaders.
        self.curve: list[tuple[int, float]] = []
        bad = evaluator.loans.bad
        halves = [rows[:: len(rows) * 2 // _SAMPLED_LOANS + 1] for rows in (np.flatnonzero(bad), np.flatnonzero(~bad))]
        self._sampled = np.concatenate(halves)
        # A row for each leader.
        self._ranks = np.empty((0, len(self._sampled)), np.float32)

    def evaluate(self, candidates: Sequence[Candidate]) -> list[float]:
        """Each candidate's worth. One that was evaluated before costs nothing, and is not counted again."""
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self.worth]
        threaded = len(self._evaluator.loans) >= _THREADED_LOANS
        for finding in in_threads(self._measure, new) if threaded else map(self._measure, new):
            self.information_values[finding.candidate] = finding.information_value
            self.worth[finding.candidate] = max(finding.merit, 0.0) * (1 if self._admit(finding) else _COPY_DISCOUNT)
        best = sum(leader.information_value for leader in self.leaders[: self._top]) / self._top
        self.curve.append((len(self.worth), best))
        return [self.worth[candidate] for candidate in candidates]

    def evaluations_to_reach(self, mean_information_value: float) -> int | None:
        return next((count for count, value in self.curve if value >= mean_information_value), None)

    def _measure(self, candidate: Candidate) -> Finding:
        values = self._evaluator.values(candidate)
        value = Binning.fit(values, self._evaluator.loans.bad).information_value()
        costs = (candidate.versus is not None) + candidate.forwards_activity
        return Finding(candidate, value, value * _COST_DISCOUNT**costs, values[self._sampled])

    def _admit(self, finding: Finding) -> bool:
        """False if it only copies a leader that is at least as good."""
        most = max(_LEADERS, self._top)
        if finding.merit <= (self.leaders[-1].merit if len(self.leaders) == most else 0):
            return True
        ranks = unit_ranks(finding.sample)
        copies = np.abs(self._ranks @ ranks) >= NEAR_COPY
        if copies.any() and self.leaders[copies.argmax()].merit >= finding.merit:
            return False
        everyone = [*self.leaders, finding]
        order = sorted([*np.flatnonzero(~copies).tolist(), len(copies)], key=lambda at: -everyone[at].merit)[:most]
        self.leaders, self._ranks = [everyone[at] for at in order], np.vstack([self._ranks, ranks])[order]
        return True


class RandomSearch:
    def __init__(self, space: Space, trial: Trial, seed: int) -> None:
        self._space, self._trial, self._chance = space, trial, Random(seed)

    def step(self) -> None:
        self._trial.evaluate([self._space.draw(self._chance) for _ in range(BATCH)])


def advance(strategy: Strategy, trial: Trial, evaluations: int) -> bool:
    """Steps until the trial has that many distinct evaluations. False if the space has run out of new ones."""
    idle_steps = 0
    while (before := len(trial.worth)) < evaluations:
        strategy.step()
        idle_steps = idle_steps + 1 if len(trial.worth) == before else 0
        if idle_steps == 10:
            return False
    return True
