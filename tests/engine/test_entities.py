"""Features by another entity when partitions lag, misplaced messages, and erasure."""

import pytest

from lendstream.events.partitioning import partition_of
from tests.engine.cases import DAY, HOUR, MINUTE, SECOND, click, consent, dictated_bundle, erase, submit
from tests.support.engines import NOW, Cluster

FIRST, SECOND_PERSON = (
    next(f"u{index}" for index in range(99) if partition_of(f"u{index}".encode(), 2) == number) for number in (0, 1)
)
CUTOFFS = {"policy": {"cutoffs": {"approve_below": 0.1, "decline_from": 0.2}}}


@pytest.fixture
def cluster():
    return Cluster(dictated_bundle(), CUTOFFS, partitions=2, owners=[[0], [1]]).run()


def test_live_scores_see_other_workers_applicants_without_waiting(cluster):
    cluster.send(submit(SECOND_PERSON, NOW - 1, device="d"))
    cluster.run().send(submit(FIRST, NOW, "a2", device="d"))
    assert [score["features"]["people_on_device"] for score in cluster.run().outputs["credit-scores"]] == [0, 1]


def test_a_live_score_goes_out_marked_when_a_partition_is_down(cluster):
    cluster.send(click(FIRST, NOW - 40 * DAY))
    cluster.run().now += MINUTE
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

    def traces():
        return [
            key for store in cluster.stores.values() for key, value in store.items() if person.encode() in key + value
        ]

    assert cluster.run() and traces()
    cluster.send(erase(person, NOW))
    assert cluster.wait(SECOND) and not traces()
    cluster.outputs.clear()
    cluster.send(*history, submit(SECOND_PERSON, cluster.now, device="shared"))
    (score,) = cluster.wait(SECOND).outputs.pop("credit-scores")
    assert (score["features"]["people_on_device"], score["features"]["device_clicks"]) == (1, 0)
    assert (traces(), dict(cluster.outputs), cluster.counted("erased")) == ([], {}, len(history))
