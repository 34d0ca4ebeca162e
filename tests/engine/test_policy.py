import re
from datetime import time
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lendstream.config import Config, load_config
from lendstream.engine.policy.gate import arm_of, open_period
from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.events.control import MARK_HEADER, WARM_HEADER
from lendstream.models.input_checks import RENAMED
from lendstream.times import format_time, to_datetime
from tests.engine.cases import DAY, HOUR, MINUTE, NOON, PAST, click, consent, dictated_bundle, outcome, submit
from tests.support.engines import NOW, Cluster

YES = consent("u", PAST)
EVENING, MORNING = PAST + 22 * HOUR, PAST + DAY + 8 * HOUR
STALL = 30 * MINUTE


def risky(time_ms, application="a1"):
    return [click("u", time_ms - 2 + step, application, risk=0.9) for step in range(3)]


def run(events, **policy):
    cluster = Cluster(dictated_bundle(), {"policy": {"holdout": 0, **policy}})
    cluster.replay(events, until=PAST + 30 * DAY)
    return cluster.run().outputs


def only(trigger, **settings):
    return {"rules": {trigger: {"trigger": trigger, **settings}}}


CASES = {
    "risk fires once": ([YES, *risky(NOON), *risky(NOON + 9)], only("dropoff_risk"), [(NOON, "send")]),
    "costs set the threshold": ([YES, *risky(NOON)], only("dropoff_risk", needless_cost=10, missed_cost=1), []),
    "no consent known": (risky(NOON), only("dropoff_risk"), [(NOON, "no consent")]),
    "consent is per channel": ([YES, *risky(NOON)], only("dropoff_risk", channel="sms"), [(NOON, "no consent")]),
    "held out": ([YES, *risky(NOON)], only("dropoff_risk") | {"holdout": 1}, [(NOON, "holdout")]),
    "stall past action 30": (
        [YES, *[click("u", NOON - n, "a1") for n in range(40)]],
        only("stalled"),
        [(NOON + STALL, "send")],
    ),
    "events come before timers": ([YES, click("u", NOON, "a1"), submit("u", NOON + STALL)], only("stalled"), []),
    "a moment later is too late": (
        [YES, click("u", NOON, "a1"), submit("u", NOON + STALL + 1)],
        only("stalled"),
        [(NOON + STALL, "send")],
    ),
    "abandoned": ([YES, click("u", NOON, "a1"), outcome("u", NOON + 1, "abandoned")], only("stalled"), []),
    "an outcome shows a submission": ([YES, outcome("u", NOON, "drawn"), click("u", NOON + 1, "a1")], {}, []),
    "a loan outlives its journey": (
        [consent("u", PAST - 99 * DAY), submit("u", PAST - 98 * DAY), click("u", NOON, "a1")],
        {},
        [(NOON + STALL, "submitted")],
    ),
    "undrawn once": (
        [
            YES,
            *[
                each
                for day in (0, 1)
                for each in (submit("u", NOON + day * DAY - 1, draw=0.2), outcome("u", NOON + day * DAY, "approved"))
            ],
        ],
        {},
        [(NOON + 3 * DAY, "send")],
    ),
    "quiet hours defer": ([YES, *risky(EVENING)], only("dropoff_risk"), [(MORNING, "send")]),
    "in the person's zone": (
        [consent("u", PAST, time_zone="Asia/Tokyo"), *risky(NOON)],
        only("dropoff_risk"),
        [(PAST + 23 * HOUR, "send")],
    ),
    "submission cancels": (
        [YES, *risky(EVENING), submit("u", MORNING)],
        only("dropoff_risk"),
        [(MORNING, "submitted")],
    ),
    "an opt-out while deferred": (
        [YES, *risky(EVENING), consent("u", EVENING + HOUR, False)],
        only("dropoff_risk"),
        [(MORNING, "no consent")],
    ),
    "expires in the night": ([YES, *risky(EVENING)], only("dropoff_risk", expires_after="2h"), [(EVENING, "expired")]),
    "daily cap": (
        [YES, *risky(NOON)],
        {"rules": only("dropoff_risk")["rules"] | only("stalled")["rules"]},
        [(NOON, "send"), (NOON + STALL, "daily cap")],
    ),
    "weekly cap": (
        [YES, *[event for day in (0, 1, 2, 3, 7) for event in risky(NOON + day * DAY, f"a{day}")]],
        only("dropoff_risk"),
        [*[(NOON + day * DAY, "send") for day in range(3)], (NOON + 3 * DAY, "weekly cap"), (NOON + 7 * DAY, "send")],
    ),
    "undrawn": ([YES, submit("u", NOON - 1, draw=0.2), outcome("u", NOON, "approved")], {}, [(NOON + 3 * DAY, "send")]),
    "likely to draw": ([YES, submit("u", NOON - 1, draw=0.8), outcome("u", NOON, "approved")], {}, []),
    "drawn in time": (
        [YES, submit("u", NOON - 1, draw=0.2), outcome("u", NOON, "approved"), outcome("u", NOON + DAY, "drawn")],
        {},
        [],
    ),
    "staff skip the gate": ([submit("u", EVENING, default=0.3)], {"holdout": 1}, [(EVENING, "send")]),
    "a velocity limit": (
        [click("u", NOON - 2), click("u", NOON - 1), submit("u", NOON)],
        only("review", limits={"clicks_1h": 1}),
        [(NOON, "send")],
    ),
}


