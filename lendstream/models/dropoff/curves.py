"""The fixed vectors that stand for ordered inputs, such as gaps and amounts."""

import numpy as np
import torch

from lendstream.models.dropoff.codes import CODE_COUNT, FIRST_ATTRIBUTE, GAP, UNKNOWN, Codes

_RAMPS = 8


def fit_curves(codes: Codes, number_count: int) -> torch.Tensor:
    """For each ordered column and code: ramps between the column's quantiles, a mark for "unknown", and a one.

    Quantiles make the same network fit journeys of minutes and of weeks. The one stands in for the layers' biases.
    """
    curves = []
    for column in codes.T[GAP : FIRST_ATTRIBUTE + number_count]:
        counts = np.bincount(column, minlength=CODE_COUNT)
        counts[UNKNOWN] = 0
        shares = counts / max(counts.sum(), 1)
        ranks = shares.cumsum() - shares / 2
        ramps = np.clip(ranks[:, None] * _RAMPS - np.arange(_RAMPS), 0, 1)
        curve = np.pad(ramps - (shares[:, None] * ramps).sum(axis=0), ((0, 0), (0, 1)))
        curve[UNKNOWN] = np.eye(_RAMPS + 1)[-1]
        curves.append(curve)
    return torch.tensor(np.pad(curves, ((0, 0), (0, 0), (0, 1)), constant_values=1), dtype=torch.float32)
