"""Which findings decide, with a model whose risk is the application's `risk` field."""

from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from lendstream.config import Config
from lendstream.engine.policy.assessment import Assessor, Case, FieldReading
from lendstream.engine.policy.checks import check_config
from lendstream.errors import UserError
from lendstream.models.bundle import Bundle
from lendstream.models.credit.credit_scorer import CreditResult
from lendstream.models.input_checks import InputProfile

FEATURES = {
    "clicks": {"aggregate": "count", "window": "1h"},
    "phone_users": {"aggregate": "count", "window": "1d", "by": "phone"},
    "share": {"ratio": ["clicks", "phone_users"]},
    "overdue": {"aggregate": "count", "window": "9d", "on": "outcomes"},
}
FIELDS = {
    "income": {"kind": "number", "required": True, "min": 0, "max": 9000},
    "years": {"kind": "number", "min": 0},
    "purpose": {"kind": "text", "values": ["car", "small_business"]},
    "phone": {"kind": "number", "required": True},
}
SOUND = {"income": 2000, "years": 30, "purpose": "car", "phone": 5551234}
CUTOFFS = {"approve_below": 0.1, "decline_from": 0.2}


class Model:
    name = "stand-in"
    inputs = (SimpleNamespace(source="field", name="income"), SimpleNamespace(source="feature", name="share"))

    def score(self, attributes, features, untrusted):
        self.untrusted = untrusted
        return [CreditResult(None, None, row.get("risk", 0.01), {}, []) for row in attributes]


def bundle_with(credit):
    features = Config.model_validate({"features": FEATURES}).features
    missing = {"applications": {"years": [-9999]}, "activity": {"amount": [-1]}}
    return Bundle("v1", features, credit, profile=InputProfile(fields=FIELDS), missing=missing)


BUNDLE = bundle_with(Model())


def config_of(fields=None, **policy):
    return Config.model_validate({"fields": fields or {}, "policy": {"cutoffs": CUTOFFS} | policy})


def assess(changes=None, incomplete=(), features=None, bundle=BUNDLE, **settings):
    case = Case(SOUND | (changes or {}), dict.fromkeys(FEATURES, 0) | (features or {}), incomplete)
    return Assessor(bundle, config_of(**settings)).assess([case])[0]


def verdict(*args, **kwargs):
    result = assess(*args, **kwargs)
    return result.decision, result.rule


def knockout(**rule):
    return {"knockouts": {"k": rule}}


@pytest.mark.parametrize("risk", [0.01, 0.15, 0.9])
def test_doubt_refers_whatever_the_score(risk):
    assert verdict({"risk": risk, "income": "lots"}) == ("refer", "input: income is not a number")
    assert verdict({"risk": risk}, ["share"]) == ("refer", "features: share is incomplete")


def test_an_issue_that_nothing_reads_is_listed_and_decides_nothing():
    result = assess({"purpose": "boat", "phone": None}, ["clicks", "overdue"])
    assert result.input_issues == [
        {"field": "purpose", "problem": "not one of the known values"},
        {"field": "phone", "problem": "missing"},
    ]
    assert result.incomplete_features == []
    assert result.decision == "approve"


def test_an_unreadable_field_that_a_read_feature_is_by_refers():
    assert verdict({"phone": "ring me"}) == ("refer", "input: phone is not a number")
    assert BUNDLE.credit.untrusted == [["phone", "share"]]


@pytest.mark.parametrize("phone", [None, 0])
def test_a_feature_by_an_entity_that_is_not_named_has_no_window_to_lack(phone):
    result = assess({"phone": phone}, ["phone_users", "share"], {"phone_users": None, "share": None})
    assert result.incomplete_features == []
    assert result.decision == "approve"


def test_two_spellings_of_a_name_must_agree():
    assert assess({"INCOME": "2000.0", " Income": ""}).decision == "approve"
    assert verdict({"INCOME": 200}) == ("refer", "input: income is sent twice, with different values")


@pytest.mark.parametrize(
    ("rule", "value", "decision"),
    [
        *(({"one_of": [True]}, value, "decline") for value in (True, "true", "Y", 1, " 1 ")),
        *(({"one_of": [True]}, value, "approve") for value in (False, "no", 0)),
        *(({"one_of": [True]}, value, "refer") for value in ("maybe", 2, "", "n/a", None)),
        *(({"one_of": [7995]}, value, "decline") for value in ("7995", 7995.0, " 7995.00")),
        ({"one_of": [7995]}, "7996", "approve"),
        ({"one_of": [7995]}, "7,995", "refer"),
        ({"one_of": ["small_business"]}, "Small_Business ", "decline"),
        ({"one_of": ["36"]}, 36, "decline"),
        ({"one_of": ["a", 1]}, "b", "approve"),
        ({"above": 5}, "6", "decline"),
        ({"above": 5}, "5", "approve"),
        ({"above": 5}, True, "refer"),
        ({"below": 5, "one_of": ["no file"]}, "No File", "decline"),
        ({"below": 5, "one_of": ["no file"]}, "thin file", "refer"),
    ],
)
def test_a_knockout_compares_by_meaning(rule, value, decision):
    assert assess({"X": value}, **knockout(attribute="x", **rule)).decision == decision


def test_a_knockout_on_sound_data_declines_despite_other_doubts():
    young = {"years": 17, "income": None}
    assert verdict(young, ["share"], **knockout(attribute="years", below=18)) == ("decline", "k: years is below 18")


