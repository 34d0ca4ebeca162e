"""Knock-outs with `when`, bands and their terms, the random cell, and the checks before a policy serves."""

import re

import pytest
from pydantic import ValidationError

from lendstream.config import Config, load_config
from lendstream.engine.deployment import decode_settings, encode_settings
from lendstream.engine.policy.assessment import Assessor, Case
from lendstream.engine.policy.checks import check_config, config_warnings
from lendstream.errors import UserError
from tests.engine.cases import NOON, dictated_bundle, submit
from tests.engine.test_assessment import BUNDLE, FEATURES, SOUND, assess, config_of, knockout, verdict
from tests.support.engines import Cluster

BANDS = [
    {"when": "p_default < 0.05", "decision": "approve", "terms": {"grade": "'A'", "limit": "LEAST(900, 10 * years)"}},
    {"name": "near prime", "when": "p_default < 0.1 AND income > 500", "decision": "approve", "terms": {"apr": 0.3}},
    {"when": "p_default < 0.2 AND income > 500", "decision": "refer"},
    {"decision": "decline"},
]
BANDED = {"cutoffs": None, "bands": BANDS}
APPROVED = ("approve", "approve_below: p_default is below 0.1")
UNAFFORDABLE = "income / years < 100 AND purpose <> 'CAR'"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, APPROVED),
        ({"purpose": " Small_Business", "income": "2000"}, ("decline", f"k: {UNAFFORDABLE}")),
        ({"years": None}, APPROVED),
        ({"years": None, "purpose": "small_business"}, ("refer", "k: years is missing")),
        ({"years": -9999, "purpose": "small_business", "risk": 0.9}, ("refer", "k: years is missing")),
        ({"years": 0, "purpose": "small_business"}, ("refer", "k: it has no result, as after a division by zero")),
        ({"years": "many"}, ("refer", "k: years is not a number")),
        ({"purpose": "yacht"}, ("refer", "k: purpose is not one of the known values")),
    ],
)
def test_a_knock_out_on_an_expression(changes, expected):
    assert verdict(changes, **knockout(when=UNAFFORDABLE)) == expected


def test_a_feature_that_an_expression_reads_must_be_complete():
    result = assess(incomplete=["overdue"], **knockout(when="COALESCE(overdue, 0) > 0"))

    assert (result.decision, result.rule) == ("refer", "k: overdue is incomplete")
    assert result.incomplete_features == ["overdue"]


def test_a_knock_out_declines_on_a_score_only_if_the_input_is_sound():
    rule = knockout(when="p_default > 0.01 AND years < 40")

    assert verdict({"risk": 0.05}, **rule)[0] == "decline"
    assert verdict({"risk": 0.05, "income": "lots"}, **rule) == ("refer", "input: income is not a number")


@pytest.mark.parametrize(
    ("changes", "decision", "rule", "terms"),
    [
        ({}, "approve", "band 1: p_default < 0.05", {"grade": "A", "limit": 300}),
        ({"years": None}, "refer", "band 1, limit: years is missing", {}),
        ({"risk": 0.07}, "approve", "near prime: p_default < 0.1 AND income > 500", {"apr": 0.3}),
        ({"risk": 0.15}, "refer", "band 3: p_default < 0.2 AND income > 500", {}),
        ({"risk": 0.07, "income": 400}, "decline", "band 4: all others", {}),
        ({"years": -3}, "refer", "input: years is below the expected minimum of 0", {}),
    ],
)
def test_the_first_band_that_matches_decides(changes, decision, rule, terms):
    result = assess(changes, **BANDED)

    assert (result.decision, result.rule, result.terms) == (decision, rule, terms)


def test_no_band_approves_past_one_that_is_unknown_or_when_none_matches():
    bands = [{"when": "years < 18", "decision": "decline"}, {"when": "p_default < 0.1", "decision": "approve"}]

    assert verdict({"years": None}, cutoffs=None, bands=bands) == ("refer", "band 1: years is missing")
    assert verdict({"risk": 0.5}, cutoffs=None, bands=bands) == ("refer", "bands: none matches")


def test_an_application_that_a_knock_out_refers_gets_no_terms():
    result = assess(**BANDED, **knockout(when="years > 20", decision="refer"))

    assert (result.decision, result.terms) == ("refer", {})


def explored(changes, share=1.0, people=1, **settings):
    assessor = Assessor(BUNDLE, config_of(explore={"share": share, "below": 0.35}, **settings))
    features = dict.fromkeys(FEATURES, 0)
    return assessor.assess([Case(SOUND | changes, features, applicant_id=f"u{number}") for number in range(people)])


def test_the_random_cell_approves_its_share_and_always_the_same_people():
    def drawn(risk):
        return [at for at, result in enumerate(explored({"risk": risk}, 0.05, 4000)) if result.decision == "approve"]

    assert 160 < len(drawn(0.3)) < 240
    assert drawn(0.3) == drawn(0.25)


def test_an_explored_loan_is_marked_and_has_the_last_approving_bands_terms():
    (result,) = explored({"risk": 0.3}, **BANDED)

    assert (result.decision, result.explored, result.explore_share) == ("approve", True, 1)
    assert result.terms == {"apr": 0.3}


