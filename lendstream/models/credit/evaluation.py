"""Tests the recipes out of time: fitted on the earlier applications, and scored on the later ones."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from lendstream.config.credit import CreditSettings
from lendstream.models.credit.encoding_kernels import Doubles, Floats
from lendstream.models.credit.explored import corrected
from lendstream.models.credit.input_selection import LEAST_OF_EACH, select_inputs, trainable_targets
from lendstream.models.credit.recipes import Model, fit_baseline, fit_msis, fit_xgboost
from lendstream.models.credit.sample import Sample
from lendstream.models.credit.scorecard import teach_scorecard
from lendstream.models.credit.training_set import TrainingSet
from lendstream.times import NEVER

RECIPE_TITLES = {"scorecard": "Scorecard", "msis": "MSIS", "xgboost": "XGBoost"}
TEST_SHARE = 0.25
_MOST_TEST_ROWS = 200_000


@dataclass(frozen=True)
class Evaluation:
    """Each recipe's scores on the test applications."""

    tested: TrainingSet
    """The applications that were scored."""
    target: str
    """The longest target of the last stage."""
    serving: str
    scores: dict[str, dict[str, Doubles]]
    """Probabilities by recipe, then by target."""
    is_out_of_time: bool
    """If not, the scores are cross-validated, and are only for the last target."""

    @property
    def titles(self) -> dict[str, str]:
        """What the report calls each recipe that was tested."""
        return {recipe: title for recipe, title in RECIPE_TITLES.items() if recipe in self.scores}

    @property
    def risk(self) -> Doubles:
        return self.scores[self.serving][self.target]

    def labels(self, target: str | None = None) -> Floats:
        return self.tested.target(target or self.target)

    def labelled(self, recipe: str | None = None, target: str | None = None) -> tuple[Floats, Doubles]:
        """The known labels, and their scores."""
        labels = self.labels(target)
        known = ~np.isnan(labels)
        return labels[known], self.scores[recipe or self.serving][target or self.target][known]


def fit_models(sample: Sample, settings: CreditSettings, seed: int, *, rivals: bool = False) -> dict[str, Model]:
    """The model that the settings ask for and its teacher, by recipe. `rivals` adds whichever of the two it lacks."""
    baseline, models = fit_baseline(sample), {}
    if rivals or settings.model != "xgboost":
        models["msis"] = corrected(fit_msis(baseline, seed), sample)
    if rivals or settings.model == "xgboost":
        models["xgboost"] = corrected(fit_xgboost(baseline), sample)
    if settings.model == "scorecard":
        models["scorecard"] = teach_scorecard(models["msis"], sample, settings.points)
    return models


def tested_from_ms(dataset: TrainingSet) -> int:
    """When the test's applications begin. It depends only on the labels, so it is known before any feature is."""
    trainable, _ = trainable_targets(dataset)
    return int(dataset.outcomes["time"][_first_tested(dataset.target(trainable[-1]))]) if trainable else NEVER


def _first_tested(labels: Floats) -> int:
    labelled = np.flatnonzero(~np.isnan(labels))
    return int(labelled[int(len(labelled) * (1 - TEST_SHARE))])


def evaluate(
    dataset: TrainingSet, sample: Sample, leaks: Iterable[str], settings: CreditSettings, seed: int
) -> Evaluation:
    target = sample.targets[-1]
    labels = sample.target(target)
    start = _first_tested(labels)
    served = {item.column for item in sample.encoder.inputs}
    kept = replace(dataset, inputs=dataset.inputs.drop(leak for leak in leaks if leak not in served))
    earlier = select_inputs(kept.part(slice(start)), settings).sample
    if earlier and earlier.targets[-1] == target and min((labels[start:] == y).sum() for y in (0, 1)) >= LEAST_OF_EACH:
        later = kept.part(slice(start, None, 1 + (len(dataset) - start) // _MOST_TEST_ROWS))
        models = fit_models(earlier, settings, seed, rivals=True)
        scores = {name: model.predict(model.encoder.values_of_table(later.inputs)) for name, model in models.items()}
        return Evaluation(later, target, settings.model, scores, is_out_of_time=True)

    scores = {}
    for name, model in fit_models(sample, settings, seed, rivals=True).items():
        # No part of a model has seen the outcome of an application that has none.
        fitted = model.predict(model.encoder.values_of_table(dataset.inputs))[target]
        scores[name] = {target: np.where(np.isnan(labels), fitted, expit(model.held_out.astype(np.float64)))}
    rows = np.flatnonzero(~np.isnan(sum(each[target] for each in scores.values())))
    scores = {name: {target: each[target][rows]} for name, each in scores.items()}
    return Evaluation(dataset.part(rows), target, settings.model, scores, is_out_of_time=False)
