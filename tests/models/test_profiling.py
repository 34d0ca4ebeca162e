import numpy as np
import polars as pl
import pytest

from lendstream.models.input_checks import InputChecker
from lendstream.models.profiling import learn_profile

ROWS = 4000
RANDOM = np.random.default_rng(0)


def with_gaps(values, gaps):
    return pl.Series(values).scatter(RANDOM.choice(ROWS, gaps, replace=False), None)


FIELDS = {
    "amount": pl.Series(500 * RANDOM.integers(1, 71, ROWS)),
    "inquiries": pl.Series(RANDOM.poisson(1.5, ROWS)),
    "balance": pl.Series(RANDOM.normal(0, 1000, ROWS)),
    "arrears": pl.Series([0] * ROWS),
    "income": with_gaps(RANDOM.lognormal(11, 0.5, ROWS), 2),
    "months_since_default": with_gaps(RANDOM.integers(0, 120, ROWS), 3000),
    "housing": pl.Series(RANDOM.choice(["Own", "Rent"], ROWS)),
    "employer": pl.Series([f"firm {number}" for number in RANDOM.zipf(1.5, ROWS)]),
    "campaign": pl.Series([f"week {row // 200}" for row in range(ROWS)]),
    "term": pl.Series(["36 months"] * ROWS),
    "note_for_a.person@example.org": with_gaps(["x"] * ROWS, ROWS - 3),
}
PROFILE = learn_profile(FIELDS, ["amount", "income"], optional=[], private=[])
SOUND = {name: column[0] for name, column in FIELDS.items()}


def problems(**changes):
    return InputChecker(PROFILE, ["amount", "income"]).check(SOUND | changes).problems


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("amount", 5_000_000, "above the expected maximum of 140000"),
        ("amount", -1, "below the expected minimum of 50"),
        ("amount", 0, "below the expected minimum of 50"),
        ("amount", None, "missing"),
        ("inquiries", -999, "below the expected minimum of 0"),
        ("arrears", -1, "below the expected minimum of 0"),
        ("income", None, "missing"),
        ("housing", "boat", "not one of the known values"),
    ],
)
def test_a_value_unlike_any_in_training_is_a_problem(name, value, problem):
    assert problems(**{name: value}) == {name: problem}


@pytest.mark.parametrize(
    "changes",
    [
        {"amount": 50_000},
        {"amount": 250},
        {"inquiries": 15},
        {"balance": -9000},
        {"arrears": 800},
        {"months_since_default": None},
        {"housing": " own"},
        {"employer": "a new firm"},
        {"campaign": "week 21"},
        {"term": "60 months"},
        {"a_new_field": "anything"},
    ],
)
def test_a_value_that_is_only_new_or_unusual_is_not(changes):
    assert problems(**changes) == {}


def test_the_profile_keeps_nothing_that_is_one_persons():
    stored = PROFILE.model_dump_json()
    assert "example.org" not in stored
    assert "firm" not in stored
    assert str(int(FIELDS["income"].max())) not in stored


def test_an_application_needs_some_fields_even_if_each_is_optional():
    fields = {name: with_gaps(RANDOM.random(ROWS), 100) for name in "abcdefgh"}
    checker = InputChecker(learn_profile(fields, list(fields), optional=[], private=[]), list(fields))
    assert checker.check(dict.fromkeys("abcde", 0.5)).problems == {}
    assert checker.check({"a": 0.5, "z": 1}).problems == dict.fromkeys("bcdefgh", "missing")
