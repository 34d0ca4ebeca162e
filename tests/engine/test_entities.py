"""Features by another entity when partitions lag, misplaced messages, and erasure."""

import copy
import dataclasses

import pytest

from lendstream.engine.state import keys
from lendstream.events.partitioning import partition_of
from tests.engine.cases import (
    DAY,
    FEATURES,
    HOUR,
    MINUTE,
    SECOND,
    click,
    consent,
    dictated_bundle,
    erase,
    submit,
    traces,
)
from tests.support.engines import NOW, Cluster

FIRST, SECOND_PERSON = (
    next(f"u{index}" for index in range(99) if partition_of(f"u{index}".encode(), 2) == number) for number in (0, 1)
)
CUTOFFS = {"policy": {"cutoffs": {"approve_below": 0.1, "decline_from": 0.2}}}


@pytest.fixture
def cluster():
    return Cluster(dictated_bundle(), CUTOFFS, partitions=2, owners=[[0], [1]]).warmed()


def test_live_scores_see_other_workers_applicants_without_waiting(cluster):
    cluster.send(submit(SECOND_PERSON, NOW - 1, device="d"))
    cluster.run().send(submit(FIRST, NOW, "a2", device="d"))
    assert [score["features"]["people_on_device"] for score in cluster.run().outputs["credit-scores"]] == [0, 1]


def test_a_live_score_goes_out_marked_when_a_partition_is_down(cluster):
    cluster.now += 30 * SECOND
    cluster.send(submit(FIRST, cluster.now, device="d"), submit(FIRST, cluster.now, "no-device"))
    cluster.step(0)
    assert [score["application_id"] for score in cluster.outputs["credit-scores"]] == ["no-device"]
    assert cluster.engines[0].status()[0].parked == 1
    cluster.now += 15 * SECOND + 1
    cluster.step(0)
    score = cluster.outputs["credit-scores"][1]
    assert score["incomplete_features"] == ["people_on_device", "device_clicks"]
    assert (score["features"]["people_on_device"], score["decision"]) == (None, "refer")
    assert len(cluster.wait(SECOND).outputs["credit-scores"]) == 2


def test_a_backlog_waits_for_a_lagging_partition_however_long(cluster):
    cluster.send(click(SECOND_PERSON, NOW - 1, device="d"), submit(FIRST, NOW, device="d"))
    for _ in range(3):
        cluster.now += HOUR
        cluster.step(0)
    assert not cluster.outputs["credit-scores"]
    assert [score["features"]["device_clicks"] for score in cluster.run().outputs["credit-scores"]] == [1]


def test_messages_on_the_wrong_partition_or_with_no_key_are_rerouted(cluster):
    cluster.write("activity", 1, click(FIRST, NOW - 3))
    cluster.run().write("activity", 1, click(FIRST, NOW - 2), key=None)
    cluster.send(click(FIRST, NOW - 1))
    cluster.now += 1
    cluster.write("applications", 0, submit(FIRST, NOW), key=None)
    cluster.step(0)
    (score,) = cluster.wait(SECOND).outputs["credit-scores"]
    assert (score["features"]["clicks_1h"], cluster.counted("rerouted")) == (3, 2)


def test_a_misplaced_message_lets_no_frozen_worker_hold_up_the_others(cluster):
    cluster.write("activity", 1, click(FIRST, NOW), key=None)
    cluster.run().now += 20 * SECOND
    cluster.send(click(FIRST, cluster.now - 1, "a1"), submit(FIRST, cluster.now, "a2"))
    cluster.step(0)
    assert len(cluster.outputs["dropoff-scores"]) == 1
    assert not cluster.outputs["credit-scores"]
    cluster.now += 15 * SECOND + 1
    cluster.step(0)
    (score,) = cluster.outputs["credit-scores"]
    assert (score["decision"], score["incomplete_features"][0]) == ("refer", "clicks_1h")


@pytest.mark.parametrize("partitions", [2, 24])
def test_an_idle_cluster_writes_nothing(partitions):
    owners = [list(range(start, partitions, 2)) for start in (0, 1)]
    cluster = Cluster(dictated_bundle(), CUTOFFS, partitions, owners).warmed()
    cluster.send(*[submit(f"u{index}", NOW, device=f"d{index}") for index in range(50)])
    for _ in range(6):
        cluster.wait(500)
    written = copy.deepcopy((cluster.logs, cluster.stores))
    for _ in range(100):
        cluster.wait(500)
    assert (cluster.logs, cluster.stores) == written


