"""The small XGBoost model that screens columns, and measures what a feature or a finished set adds."""

from collections.abc import Iterable

import numpy as np
import xgboost
from numpy.typing import NDArray

from lendstream.config.features import FeatureSet
from lendstream.features.kernels import Floats, Ints
from lendstream.features.offline import in_threads
from lendstream.features.offline.feature_table import feature_table, read_feature
from lendstream.features.search.loan_split import Flags, Loans, Split, as_model_input, rarer_class
from lendstream.history.reader import History

Inputs = NDArray[np.float32]

_ROUNDS = 120
_PARAMETERS = {"objective": "binary:logistic", "eta": 0.07, "max_depth": 3, "subsample": 0.8, "max_bin": 64}
_FOLDS = 4
_COLUMN_SHARE, _FEWEST_COLUMNS, _WIDE_SHARE = 0.1, 5, 0.8
# With few defaults, one division into folds is mostly luck, so it is repeated.
_FEW_LOANS, _REPEATS = 500, 3
_LARGEST = float(np.finfo(np.float32).max)


def as_inputs(values: Floats) -> Inputs:
    return values.clip(-_LARGEST, _LARGEST).astype(np.float32)


def _matrix(inputs: Inputs, bad: Flags | None = None) -> xgboost.DMatrix:
    return xgboost.DMatrix(inputs, bad, nthread=1)


def fit(inputs: Inputs, bad: Flags, column_share: float, seed: int) -> xgboost.Booster:
    """Fits the model. Each tree sees a share of the columns, so that a strong one does not hide its alternatives."""
    own = {"base_score": (bad.sum() + 0.5) / (len(bad) + 1), "colsample_bytree": column_share, "seed": seed % 2**31}
    return xgboost.train(_PARAMETERS | own | {"nthread": 1}, _matrix(inputs, bad), _ROUNDS)


class CrossValidator:
    """Cross-validates models of the present inputs plus some candidates. Test loans are never fitted on."""

    def __init__(self, split: Split, present: Floats, seed: int) -> None:
        self._split, self._present, self._seed, self._bad = split, present, seed, split.loans.bad
        chance, usable = np.random.default_rng(seed), np.flatnonzero(~split.tested)
        repeats = _REPEATS if rarer_class(self._bad[usable]) < _FEW_LOANS else 1
        self._folds = [fold for _ in range(repeats) for fold in _folds(usable, self._bad, chance)]

    def gains(self, columns: Floats, *, quick: bool) -> list[float]:
        """For each column, how much the log loss on unseen loans rises when its contribution is taken out."""
        inputs = as_inputs(np.hstack([columns, self._present]))
        column_share = min(max(_COLUMN_SHARE, _FEWEST_COLUMNS / inputs.shape[1]), 1)

        def run(number: int) -> Floats:
            fold = self._folds[number]
            scored, model = fold[self._split.unseen[fold]], self._fit_without(fold, inputs, column_share, number)
            shares = model.predict(_matrix(inputs[scored]), pred_contribs=True, approx_contribs=True)
            shares = np.where(self._bad[scored, None], -shares, shares)
            wrongness = shares.sum(axis=1, keepdims=True)
            rises = np.logaddexp(0, wrongness - shares[:, : columns.shape[1]]) - np.logaddexp(0, wrongness)
            return rises.mean(axis=0, dtype=np.float64)  # type: ignore[no-any-return]

        return list(map(float, np.mean(in_threads(run, range(_FOLDS if quick else len(self._folds))), axis=0)))

    def _fit_without(self, rows: Ints, inputs: Inputs, column_share: float, number: int) -> xgboost.Booster:
        training = ~self._split.tested
        training[rows] = False
        return fit(inputs[training], self._bad[training], column_share, self._seed + number)


def held_out_risks(inputs: Floats, bad: Flags, seed: int) -> Floats:
    """Each loan's risk by a model that was fitted on the others."""
    matrix, risks = as_inputs(inputs), np.empty(len(bad))

    def run(fold: Ints) -> None:
        model = fit(np.delete(matrix, fold, axis=0), np.delete(bad, fold), _WIDE_SHARE, seed)
        risks[fold] = model.predict(_matrix(matrix[fold]))

    in_threads(run, _folds(np.arange(len(bad)), bad, np.random.default_rng(seed)))
    return risks


def tested_risks(inputs: Floats, split: Split, seed: int) -> Floats:
    """The test loans' risks by a model that was fitted on all the others."""
    matrix, tested = as_inputs(inputs), split.tested
    return fit(matrix[~tested], split.loans.bad[~tested], _WIDE_SHARE, seed).predict(_matrix(matrix[tested]))


def _folds(rows: Ints, bad: Flags, chance: np.random.Generator) -> list[Ints]:
    rows = chance.permutation(rows)
    rows = rows[np.argsort(bad[rows], kind="stable")]
    return [rows[fold::_FOLDS] for fold in range(_FOLDS)]


def feature_matrix(history: History, features: FeatureSet, loans: Loans, names: Iterable[str] | None = None) -> Floats:
    """A row for each loan, and a column for each feature or for each of `names`. Categories are numbered."""
    table = feature_table(history, features, applications=loans.applications)
    columns = [as_model_input(read_feature(table[name])) for name in (features if names is None else names)]
    return np.column_stack([np.empty((len(loans), 0)), *columns])
