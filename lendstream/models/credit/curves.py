"""Fits one curve for each input to a teacher's log-odds, each held exactly to its input's shape.

A number's curve is a sum of ramps, and a shape is a sign for each ramp's weight. So this is least squares with signs.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import Curves
from lendstream.models.credit.encoding_kernels import BINS, CURVE_SCORES, Doubles, Floats
from lendstream.models.credit.input_encoder import Input

# As a share of the rows' weight. It settles what the rows leave open, such as the split between two copies of an input.
_RIDGE = 1e-4
_MOST_ROWS, _MOST_CELLS = 30_000, 12_000_000


class _Basis(NamedTuple):
    """The columns of one input's curve."""

    tables: Doubles
    """Each column as a curve of its own: `[position, column]`."""
    signs: list[int]
    """The sign that each column's weight must have, or 0 for either."""


def teaching_rows(count: int, width: int) -> slice:
    """Evenly spaced rows, few enough to bound the time that fitting so many columns takes."""
    return slice(None, None, 1 + count // min(_MOST_ROWS, _MOST_CELLS // max(width, 1)))


def fit_curves(
    inputs: Sequence[Input], values: Floats, teacher: Floats, breaks: Sequence[float], weights: Doubles | None = None
) -> Curves:
    """`teacher` has a column of log-odds for each target. A number's curve is straight between the scores `breaks`.

    An input that does not affect risk gets a flat curve. A value that no row has scores as the average row does.
    """
    weights = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    bases = {
        index: _centred(_basis(item, breaks), item, values[:, index], weights)
        for index, item in enumerate(inputs)
        if item.affects_risk
    }
    means, tables = weights @ teacher, np.zeros((len(inputs), BINS + 1, teacher.shape[1]))
    if signs := np.array([sign for basis in bases.values() for sign in basis.signs]).tolist():
        roots = np.sqrt(weights).astype(np.float32)[:, None]
        columns = np.hstack([_columns(basis.tables, inputs[at], values[:, at]) * roots for at, basis in bases.items()])
        moments = columns.T @ ((teacher - means).astype(np.float32) * roots)
        found = _signed_least_squares((columns.T @ columns).astype(np.float64), moments, np.array(signs))
        ends = np.cumsum([len(basis.signs) for basis in bases.values()])
        for (index, basis), its_weights in zip(bases.items(), np.split(found, ends[:-1]), strict=True):
            # Not a matrix product, which may round equal rows differently and so put a wrinkle in a flat stretch.
            tables[index] = (basis.tables[:, :, None] * its_weights).sum(axis=1)
    return Curves(bases=means.tolist(), tables=tables.round(6).tolist())


def _basis(item: Input, breaks: Sequence[float]) -> _Basis:
    positions = np.eye(BINS + 1)
    if item.kind == "number":
        scores = np.pad(CURVE_SCORES, (0, BINS + 1 - len(CURVE_SCORES)), "edge")
        columns = [np.interp(scores, ends, (0, 1)) for ends in pairwise(breaks)]
        signs = [item.direction * (-1 if item.turn is not None and low < item.turn else 1) for low in breaks[:-1]]
    elif item.direction:
        columns, signs = [positions[item.categories.index(True)]], [item.direction]
    else:
        columns, signs = list(positions[: len(item.categories)]), [0] * len(item.categories)
    return _Basis(np.column_stack([*columns, positions[BINS]]), [*signs, 0])


def _centred(basis: _Basis, item: Input, values: Floats, weights: Doubles) -> _Basis:
    """Gives each column a mean of zero, and drops those that do not vary. Only the last column tells missing apart."""
    tables, columns, present = basis.tables.copy(), _columns(basis.tables, item, values), ~np.isnan(values)
    if present.any():
        tables[:, :-1] -= np.average(columns[present, :-1], axis=0, weights=weights[present])
    tables[BINS, :-1] = 0
    tables[:, -1] -= weights[~present].sum()
    varies = np.ptp(_columns(tables, item, values), axis=0) > 1e-6
    return _Basis(tables[:, varies], np.array(basis.signs)[varies].tolist())


def _columns(tables: Doubles, item: Input, values: Floats) -> Floats:
    return kernels.sum_curves(
        np.ascontiguousarray(values[:, None]),
        np.array([item.kind != "number"]),
        np.ascontiguousarray(tables[None]),
        np.zeros(tables.shape[1]),
    )


def _signed_least_squares(gram: Doubles, moments: Floats, signs: Doubles) -> Doubles:
    """Solves the normal equations for each column of `moments`, with the free weights eliminated first."""
    order, free = np.argsort(signs != 0, kind="stable"), int((signs == 0).sum())
    flips = np.where(signs, signs, 1)[order, None]
    root = np.linalg.cholesky(gram[np.ix_(order, order)] * flips * flips.T + _RIDGE * np.eye(len(signs))).T
    wanted = solve_triangular(root.T, moments[order] * flips, lower=True)
    found = np.zeros_like(wanted)
    if free < len(signs):
        for target in range(wanted.shape[1]):
            found[free:, target] = nnls(root[free:, free:], wanted[free:, target], maxiter=30 * len(signs))[0]
    found[:free] = solve_triangular(root[:free, :free], wanted[:free] - root[:free, free:] @ found[free:])
    weights: Doubles = (found * flips)[np.argsort(order)]
    return weights
