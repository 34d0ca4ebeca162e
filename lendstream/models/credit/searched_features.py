"""Keeps a model's test from flattering features that a search chose by looking at the test's own loans."""

from dataclasses import replace

from lendstream.config.credit import CreditSettings
from lendstream.config.features import FeatureSet, with_parts
from lendstream.errors import UserError
from lendstream.models.credit.evaluation import Evaluation, evaluate
from lendstream.models.credit.input_selection import Selection, select_inputs
from lendstream.models.credit.training_set import TrainingSet
from lendstream.times import to_datetime


def evaluate_unsearched(
    dataset: TrainingSet, selection: Selection, features: FeatureSet, settings: CreditSettings, seed: int
) -> tuple[Evaluation, list[str]]:
    """Evaluates the model, without any feature whose search saw a tested loan. Also gives a warning if there is one."""
    assert selection.sample is not None
    evaluation = evaluate(dataset, selection.sample, selection.leaks, settings, seed)
    first_tested = to_datetime(evaluation.tested.outcomes["time"][0])
    seen = [
        item.column
        for item in selection.sample.encoder.inputs
        if item.source == "feature"
        for part in with_parts([item.name], features).values()
        if part.searched_until and part.searched_until > first_tested
    ]
    if not seen:
        return evaluation, []
    dataset = replace(dataset, inputs=dataset.inputs.drop(set(seen)))
    if (rest := select_inputs(dataset, settings)).sample is None:
        raise UserError(
            "The model cannot be tested: it reads only searched features, and the search saw the loans that would "
            "test them. Train on a longer history, or search again on this one."
        )
    warning = (
        f"The test figures are of a model without {len(set(seen))} searched features, since the search saw the loans "
        "that are tested. The model that serves has them, and may do better or worse."
    )
    return evaluate(dataset, rest.sample, rest.leaks, settings, seed), [warning]
