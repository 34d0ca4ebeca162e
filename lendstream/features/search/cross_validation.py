"""The small XGBoost model that screens columns, and measures what a feature or a finished set adds."""

from dataclasses import dataclass

import numpy as np
import xgboost
from numpy.typing import NDArray

from lendstream.config.features import FeatureSet
from lendstream.features.kernels import Floats, Ints
from lendstream.features.offline import in_threads
from lendstream.features.offline.feature_table import feature_table, read_feature
from lendstream.features.search.information import Binning
from lendstream.features.search.loan_split import Flags, Loans, Split, as_model_input, rarer_class
from lendstream.history.reader import History
from lendstream.stats import auc

Inputs = NDArray[np.float32]

_ROUNDS = 120
_PARAMETERS = {"objective": "binary:logistic", "eta": 0.07, "max_depth": 3, "subsample": 0.8, "max_bin": 64}
_FOLDS = 4
_COLUMN_SHARE, _FEWEST_COLUMNS = 0.1, 5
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
    """Cross-validates models of the applications' own fields plus some features. Test loans are never fitted on."""

    def __init__(self, split: Split, fields: Floats, seed: int) -> None:
        self._split, self._fields, self._seed, self._bad = split, fields, seed, split.loans.bad
        chance, usable = np.random.default_rng(seed), np.flatnonzero(~split.tested)
        self._folds: list[Ints] = []
        for _ in range(_REPEATS if rarer_class(self._bad) < _FEW_LOANS else 1):
            rows = chance.permutation(usable)
            rows = rows[np.argsort(self._bad[rows], kind="stable")]
            self._folds += [rows[fold::_FOLDS] for fold in range(_FOLDS)]

    def gains(self, columns: Floats, *, quick: bool) -> list[float]:
        """For each column, how much the log loss on unseen loans rises when its contribution is taken out."""
        inputs = as_inputs(np.hstack([columns, self._fields]))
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

    def predict(self, columns: Floats) -> Floats:
        """The test loans' risks or, if there are none, every loan's; each from a model that was not fitted on it."""
        inputs, predicted = as_inputs(np.hstack([columns, self._fields])), np.zeros(len(columns))

        def run(rows: Ints) -> None:
            predicted[rows] = self._fit_without(rows, inputs, 0.8, 0).predict(_matrix(inputs[rows]))

        in_threads(run, [np.flatnonzero(self._split.tested)] if self._split.tested.any() else self._folds[:_FOLDS])
        return predicted

    def _fit_without(self, rows: Ints, inputs: Inputs, column_share: float, number: int) -> xgboost.Booster:
        training = ~self._split.tested
        training[rows] = False
        return fit(inputs[training], self._bad[training], column_share, self._seed + number)


@dataclass(frozen=True)
class Measurement:
    features: int
    auc: float
    mean_information_value: float | None


def feature_matrix(history: History, features: FeatureSet, loans: Loans) -> Floats:
    """A row for each loan and a column for each feature. Categories are numbered."""
    table = feature_table(history, features, applications=loans.applications)
    columns = [as_model_input(read_feature(table[name])) for name in features]
    return np.column_stack([np.empty((len(loans), 0)), *columns])


def measure(columns: Floats, split: Split, validator: CrossValidator) -> Measurement:
    """Measures a feature set on the test loans or, if there are none, on the loans that the set was chosen on."""
    bad, scored = split.loans.bad, split.tested if split.tested.any() else split.unseen
    values = [
        Binning.fit(column[~scored], bad[~scored]).recount(column[scored], bad[scored]).information_value()
        for column in columns.T
    ]
    ranked = auc(bad[scored], validator.predict(columns)[scored])
    return Measurement(len(values), ranked, float(np.mean(values)) if values else None)