@pytest.mark.parametrize(("events", "policy", "expected"), CASES.values(), ids=CASES)
def test_interventions(events, policy, expected):
    found = [
        (each["time"], each["reason"] if each["status"] == "suppressed" else each["status"])
        for each in run(events, **policy)["interventions"]
    ]
    assert found == [(format_time(time_ms), what) for time_ms, what in expected]


def test_a_contact_expires_when_quiet_hours_begin():
    (sent,) = run([YES, *risky(NOON)], **only("dropoff_risk"))["interventions"]
    assert (sent["expires"], sent["replayed"], sent["arm"]) == (format_time(PAST + 21 * HOUR), True, "contact")


def test_a_timer_behind_a_parked_score_rings_as_soon_as_the_score_is_in():
    cluster = Cluster(dictated_bundle(), {"policy": {"holdout": 0}}, partitions=2, owners=[[0], [1]])
    events = [consent(who, PAST) for who in "uvwx"] + [submit(who, NOON - 1, draw=0.2, device="d") for who in "uvwx"]
    cluster.replay(events + [outcome(who, NOON, "approved") for who in "uvwx"], until=NOON + 4 * DAY)
    assert [each["rule"] for each in cluster.run().outputs["interventions"]] == ["undrawn"] * 4


def test_pause_needs_no_restart_and_survives_one():
    cluster = Cluster(dictated_bundle(), {"policy": {"holdout": 0}})
    cluster.deploy(cluster.deployment.pause(NOW))
    cluster.run().restart()
    cluster.send(consent("u", NOW - 9), *risky(NOW))
    cluster.run().deploy(cluster.deployment.resume(NOW + 1))
    cluster.send(*risky(NOW + 9, "a2"))
    assert [each["status"] for each in cluster.run().outputs["interventions"]] == ["suppressed", "send"]


def statuses(cluster):
    return [
        each["reason"] if each["status"] == "suppressed" else each["status"]
        for each in cluster.outputs["interventions"]
    ]


def live(trigger, **settings):
    return Cluster(
        dictated_bundle(), {"policy": {"holdout": 0, "quiet_hours": ["00:00"] * 2, **only(trigger, **settings)}}
    )


def test_a_pause_and_a_resume_that_are_both_read_after_downtime_let_no_paused_nudge_out():
    cluster = live("dropoff_risk")
    cluster.deploy(cluster.deployment.pause(NOW).resume(NOW + HOUR))
    cluster.now += 2 * HOUR
    cluster.send(consent("u", NOW - 9), *risky(NOW + MINUTE), *risky(NOW + HOUR + MINUTE, "a2"), on_time=True)
    assert statuses(cluster.run()) == ["paused", "send"]


