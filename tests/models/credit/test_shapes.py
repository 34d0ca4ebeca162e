import numpy as np
import polars as pl
import pytest

from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.features.defaults import prepare_features
from lendstream.models.credit.input_selection import ADDS_NOTHING
from lendstream.models.credit.training_set import read_training_set
from lendstream.models.training import train_bundle
from tests.models.credit.loans import FIELDS, applicants, config_of, fit_with, lend, score, selection_from, values_of

RANDOM = np.random.default_rng(5)
COUNT = 5000
# Risk really falls and then rises with `lines`, rises with `age`, and is far higher where `late` has the code 98.
PEOPLE = (
    applicants(COUNT, policy="poor")
    .with_columns(
        lines=RANDOM.normal(size=COUNT),
        age=RANDOM.integers(18, 90, COUNT),
        late=np.where(RANDOM.random(COUNT) < 0.1, 98, RANDOM.poisson(3, COUNT)),
        luck=RANDOM.random(COUNT),
    )
    .with_columns(
        period=pl.when(
            pl.col("luck")
            < 0.2 * pl.col("lines").abs()
            + (pl.col("age") - 18) / 300
            + pl.when(pl.col("late") == 98).then(0.4).otherwise(0.2 - 0.04 * pl.col("late"))
        )
        .then(2)
        .otherwise("period")
    )
)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return lend(tmp_path_factory.mktemp("shapes"), PEOPLE, [*FIELDS, "lines", "age", "late"])


@pytest.fixture(scope="module", params=["msis", "scorecard", "xgboost"])
def bundle(request, history, tmp_path_factory):
    """Its declared directions for `income` and `verified` are against the data."""
    credit = {"risk_rises_with": ["INCOME", "debt", "verified"], "allow_protected": ["age"], "model": request.param}
    config = Config.model_validate({"features": {}, "credit": credit, "fields": {"late": {"special": [98]}}})
    return train_bundle(history, config, tmp_path_factory.mktemp("bundle"))


def steps(bundle, name, values, target="mob6"):
    """How each of 30 applicants' risk changes from each of these values to the next."""
    people = PEOPLE[:30].drop(name).join(pl.DataFrame({name: values}), how="cross", maintain_order="left_right")
    return np.diff(np.reshape([result.targets[target] for result in score(bundle, people)], (30, -1)))


@pytest.mark.parametrize("target", ["mob1", "mob6"])
@pytest.mark.parametrize(
    ("name", "values"),
    [("debt", np.linspace(-5, 5, 101)), ("income", np.linspace(0, 9000, 101)), ("verified", [False, True])],
)
def test_a_declared_direction_holds_exactly_for_everyone(bundle, name, values, target):
    assert steps(bundle, name, values, target).min() >= 0


def test_a_direction_does_not_flatten_what_agrees_with_it(bundle):
    assert steps(bundle, "debt", [-1.5, 1.5]).min() > 0


def test_nobody_loses_by_being_older(bundle):
    assert steps(bundle, "age", np.arange(18, 100)).max() <= 0


def test_strong_evidence_gives_one_bend(bundle):
    changes = steps(bundle, "lines", np.linspace(-3, 3, 61))
    assert changes[:, :27].max() <= 0
    assert changes[:, 33:].min() >= 0
    assert changes[:, :27].sum(axis=1).max() < 0
    assert changes[:, 33:].sum(axis=1).min() > 0


def test_a_special_code_is_outside_the_order(bundle):
    assert steps(bundle, "late", np.arange(12)).max() <= 0
    assert steps(bundle, "late", [3, 98]).min() > 0
    assert steps(bundle, "late", [None, 98]).min() > 0


def test_each_number_gets_one_direction_from_the_data(any_bundle):
    assert steps(any_bundle, "debt", np.linspace(-5, 5, 51)).min() >= 0
    assert steps(any_bundle, "income", np.linspace(0, 9000, 51)).max() <= 0


def test_a_declared_direction_carries_over_to_what_is_computed_from_it(history):
    expressions = {"burden": "EXP(debt) / income", "distance": "ABS(income - 2000)", "twice": "2 * debt"}
    config = config_of({name: {"expression": sql} for name, sql in expressions.items()}, risk_falls_with=["income"])
    prepared = prepare_features(history, config)
    dataset = read_training_set(prepared.history, config, prepared.features)
    assert dataset.implied == {"feature:burden": 1}
    assert "feature:distance" in dataset.withheld
    assert "feature:twice" in dataset.inputs


def test_with_too_few_loans_to_tell_the_model_goes_by_its_best_guesses(tmp_path):
    people = applicants(300, policy="poor").with_columns(pl.col("period").shuffle(0))
    model = fit_with(lend(tmp_path, people))
    assert np.ptp(model.risk(values_of(model, people))) > 0


def test_an_input_that_adds_nothing_leaves_the_model(loan_history):
    selection = selection_from(loan_history)
    assert selection.unused == {"field:noise": ADDS_NOTHING}
    assert {item.name for item in selection.sample.encoder.inputs} == {"debt", "income", "housing", "verified"}


def test_what_only_a_useless_old_policy_read_does_not_move_risk(history):
    model = fit_with(history)
    people = [PEOPLE[:200].with_columns(noise=pl.lit(value)) for value in (-2.0, 2.0)]
    low, high = (model.predict(values_of(model, each)) for each in people)
    np.testing.assert_array_equal(low["mob6"], high["mob6"])
    assert (low["credit"] > high["credit"]).all()


@pytest.mark.parametrize(
    ("credit", "message"),
    [
        ({"risk_rises_with": ["housing"]}, "read as text"),
        ({"risk_rises_with": ["age"], "allow_protected": ["age"]}, "62 and over"),
    ],
)
def test_a_direction_that_cannot_hold_is_refused(history, credit, message):
    with pytest.raises(UserError, match=message):
        selection_from(history, **credit)
