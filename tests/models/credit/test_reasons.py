import numpy as np
import polars as pl
import pytest
from pydantic import ValidationError
from scipy.special import logit

from lendstream.config import Config
from lendstream.config.credit import CreditSettings, ReasonSettings
from lendstream.engine.deployment import decode_settings, encode_settings
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.errors import UserError
from lendstream.events.outputs import Reason
from lendstream.models.credit.description import Wording
from lendstream.models.credit.encoder_fitting import fit_encoder
from lendstream.models.credit.field_names import usual_direction
from lendstream.models.credit.input_encoder import Encoder, Input
from lendstream.models.credit.reason_writer import ReasonWriter, sentence
from lendstream.models.credit.reasons import describe
from lendstream.models.training import train_bundle
from tests.models.credit.loans import applicants, config_of, fit_with, lend, score

RISKY = {"debt": 2.0, "income": 900, "housing": "none", "verified": False, "noise": 0.0}


def reasons_of(bundle, fields, **config):
    """Under the config as it reaches a worker."""
    settings = decode_settings(encode_settings(Config.model_validate(config)))
    return Assessor(bundle, settings).assess([Case(fields, {})])[0].reasons


def test_each_reason_is_true_of_its_applicant(any_bundle, newcomers):
    scorer = any_bundle.credit
    typical = {item.name: wording.typical for item, wording in zip(scorer.inputs, scorer.wordings, strict=True)}
    people = newcomers[:200]
    codes = set()
    for fields, result in zip(people.to_dicts(), score(any_bundle, people), strict=True):
        effects = [reason["effect"] for reason in result.reasons]
        assert effects == sorted(effects, reverse=True)
        assert all(effect >= 0.05 for effect in effects[1:])
        for reason in map(Reason.model_validate, result.reasons):
            (neutral,) = scorer.score([fields | {reason.feature: typical[reason.feature]}], [{}])
            assert neutral.p_default < result.p_default
            assert reason.value == fields[reason.feature]
            if reason.code.endswith(("_high", "_low")):
                assert (reason.value > typical[reason.feature]) == reason.code.endswith("_high")
            codes.add(reason.code)
    assert {"debt_high", "income_low"} <= codes
    assert not {"debt_low", "income_high", "noise_high", "noise_low"} & codes


def test_an_effect_is_measured_from_the_average_score_of_all_applicants(scorecard_bundle):
    past = applicants(4000)
    risks = [
        logit([result.p_default for result in score(scorecard_bundle, each)])
        for each in (past, past.with_columns(debt=2.0))
    ]
    assert reasons_of(scorecard_bundle, RISKY)[0]["effect"] == pytest.approx(np.mean(risks[1] - risks[0]), abs=0.04)


def test_two_seeds_give_the_same_reasons(msis_bundle, loan_history, newcomers, tmp_path):
    other = train_bundle(loan_history, config_of(), tmp_path, seed=1)
    declined = newcomers.filter(~pl.col("approved"))
    codes = [
        [{reason["code"] for reason in result.reasons} for result in score(bundle, declined)]
        for bundle in (msis_bundle, other)
    ]
    assert np.mean([one == other for one, other in zip(*codes, strict=True)]) > 0.9


def test_wording_is_plain_and_can_be_changed_without_training(msis_bundle):
    texts = {reason["code"]: reason["text"] for reason in reasons_of(msis_bundle, RISKY)}
    assert texts["debt_high"] == "Debt is too high"
    assert texts["housing_none"] == 'Home ownership is "none"'
    assert texts["income_low"] == "Income too low for the amount"
    words = {"reason_texts": {"income_low": "Einkommen zu gering"}, "reason_labels": {"debt": "existing debt"}}
    texts = {reason["code"]: reason["text"] for reason in reasons_of(msis_bundle, RISKY, credit=words)}
    assert texts["income_low"] == "Einkommen zu gering"
    assert texts["debt_high"] == "Existing debt is too high"
    assert texts["housing_none"] == 'Home ownership is "none"'


