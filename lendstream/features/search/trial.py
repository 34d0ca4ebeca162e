"""One search's record: what it has evaluated, and the best candidates that are not near-copies of one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lendstream.features.columns import in_threads
from lendstream.features.kernels import Floats
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.information import Binning
from lendstream.features.search.space import Candidate, Space

BATCH = 32
# Two candidates whose ranks correlate this much are near-copies.
NEAR_COPY = 0.9
_LEADERS, _SKETCH_LOANS = 100, 1024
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
    sketch: NDArray[np.float32]

    @property
    def merit(self) -> float:
        costs = (self.candidate.versus is not None) + self.candidate.forwards_activity
        return self.information_value * _COST_DISCOUNT**costs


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
        halves = [rows[:: len(rows) * 2 // _SKETCH_LOANS + 1] for rows in (np.flatnonzero(bad), np.flatnonzero(~bad))]
        self._sketched = np.concatenate(halves)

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
        return Finding(candidate, value, unit_ranks(values[self._sketched]))

    def _admit(self, finding: Finding) -> bool:
        """False if it only copies a leader that is at least as good."""
        if finding.merit <= 0:
            return True
        copies = [abs(leader.sketch @ finding.sketch) >= NEAR_COPY for leader in self.leaders]
        if any(is_copy and leader.merit >= finding.merit for leader, is_copy in zip(self.leaders, copies, strict=True)):
            return False
        others = [leader for leader, is_copy in zip(self.leaders, copies, strict=True) if not is_copy]
        self.leaders = sorted([*others, finding], key=lambda leader: -leader.merit)[: max(_LEADERS, self._top)]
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
