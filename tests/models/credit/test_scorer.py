import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lendstream.models.credit.description import Wording
from tests.models.credit.loans import FIELDS, dataset_of, fit_with, score, values_of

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


@pytest.mark.parametrize("recipe", ["msis", "scorecard", "xgboost"])
def test_the_bundle_gives_what_was_fitted(recipe, loan_history, request):
    model = fit_with(loan_history, model=recipe)
    rows = dataset_of(loan_history).inputs.rename(lambda name: name.removeprefix("field:"))
    fitted = model.predict(values_of(model, rows))
    served = score(request.getfixturevalue(f"{recipe}_bundle"), rows)
    for target, expected in fitted.items():
        assert [result.targets[target] for result in served] == pytest.approx(expected, abs=2e-6)


def test_shorter_targets_are_never_likelier(any_bundle, newcomers):
    for result in score(any_bundle, newcomers[:500]):
        p = result.targets
        assert 0 < p["mob1"] <= p["mob3"] <= p["mob6"] < 1
        assert 0 < p["draw_30"] <= p["draw_90"] < 1
        assert (result.p_approve, result.p_draw, result.p_default) == (p["credit"], p["draw_90"], p["mob6"])


def test_points_are_linear_in_the_log_odds(any_bundle, newcomers):
    for result in score(any_bundle, newcomers[:100]):
        assert result.points == pytest.approx(600 + 20 * np.log2((1 / result.p_default - 1) / 50), abs=0.01)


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
def test_the_wording_of_format_1(wording, value, text):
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
