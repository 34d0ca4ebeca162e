"""Logistic regression with a normal prior on each weight."""

import numpy as np
from scipy.linalg import lapack
from scipy.special import expit

from lendstream.models.credit.encoding_kernels import Doubles, Floats

FREE_VARIANCE = 25.0
_MOST_HALVINGS = 20


class Logistic:
    """A fit by Newton's method, taken one step at a time so that the prior's variances may change between steps."""

    def __init__(self, columns: Floats, labels: Floats, offsets: Floats, prior_means: Doubles) -> None:
        self._columns, self._labels, self._offsets, self._means = columns, labels, offsets, prior_means
        self.weights = prior_means.copy()
        # Its transpose times itself is the posterior's covariance.
        self._root = np.empty((0, 0))

    @property
    def posterior_variances(self) -> Doubles:
        variances: Doubles = np.square(self._root).sum(axis=0)
        return variances

    def step(self, prior_variances: Doubles) -> None:
        p = expit(self._margins(self.weights))
        scaled = self._columns * np.sqrt(p * (1 - p))[:, None]
        curvature = (scaled.T @ scaled).astype(np.float64)
        # Single-precision sums can leave the curvature of duplicate columns slightly indefinite.
        curvature += np.diag(1 / prior_variances + 1e-5 * curvature.diagonal())
        self._root = lapack.dtrtri(np.linalg.cholesky(curvature), lower=1)[0]
        gradient = (self._labels - p) @ self._columns - (self.weights - self._means) / prior_variances
        change = self._root.T @ (self._root @ gradient)
        loss = self._loss(self.weights, prior_variances)
        for _ in range(_MOST_HALVINGS):
            if self._loss(self.weights + change, prior_variances) <= loss * (1 + 1e-6):
                self.weights = self.weights + change
                return
            change /= 2

    def held_out_margins(self) -> Floats:
        """Each row's log-odds as if the fit had left that row out, to first order."""
        margins = self._margins(self.weights)
        p = expit(margins)
        whitened = self._columns @ self._root.T.astype(np.float32)
        variance = np.einsum("ij,ij->i", whitened, whitened)
        held_out: Floats = margins - variance * (self._labels - p) / np.maximum(1 - variance * p * (1 - p), 0.1)
        return held_out

    def _margins(self, weights: Doubles) -> Floats:
        return self._offsets + self._columns @ weights.astype(np.float32)

    def _loss(self, weights: Doubles, prior_variances: Doubles) -> float:
        penalty = (np.square(weights - self._means) / prior_variances).sum() / 2
        return log_loss(self._margins(weights), self._labels) + float(penalty)


def log_loss(margins: Floats, labels: Floats) -> float:
    """The cross-entropy of these log-odds, summed over the rows."""
    return float((np.logaddexp(0, margins) - labels * margins).sum(dtype=np.float64))


def fit_logistic(columns: Floats, labels: Floats, offsets: Floats, priors: list[tuple[float, float]]) -> Logistic:
    """Fits to convergence. `priors` has the mean and the variance of each weight's prior."""
    means, variances = np.array(priors, np.float64).T
    model = Logistic(columns, labels, offsets, means)
    for _ in range(10):
        model.step(variances)
    return model