@pytest.mark.parametrize(
    ("typical", "value", "code", "text"),
    [
        (500.0, 900, "balance_high", "Revolving balance is too high"),
        (500.0, 100, "balance_low", "Balance is too low"),
        (500.0, None, "balance_missing", "Balance is missing"),
        (None, 100, "balance_present", "There is a record of balance"),
        (None, 900, "balance_high", "Revolving balance is too high"),
    ],
)
def test_a_text_for_a_whole_input_goes_only_to_those_of_whom_it_is_true(typical, value, code, text):
    item = Input(source="field", name="balance", kind="number", direction=1)
    settings = ReasonSettings(reason_texts={"balance": "Revolving balance is too high"})
    writer = ReasonWriter(item, Wording(label="balance", typical=typical, middle=500), [settings], quotes=False)
    assert writer.write(value) == (code, text)


def writer_of(name, values, slope, direction=1):
    """For a model that adds 1 for having a value, and `slope` times its normal score."""
    table = pl.DataFrame({f"field:{name}": values})
    encoder = Encoder([item.model_copy(update={"direction": direction}) for item in fit_encoder(table)[0].inputs])

    def risk(values):
        return np.nan_to_num(1 + slope * values[:, 0])

    found = describe("m", {"default": ["mob6"]}, encoder, risk, table, {}, CreditSettings())
    return ReasonWriter(found.inputs[0], found.wordings[0], [], quotes=False)


@pytest.mark.parametrize(
    ("name", "scale", "value", "text"),
    [
        ("delinquencies_2y", 1, 9, "Number of delinquencies in the last 2 years is too high"),
        ("inq_last_6mths", 1, 9, "Number of inquiries in the last 6 months is too high"),
        ("open_accounts", 1, 0, "Number of open accounts is too low"),
        ("savings", 1000, 0, "Savings are too low"),
        ("years_at_address", 1, 0, "Time at address is too short"),
        ("credit_history_years", 1, 0, "Length of credit history is too short"),
        ("bonus", 1, 0, "Bonus is too low"),
    ],
)
def test_a_fields_name_becomes_a_sentence(name, scale, value, text):
    assert writer_of(name, np.arange(300) % 10 * scale, 1).write(value).text == text


@pytest.mark.parametrize(
    ("slope", "months", "text"),
    [
        (-0.3, 2, "Time since last delinquency is too short"),
        (-0.3, 25, "There is a record of delinquency"),
        (0, 2, "There is a record of delinquency"),
    ],
)
def test_a_value_that_most_lack_is_blamed_only_where_its_size_counts(slope, months, text):
    values = [None] * 400 + [*range(30)] * 10
    assert writer_of("mths_since_last_delinq", values, slope, direction=-1).write(months).text == text


@pytest.mark.parametrize(
    ("name", "direction"),
    [
        ("mths_since_last_delinq", -1),
        ("NumberOfTime30-59DaysPastDueNotWorse", 0),
        ("NumberOfTimes90DaysLate", 1),
        ("inq_last_6mths", 1),
        ("months_without_arrears", 0),
        ("delinquency_score", 0),
        ("days_since_signup", 0),
    ],
)
def test_what_a_name_says_of_risk(name, direction):
    assert usual_direction(name) == direction


def test_only_strong_evidence_makes_an_adverse_event_safer(tmp_path):
    # The first follows debt, so alone it looks like a risk. The second truly is as its name denies.
    people = applicants(3000, policy="poor").with_columns(
        months_since_delinquency=pl.col("debt") + np.random.default_rng(1).normal(size=3000), arrears="income"
    )
    model = fit_with(lend(tmp_path, people, ["debt", "months_since_delinquency", "arrears"]))
    directions = {item.name: item.direction for item in model.encoder.inputs}
    assert directions == {"debt": 1, "months_since_delinquency": -1, "arrears": -1}


