"""The default interventions, rules with `when`, and what an intervention carries."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from lendstream.config import Config
from lendstream.engine.policy.checks import check_config, config_warnings
from lendstream.errors import UserError
from lendstream.times import format_time
from tests.engine.cases import DAY, HOUR, MINUTE, NOON, PAST, click, consent, dictated_bundle, outcome, submit
from tests.engine.test_policy import EVENING, STALL, YES, only, risky
from tests.support.engines import Cluster

BUNDLE = replace(dictated_bundle(), activity_fields={"device": "text", "asked": "number"})
CUTOFFS = {"approve_below": 0.1, "decline_from": 0.4}


def interventions(events, bundle=BUNDLE, **policy):
    config = {"policy": {"holdout": 0, **policy}}
    if any("amount" in str(part) for part in policy.values()):
        config["fields"] = {"amount": {"kind": "number"}}
    cluster = Cluster(bundle, config)
    cluster.replay(events, until=PAST + 30 * DAY)
    return cluster.run().outputs["interventions"]


def columns(found, *names):
    return [tuple(each[name] for name in names) for each in found]


def saves(time_ms, **attributes):
    return click("u", time_ms, "a1", action="save_for_later", **attributes)


def test_only_the_silence_that_is_likely_to_last_gets_an_email():
    (sent,) = interventions([YES, saves(NOON), click("u", NOON + 2 * HOUR, "a1"), click("u", NOON + 5 * HOUR, "a1")])

    assert sent["time"] == format_time(NOON + 2 * HOUR + STALL)
    assert (sent["rule"], sent["channel"], sent["status"]) == ("stalled", "email", "send")
    assert (sent["last_action"], sent["risk"]) == ("click", 0.9)
    assert sent["reason"] == "silent for 30m after action 2, with a 90% chance of not coming back"


def test_a_stalled_rule_with_no_threshold_or_costs_fires_at_any_risk():
    found = interventions([YES, saves(NOON)], **only("stalled"))

    assert columns(found, "status", "reason") == [("send", "silent for 30m after action 1")]


def test_the_return_model_is_told_of_pauses_and_of_the_last_score():
    events = [YES, saves(NOON), saves(NOON + HOUR), saves(NOON + 2 * HOUR), saves(NOON + 2 * HOUR + 1, risk=0.2)]

    (sent,) = interventions(events, **only("stalled", threshold=0.3))

    assert sent["risk"] == pytest.approx(0.2 + 2 / 10 + 2 / 1000, abs=1e-5)


def test_a_short_rule_is_considered_again_while_a_long_one_waits():
    rules = {"short": {"trigger": "stalled", "threshold": 0.5}, "long": {"trigger": "stalled", "silence": "1d"}}

    found = interventions([YES, saves(NOON), click("u", NOON + HOUR, "a1")], rules=rules)

    assert columns(found, "rule", "time") == [
        ("short", format_time(NOON + HOUR + STALL)),
        ("long", format_time(NOON + HOUR + DAY)),
    ]


def test_a_bundle_with_no_return_model_emails_nobody_and_says_so():
    bundle = replace(BUNDLE, returns=None)

    found = interventions([YES, click("u", NOON, "a1")], bundle)

    assert columns(found, "status", "reason") == [("suppressed", "no estimate of who will come back")]
    assert "policy.rules.stalled will contact nobody" in config_warnings(bundle, Config())[0]


def test_help_is_offered_in_the_open_session_without_consent_and_at_any_hour():
    (offer,) = interventions([*risky(EVENING), submit("u", EVENING + MINUTE)])

    assert (offer["rule"], offer["channel"], offer["status"]) == ("dropoff_risk", "in_app", "send")
    assert offer["expires"] == format_time(EVENING + 5 * MINUTE)
    assert offer["risk"] == pytest.approx(0.9, abs=1e-4)


def test_help_has_its_own_cap_and_leaves_the_emails_alone():
    found = interventions([YES, *risky(NOON), *risky(NOON + MINUTE, "a2")])

    assert [(each["channel"], each["reason"] if each["status"] != "send" else "send") for each in found] == [
        ("in_app", "send"),
        ("in_app", "daily cap"),
        ("email", "send"),
        ("email", "daily cap"),
    ]


def test_help_has_a_holdout_and_heeds_a_refusal():
    refusal = consent("u", PAST) | {"consent": {"in_app": False}}

    assert interventions(risky(NOON), holdout=1)[0]["status"] == "holdout"
    assert interventions([refusal, *risky(NOON)])[0]["reason"] == "no consent"


def test_changing_one_setting_of_in_app_keeps_the_others():
    events = [*risky(EVENING), *risky(EVENING + MINUTE, "a2")]

    found = interventions(events, channels={"in_app": {"max_per_day": 2}})

    assert [each["status"] for each in found if each["channel"] == "in_app"] == ["send", "send"]


def test_staff_hear_of_each_referral_with_its_cause_and_of_no_decline():
    risks = {"approved": 0.05, "referred": 0.15, "declined": 0.5}
    events = [submit(who, NOON, who, default=risk) for who, risk in risks.items()]
    events.append(submit("unsure", NOON + 1, "unsure", default=0.05, amount="lots"))

    found = interventions(events, cutoffs=CUTOFFS, knockouts={"large": {"when": "COALESCE(amount, 0) > 9"}})

    assert columns(found, "applicant_id", "channel", "reason") == [
        ("referred", "staff", "referred: approve_below: p_default is 0.1 or more"),
        ("unsure", "staff", "referred: large: amount is not a number"),
    ]


def test_staff_hear_once_of_an_application_that_stays_referred():
    events = [submit("u", NOON + at, default=risk) for at, risk in enumerate([0.2, 0.21, 0.05, 0.22])]

    assert columns(interventions(events, cutoffs=CUTOFFS), "risk") == [(0.2,), (0.22,)]


def test_a_named_review_rule_still_goes_by_risk():
    found = interventions([submit("u", NOON, default=0.5)], cutoffs=CUTOFFS, **only("review"))

    assert columns(found, "reason") == [("default risk of 50%",)]


@pytest.mark.parametrize(
    ("attributes", "reasons"), [({"amount": 10}, ["amount > 9"]), ({"amount": 9}, []), ({}, ["amount is missing"])]
)
def test_a_review_rule_with_only_a_when_alerts_if_it_holds_or_is_unknown(attributes, reasons):
    found = interventions([submit("u", NOON, **attributes)], **only("review", when="amount > 9"))

    assert [each["reason"] for each in found] == reasons


@pytest.mark.parametrize(
    ("attributes", "count"),
    [
        ({"device": "Mobile", "risk": 0.2}, 1),
        ({"device": "desk", "risk": 0.2}, 0),
        ({"device": "mobile"}, 0),
        ({"risk": 0.2}, 0),
    ],
)
def test_silent_and_at_risk_in_one_segment(attributes, count):
    first = click("u", NOON, "a1", device=attributes.get("device"))
    events = [YES, first, click("u", NOON + 1, "a1", risk=attributes.get("risk", 0))]

    assert len(interventions(events, **only("stalled", when="p_dropoff > 0.1 AND device = 'mobile'"))) == count


def test_a_rule_on_risk_waits_until_its_when_holds():
    events = [YES, *risky(NOON), click("u", NOON + 1, "a1", action="error_ssn", risk=0.9, asked="700", device="Mobile")]
    rule = only("dropoff_risk", when="last_action LIKE 'error%' AND asked > 500", fields=["device", "step"])

    found = interventions(events, **rule)

    assert columns(found, "last_action", "fields") == [("error_ssn", {"device": "Mobile", "step": 4})]


@pytest.mark.parametrize(("amount", "expected"), [(800, [{"amount": 800, "limit": 400, "clicks_1h": 0}]), (100, [])])
def test_a_reminder_to_draw_reads_and_carries_the_application(amount, expected):
    events = [YES, submit("u", NOON - 1, draw=0.25, amount=amount), outcome("u", NOON, "approved")]
    bands = [{"decision": "approve", "terms": {"limit": "amount / 2"}}]
    rule = only("undrawn", when="amount > 500", fields=["amount", "limit", "clicks_1h"])

    assert [each["fields"] for each in interventions(events, bands=bands, **rule)] == expected


def test_variants_are_even_and_the_holdout_has_none():
    events = [click(f"u{number}", NOON, f"a{number}") for number in range(600)]

    found = interventions(events, holdout=0.25, **only("stalled", variants=["plain", "warm"]))

    counts = Counter(columns(found, "arm", "variant"))
    assert counts.keys() == {("holdout", None), ("contact", "plain"), ("contact", "warm")}
    assert abs(counts["contact", "plain"] - counts["contact", "warm"]) < 60


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (only("stalled", channel="emial"), "policy.rules.stalled.channel: 'emial' is unknown. Did you mean 'email'?"),
        (only("undrawn", channel="whatsapp"), "add an empty [policy.channels.whatsapp] section"),
        (only("review", channel="staf"), "Did you mean 'staff'?"),
        (only("stalled", when="p_no_retrun > 0.5"), "Did you mean 'p_no_return'?"),
        (only("dropoff_risk", when="p_default > 0.5"), "nothing is named 'p_default'"),
        (only("stalled", fields=["devise"]), "Did you mean 'device'?"),
        (only("review", when="decision > 3"), "decision is text"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(rule, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_config(BUNDLE, Config.model_validate({"policy": rule}))


def test_declaring_a_channel_keeps_the_policys_version_and_changing_its_gate_does_not():
    def config(**channels):
        return Config.model_validate({"policy": only("stalled", channel="whatsapp") | {"channels": channels}})

    check_config(BUNDLE, config(whatsapp={}))
    assert config(whatsapp={}).policy_version == config().policy_version
    assert config(whatsapp={"needs_consent": False}).policy_version != config().policy_version
