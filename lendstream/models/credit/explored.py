"""Measures the risk of declined applicants on the random cell's loans, and corrects a model by it.

Those loans are kept out of the model's own fit, so they test it fairly where it has nothing else to learn from.
"""

from copy import deepcopy
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit

from lendstream.models.credit.description import DEFAULT, Curves
from lendstream.models.credit.encoding_kernels import Doubles
from lendstream.models.credit.recipes import Model
from lendstream.models.credit.sample import Correction, Sample

# How far off a model's log-odds for the declined usually are. A few loans say less than this, and move it little.
_USUAL_ERROR = 0.35
_SLOPES = 0.4, 2.0
# Settles the slope where the explored loans are no riskier than the others, and so cannot.
_PULL_TO_ONE = 0.02


def effective_count(weights: Doubles) -> float:
    """The number of unweighted loans that would be as precise."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def fit_correction(of_loans: Doubles, of_explored: Doubles, defaults: Doubles, weights: Doubles) -> Correction:
    """Takes log-odds. The ordinary loans keep their mean risk, and that of the explored moves towards the measured."""
    predicted, measured = (float(np.average(each, weights=weights)) for each in (expit(of_explored), defaults))
    precision = effective_count(weights) * predicted * (1 - predicted)
    wanted = predicted + (measured - predicted) * precision / (precision + _USUAL_ERROR**-2)

    def means(level: float, slope: float) -> Doubles:
        explored = np.average(expit(level + slope * of_explored), weights=weights)
        return np.array([expit(level + slope * of_loans).mean(), explored])

    targets = logit([means(0, 1)[0], wanted])
    level, slope = least_squares(
        lambda line: [*(logit(means(*line)) - targets), _PULL_TO_ONE * (line[1] - 1)],
        [0.0, 1.0],
        bounds=([-np.inf, _SLOPES[0]], [np.inf, _SLOPES[1]]),
    ).x
    return Correction(float(level), float(slope), predicted, float(means(level, slope)[1]))


def corrected(model: Model, sample: Sample) -> Model:
    """The model with its log-odds of default corrected. Ranking, shapes and a scorecard's sums all survive that."""
    if sample.last_stage != DEFAULT or (explored := sample.explored) is None or model.blend is None:
        return model
    loans = np.flatnonzero(~np.isnan(sample.target(sample.targets[-1])))
    of_loans, of_explored = (model.risk(sample.values[rows]).astype(np.float64) for rows in (loans, explored.rows))
    correction = fit_correction(of_loans, of_explored, explored.defaults, explored.weights)
    level, slope = correction.level, correction.slope
    blend, curves = deepcopy(model.blend), model.curves
    blend.biases[-1] = level + slope * blend.biases[-1]
    blend.trees_weights[:, -1] *= slope
    if curves is not None:
        scale = np.array([*np.ones(len(curves.bases) - 1), slope])
        curves = Curves(bases=(scale * curves.bases).tolist(), tables=(scale * np.array(curves.tables)).tolist())
    return replace(model, blend=blend, curves=curves, held_out=level + slope * model.held_out, correction=correction)
