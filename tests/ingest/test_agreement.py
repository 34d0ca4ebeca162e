"""An import of the topics' dump, and ingest of the topics, give the same events, features and scores."""

import json
import random
import tomllib
from collections import Counter, defaultdict

import pytest

from lendstream.config.labels import LabelSettings
from lendstream.events.topics import ACTIVITY, APPLICATIONS, CREDIT_SCORES, DEAD_LETTERS, DROPOFF_SCORES, OUTCOMES
from lendstream.features.offline.feature_table import feature_table
from lendstream.history.journeys import journey_steps
from lendstream.history.mapping.pipeline import import_history
from lendstream.history.mapping.schema import Mapping
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.streams.dead_letters import resubmit
from lendstream.streams.lag import measure_lag
from tests.engine.cases import FEATURES, dictated_bundle
from tests.ingest.rig import MAPPING, START, WIDTHS, Ingest, create_topics, random_traffic
from tests.support.engines import Cluster
from tests.support.kafka import as_bytes, eventually, open_producer, records_of

TOPICS = (ACTIVITY, APPLICATIONS, OUTCOMES)
BUNDLE_FEATURES = FEATURES | {
    "journeys": {"aggregate": "distinct", "field": "application_id", "window": "7d"},
    "since_first_click": {"aggregate": "since_first", "window": "7d"},
    "rejections": {"aggregate": "count", "on": "outcomes", "where": {"outcome": "rejected"}, "window": "7d"},
}


def import_dump(traffic, folder):
    for name in WIDTHS:
        lines = (json.dumps(message) + "\n" for topic, _, message in traffic if topic == name)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    import_history(Mapping.model_validate(tomllib.loads(MAPPING)), folder, folder / "history")
    return History.open(folder / "history")


def events_of(history):
    events = []
    for row in (row for topic in TOPICS for row in history.scan(topic).collect().to_dicts()):
        row = {name: value for name, value in row.items() if value is not None and name != "revision"}
        attributes = {name.partition(":")[2]: row.pop(name) for name in list(row) if ":" in name}
        events.append(row | ({"attributes": attributes} if attributes else {}))
    return events


def counted(events):
    return Counter(json.dumps(event, sort_keys=True) for event in events)


def scored_live(bundle, events):
    """The events reach the workers in order of time, but a moved action only with its applicant's next own event."""
    cluster, moved = Cluster(bundle), defaultdict(list)
    cluster.now = START
    cluster.warmed()
    for event in sorted(events, key=lambda event: (event["time"], "action" not in event)):
        cluster.now, who = event["time"], event["applicant_id"]
        if event["event_id"].startswith("moved:"):
            moved[who].append(event)
            continue
        cluster.send(*moved.pop(who, ()), event)
        if "action" not in event:
            cluster.run()
    return cluster.run()


def by_version(rows, *fields):
    return {(row["application_id"], row["revision"]): [row[field] for field in fields] for row in rows}


@pytest.mark.parametrize("seed", range(2))
def test_they_agree_on_random_traffic_with_deaths(seed, tmp_path):
    traffic, chance = list(random_traffic(seed, 400)), random.Random(seed)
    ingest = Ingest(MAPPING.replace("PREFIX", ""), partitions=3, widths=WIDTHS)
    for topic, key, message in traffic:
        ingest.send(topic, message, key=key.encode())
        if chance.random() < 0.05:
            ingest.run_chaotically(chance, 4)
    ingest.run()
    history = import_dump(traffic, tmp_path)
    assert ingest.errors == []
    assert counted(ingest.events) == counted(events_of(history))

    bundle = dictated_bundle(BUNDLE_FEATURES)
    live = scored_live(bundle, ingest.events).outputs
    assert live[DEAD_LETTERS] == []
    served = ({**score, **score["features"]} for score in live[CREDIT_SCORES])
    trained = by_version(feature_table(history, bundle.features).to_dicts(), *BUNDLE_FEATURES)
    assert by_version(served, *BUNDLE_FEATURES) == {version: pytest.approx(row) for version, row in trained.items()}

    # Each step that training sees was scored as that step, even if the visitor logged in on the way.
    steps = journey_steps(history, LabelSettings()).select("application_id", "step").collect().rows()
    scored = {(score["application_id"], score["step"]) for score in live[DROPOFF_SCORES]}
    assert set(steps) <= scored
    assert any(event["event_id"].startswith("moved:") for event in ingest.events)


@pytest.mark.kafka
def test_they_agree_on_kafka_with_kills(kafka_settings, start_ingest, bundle, tmp_path):
    settings, traffic, prefix = kafka_settings, list(random_traffic(7, 900)), kafka_settings.topic("")
    history = import_dump(traffic, tmp_path)
    expected = events_of(history)
    create_topics(settings, WIDTHS)

    def start(name):
        return start_ingest(settings, MAPPING.replace("PREFIX", prefix), "--session-timeout", 3, name=name)

    def published():
        return [json.loads(record.value) for record in records_of(settings, *TOPICS)]

    def send(part):
        count = len(records_of(settings, ACTIVITY))
        for topic, key, message in part:
            producer.send(prefix + topic, as_bytes(message), key.encode()).get(30)
        eventually(lambda: len(records_of(settings, ACTIVITY)) > count)

    with open_producer(settings) as producer:
        first, second = start("a"), start("b")
        send(traffic[:300])
        first.kill()
        send(traffic[300:600])
        third = start("c").wait_until_ready()
        second.kill()
        send(traffic[600:])
        third.wait_for(lambda: len(published()) >= len(expected), "every event")
        assert counted(published()) == counted(expected)

        unfit = {"cookie": "late", "at": "soon", "name": "Form"}
        producer.send(prefix + "clicks", as_bytes(unfit), partition=4).get(30)
    (letter,) = (json.loads(record.value) for record in eventually(lambda: records_of(settings, DEAD_LETTERS)))
    assert (letter["topic"], letter["partition"]) == (prefix + "clicks", 4)
    assert resubmit(settings, [letter["id"]], as_bytes(unfit | {"at": expected[0]["time"]})).sent == [letter["id"]]
    eventually(lambda: any(event["applicant_id"] == "visitor:late" for event in published()))
    assert third.metric("lendstream_ingest_messages_total", topic=prefix + "clicks") > 0
    eventually(lambda: [lag.messages for lag in measure_lag(settings) if lag.topic == prefix + "clicks"] == [0] * 5)

    model = Bundle.load(bundle)
    live = scored_live(model, published()).outputs[CREDIT_SCORES]
    replay = Cluster(model)
    replay.replay(expected)
    replayed = by_version(replay.run().outputs[CREDIT_SCORES], "features", "p_default")
    assert by_version(live, "features", "p_default") == replayed
    assert len(replayed) > 50

    assert third.stop() == 0
    with open_producer(settings) as producer:
        producer.send(prefix + "clicks", b"{}", partition=4).get(30)
    assert [lag.messages for lag in measure_lag(settings) if lag.topic == prefix + "clicks"] == [0, 0, 0, 0, 1]
