import random
from collections import defaultdict

import pytest

from lendstream.engine import agenda, merge
from lendstream.events import OUTPUT_SCHEMAS
from tests.engine.cases import DAY, FEATURES, PAST, click, dictated_bundle, random_events
from tests.support.engines import Cluster, topic_of
from tests.support.oracle import assert_same_features, oracle_features


def replayed(events, **options):
    cluster = Cluster(dictated_bundle(), **options)
    cluster.replay(events, per_mark=cluster.random.choice([1, 7, 1000]))
    return cluster


@pytest.fixture
def tiny_buffers(monkeypatch):
    monkeypatch.setattr(agenda, "WINDOW", 2)
    monkeypatch.setattr(merge, "MAX_HELD", 3)
    monkeypatch.setattr(merge, "LOOKAHEAD", 3)


@pytest.mark.parametrize("seed", range(40))
def test_any_batch_split_partition_count_and_restarts_give_the_same_outputs(seed, tiny_buffers):
    events = random_events(random.Random(seed))
    expected = replayed(events).run().by_id()
    assert len({topic for topic, _ in expected}) == 3
    assert replayed(events, partitions=1 + seed % 5, seed=seed).run_chaotically().by_id() == expected


@pytest.mark.parametrize("misplaced", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_a_backlog_without_marks_is_scored_as_its_replay_is(seed, misplaced, tiny_buffers):
    events = sorted(random_events(random.Random(seed)), key=lambda event: event["time"])
    cluster = Cluster(dictated_bundle(), partitions=3, seed=seed)
    if misplaced:
        # Partitions wait for each other only once a first misplaced message has been seen.
        for partition in range(3):
            cluster.write("activity", partition, click("first", PAST - DAY))
        cluster.run()
    for event in events:
        if misplaced:
            cluster.write(topic_of(event), cluster.random.randrange(3), event, key=None)
        else:
            cluster.send(event)
    cluster.now += 60_000

    def scores(outputs):
        return {
            key: (each.get("features"), each.get("p_dropoff")) for key, each in outputs.items() if "rule" not in each
        }

    assert scores(cluster.run_chaotically().by_id()) == scores(replayed(events).run().by_id())
    assert bool(cluster.counted("rerouted")) == misplaced


@pytest.mark.parametrize("seed", range(10))
def test_features_equal_the_oracle_across_partitions(seed):
    events = [event for event in random_events(random.Random(seed)) if "erase" not in event]
    by_topic = defaultdict(list)
    for event in {event["event_id"]: event for event in events}.values():
        by_topic[topic_of(event)].append(event)
    scores = replayed(events, partitions=4, seed=seed).run_chaotically().outputs["credit-scores"]
    applications = sorted(
        by_topic["applications"], key=lambda event: (event["applicant_id"], event["time"], event["application_id"])
    )
    scores.sort(key=lambda score: (score["applicant_id"], score["time"], score["application_id"]))
    for application, score in zip(applications, scores, strict=True):
        assert_same_features(score["features"], oracle_features(FEATURES, by_topic, application))


def test_outputs_follow_their_schemas():
    cluster = replayed(random_events(random.Random(1)))
    cluster.write("activity", 0, b"\xff")
    assert len(cluster.run().outputs) == 4
    for topic, outputs in cluster.outputs.items():
        for output in outputs:
            assert set(output) <= set(type(OUTPUT_SCHEMAS[topic].model_validate(output)).model_fields)


@pytest.mark.parametrize("seed", range(5))
def test_state_returns_to_empty(seed, tiny_buffers):
    events = [event for event in random_events(random.Random(seed), count=80) if "erase" not in event]
    shifted = [event | {"time": event["time"] - 1000 * DAY} for event in events]
    cluster = Cluster(dictated_bundle(), partitions=3, seed=seed)
    cluster.replay(shifted, until=max(event["time"] for event in shifted) + 740 * DAY)
    cluster.step(most=lambda lane: 20)
    assert cluster.personal_keys()
    assert cluster.run_chaotically().wait(1000).personal_keys() == []
