import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit

from lendstream.events.outputs import Reason
from lendstream.models.credit.description import Wording
from lendstream.models.credit.evaluation import RECIPES
from tests.models.credit.loans import FIELDS, dataset_of, score, selection_from

RISKY = {"debt": 2.0, "income": 900, "housing": "none", "verified": False, "noise": 0.0}


def one(bundle, fields):
    return bundle.credit.score([fields], [{}])[0]


def test_a_score_is_the_same_in_any_batch(any_bundle, newcomers):
    people = newcomers[:150]
    together = score(any_bundle, people)
    for size in (1, 2, 7, 33):
        assert [result for part in people.iter_slices(size) for result in score(any_bundle, part)] == together
    assert score(any_bundle, people.reverse())[::-1] == together
    assert any_bundle.credit.score([], []) == []


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_graphs_give_what_was_fitted(recipe, loan_history, request):
    sample = selection_from(loan_history).sample
    fitted = RECIPES[recipe](sample, 0).predict(sample.values)
    rows = dataset_of(loan_history).inputs.rename(lambda name: name.removeprefix("field:"))
    served = score(request.getfixturevalue(f"{recipe}_bundle"), rows)
    for target, expected in fitted.items():
        assert [result.targets[target] for result in served] == pytest.approx(expected, abs=2e-6)


def test_shorter_targets_are_never_likelier(any_bundle, newcomers):
    for result in score(any_bundle, newcomers[:500]):
        p = result.targets
        assert 0 < p["mob1"] <= p["mob3"] <= p["mob6"] < 1
        assert 0 < p["draw_30"] <= p["draw_90"] < 1
        assert (result.p_approve, result.p_draw, result.p_default) == (p["credit"], p["draw_90"], p["mob6"])


def test_neutralising_a_reason_lowers_the_risk_by_its_effect(any_bundle, newcomers):
    scorer = any_bundle.credit
    typical = {item.name: wording.typical for item, wording in zip(scorer.inputs, scorer.wordings, strict=True)}
    explained = 0
    for fields, result in zip(newcomers[:200].to_dicts(), score(any_bundle, newcomers[:200]), strict=True):
        effects = [reason["effect"] for reason in result.reasons]
        assert len(effects) <= 4 and effects == sorted(effects, reverse=True)
        explained += bool(effects)
        for reason in map(Reason.model_validate, result.reasons):
            neutral = one(any_bundle, fields | {reason.feature: typical[reason.feature]})
            assert neutral.p_default < result.p_default
            assert logit(result.p_default) - logit(neutral.p_default) == pytest.approx(reason.effect, abs=1e-4)
            assert reason.value == fields[reason.feature]
    assert explained > 150
    assert one(any_bundle, typical).reasons == []


def test_reasons_name_the_true_cause_in_words_that_can_be_overridden(msis_bundle):
    top = one(msis_bundle, RISKY).reasons[0]
    assert top["feature"] == "debt"
    assert top["text"].startswith("Debt is 2, against a typical ") and top["text"].endswith("who did not default")
    texts = {reason["feature"]: reason["text"] for reason in one(msis_bundle, RISKY).reasons}
    assert texts["housing"].startswith('Home ownership is "none", against a typical "own"')
    assert texts["income"] == "Income too low for the amount"


@pytest.mark.parametrize(
    ("wording", "value", "text"),
    [
        (Wording(label="income", typical=2100.0), None, "Income is missing, against a typical 2,100"),
        (Wording(label="arrears", typical=None), 2, "Arrears is 2, while it is usually missing"),
        (Wording(label="verified", typical=True), False, "Verified is no, against a typical yes"),
        (Wording(label="gap", typical=432_000, in_seconds=True), 150, "Gap is 2.5 minutes, against a typical 5 days"),
        (Wording(label="{0}", typical="a"), "{b}", '{0} is "{b}", against a typical "a"'),
    ],
)
def test_wording(wording, value, text):
    assert wording.explain(value) == f"{text} for borrowers who did not default"


def test_missing_is_not_zero_and_unknown_is_no_known_category(msis_bundle):
    def risk(**changes):
        return one(msis_bundle, RISKY | changes).p_default

    assert risk(income=None) == risk(income="n/a") == risk(income=True) != risk(income=0)
    assert (
        risk(housing="boat") == risk(housing="tent") not in {risk(housing=known) for known in ("own", "rent", "none")}
    )
    assert risk(gender="female") == risk(gender="male")


@settings(max_examples=150)
@given(
    st.dictionaries(
        st.sampled_from(FIELDS), st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats() | st.text()
    )
)
def test_any_fields_get_a_probability_and_stay_untouched(msis_bundle, fields):
    before = copy.copy(fields)
    result = one(msis_bundle, fields)
    assert np.all([0 < p < 1 for p in result.targets.values()])
    assert fields == before
