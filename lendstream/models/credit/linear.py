"""An additive logistic model, which learns from the evidence how far to shrink each input."""

from dataclasses import dataclass

import numpy as np

from lendstream.models.credit.encoding_kernels import Doubles, Floats
from lendstream.models.credit.logistic import FREE_VARIANCE, Logistic
from lendstream.models.credit.sample import Sample, Task

_LEARNING_STEPS, _SETTLING_STEPS = 8, 2
_FIRST_VARIANCE = 0.02
# With no evidence, the inputs' common variance falls back to this, as if so many weights had shown it.
_FALLBACK_VARIANCE, _FALLBACK_WEIGHTS = 0.003, 2.0
# Each input's variance is drawn to the common one, as if by so many weights.
_POOLING_WEIGHTS = 1.0
_CHUNK_ROWS = 20_000


@dataclass(frozen=True)
class Linear:
    """Log-odds that are linear in the design."""

    weights: Floats
    bias: float
    held_out: Floats
    """For every row of the sample, as if the fit had not seen that row."""

    @classmethod
    def constant(cls, sample: Sample, bias: float) -> "Linear":
        return cls(
            np.zeros(len(sample.encoder.sources), np.float32), bias, np.full(len(sample.values), bias, np.float32)
        )

    def scaled(self, factor: float, shift: float = 0.0) -> "Linear":
        return Linear(self.weights * factor, self.bias * factor + shift, self.held_out * factor + shift)

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self.weights + other.weights, self.bias + other.bias, self.held_out + other.held_out)


def fit_linear(sample: Sample, task: Task, start: Linear) -> Linear:
    """Fits what the inputs add to the log-odds `start`."""
    encoder = sample.encoder
    width, offsets = len(encoder.sources), start.held_out[task.rows] + task.offsets
    columns = np.column_stack([encoder.design(sample.values[task.rows]), np.ones_like(offsets)])
    model = Logistic(columns, task.labels, offsets, np.zeros(width + 1))
    by_input: Doubles = np.full(len(encoder.inputs), _FIRST_VARIANCE)
    for step in range(_LEARNING_STEPS + _SETTLING_STEPS):
        variances = by_input[encoder.sources]
        model.step(np.append(variances, FREE_VARIANCE))
        if step < _LEARNING_STEPS:
            # MacKay's update: the squared weights, over the number of weights that the data have pinned down.
            pinned = np.bincount(encoder.sources, 1 - model.posterior_variances[:width] / variances)
            squares = np.bincount(encoder.sources, np.square(model.weights[:width]))
            precision = (pinned / by_input).sum() + _FALLBACK_WEIGHTS / _FALLBACK_VARIANCE
            common = (pinned.sum() + _FALLBACK_WEIGHTS) / precision
            by_input = (squares + _POOLING_WEIGHTS * common) / (pinned + _POOLING_WEIGHTS)

    weights, bias = model.weights[:width].astype(np.float32), float(model.weights[width])
    chunks = (sample.values[first : first + _CHUNK_ROWS] for first in range(0, len(sample.values), _CHUNK_ROWS))
    margins = np.concatenate([encoder.design(chunk) @ weights for chunk in chunks]) + bias
    margins[task.rows] = model.held_out_margins() - offsets
    return Linear(weights, bias, margins)
