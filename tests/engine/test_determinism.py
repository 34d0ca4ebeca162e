import random
import zlib
from collections import defaultdict

import pytest

from lendstream.engine.time import merge, timers
from lendstream.events import OUTPUT_SCHEMAS
from lendstream.events.encoding import output_id
from lendstream.events.partitioning import partition_of
from tests.engine.cases import DAY, FEATURES, PAST, click, dictated_bundle, random_events
from tests.support.engines import NOW, Cluster, topic_of
from tests.support.oracle import assert_same_features, oracle_features


def replayed(events, **options):
    cluster = Cluster(dictated_bundle(), **options)
    cluster.replay(events, per_mark=cluster.random.choice([1, 7, 1000]))
    return cluster


@pytest.fixture
def tiny_buffers(monkeypatch):
    monkeypatch.setattr(timers, "LOADED_AT_ONCE", 2)
    monkeypatch.setattr(merge, "MAX_HELD", 3)
    monkeypatch.setattr(merge, "LOOKAHEAD", 3)


@pytest.mark.parametrize("seed", range(40))
def test_any_batch_split_partition_count_and_restarts_give_the_same_outputs(seed, tiny_buffers):
    events = random_events(random.Random(seed))
    expected = replayed(events).run().by_id()
    assert len({topic for topic, _ in expected}) == 3
    assert replayed(events, partitions=1 + seed % 5, seed=seed).run_chaotically().by_id() == expected


@pytest.mark.parametrize("seed", range(10))
def test_so_do_rules_with_expressions(seed, tiny_buffers):
    rules = {
        "soon": {
            "trigger": "stalled",
            "silence": "5m",
            "when": "p_dropoff > 0.2 AND device = 'd1'",
            "fields": ["device"],
        },
        "later": {"trigger": "stalled", "silence": "3h", "threshold": 0.3, "variants": ["a", "b"]},
        "help": {"trigger": "dropoff_risk", "channel": "in_app", "when": "device IS NOT NULL", "fields": ["device"]},
        "draw": {"trigger": "undrawn", "when": "clicks_1h < 2", "fields": ["limit"]},
        "staff": {"trigger": "review", "referrals": True},
    }
    bands = [
        {"when": "p_default < 0.1", "decision": "approve", "terms": {"limit": "COALESCE(spend_7d, 50) / 7"}},
        {"when": "p_default < 0.25", "decision": "refer"},
        {"decision": "decline"},
    ]
    policy = {"rules": rules, "bands": bands, "explore": {"share": 0.5, "below": 0.3}}
    config, events = {"fields": {"device": {"kind": "text"}}, "policy": policy}, random_events(random.Random(seed))
    expected = replayed(events, config=config).run().by_id()
    assert len({output["rule"] for (topic, _), output in expected.items() if topic == "interventions"}) >= 3
    assert replayed(events, config=config, partitions=1 + seed % 3, seed=seed).run_chaotically().by_id() == expected


PLACEMENTS = {
    "right": lambda cluster, key: (partition_of(key, 3), key),
    "librdkafka": lambda cluster, key: (zlib.crc32(key) % 3, key),
    "keyless": lambda cluster, key: (cluster.random.randrange(3), None),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("seed", range(12))
def test_a_backlog_without_marks_is_scored_as_its_replay_is(seed, placement, tiny_buffers):
    events = sorted(random_events(random.Random(seed)), key=lambda event: event["time"])
    cluster = Cluster(dictated_bundle(), partitions=3, seed=seed)
    if placement != "right":
        # Partitions wait for each other only once a first misplaced message has been seen.
        for partition in range(3):
            cluster.write("activity", partition, click("first", PAST - DAY))
        cluster.run()
    if placement == "keyless":
        # These have no order that anyone could keep, so only what does not depend on one is exact.
        versions = {event["application_id"]: event for event in events if topic_of(event) == "applications"}
        events = [*(event for event in events if topic_of(event) in ("activity", "outcomes")), *versions.values()]
        events.sort(key=lambda event: event["time"])
    # A live erasure takes effect again if it is sent again.
    erasures = {event["event_id"] for event in events if "erase" in event}
    events = [event for at, event in enumerate(events) if event["event_id"] not in erasures or event not in events[:at]]
    for event in events:
        partition, key = PLACEMENTS[placement](cluster, event["applicant_id"].encode())
        stamp = event["time"] if "erase" in event else NOW + 1
        cluster.write(topic_of(event), partition, event, key, timestamp=stamp)
    cluster.now += 60_000

    def scores(outputs):
        topics = ("credit-scores",) if placement == "keyless" else ("credit-scores", "dropoff-scores")
        return {
            key: (each.get("revision"), each.get("features"), each.get("p_dropoff"))
            for key, each in outputs.items()
            if key[0] in topics
        }

    assert scores(cluster.run_chaotically().by_id()) == scores(replayed(events).run().by_id())
    assert bool(cluster.counted("rerouted")) == (placement != "right")


@pytest.mark.parametrize("seed", range(10))
def test_features_equal_the_oracle_across_partitions(seed):
    events = [event for event in random_events(random.Random(seed)) if "erase" not in event]
    by_topic = defaultdict(list)
    for event in {event["event_id"]: event for event in events}.values():
        by_topic[topic_of(event)].append(event)
    scores = replayed(events, partitions=4, seed=seed).run_chaotically().outputs["credit-scores"]
    scores = {score["id"]: score for score in scores}
    assert len(scores) == len(by_topic["applications"])
    for application in by_topic["applications"]:
        score = scores[output_id("credit-scores", application["applicant_id"], application["event_id"])]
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
    cluster.step(most=lambda place: 20)
    assert cluster.personal_keys()
    assert cluster.run_chaotically().wait(1000).personal_keys() == []