@pytest.mark.parametrize("in_one_poll", [False, True])
@pytest.mark.parametrize(
    ("consented", "refusal"),
    [
        (NOW, {"time": NOW - HOUR}),
        (NOW + 3 * MINUTE, {"time": NOW}),
        (NOW, {"time": NOW // 1000}),
        (NOW, {"time": NOW + 6 * MINUTE}),
        (NOW, {"time": NOW - 900 * DAY}),
        (NOW, {"event_id": "first"}),
    ],
)
def test_an_opt_out_takes_effect_whatever_its_time_or_id(consented, refusal, in_one_poll):
    cluster = live("stalled")
    cluster.send(consent("u", consented) | {"event_id": "first"})
    (cluster if in_one_poll else cluster.run()).send(consent("u", NOW, False) | refusal, click("u", NOW, "a1"))
    assert statuses(cluster.wait(STALL + MINUTE)) == ["no consent"]


def test_a_later_consent_lifts_a_refusal():
    cluster = live("dropoff_risk")
    cluster.send(consent("u", NOW - HOUR, False), consent("u", NOW - MINUTE), *risky(NOW))
    assert statuses(cluster.run()) == ["send"]


@pytest.mark.parametrize("stamp", [NOW, NOW - HOUR], ids=["slow phone", "slow producer"])
def test_silence_must_also_have_passed_by_arrival_time(stamp):
    cluster = live("stalled")
    cluster.send(consent("u", NOW))
    cluster.run().write("activity", 0, click("u", NOW - HOUR, "a1"), b"u", timestamp=stamp)
    assert statuses(cluster.wait(STALL - MINUTE)) == []
    assert statuses(cluster.wait(2 * MINUTE)) == ["send"]


def test_old_events_that_are_sent_late_nudge_nobody():
    cluster = Cluster(dictated_bundle(), {"policy": {"holdout": 0, "quiet_hours": ["00:00"] * 2}})
    cluster.send(consent("u", NOW - 7 * DAY), *risky(NOW - 3 * HOUR), submit("u", NOW - 6 * DAY, "a2", draw=0.1))
    cluster.send(outcome("u", NOW - 5 * DAY, "approved", "a2"))
    assert statuses(cluster.wait(HOUR)) == ["expired"]
    assert len(cluster.outputs["dropoff-scores"]) == 3


def test_nobody_is_contacted_while_an_open_transaction_may_hide_their_refusal():
    cluster = live("dropoff_risk")
    cluster.send(consent("u", NOW - 9))
    cluster.run().hidden_from["applicants", 0] = 1
    cluster.send(consent("u", NOW - 5, False), *risky(NOW))
    assert statuses(cluster.wait(16_000)) == ["consent unknown"]


def test_nobody_is_contacted_on_a_consent_from_before_lost_input():
    cluster = live("dropoff_risk")
    cluster.send(consent("u", NOW - HOUR))
    cluster.run().engines[0].note_gap(TopicPartition("applicants", 0), NOW - MINUTE)
    cluster.send(*risky(NOW))
    cluster.run().send(consent("u", NOW), *risky(NOW + 9, "a2"))
    assert statuses(cluster.run()) == ["consent unknown", "send"]


def test_nobody_is_contacted_on_a_warmed_consent_until_the_warm_replay_has_ended():
    cluster = Cluster(dictated_bundle(), {"policy": {"holdout": 0, **only("dropoff_risk")}})

    def mark(until):
        message = {"mark": "done", "replay": 1, "until": until, "covers": [[NOW - DAY, NOW]]}
        cluster.write("applicants", 0, message, headers=[MARK_HEADER])

    mark(NOW - DAY)
    cluster.send(consent("u", NOW - DAY), headers=[WARM_HEADER])
    mark(NOW - HOUR)
    cluster.run().send(*risky(NOW))
    assert statuses(cluster.run()) == ["consent unknown"]
    mark(NOW)
    cluster.run().send(*risky(NOW + 9, "a2"))
    assert statuses(cluster.run()) == ["consent unknown", "send"]


def test_a_retried_refusal_that_is_dated_in_seconds_is_no_dead_letter():
    cluster, refusal = Cluster(dictated_bundle()), consent("u", NOW // 1000, False)
    cluster.send(refusal)
    cluster.wait(2000).send(refusal)
    assert cluster.run().outputs["dead-letters"] == []
    assert cluster.counted("repeated") == 1


def test_an_earlier_consent_that_arrives_later_does_not_undo_a_refusal():
    cluster = live("dropoff_risk")
    cluster.send(consent("u", NOW - HOUR, False))
    cluster.run().send(consent("u", NOW - DAY, True), *risky(NOW))
    assert [each["reason"] for each in cluster.run().outputs["interventions"]] == ["no consent"]


def test_the_holdout_has_its_share_and_follows_its_salt():
    def held_out(salt):
        policy = Config.model_validate({"policy": {"holdout_salt": salt}}).policy
        return {index for index in range(20_000) if arm_of(f"u{index}", policy) == "holdout"}

    assert 1850 < len(held_out("a")) < 2150
    assert len(held_out("a") & held_out("b")) < 300


@given(
    st.integers(1_700_000_000_000, 1_740_000_000_000),
    st.sampled_from([(time(21), time(8)), (time(0), time(2, 30)), (time(1, 30), time(6))]),
    st.sampled_from(["Europe/Prague", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"]),
)
def test_no_contact_is_open_in_quiet_hours(time_ms, hours, zone):
    def quiet(moment_ms):
        local = to_datetime(moment_ms).astimezone(ZoneInfo(zone)).time()
        return hours[0] <= local < hours[1] if hours[0] < hours[1] else local >= hours[0] or local < hours[1]

    opens_ms, closes_ms = open_period(time_ms, hours, ZoneInfo(zone))
    assert time_ms <= opens_ms < closes_ms
    assert (opens_ms > time_ms) == quiet(time_ms)
    assert not quiet(opens_ms) and not quiet((opens_ms + closes_ms) // 2)


@pytest.mark.parametrize(
    ("attributes", "decision", "rule"),
    [
        ({"default": 0.05, "years": 30}, "approve", "approve_below: p_default is below 0.1"),
        ({"default": 0.1, "years": 30}, "refer", "approve_below: p_default is 0.1 or more"),
        ({"default": 0.2, "years": 30}, "decline", "decline_from: p_default is 0.2 or more"),
        ({"default": 0.05, "years": 17}, "decline", "adult: years is below 18"),
        ({"default": 0.05, "years": -999}, "refer", "adult: years is a usual code for no value"),
        ({"default": 0.05, "years": "9999"}, "refer", "adult: years is a usual code for no value"),
        ({"default": 0.05, "Years.": 30}, "refer", f"adult: years is {RENAMED}"),
        ({"default": 0.05}, "refer", "adult: years is missing"),
        ({"default": 0.05, "years": "17"}, "decline", "adult: years is below 18"),
        ({"default": 0.05, "years": "teen"}, "refer", "adult: years is not a number"),
        ({"default": 0.5}, "decline", "decline_from: p_default is 0.2 or more"),
    ],
)
def test_decisions(attributes, decision, rule):
    policy = {
        "cutoffs": {"approve_below": 0.1, "decline_from": 0.2},
        "knockouts": {"adult": {"attribute": "years", "below": 18}},
    }
    (score,) = run([submit("u", NOON, **attributes)], **policy)["credit-scores"]
    assert (score["decision"], score["rule"]) == (decision, rule)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[policy]\nquiet_hours = [21, 8]", "times of day"),
        ("[policy]\nholdout = 10", "policy.holdout"),
        ("[policy]\ntime_zone = 'Mars/Olympus'", "policy.time_zone"),
        ("[policy]\nmax_per_dya = 1", "policy.max_per_dya"),
        ("[policy.rules.x]\ntrigger = 'stalled'\nsilence = '1 week'", 'such as "7d"'),
        ("[policy.cutoffs]\napprove_below = 0.3\ndecline_from = 0.1", "swap them"),
        ("[policy", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_policy_is_named(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(tmp_path / "c.toml")


def test_a_rule_on_a_feature_that_the_bundle_lacks_is_refused():
    with pytest.raises(UserError, match="'clicks_1d', which bundle v1 does not have"):
        run([], **only("review", limits={"clicks_1d": 1}))
