"""Calibrates the network's log-odds, with a slope and a shift for each step."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from lendstream.events.outputs import MAX_JOURNEY_STEPS

Floats = NDArray[np.float64]

# Late steps have few journeys, and the same ones, so each step leans hard on its neighbours.
# All lean a little on a slope of one.
_NEIGHBOUR_WEIGHT, _SLOPE_WEIGHT = 1000.0, 1.0
_MOST_ROWS = 300_000


@dataclass(frozen=True)
class Calibration:
    slopes: Floats
    shifts: Floats

    @classmethod
    def fit(cls, steps: NDArray[np.int32], logits: Floats, labels: Floats) -> Self:
        """Platt scaling. `logits` must come from a network that was not trained on these rows."""
        if len(steps) > _MOST_ROWS:
            sample = np.random.default_rng(0).random(len(steps)) < _MOST_ROWS / len(steps)
            steps, logits, labels = steps[sample], logits[sample], labels[sample]
        places = steps - 1
        # Centred, so that slopes and shifts hardly depend on each other and the search is short.
        centre = logits.mean()
        centred = logits - centre

        def cost(flat: Floats) -> tuple[float, Floats]:
            slopes, shifts = both = flat.reshape(2, MAX_JOURNEY_STEPS)
            odds = slopes[places] * centred + shifts[places]
            errors, jumps = expit(odds) - labels, np.diff(both)
            loss = (np.logaddexp(0, odds) - labels * odds).sum()
            loss += (_NEIGHBOUR_WEIGHT * (jumps**2).sum() + _SLOPE_WEIGHT * ((slopes - 1) ** 2).sum()) / 2
            sums = [np.bincount(places, part, MAX_JOURNEY_STEPS) for part in (errors * centred, errors)]
            gradient = np.array(sums, np.float64) - _NEIGHBOUR_WEIGHT * np.diff(jumps, prepend=0, append=0)
            gradient[0] += _SLOPE_WEIGHT * (slopes - 1)
            return loss, gradient.ravel()

        start = np.repeat([1.0, centre], MAX_JOURNEY_STEPS)
        # A negative slope would turn chance into a ranking.
        bounds = [(0.05, None)] * MAX_JOURNEY_STEPS + [(None, None)] * MAX_JOURNEY_STEPS
        found = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7})
        slopes, shifts = found.x.reshape(2, MAX_JOURNEY_STEPS)
        return cls(slopes, shifts - slopes * centre)

    def probabilities(self, steps: NDArray[np.int32], logits: Floats) -> Floats:
        probabilities: Floats = expit(self.slopes[steps - 1] * logits + self.shifts[steps - 1])
        return probabilities
