import json
import tomllib

import pytest
from rocksdict import Options, Rdict

from lendstream.engine.inspection import entity_rows, own_records
from lendstream.engine.migration import RELEASED_ROSTER_KEY, released_deployment
from lendstream.engine.state import keys
from lendstream.events.partitioning import partition_of
from lendstream.models.bundle import Bundle
from lendstream.store import MemoryStore
from lendstream.streams.topics import check_topics
from lendstream.times import now_ms
from tests.released.stored import CONFIG_FILE, ORIGIN_KEY, OUTPUTS, SOURCES, Snapshot, assert_same_outputs, expected
from tests.support.engines import Cluster, topic_of
from tests.support.kafka import produce
from tests.support.workers import committed, wait_until_processed

PARTITIONS = (0, 1)
ONE_OR_TWO_ENGINES = pytest.mark.parametrize("owners", [[[0, 1]], [[0], [1]]], ids=["one engine", "two engines"])
CURRENT_KEY = b"__faust\0current_ms__"


def restored(released, snapshot, owners):
    """Engines on the snapshot's state and source topics, at its wall clock."""
    bundles = {bundle.version: bundle for bundle in map(Bundle.load, (released / "bundles").iterdir())}
    serving = bundles[expected(released, "bundles")["versions"]["serving"]]
    config = tomllib.loads(CONFIG_FILE.read_text())
    cluster = Cluster(serving, config, len(PARTITIONS), bundles=bundles.values())
    cluster.now = snapshot.now
    cluster.logs.clear()
    cluster.logs.update({(topic, number): log for (topic, number), log in snapshot.logs.items() if topic in SOURCES})
    for partition, store in cluster.stores.items():
        store.clear()
        store.update(snapshot.state(partition))
    state, commands = cluster.stores[0], [record.value for record in cluster.logs["control", 0]]
    cluster.deploy(released_deployment(state[RELEASED_ROSTER_KEY], cluster.config, commands))
    cluster.restart(owners)
    return cluster


def go_on(cluster, answers, restarting=False):
    """Sends the later events, each at its own time, and waits for the timers. Returns the outputs."""
    cluster.wait(600).wait(600)
    for event in sorted(answers["events"], key=lambda event: event["time"]):
        if restarting:
            cluster.restart(cluster.owners)
        cluster.now = max(cluster.now, event["time"])
        cluster.send(event)
        cluster.wait(600)
    return cluster.wait(answers["until_ms"] - cluster.now).wait(1200).wait(1200).outputs


@ONE_OR_TWO_ENGINES
@pytest.mark.parametrize("name", ["stopped", "interrupted"])
def test_engines_go_on_from_the_changelog(released, name, owners):
    answers = expected(released, name)
    assert_same_outputs(go_on(restored(released, Snapshot(released, name), owners), answers), answers["outputs"])


def test_the_state_survives_further_restarts(released):
    answers, cluster = (
        expected(released, "interrupted"),
        restored(released, Snapshot(released, "interrupted"), [[0, 1]]),
    )
    assert_same_outputs(go_on(cluster, answers, restarting=True), answers["outputs"])


def test_a_pause_still_holds(released):
    snapshot, answers = Snapshot(released, "interrupted"), expected(released, "interrupted-paused")
    for partition in PARTITIONS:
        unread = snapshot.logs["control", partition].pop()
        assert json.loads(unread.value) == {"command": "pause", "paused": False}
    assert_same_outputs(go_on(restored(released, snapshot, [[0, 1]]), answers), answers["outputs"])