@pytest.mark.parametrize(
    ("years", "problem"), [(-1, "below the expected minimum of 0"), (-9999, "missing"), ("x", "not a number")]
)
def test_a_knockout_does_not_fire_on_an_unsound_field(years, problem):
    assert verdict({"years": years}, **knockout(attribute="Years", below=18)) == ("refer", f"k: Years is {problem}")


@pytest.mark.parametrize("years", ["042", 42])
def test_a_knockout_finds_a_code_with_leading_zeros_in_a_field_of_numbers(years):
    assert verdict({"years": years}, **knockout(attribute="years", one_of=["042"])) == ("decline", "k: years is 042")


def test_a_value_that_a_knockout_names_is_sound_though_training_never_saw_it():
    result = assess({"purpose": "Gambling"}, **knockout(attribute="purpose", one_of=["gambling"]))
    assert result.rule == "k: purpose is gambling"
    assert result.decision == "decline"
    assert result.input_issues == []


@pytest.mark.parametrize("count", [0, 3, None])
def test_a_knockout_neither_fires_nor_passes_on_an_incomplete_feature(count):
    result = assess({}, ["clicks", "overdue"], {"overdue": count}, **knockout(feature="overdue", above=0))
    assert (result.decision, result.rule) == ("refer", "k: overdue is incomplete")
    assert result.incomplete_features == ["overdue"]


def test_a_knockout_on_a_feature_that_a_challenger_lacks_refers():
    assert verdict(**knockout(feature="other", above=0)) == ("refer", "k: other is not in this bundle")


def test_a_review_limit_reads_its_feature():
    rules = {"review": {"trigger": "review", "limits": {"clicks": 5}}}
    assert verdict({}, ["clicks"], rules=rules) == ("refer", "features: clicks is incomplete")


def test_with_no_model_every_incomplete_feature_is_listed():
    assert assess({}, ["clicks", "overdue"], bundle=bundle_with(None)).incomplete_features == ["clicks", "overdue"]


def test_with_no_cutoffs_only_knockouts_and_doubts_decide():
    assert verdict({"income": "lots"}, ["share"], cutoffs=None) == (None, None)
    adult = knockout(attribute="years", below=18)
    assert verdict(cutoffs=None, **adult) == (None, None)
    assert assess({"income": "lots"}, cutoffs=None, **adult).decision == "refer"


@pytest.mark.parametrize("attributes", [{}, {"income": " ", "years": -9999, "other": None}])
def test_an_application_with_no_fields_is_referred_even_if_none_is_required(attributes):
    assessor = Assessor(BUNDLE, config_of({"income": {"required": False}}))
    (result,) = assessor.assess([Case(attributes, {})])
    assert (result.decision, result.rule) == ("refer", "input: the application has no fields")


@pytest.mark.parametrize(
    ("fields", "changes", "problems"),
    [
        ({"INCOME": {"max": 20_000}}, {"income": 15_000}, []),
        ({"income": {"min": 100}}, {"income": 50}, ["below the expected minimum of 100"]),
        ({"income": {"required": False, "missing": [-999]}}, {"income": "-999"}, []),
        ({"years": {"required": True}}, {"years": None}, ["missing"]),
        ({"years": {"values": [30, 40]}}, {"years": "35"}, ["not one of the known values"]),
        ({"purpose": {"values": "any"}}, {"purpose": "boat"}, []),
        ({"purpose": {"values": ["Boat"]}}, {"purpose": "boat"}, []),
        ({"phone": {"kind": "text"}}, {"phone": "+44 20"}, []),
    ],
)
def test_the_config_adjusts_the_checks(fields, changes, problems):
    check_config(BUNDLE, config_of(fields))
    assert [issue["problem"] for issue in assess(changes, fields=fields).input_issues] == problems


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"incme": {"min": 0}}, "names no field of bundle v1"),
        ({"income": {"kind": "text"}}, "the model reads it as number"),
        ({"purpose": {"min": 0}}, "read as text"),
    ],
)
def test_a_section_that_cannot_work_is_refused_but_stops_no_worker(fields, message):
    with pytest.raises(UserError, match=message):
        check_config(BUNDLE, config_of(fields))
    assert assess(fields=fields).decision == "approve"


@pytest.mark.parametrize(
    "fields",
    [{"a": {"min": 2, "max": 1}}, {"a": {"kind": "flag", "min": 0}}, {"a": {}, "A": {}}, {"a": {"values": []}}],
)
def test_a_section_that_contradicts_itself_is_refused(fields):
    with pytest.raises(ValidationError):
        config_of(fields)


def test_missing_codes_are_the_bundles_and_the_configs():
    missing = Assessor(BUNDLE, config_of({"income": {"missing": [-1]}})).missing
    assert missing["applications"].drop({"Income": -1, "years": "-9999", "amount": -1}) == {"amount": -1}
    assert missing["activity"].drop({"income": -1, "amount": -1}) == {"income": -1}


def test_each_field_is_shown_as_sent_and_as_read():
    assert Assessor(BUNDLE, config_of()).read({"Income": " 900", "years": -9999, "purpose": "Boat", "x": "A"}) == [
        FieldReading("Income", " 900", 900, None),
        FieldReading("phone", None, None, "missing"),
        FieldReading("purpose", "Boat", "boat", "not one of the known values"),
        FieldReading("x", "A", "a", None),
        FieldReading("years", -9999, None, None),
    ]
