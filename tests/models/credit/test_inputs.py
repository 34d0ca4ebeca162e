import numpy as np
import polars as pl
import pytest

from lendstream.config.credit import CreditSettings
from lendstream.models.credit.encoder_fitting import fit_encoder
from lendstream.models.credit.input_selection import usable_inputs
from tests.models.credit.loans import FIELDS, applicants, config_of, dataset_of, lend


def usable_from(history, **credit):
    return usable_inputs(dataset_of(history, **credit), config_of(**credit).credit)


def names(selection):
    return {item.name for item in selection.sample.encoder.inputs}


@pytest.mark.parametrize(
    "name",
    [
        "SEX",
        "CODE_GENDER",
        "applicantRace",
        "Marital Status",
        "MARRIAGE",
        "religion",
        "age",
        "DAYS_BIRTH",
        "person_age",
        "current_age",
        "coapplicant_age",
        "age_at_loan_start",
        "age_in_months",
        "account_holder_age",
        "applicant_title",
        "is_single",
        "mar_status",
        "color",
        "custage",
        "MARSTAT",
        "publicAssistance",
        "receives_welfare",
    ],
)
def test_usual_names_of_protected_attributes_are_excluded(name):
    assert CreditSettings().excludes(name)
    assert not CreditSettings(allow_protected=[name]).excludes(name)


@pytest.mark.parametrize(
    "name",
    [
        "trace_id",
        "account_age_days",
        "vehicle_age",
        "job_title",
        "mortgage",
        "average",
        "essex",
        "page",
        "status",
        "car_color",
    ],
)
def test_lookalikes_are_not(name):
    assert not CreditSettings().excludes(name)


def test_only_the_star_is_special_in_exclude():
    settings = CreditSettings(exclude=["zip*", "a[1]", "ok?"])
    assert all(map(settings.excludes, ["ZIP_code", "a[1]", "ok?"]))
    assert not any(map(settings.excludes, ["unzip", "a1", "oks"]))


def test_features_over_excluded_fields_are_withheld_too(loan_history):
    features = {
        "said": {"aggregate": "last", "field": "gender", "on": "applications", "window": "9d"},
        "filtered": {"aggregate": "count", "where": {"noise": 1}, "on": "applications", "window": "9d"},
        "clicks": {"aggregate": "count", "window": "9d"},
        "earlier": {"aggregate": "count", "on": "applications", "window": "9d"},
        "share": {"ratio": ["earlier", "filtered"]},
    }
    dataset = dataset_of(loan_history, features, exclude=["noise"], exclude_clickstream=True)
    assert {column.partition(":")[2] for column in dataset.withheld} == {"gender", "noise", *features} - {"earlier"}
    assert not set(dataset.withheld) & set(dataset.inputs.columns)
    assert dataset.protected == ["gender"]


def test_useless_columns_are_named_and_hard_ones_are_kept():
    random, count = np.random.default_rng(0), 500
    useless = {
        "constant": [1.0] * count,
        "same_word": ["a"] * count,
        "null": pl.Series([None] * count, dtype=pl.Float64),
        "infinite": [np.inf] * count,
        "email": [f"{row}@x" for row in range(count)],
        "serial": random.permutation(count),
        "member_id": random.integers(10**9, size=count),
        "timestamp": np.sort(random.random(count)),
    }
    useful = {
        "amount": random.integers(10**9, size=count),
        "huge": random.choice([-1.7e308, 0, 1.7e308, np.inf, np.nan], count),
        "sometimes": [1.0, None] * (count // 2),
        "^.*$": random.random(count),
    }
    table = pl.DataFrame({f"field:{name}": values for name, values in (useless | useful).items()})
    encoder, unused = fit_encoder(table)
    assert set(unused) == {f"field:{name}" for name in useless}
    values = encoder.values_of_table(table)
    assert np.isfinite(encoder.design(values)).all()
    rows = [list(row) for row in table.select(item.column for item in encoder.inputs).rows()]
    np.testing.assert_array_equal(encoder.values_of_rows(rows), values)


LEAKS = {
    "days_late": pl.col("period") * 30 + pl.col("noise"),
    "status": pl.when(pl.col("period") > 0).then(pl.lit("charged off")).otherwise(pl.lit("paid")),
    "recovered": pl.when(pl.col("period") > 0).then(pl.col("noise")),
    "in_collections": pl.col("period") > 2,
}


def test_leaks_are_left_out_until_allowed(tmp_path):
    history = lend(tmp_path, applicants(1500, policy="poor").with_columns(**LEAKS), [*FIELDS, *LEAKS])
    selection = usable_from(history)
    assert set(selection.leaks) == {f"field:{name}" for name in LEAKS}
    assert names(selection) == set(FIELDS) - {"gender"}
    assert names(usable_from(history, allow_leaks=["status"])) == {*FIELDS, "status"} - {"gender"}


def test_two_columns_that_together_give_the_outcome_away_lose_one(tmp_path):
    owed = (1000 * pl.col("noise").exp()).round()
    paid = pl.when(pl.col("period") > 0).then(owed * pl.col("period") / 10).otherwise(owed)
    people = applicants(2000, policy="poor").with_columns(owed=owed, paid=paid)
    history = lend(tmp_path, people, ["debt", "income", "owed", "paid"])
    selection = usable_from(history)
    assert list(selection.leaks) == ["field:paid"]
    assert "such as owed" in selection.leaks["field:paid"]
    assert names(selection) == {"debt", "income", "owed"}
    assert "paid" in names(usable_from(history, allow_leaks=["paid"]))


def test_fields_filled_in_after_a_decision_or_a_draw_are_leaks(tmp_path):
    later = {
        "interest_rate": pl.when("approved").then("noise"),
        "decline_code": pl.when(~pl.col("approved")).then("housing"),
        "paid_out": pl.when(pl.col("approved") & pl.col("draw_day").is_not_null()).then("noise"),
    }
    # A knock-out on a missing field is the old policy, and no leak.
    people = applicants(1500).with_columns(pl.col("approved") & pl.col("income").is_not_null()).with_columns(**later)
    selection = usable_from(lend(tmp_path, people, [*FIELDS, *later]))
    assert set(selection.leaks) == {f"field:{name}" for name in later}
    assert names(selection) == set(FIELDS) - {"gender"}


def test_young_cohorts_do_not_inflate_the_rates(tmp_path):
    dataset = dataset_of(lend(tmp_path, applicants(8000, policy="poor"), days=0))
    assert dataset.outcomes["draw_90"].mean() == pytest.approx(0.75, abs=0.02)
    assert dataset.outcomes["mob6"].count() < dataset.outcomes["mob3"].count() < dataset.outcomes["mob1"].count()


def test_a_misspelt_setting_is_pointed_out(loan_history):
    (note,) = (note for note in dataset_of(loan_history, exclude=["incme", "noi*"]).notes if "credit.exclude" in note)
    assert note == "`credit.exclude` names 'incme', but no attribute or feature is called so. Did you mean 'income'?"


def test_a_very_wide_history_keeps_its_strongest_inputs(tmp_path):
    noise = pl.DataFrame(np.random.default_rng(0).normal(size=(600, 400)))
    selection = usable_from(lend(tmp_path, applicants(600).hstack(noise), [*noise.columns, *FIELDS]))
    assert len(selection.sample.encoder.sources) <= 1200
    assert {"debt", "income"} <= names(selection)
    assert len(names(selection)) + len(selection.unused) == 405