def test_an_application_after_a_quiet_spell_waits_for_no_heartbeat(cluster):
    cluster.wait(20 * SECOND).wait(10 * SECOND)
    cluster.send(*[submit(FIRST, cluster.now, f"a{index}", device=f"d{index}") for index in range(8)])
    assert [score["decision"] for score in cluster.run().outputs["credit-scores"]] == ["approve"] * 8


def test_of_two_applications_that_overtake_each_other_only_one_passes_as_the_devices_first(cluster):
    device = next(f"d{index}" for index in range(99) if keys.owner(keys.entity("device", b"sd%d" % index), 2) == 0)
    cluster.send(submit(SECOND_PERSON, NOW - 2, device=device), submit(FIRST, NOW, "a2", device=device))
    cluster.step(0)
    scores = cluster.run().outputs["credit-scores"]
    assert [(each["features"]["people_on_device"], each["decision"]) for each in scores] == [
        (0, "approve"),
        (0, "refer"),
    ]


@pytest.mark.parametrize("device", ["", " ", "unknown", "0", 0, "00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_is_nobodys_device(cluster, device):
    cluster.send(*[submit(f"u{index}", NOW - 9 + index, device=device) for index in range(3)])
    scores = cluster.run().outputs["credit-scores"]
    assert [(each["features"]["people_on_device"], each["decision"]) for each in scores] == [(None, "approve")] * 3


def test_a_device_is_the_same_in_any_spelling(cluster):
    spellings = [{"device": 4711}, {"Device": "4711"}, {"device ": " 4711.0"}]
    cluster.send(*[submit(f"u{index}", NOW - 9 + index, **each) for index, each in enumerate(spellings)])
    cluster.restart()
    assert [each["features"]["people_on_device"] for each in cluster.run().outputs["credit-scores"]] == [0, 1, 2]


def test_a_missing_code_reaches_no_window():
    bundle = dataclasses.replace(dictated_bundle(), missing={"activity": {"amount": [-9999]}})
    cluster = Cluster(bundle, {"fields": {"device": {"missing": ["kiosk"]}}})
    cluster.send(
        click("u", NOW - 3, amount=5), click("u", NOW - 2, Amount="-9999"), submit("v", NOW - 1, device="kiosk")
    )
    cluster.send(submit("u", NOW, device="KIOSK"))
    features = cluster.run().outputs["credit-scores"][-1]["features"]
    assert (features["spend_7d"], features["people_on_device"]) == (5, None)


@pytest.mark.parametrize("time", [NOW - HOUR, NOW // 1000, NOW + HOUR], ids=["slow", "seconds", "ahead"])
def test_an_erasure_takes_effect_whatever_its_time_or_id(cluster, time):
    cluster.send(consent("person-to-erase", NOW - 9) | {"event_id": "1"}, submit("person-to-erase", NOW, device="d"))
    cluster.run().send(erase("person-to-erase", time) | {"event_id": "1"})
    assert traces(cluster.wait(SECOND), "person-to-erase") == []


def test_an_erasure_that_arrives_late_lets_no_score_repeat(cluster):
    cluster.send(application := submit(FIRST, NOW))
    cluster.run().send(erase(FIRST, NOW - 3 * DAY))
    cluster.run().send(application)
    assert len(cluster.run().outputs["credit-scores"]) == 1


def test_erasure_leaves_no_trace_and_a_replay_does_not_bring_one_back(cluster):
    person = "person-to-erase"
    history = [click(person, NOW - HOUR + index, f"journey{index % 3}", device="shared") for index in range(500)]
    history += [consent(person, NOW - HOUR), submit(person, NOW - MINUTE, device="shared")]
    cluster.send(*history, submit(FIRST, NOW - MINUTE, device="shared"))

    assert traces(cluster.run(), person)
    cluster.send(erase(person, NOW))
    assert not traces(cluster.wait(SECOND), person)
    cluster.outputs.clear()
    cluster.send(*history, submit(SECOND_PERSON, cluster.now, device="shared"))
    (score,) = cluster.wait(SECOND).outputs.pop("credit-scores")
    assert (score["features"]["people_on_device"], score["features"]["device_clicks"]) == (1, 0)
    assert (traces(cluster, person), dict(cluster.outputs), cluster.counted("erased")) == ([], {}, len(history))


def test_a_slow_producers_clock_does_not_make_an_application_wait_without_end(cluster):
    cluster.send(click(FIRST, NOW))
    cluster.wait(30 * SECOND).now += 5 * SECOND
    cluster.write("applications", 0, submit(FIRST, NOW, device="d"), FIRST.encode(), timestamp=NOW)
    cluster.step(0)
    cluster.now += 15 * SECOND + 1
    cluster.step(0)
    assert [score["decision"] for score in cluster.outputs["credit-scores"]] == ["refer"]


@pytest.mark.parametrize("clicker", [FIRST, SECOND_PERSON])
def test_an_application_from_a_slow_clock_waits_for_hidden_events_that_arrived_before_it(cluster, clicker):
    place = "activity", partition_of(clicker.encode(), 2)
    cluster.send(click(clicker, NOW))
    cluster.wait(SECOND).hidden_from[place] = len(cluster.logs[place])
    cluster.send(click(clicker, NOW - HOUR + 1, device="d"))
    cluster.wait(3 * SECOND).send(submit(FIRST, NOW - HOUR + 2, device="d"))
    assert not cluster.wait(SECOND).outputs["credit-scores"]
    cluster.hidden_from.clear()
    (score,) = cluster.wait(SECOND).outputs["credit-scores"]
    assert score["features"]["device_clicks"] == 1
    assert score["incomplete_features"] == []


def test_an_application_from_a_slow_clock_counts_its_own_events_at_the_end_of_a_backlog():
    cluster = Cluster(dictated_bundle({"clicks": {"aggregate": "count", "window": "1h"}}), CUTOFFS).warmed()
    cluster.send(*(click("other", NOW + number) for number in range(10)), on_time=True)
    cluster.now += MINUTE
    cluster.send(click("u", NOW - HOUR), submit("u", NOW - HOUR + 1))
    while cluster.unread():
        cluster.step(most=lambda _: 3)
    (score,) = cluster.wait(1).outputs["credit-scores"]
    assert score["features"]["clicks"] == 1


@pytest.mark.parametrize("owners", [[[0], [1]], [[0, 1]]])
def test_a_flood_of_clicks_delays_only_applications_from_a_device_that_its_partition_still_owes(owners):
    bundle = dictated_bundle({name: feature for name, feature in FEATURES.items() if name != "device_clicks"})
    cluster = Cluster(bundle, CUTOFFS, partitions=2, owners=owners).warmed()
    cluster.send(*(click(SECOND_PERSON, NOW - 500 + index) for index in range(400)))
    cluster.send(submit(SECOND_PERSON, NOW - 50, "behind-the-flood", device="shared"))
    cluster.send(submit(FIRST, NOW - 2, "apart", device="own"), submit(FIRST, NOW - 1, "alike", device="shared"))
    for _ in range(5):
        for index in reversed(range(len(owners))):
            cluster.step(index, lambda place: 10)
    assert [(score["application_id"], score["incomplete_features"]) for score in cluster.outputs["credit-scores"]] == [
        ("apart", [])
    ]
    found = {score["application_id"]: score["features"] for score in cluster.run().outputs["credit-scores"]}
    assert {name: values["people_on_device"] for name, values in found.items()} == {
        "apart": 0,
        "behind-the-flood": 0,
        "alike": 1,
    }


def test_a_flood_delays_every_application_if_devices_count_clicks(cluster):
    cluster.send(*(click(SECOND_PERSON, NOW - 500 + index) for index in range(400)))
    cluster.send(click(SECOND_PERSON, NOW - 50, device="d"), submit(FIRST, NOW, device="d"))
    for index in (1, 0) * 5:
        cluster.step(index, lambda place: 10)
    assert not cluster.outputs["credit-scores"]
    assert [score["features"]["device_clicks"] for score in cluster.run().outputs["credit-scores"]] == [1]
