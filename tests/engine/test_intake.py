"""Bad input, repeats, and the rules of time."""

import base64
import hashlib
import json

import pytest

from lendstream.events.control import MARK_HEADER, REPLAY_LEASE_MS
from tests.engine.cases import DAY, HOUR, MINUTE, NOON, SECOND, click, consent, dictated_bundle, outcome, submit
from tests.support.engines import NOW, Cluster


@pytest.fixture
def cluster():
    return Cluster(dictated_bundle())


def clicks_seen(cluster):
    return [score["features"]["clicks_1h"] for score in cluster.outputs["credit-scores"]]


def stalls(cluster):
    return [each for each in cluster.outputs["interventions"] if each["rule"] == "stalled"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"not json", "malformed"),
        (None, "empty"),
        (b"[]", "Expected `object`"),
        (b'{"x":' + b"[" * 100_000, "recursion"),
        ({"applicant_id": "u", "time": 1, "action": "a"}, "event_id"),
        (click("u", NOW) | {"applicant_id": 7}, "applicant_id"),
        (click("u", "2026-05-01T10:00:00"), "RFC 3339 with an offset"),
        (click("u", NOW, nested={"a": 1}), "a number, a text or a boolean"),
        (click("u", NOW, **{f"a{index}": 1 for index in range(1001)}), "too many attributes"),
        (click("u", NOW, note="x" * 1_000_000), "the limit is 1,000,000"),
        (click("u", NOW + 5 * MINUTE + 1), "five minutes ahead"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_a_dead_letter_and_the_rest_go_on(cluster, message, cause):
    cluster.write("activity", 0, message)
    cluster.send(click("u", NOW - 1), submit("u", NOW))
    (letter,) = cluster.run().outputs["dead-letters"]
    original = cluster.logs["activity", 0][0].value or b""
    assert cause in letter["error"]
    assert base64.b64decode(letter["original"]) == original[:65536]
    assert (letter["length"], letter["sha256"]) == (len(original), hashlib.sha256(original).hexdigest())
    assert (letter["topic"], letter["partition"], letter["offset"]) == ("activity", 0, 0)
    assert clicks_seen(cluster) == [1]


def test_a_repeat_is_ignored(cluster):
    first, application = click("u", NOW - MINUTE, "a1"), submit("u", NOW)
    cluster.send(first, first, application)
    cluster.run().restart()
    cluster.send(first, application)
    cluster.run()
    assert clicks_seen(cluster) == [1]
    assert len(cluster.outputs["dropoff-scores"]) == 1
    assert cluster.counted("repeated") == 3


def test_an_id_need_only_be_unique_within_its_topic(cluster):
    events = click("u", NOW - 3), outcome("u", NOW - 2, "overdue", "old"), consent("u", NOW - 1), submit("u", NOW)
    cluster.send(*(event | {"event_id": "17"} for event in events))
    assert clicks_seen(cluster.run()) == [1]
    assert sum(tally.events.total() for tally in cluster.tallies) == 4


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (click("u", NOW - MINUTE, amount=1), {"time": NOW}),
        (click("u", NOW, amount=1), {"attributes": {"amount": 2}}),
        (submit("u", NOW, income=1), {"attributes": {"income": 2}}),
        (submit("u", NOW), {"application_id": "other"}),
        (outcome("u", NOW, "approved"), {"outcome": "overdue"}),
        (consent("u", NOW), {"consent": {"sms": True}}),
    ],
)
def test_a_repeated_id_with_other_content_is_a_dead_letter(cluster, first, change):
    cluster.send(first, first | change)
    (letter,) = cluster.run().outputs["dead-letters"]
    assert "another event with this `event_id`" in letter["error"]
    assert letter["offset"] == 1


def test_a_dead_letter_belongs_to_its_key_if_it_names_nobody(cluster):
    cluster.write("activity", 0, b'{"income": NaN', key=b"u7")
    assert [letter["applicant_id"] for letter in cluster.run().outputs["dead-letters"]] == ["u7"]