@pytest.mark.parametrize(
    "credit",
    [
        {"risk_rises_with": ["debt", "incme"]},
        {"risk_falls_with": ["incme"]},
        {"reason_groups": {"means": ["incme"]}},
        {"segments": ["incme"]},
        {"benchmark": "incme"},
    ],
)
def test_a_misspelt_name_is_refused(loan_history, tmp_path, credit):
    with pytest.raises(UserError, match=f"credit.{next(iter(credit))}` names 'incme'.* Did you mean 'income'"):
        train_bundle(loan_history, config_of(**credit), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_related_inputs_are_one_factor():
    random = np.random.default_rng(0)
    shared, *own = random.normal(size=(9, 300))
    names = ["field:bill_1", "field:bill_2", "field:x1", "field:x2", "field:rent", "field:loans"]
    table = pl.DataFrame(
        {name: shared + each for name, each in zip([*names, "feature:a", "feature:b"], own, strict=True)}
    )
    sums = {
        name: {"aggregate": "sum", "field": "amount", "window": window} for name, window in (("a", "7d"), ("b", "30d"))
    }
    encoder, settings = fit_encoder(table)[0], CreditSettings(reason_groups={"costs": ["rent", "loans"]})
    found = describe(
        "m", {"default": ["mob6"]}, encoder, lambda v: v.sum(axis=1), table, config_of(sums).features, settings
    )
    groups = [[found.inputs[index].name for index in factor.inputs] for factor in found.factors]
    assert groups == [["bill_1", "bill_2"], ["x1"], ["x2"], ["rent", "loans"], ["a", "b"]]
    assert found.wordings[-1].stem == found.wordings[-2].stem == "amount_sum"
    assert found.wordings[-1].label == "recent total amount of account transactions"


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ({"attribute": "income", "below": 1000}, "Income is below our minimum of 1,000"),
        ({"when": "debt > 1"}, "The application does not meet a lending requirement: cannot afford"),
    ],
)
def test_a_declining_knock_out_comes_first(msis_bundle, rule, text):
    policy = {"knockouts": {"cannot_afford": rule}}
    first, second, *rest = reasons_of(msis_bundle, RISKY, policy=policy)
    assert (first["code"], first["text"]) == ("cannot_afford", text)
    assert second["code"] == "debt_high"
    assert len(rest) <= 2
    reworded = reasons_of(msis_bundle, RISKY, policy=policy, credit={"reason_texts": {"cannot_afford": "No"}})
    assert reworded[0]["text"] == "No"


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("sex", {"knockouts": {"k": {"attribute": "sex", "one_of": ["f"]}}}),
        ("age", {"knockouts": {"k": {"attribute": "age", "above": 70}}}),
        ("age", {"knockouts": {"k": {"attribute": "age", "below": 40}}}),
        ("age", {"knockouts": {"k": {"when": "age < 18 OR age > 70"}}}),
        ("marstat", {"bands": [{"when": "marstat = 'm'", "decision": "approve"}, {"decision": "decline"}]}),
    ],
)
def test_a_rule_on_a_protected_attribute_is_refused_unless_allowed(name, policy):
    with pytest.raises(ValidationError, match=f"reads '{name}'"):
        Config.model_validate({"policy": policy})
    allowed = Config.model_validate({"policy": policy, "credit": {"allow_protected_in_rules": [name]}})
    assert allowed.credit.excludes(name)


@pytest.mark.parametrize("rule", [{"attribute": "age", "below": 18}, {"when": "applicant_age < 21"}])
def test_a_minimum_age_needs_no_allowance(rule):
    assert "minor" in Config.model_validate({"policy": {"knockouts": {"minor": rule}}}).policy.knockouts


def test_a_sentence_does_not_end_in_its_labels_comma():
    assert sentence("nothing is on record for logins, compared with other periods,") == (
        "Nothing is on record for logins, compared with other periods"
    )
