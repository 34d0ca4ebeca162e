"""Encoded applications with their labels, as every learner takes them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import logit

from lendstream.models.credit.description import Stages
from lendstream.models.credit.encoding_kernels import Floats, Indexes
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.credit.training_set import Explored

FOLDS = 4
# Fewer people could leave a fold with nothing to learn from, so their applications are assigned one by one.
_LEAST_APPLICANTS = 10 * FOLDS


@dataclass(frozen=True)
class Task:
    """One stage's labelled rows. A loan too young for the longest target counts with the longest that it has."""

    rows: Indexes
    labels: Floats
    offsets: Floats
    """How much lower the log-odds of each row's own target are than those of the longest."""
    base: float
    """The log-odds of the longest target."""


class Correction(NamedTuple):
    """What the explored loans make of a model: its log-odds of default become `level + slope * log_odds`."""

    level: float
    slope: float
    # The weighted default rate of the explored loans: as the model had it, and as it has it once corrected.
    predicted: float
    corrected: float


@dataclass(frozen=True)
class Sample:
    """A training set once it is encoded and split into folds."""

    encoder: Encoder
    table: pl.DataFrame
    """The inputs before they were encoded."""
    values: Floats
    labels: dict[str, Floats]
    """By target, with NaN where it is not known."""
    folds: Indexes
    stages: Stages
    policy_inputs: frozenset[str] = frozenset()
    """The columns that only the old policy speaks for: the loans alone do not show that they affect risk."""
    guessed_inputs: frozenset[str] = frozenset()
    """The columns to go by if neither the loans nor the old policy give strong evidence for any."""
    explored: Explored | None = None
    """`labels` are not known for the random cell's applications, so that nothing is fitted to them."""

    @property
    def targets(self) -> list[str]:
        return [name for targets in self.stages.values() for name in targets]

    @property
    def last_stage(self) -> str:
        return list(self.stages)[-1]

    def target(self, name: str) -> Floats:
        return self.labels[name]

    def task(self, stage: str, most_rows: int) -> Task:
        known = np.column_stack([self.target(name) for name in reversed(self.stages[stage])])
        rows = np.flatnonzero(~np.isnan(known).all(axis=1))
        if len(rows) > most_rows:
            rows = np.sort(np.random.default_rng(0).choice(rows, most_rows, replace=False))
        horizons = np.isnan(known[rows]).argmin(axis=1)
        bases = logit(np.nanmean(known, axis=0, dtype=np.float64))
        return Task(rows, known[rows, horizons], (bases - bases[0]).astype(np.float32)[horizons], float(bases[0]))

    def base_log_odds(self) -> Floats:
        """Each target's base rate as log-odds. For a shorter target, that is its share of the next longer one."""
        log_odds = []
        for targets in self.stages.values():
            for name, longer in zip(targets, [*targets[1:], None], strict=True):
                labels = self.target(name) if longer is None else self.target(name)[self.target(longer) == 1]
                log_odds.append(np.log(((labels == 1).sum() + 0.5) / ((labels == 0).sum() + 0.5)))
        return np.array(log_odds, np.float32)


def assign_folds(applicants: Indexes, labels: Floats) -> Indexes:
    """Assigns rows to folds. A person stays in one fold, and each mix of outcomes is spread evenly over them all.

    No seed is used, so that two runs weigh the parts of a model alike, and give an applicant the same reasons.
    """
    if applicants.max() < _LEAST_APPLICANTS:
        applicants = np.arange(len(applicants))
    outcomes = np.zeros(applicants.max() + 1)
    np.maximum.at(outcomes, applicants, (np.nan_to_num(labels, nan=-1) + 1) @ 3 ** np.arange(labels.shape[1]))
    folds: Indexes = outcomes.argsort(kind="stable").argsort()[applicants] % FOLDS
    return folds