@pytest.mark.parametrize(
    ("changes", "settings", "decision"),
    [
        ({"risk": 0.35}, {}, "decline"),
        ({"risk": 0.15}, {}, "refer"),
        ({"risk": 0.3}, knockout(when="years > 20"), "decline"),
        ({"risk": 0.3}, knockout(when="years > 20", decision="refer"), "decline"),
        ({"risk": 0.3, "years": None}, knockout(attribute="years", below=18), "decline"),
        ({"risk": 0.3, "income": "lots"}, {}, "refer"),
        ({"risk": 0.3, "purpose": "an issue that nothing reads"}, {}, "decline"),
        (
            {"risk": 0.3, "years": 17},
            {"cutoffs": None, "bands": [{"when": "years < 18", "decision": "decline"}, *BANDS]},
            "decline",
        ),
    ],
)
def test_the_random_cell_passes_nothing_but_a_score(changes, settings, decision):
    (result,) = explored(changes, **settings)

    assert (result.decision, result.explored) == (decision, False)


def test_the_engine_publishes_terms_and_the_mark():
    bands = [
        {"when": "p_default < 0.1", "decision": "approve", "terms": {"limit": "amount / 2"}},
        {"decision": "decline"},
    ]
    config = {
        "fields": {"amount": {"kind": "number"}},
        "policy": {"bands": bands, "explore": {"share": 1, "below": 0.5}},
    }
    cluster = Cluster(dictated_bundle(), config)
    cluster.replay([submit(f"u{at}", NOON + at, default=risk, amount=80) for at, risk in enumerate([0.05, 0.3, 0.6])])

    found = [(score["decision"], score["terms"], score["explored"]) for score in cluster.run().outputs["credit-scores"]]

    assert found == [("approve", {"limit": 40}, False), ("approve", {"limit": 40}, True), ("decline", {}, False)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (knockout(when="incme < 3"), "policy.knockouts.k.when: nothing is named 'incme'. Did you mean 'income'?"),
        (knockout(when="purpose > 3"), "purpose is text"),
        (knockout(when="income * 3"), "expected true or false"),
        (knockout(when="purpose = 'small_busines'"), "Did you mean 'small_business'?"),
        (knockout(when="purpose = 'gambling'"), "purpose was never 'gambling' in training"),
        (knockout(attribute="purpose", one_of=["small business loan"]), "Did you mean 'small_business'?"),
        (knockout(attribute="incme", below=3), "Did you mean 'income'?"),
        (knockout(attribute="purpose", below=3), "is not a number"),
        ({"cutoffs": None, "bands": [{"decision": "approve", "terms": {"grade": "A"}}]}, "(band 1), terms.grade"),
    ],
)
def test_a_policy_that_does_not_fit_the_bundle_is_refused(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_config(BUNDLE, config_of(**settings))


def test_one_of_may_name_a_new_value_but_says_so():
    config = config_of(**knockout(attribute="purpose", one_of=["gambling", "Small_Business"]))

    check_config(BUNDLE, config)

    [warning] = config_warnings(BUNDLE, config)
    assert "purpose was never 'gambling' in training" in warning


def test_a_field_that_training_never_saw_can_be_declared():
    config = config_of({"sanctioned": {"kind": "flag"}}, **knockout(when="sanctioned"))

    check_config(BUNDLE, config)

    assert Assessor(BUNDLE, config).assess([Case(SOUND | {"Sanctioned": "Y"}, {})])[0].decision == "decline"
    assert "does not know" in config_warnings(BUNDLE, config_of(**knockout(attribute="sanctioned", one_of=[True])))[0]


def test_a_challenger_that_lacks_a_name_refers():
    assert verdict(**knockout(when="elsewhere > 3")) == ("refer", "k: it does not fit this bundle")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"bands": BANDS}, "not both"),
        ({"cutoffs": None, "bands": BANDS[::-1]}, "must be the last"),
        ({"cutoffs": None, "explore": {"share": 0.1, "below": 0.3}}, "needs `cutoffs` or `bands`"),
        (knockout(when="years < 18", attribute="years"), "give one of"),
        (knockout(when="years", below=18), "takes no `below`"),
    ],
)
def test_contradictory_settings_are_refused(policy, message):
    with pytest.raises(ValidationError, match=message):
        config_of(**policy)


def test_an_unknown_key_lists_the_valid_ones(tmp_path):
    (tmp_path / "c.toml").write_text("[policy.cutoffs]\naprove_below = 0.1\ndecline_from = 0.2")

    with pytest.raises(UserError) as refusal:
        load_config(tmp_path / "c.toml")

    assert str(refusal.value).endswith(
        "policy.cutoffs.aprove_below: unknown key. Did you mean 'approve_below'? "
        "The keys here are: approve_below, decline_from"
    )


def test_a_policy_survives_its_deployment_record():
    config = config_of(**BANDED, **knockout(when="years < 18"), explore={"share": 0.02, "below": 0.3})

    assert decode_settings(encode_settings(config)).policy.model_dump() == config.policy.model_dump()


def test_a_policy_of_the_first_release_keeps_its_version():
    rules = {trigger: {"trigger": trigger} for trigger in ("dropoff_risk", "stalled", "undrawn", "review")}
    policy = {
        "rules": rules,
        "cutoffs": {"approve_below": 0.1, "decline_from": 0.2},
        **knockout(attribute="a", below=1),
    }

    assert Config.model_validate({"policy": policy}).policy_version == "2a3032ac64fe"