def test_a_late_event_counts_for_later_applications_only(cluster):
    cluster.send(submit("u", NOW - MINUTE))
    cluster.run().send(click("u", NOW - 2 * MINUTE), submit("u", NOW, "a2"))
    assert clicks_seen(cluster.run()) == [0, 1]
    assert cluster.counted("late") == 1


def test_what_is_too_old_is_a_dead_letter(cluster):
    cluster.send(click("u", NOW))
    cluster.run().send(submit("u", NOW - 7 * DAY), submit("u", NOW - 7 * DAY - 1))
    cluster.send(click("u", NOW - 37 * DAY), click("u", NOW - 37 * DAY - 1), consent("u", NOW - 900 * DAY))
    letters = cluster.run().outputs["dead-letters"]
    assert sorted((letter["topic"], letter["offset"]) for letter in letters) == [("activity", 2), ("applications", 1)]
    assert len(clicks_seen(cluster)) == 1


def test_an_application_waits_for_a_backlog_of_activity(cluster):
    cluster.send(*[click("u", NOON + index) for index in range(2000)], submit("u", NOON + MINUTE))
    cluster.step(most=lambda place: 700)
    assert not clicks_seen(cluster)
    cluster.restart()
    assert clicks_seen(cluster.run()) == [2000]


def test_one_early_clock_does_not_let_an_application_overtake_its_activity(cluster):
    cluster.send(*[click("u", NOW - MINUTE + index) for index in range(9)], click("fast", NOW + 4 * MINUTE))
    cluster.send(click("u", NOW - SECOND), submit("u", NOW))
    cluster.step(most=lambda place: 10)
    assert clicks_seen(cluster.run()) == [10]


@pytest.mark.parametrize(("time", "scored"), [(NOW - 5, ["early"]), (NOW - MINUTE, []), (NOW + DAY, ["early", "late"])])
def test_an_announced_application_holds_back_only_what_follows_it(cluster, time, scored):
    cluster.send(click("early", NOW - 10, "a1"), submit("late", time), click("late", NOW - 1, "a1"))
    cluster.step(most=lambda place: 0 if place[0] == "applications" else 9, announce=True)
    assert [score["applicant_id"] for score in cluster.outputs["dropoff-scores"]] == scored
    assert cluster.engines[0].status()[0].clock_ms <= NOW


def test_only_topics_that_are_ahead_are_paused(cluster):
    cluster.send(*[submit(f"u{index}", NOON + HOUR) for index in range(10_001)], click("u", NOON), click("u", NOON + 1))
    cluster.step(most=lambda place: 1 if place[0] == "activity" else 20_000)
    assert cluster.engines[0].paused == {("applications", 0)}


def test_a_quiet_partition_stalls_by_the_wall_clock(cluster):
    cluster.send(click("u", NOW, "a1"))
    assert not stalls(cluster.wait(30 * MINUTE))
    cluster.restart()
    assert [each["time"] for each in stalls(cluster.wait(SECOND))] == ["2027-01-15T08:30:00.000Z"]


def test_catching_up_nudges_nobody_for_a_silence_not_yet_read_past(cluster):
    cluster.send(click("other", NOW))
    cluster.wait(3 * HOUR)
    cluster.send(*[click("u", NOW + index * 10 * MINUTE, "a1") for index in range(18)])
    for _ in range(17):
        cluster.now += 2 * SECOND
        cluster.step(most=lambda place: 1)
    assert not stalls(cluster)


def test_old_data_is_not_expired_by_todays_date(cluster):
    cluster.send(click("u", NOON))
    cluster.wait(MINUTE).send(submit("u", NOON + 20 * MINUTE))
    assert clicks_seen(cluster.run()) == [1]


def test_a_replays_timers_end_with_it(cluster):
    cluster.replay([click("u", NOON, "a1"), click("v", NOON + 1, "a2")], until=NOON + 30 * MINUTE)
    assert [(each["applicant_id"], each["replayed"]) for each in stalls(cluster.wait(DAY))] == [("u", True)]


