import json
import socket

import pytest
from kafka import TopicPartition
from kafka.admin import ConfigResource, ConfigResourceType

from lendstream.config.kafka import KafkaSettings
from lendstream.events.partitioning import partition_of
from lendstream.simulator.broker import free_port
from lendstream.streams.connecting import open_admin
from lendstream.streams.topics import ALIGNED_TOPICS, ALL_TOPICS, ensure_topics
from lendstream.times import now_ms
from tests.support.workers import wait_until, write_feature_bundle

pytestmark = pytest.mark.kafka


def assert_refuses(worker, *phrases):
    assert worker.wait() == 1
    assert "Traceback" not in worker.log
    for phrase in phrases:
        assert phrase in worker.log.splitlines()[-1]


def recreate(settings, names):
    full_names = {settings.topic(name) for name in names}
    with open_admin(settings) as admin:
        admin.delete_topics(list(full_names))
        wait_until(lambda: full_names.isdisjoint(admin.list_topics()), "the topics to go")
    ensure_topics(settings, partitions=2)


@pytest.fixture
def used_folder(lender, start):
    """The default state folder, after a worker has counted one login of Ann's in it."""
    lender.log_in("ann")
    worker = start()
    assert lender.logins(worker) == []
    assert worker.stop() == 0
    return worker.data_dir


def test_mistakes_give_one_line(start, kafka_settings, tmp_path):
    nowhere = KafkaSettings(broker=f"127.0.0.1:{free_port()}")
    no_broker = start(settings=nowhere)
    assert_refuses(start(bundle=tmp_path / "none"), "is not a bundle")
    assert_refuses(start(settings=kafka_settings.model_copy(update={"prefix": "unmade"})), "lendstream topics")
    assert_refuses(start("--dead-letter", "activity:1"), "expected TOPIC:PARTITION:OFFSET")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refuses(start("--port", taken.getsockname()[1]), "cannot listen")
    assert_refuses(no_broker, "cannot connect to Kafka")


def test_two_workers_cannot_share_a_folder(start):
    first = start().wait_until_ready()
    assert_refuses(start(), "another worker is using")
    assert first.is_running


def test_a_folder_from_elsewhere_is_refused(used_folder, start):
    identity_file = used_folder / "worker.json"
    identity = json.loads(identity_file.read_text())
    for change, phrase in [
        ({"cluster_id": "elsewhere"}, "from Kafka cluster elsewhere"),
        ({"prefix": "staging"}, "for --prefix staging"),
        ({"format": 3}, "Upgrade Lendstream"),
        ({"prefix": None}, "damaged"),
    ]:
        identity_file.write_text(json.dumps(identity | change))
        assert_refuses(start(), phrase)
    (used_folder / "worker.lock").unlink()
    assert_refuses(start(), "holds other files")


def test_topics_created_again_are_refused(used_folder, start, kafka_settings):
    recreate(kafka_settings, ["outcomes"])
    assert_refuses(start(name="empty-disk"), "outcomes was deleted and created again")
    recreate(kafka_settings, ALL_TOPICS)
    assert_refuses(start(), "deleted and created again", "empty --data-dir")


@pytest.mark.parametrize("topic", ["activity", "outcomes"])
def test_input_lost_to_retention_is_refused_until_the_operator_skips_it(used_folder, lender, start, topic):
    partition = partition_of(b"ann", 2)
    lender.send_raw(topic, partition, b"lost", b"lost")
    with open_admin(lender.settings) as admin:
        admin.delete_records({TopicPartition(lender.settings.topic(topic), partition): -1})
    lender.log_in("ann")
    lender.apply("ann")
    assert_refuses(start(), f"{topic} partition {partition}", "--skip-lost-input")
    worker = start("--skip-lost-input")
    assert lender.logins(worker) == [("ann", 2)]
    assert worker.stop() == 0
    start().wait_until_ready()


def test_a_bundle_that_needs_more_than_the_state_holds_must_be_accepted(used_folder, lender, start, tmp_path):
    spend = {"spend": {"aggregate": "sum", "field": "amount", "window": "7d"}}
    bundle = write_feature_bundle(tmp_path / "spend", spend)
    assert_refuses(start(bundle=bundle), "--accept-incomplete")
    lender.apply("ann")
    (score,) = lender.outputs("credit-scores", start("--accept-incomplete", bundle=bundle))
    assert score["incomplete_features"] == ["spend"]


def test_a_folder_that_may_have_missed_deletions_is_restored_afresh(used_folder, lender, start):
    stopped_ms = now_ms()
    changelog = ConfigResource(
        ConfigResourceType.TOPIC, lender.settings.changelog_topic, {"delete.retention.ms": "4000"}
    )
    with open_admin(lender.settings) as admin:
        admin.alter_configs([changelog])
    lender.apply("ann")
    wait_until(lambda: now_ms() > stopped_ms + 2000, "half of the retention")
    worker = start()
    assert lender.logins(worker) == [("ann", 1)]
    assert "restoring it afresh" in worker.log
    assert worker.metric("lendstream_restored_records_total") > 0


def test_added_partitions_are_refused(used_folder, start, kafka_settings):
    def resize(names):
        with open_admin(kafka_settings) as admin:
            admin.create_partitions({kafka_settings.topic(name): 3 for name in names})

    resize(ALIGNED_TOPICS[:1])
    assert_refuses(start(), "equal partition counts")
    resize(ALIGNED_TOPICS[1:])
    assert_refuses(start(name="empty-disk"), "have 3 partitions", "built on 2")


def test_a_damaged_database_is_named(used_folder, start):
    (used_folder / "tables" / "state-1.db" / "CURRENT").write_text("nonsense")
    assert_refuses(start(), "state-1.db", "delete it")