@ONE_OR_TWO_ENGINES
@pytest.mark.parametrize("name", ["stopped", "interrupted"])
def test_spellings_of_an_entity_are_merged_and_placeholders_dropped(released, name, owners):
    cluster = restored(released, Snapshot(released, name), owners)

    def people_on(entity):
        rows = (
            entity_rows(store, keys.entity("device_id", entity), person)
            for store in cluster.stores.values()
            for person in ("twin0", "twin1", "nameless0")
        )
        return sorted({row["fields"]["applicant_id"] for found in rows for row in found})

    assert (people_on(b"sdev-twin"), people_on(b"sunknown")) == (["twin1"], ["nameless0"])
    cluster.wait(600).wait(600)
    assert (people_on(b"sdev-twin"), people_on(b"sDEV-TWIN"), people_on(b"sunknown")) == (["twin0", "twin1"], [], [])


def test_an_export_finds_events_under_keys_that_have_not_yet_moved(released):
    stores = restored(released, Snapshot(released, "stopped"), [[0, 1]]).stores
    _, entities = own_records(MemoryStore(stores[partition_of(b"twin0", 2)]), "twin0")
    rows = [row for key in entities for row in entity_rows(stores[keys.owner(key, 2)], key, "twin0")]
    assert "device_id" in {row["by"] for row in rows}


def open_database(released, partition):
    return Rdict(str(released / "worker" / "tables" / f"state-{partition}.db"), Options(raw_mode=True))


@pytest.mark.parametrize("partition", PARTITIONS)
def test_the_state_folder_holds_what_the_changelog_does(released, partition):
    with open_database(released, partition) as database:
        state = {key: value for key, value in database.items() if not key.startswith(b"__faust")}
    assert state == Snapshot(released, "stopped").state(partition)


def publish_as_own(released, settings):
    """Fills the topics, with the changelog and the state folder naming them in place of the original ones."""
    layout = check_topics(settings)
    topic_ids = {name: layout.topic_ids[name] for name in SOURCES}
    origin = json.dumps({"partition_count": len(PARTITIONS), "topic_ids": topic_ids}).encode()
    Snapshot(released, "stopped").publish(settings, (*SOURCES, "changelog", "bundles"), origin)
    identity = released / "worker" / "worker.json"
    ids = {"cluster_id": layout.cluster_id, "prefix": settings.prefix, "changelog_id": layout.topic_ids["changelog"]}
    identity.write_text(json.dumps(json.loads(identity.read_text()) | ids))
    for partition in PARTITIONS:
        with open_database(released, partition) as database:
            database[ORIGIN_KEY] = origin
            # A worker discards a folder that has been out of use for days.
            database[CURRENT_KEY] = b"%d" % now_ms()


def before(time, outputs):
    return {topic: [output for output in found if output["time"] < time] for topic, found in outputs.items()}


@pytest.mark.kafka
@pytest.mark.parametrize("has_folder", [True, False], ids=["state folder", "changelog alone"])
def test_a_worker_goes_on(released, kafka_settings, start_worker, tmp_path, has_folder):
    answers = expected(released, "stopped")
    publish_as_own(released, kafka_settings)
    # These are on Kafka before the worker starts, or its clock would move to today, and expire the state.
    for event in sorted(answers["events"], key=lambda event: event["time"]):
        key = event["applicant_id"].encode()
        partition = partition_of(key, len(PARTITIONS))
        produce(kafka_settings, topic_of(event), event, partition=partition, key=key, timestamp_ms=event["time"])
    if has_folder:
        (tmp_path / "workers").mkdir()
        (released / "worker").rename(tmp_path / "workers" / "a")
    worker = start_worker(kafka_settings, released / "bundles" / "serving", "--config", CONFIG_FILE)
    wait_until_processed(kafka_settings, worker.wait_until_ready())
    # With the folder, only the record that stands in for each last marker is read.
    assert (worker.metric("lendstream_restored_records_total") <= len(PARTITIONS)) == has_folder
    assert worker.stop() == 0

    found = {topic: [json.loads(record.value) for record in committed(kafka_settings, topic)] for topic in OUTPUTS}
    # The last event is at 17:00, and later timers are still to fire.
    assert_same_outputs(before("2026-01-06T18", found), before("2026-01-06T18", answers["outputs"]))
