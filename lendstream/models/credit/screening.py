"""Finds the inputs that tell something about a stage's outcome, and still do in the later half of the history."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, expit

from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import DEFAULT
from lendstream.models.credit.encoding_kernels import Doubles, Indexes
from lendstream.models.credit.sample import Sample

# As p-values: for one input, for all the weaker ones together, and for one where none is strong.
_STRONG_EVIDENCE, _JOINT_EVIDENCE, _GUESS = 0.001, 0.01, 0.3
# Among many inputs a guess needs more evidence, so that chance alone lets in no more than this many on average.
_MOST_FALSE_GUESSES = 2
_MOST_ROWS, _MOST_CELLS = 100_000, 12_000_000


class _Moments(NamedTuple):
    """What a score test needs to know of some columns of the design."""

    covariance: Doubles
    scores: Doubles
    """The sum of each column times the outcome's residual: `[column, half of the history]`."""

    def part(self, columns: Indexes) -> "_Moments":
        return _Moments(self.covariance[np.ix_(columns, columns)], self.scores[columns])

    def given(self, known: Indexes) -> "_Moments":
        """What is left once the columns `known` have explained all they can."""
        slopes = np.linalg.solve(self.part(known).covariance + np.eye(len(known)), self.covariance[known]).T
        return _Moments(self.covariance - slopes @ self.covariance[known], self.scores - slopes @ self.scores[known])


def telling_inputs(sample: Sample, stage: str) -> NDArray[np.bool_]:
    """For each input, whether it predicts the stage's outcome, either alone or beside those that do alone."""
    moments = _moments(sample, stage)
    chances = _chances(sample, moments)
    alone = _with_weak(chances) if stage == DEFAULT else chances <= _STRONG_EVIDENCE
    beside = _chances(sample, moments.given(np.flatnonzero(alone[sample.encoder.sources])))
    return alone | (beside <= _STRONG_EVIDENCE)


def best_guesses(sample: Sample) -> NDArray[np.bool_]:
    """The likelier inputs, if the loans are too few to give strong evidence for any. Otherwise none."""
    chances = _chances(sample, _moments(sample, DEFAULT))
    limit = min(_GUESS, _MOST_FALSE_GUESSES / len(chances))
    guesses: NDArray[np.bool_] = (chances <= max(limit, chances.min())) & (chances.min() > _STRONG_EVIDENCE)
    return guesses


def _moments(sample: Sample, stage: str) -> _Moments:
    width = len(sample.encoder.sources)
    task = sample.task(stage, min(_MOST_ROWS, _MOST_CELLS // width))
    covariance, scores = np.zeros((width, width)), np.zeros((width, 2))
    residuals = task.labels - expit(task.base + task.offsets)
    for half, rows in enumerate(np.array_split(np.arange(len(task.rows)), 2)):
        # Each half has its own means, so that an input gets no credit for drifting along with the outcome's rate.
        design = sample.encoder.design(sample.values[task.rows[rows]])
        design -= design.mean(axis=0)
        covariance += design.T @ design * residuals[rows].var()
        scores[:, half] = residuals[rows] @ design
    return _Moments(covariance, scores)


def _chances(sample: Sample, moments: _Moments) -> Doubles:
    """Each input's p-value. A number is tested as a straight line and as a curve, and pays for the two tries."""
    chances = []
    for index in range(len(sample.encoder.inputs)):
        columns = np.flatnonzero(sample.encoder.sources == index)
        line = columns[sample.encoder.shapes[columns] == kernels.LINE]
        tries = [line, columns] if 0 < len(line) < len(columns) else [columns]
        chances.append(1 - (1 - min(_chance(moments.part(tried)) for tried in tries)) ** len(tries))
    return np.array(chances)


def _chance(moments: _Moments) -> float:
    """The p-value of a score test. If the later half contradicts the earlier one, only the later half counts."""
    # The added 1 keeps a rare value with one or two outcomes from looking certain.
    inverse = np.linalg.inv(moments.covariance + np.eye(len(moments.scores)))
    freedom = max(float(np.trace(inverse @ moments.covariance)), 1.0)
    earlier, later = moments.scores.T
    evidence = earlier + later if earlier @ inverse @ later > 0 else later * np.sqrt(2)
    return float(chdtrc(freedom, max(evidence @ inverse @ evidence, 0)))


def _with_weak(chances: Doubles) -> NDArray[np.bool_]:
    """The inputs with strong evidence, and then the next best until the rest together could be noise.

    With few defaults, many weak inputs may be all that there is to go by.
    """
    order, found = np.argsort(chances), chances <= _STRONG_EVIDENCE
    for rank in range(found.sum(), len(order)):
        rest = chances[order[rank:]]
        # Fisher's method.
        if chdtrc(2 * len(rest), -2 * np.log(rest).sum()) > _JOINT_EVIDENCE:
            break
        found[order[rank]] = True
    return found