@pytest.mark.parametrize("opened", [1, 4])
def test_a_killed_replay_leaves_nobody_stuck(opened):
    cluster = Cluster(dictated_bundle(), partitions=2, owners=[[0], [1]])
    if opened == 4:
        cluster.replay([click("u", NOON), submit("u", NOON + 1, device="d")], close=False)
    else:
        for number in (0, 1):
            cluster.write("activity", number, {"mark": "progress", "replay": 1, "until": NOON}, headers=[MARK_HEADER])
    cluster.send(submit("live", NOW, "a2", default=0.9))
    assert not cluster.wait(REPLAY_LEASE_MS).outputs
    cluster.wait(SECOND).wait(SECOND)
    assert len(cluster.outputs["credit-scores"]) == (2 if opened == 4 else 1)
    assert [each["replayed"] for each in cluster.outputs["interventions"]] == [False]


def test_a_replay_is_not_ended_for_the_time_that_nobody_could_listen(cluster):
    cluster.replay([submit("u", NOON)], close=False)
    cluster.run().now += 10 * REPLAY_LEASE_MS
    cluster.restart()
    assert cluster.wait(SECOND).engines[0].status()[0].replaying


def test_two_restarts_within_one_backlog_lose_nothing(cluster):
    cluster.send(*[click("busy", NOON + index) for index in range(2000)])
    cluster.step(most=lambda place: 1000)
    cluster.restart()
    cluster.send(submit("u", NOON - 1))
    cluster.step(most=lambda place: 1)
    cluster.restart()
    assert clicks_seen(cluster.run()) == [0]


def test_a_producer_whose_clock_is_ahead_moves_nobody_elses_time(cluster):
    cluster.send(*[click("u", NOW - 9 + index, "a1") for index in range(9)])
    cluster.write("activity", 0, click("fast", NOW + 50 * MINUTE), timestamp=NOW + 50 * MINUTE)
    cluster.send(click("u", NOW, "a1"))
    cluster.step(most=lambda place: 10)
    assert not stalls(cluster)
    cluster.now += HOUR
    cluster.restart()
    assert ["five minutes ahead" in letter["error"] for letter in cluster.run().outputs["dead-letters"]] == [True]
    assert sum(tally.events["activity"] for tally in cluster.tallies) == 10


def test_a_jump_in_time_is_worked_off_in_bounded_steps(cluster, monkeypatch):
    monkeypatch.setattr("lendstream.engine.stages.applicant_timers.MOST_PER_STEP", 10)
    cluster.send(*[click(f"u{index}", NOW, "a1") for index in range(100)])
    cluster.run().now += HOUR
    cluster.send(click("late", NOW + HOUR))
    counts = []
    for _ in range(10):
        cluster.step()
        counts.append(len(stalls(cluster)))
    assert (counts[0], counts[1], counts[-1]) == (18, 28, 100)


def test_an_offset_can_be_set_aside():
    cluster = Cluster(dictated_bundle(), set_aside={("activity", 0, 1)})
    cluster.send(click("u", NOW - 2), poison := click("u", NOW - 1), submit("u", NOW))
    (letter,) = cluster.run().outputs["dead-letters"]
    assert json.loads(base64.b64decode(letter["original"])) == poison
    assert clicks_seen(cluster) == [1]


def test_an_unexpected_error_names_its_offset(cluster, monkeypatch):
    monkeypatch.setattr("lendstream.engine.stages.journeys.Journeys.open", None)
    cluster.send(click("u", NOW - 1), click("u", NOW, "a1"))
    with pytest.raises(TypeError, match="while processing activity:0:1"):
        cluster.run()


def test_a_journey_gets_thirty_scores_resumes_and_is_forgotten(cluster):
    events = [click("u", NOON + index, "long") for index in range(35)]
    events += [click("v", NOON, "a"), click("v", NOON + 1, "b"), click("v", NOON + 90 * DAY, "a")]
    events += [
        click("v", NOON + 90 * DAY + 2, "b"),
        submit("v", NOON + 91 * DAY, "a"),
        click("v", NOON + 92 * DAY, "a"),
    ]
    cluster.replay(events)
    steps = [(each["application_id"], each["step"]) for each in cluster.run().outputs["dropoff-scores"]]
    assert sorted(steps) == [("a", 1), ("a", 2), ("b", 1), ("b", 1), *[("long", step) for step in range(1, 31)]]
