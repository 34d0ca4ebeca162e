"""XGBoost, with its number of trees chosen on held-back folds."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xgboost

from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.input_encoder import Encoder, Input
from lendstream.models.credit.logistic import log_loss
from lendstream.models.credit.sample import FOLDS, Sample, Task

_SETTINGS = {
    "objective": "binary:logistic",
    "max_depth": 3,
    "min_child_weight": 3,
    "subsample": 0.8,
    "colsample_bytree": 0.7,
    # Fixed, so that two runs give an applicant the same reasons.
    "seed": 0,
    "max_bin": 64,
    # Every split on a category is then a test for one value, which the exported graph can hold.
    "max_cat_to_onehot": 64,
    # The trees start from the margins that they are given.
    "base_score": 0.5,
    "nthread": 1,
}
_MOST_TREES, _TREES_PER_CHECK, _PATIENCE_CHECKS = 400, 5, 4
# From this size one fold is enough to judge by, and longer steps lose little.
_LARGE_ROWS = 20_000


@dataclass(frozen=True)
class Trees:
    booster: xgboost.Booster
    held_out: Floats
    """What the trees add to each of the task's rows, by trees that did not see it. NaN in folds that were not tried."""

    def margins(self, values: Floats) -> Floats:
        return np.asarray(self.booster.inplace_predict(values, predict_type="margin"), np.float32)


def fit_trees(
    sample: Sample, task: Task, starts: Floats, *, shaped: bool, overrides: Mapping[str, float] = {}
) -> Trees:
    """Boosts from the log-odds `starts`, one for each of the task's rows. The trees read `Encoder.for_trees`.

    If `shaped`, they read only the inputs that affect risk, and keep to their shapes.
    """
    is_large = len(task.rows) >= _LARGE_ROWS
    settings = {**_SETTINGS, "eta": 0.12 if is_large else 0.06, **overrides}
    inputs, values = sample.encoder.inputs, sample.encoder.for_trees(sample.values[task.rows])
    if shaped:
        values[:, [index for index, item in enumerate(inputs) if not _is_read_as_it_is(item)]] = np.nan
        # A few loans may be all that shows a tail that the old policy rejected. The shapes limit overfitting.
        settings["min_child_weight"] = 1
        directions = np.array([item.direction for item in inputs])
        bends = directions[sample.encoder.bent]
        settings["monotone_constraints"] = str(tuple(np.concatenate([directions, -bends, bends]).tolist()))
    data = _matrix(sample.encoder, values, task.labels, starts)
    trials = []
    for fold in np.unique(sample.folds[task.rows])[: 1 if is_large else FOLDS]:
        held = sample.folds[task.rows] == fold
        training, testing = data.slice(np.flatnonzero(~held)), data.slice(np.flatnonzero(held))
        trials.append((held, training, testing, xgboost.Booster(settings, [training, testing])))
    scored = np.any([held for held, *_ in trials], axis=0)

    best_loss, best_count, best_margins = np.inf, 0, starts
    for count in range(_TREES_PER_CHECK, _MOST_TREES + 1, _TREES_PER_CHECK):
        margins = np.full(len(starts), np.nan, np.float32)
        for held, training, testing, booster in trials:
            for iteration in range(count - _TREES_PER_CHECK, count):
                booster.update(training, iteration)
            margins[held] = booster.predict(testing, output_margin=True)
        if (loss := log_loss(margins[scored], task.labels[scored])) < best_loss:
            best_loss, best_count, best_margins = loss, count, margins
        elif count - best_count >= _PATIENCE_CHECKS * _TREES_PER_CHECK:
            break
    return Trees(xgboost.train(settings, data, best_count), best_margins - starts)


def _is_read_as_it_is(item: Input) -> bool:
    """XGBoost cannot hold a category, such as a flag, to a direction."""
    return item.affects_risk and item.turn is None and (item.kind == "number" or not item.direction)


def _matrix(encoder: Encoder, values: Floats, labels: Floats, starts: Floats) -> xgboost.DMatrix:
    kinds = ["c" if is_category else "q" for is_category in encoder.is_category] + ["q", "q"] * len(encoder.bent)
    return xgboost.DMatrix(values, labels, base_margin=starts, feature_types=kinds, enable_categorical=True, nthread=1)
