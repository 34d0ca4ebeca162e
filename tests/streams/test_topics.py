from dataclasses import replace

import pytest
from kafka import KafkaAdminClient

from lendstream.cli import main
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.simulator.broker import free_port
from lendstream.streams import topics
from lendstream.streams.connecting import open_admin
from lendstream.streams.topics import ALL_TOPICS, check_topics, ensure_topics
from tests.support.kafka import kafka_arguments, produce, records_of

pytestmark = pytest.mark.kafka


def create(settings, name, partitions=1, **configs):
    wanted = {"num_partitions": partitions, "configs": {key.replace("_", "."): value for key, value in configs.items()}}
    with open_admin(settings) as admin:
        admin.create_topics({settings.topic(name): wanted}, wait_for_metadata=True)


def test_the_command_creates_every_topic_and_is_safe_to_repeat(bare_settings, capsys):
    main(["topics", "--partitions", "3", *kafka_arguments(bare_settings)])
    first = check_topics(bare_settings)
    main(["topics", *kafka_arguments(bare_settings)])

    assert check_topics(bare_settings) == first
    assert {name: topic.partition_count for name, topic in first.topics.items()} == dict.fromkeys(ALL_TOPICS, 3)
    assert first.topics["changelog"].config["cleanup.policy"] == "compact"
    assert capsys.readouterr().out.count(bare_settings.topic("credit-scores")) == 2


def test_missing_topics_take_the_shape_of_the_lenders_own(bare_settings):
    create(bare_settings, "activity", partitions=3)
    assert ensure_topics(bare_settings).partition_count == 3


def test_an_oversized_event_fits_an_input_topic(kafka_settings):
    produce(kafka_settings, "activity", b"x" * 3_000_000)
    assert [len(record.value) for record in records_of(kafka_settings, "activity")] == [3_000_000]


def test_unequal_partition_counts_are_refused_before_anything_is_created(bare_settings):
    create(bare_settings, "activity", partitions=2)
    create(bare_settings, "outcomes", partitions=1)
    with pytest.raises(UserError, match=r"outcomes has 1 partitions; expected 2"):
        ensure_topics(bare_settings)
    with pytest.raises(UserError, match=r"has no topic \S+applications.*lendstream topics"):
        check_topics(bare_settings)


@pytest.mark.parametrize(
    ("name", "configs", "complaint"),
    [
        ("changelog", {"cleanup_policy": "compact,delete"}, "cleanup.policy=compact,delete; expected compact, or"),
        ("activity", {"cleanup_policy": "compact"}, "cleanup.policy=compact; expected delete"),
        ("exchange", {"max_message_bytes": "1000000"}, "max.message.bytes=1000000; expected at least"),
        ("outcomes", {"unclean_leader_election_enable": "true"}, "unclean.leader.election.enable=true; expected false"),
        ("control", {}, "control has retention.ms=604800000; expected -1"),
        ("bundles", {"retention_ms": "-1", "retention_bytes": "1000000"}, "retention.bytes=1000000; expected -1"),
    ],
)
def test_unsafe_settings_are_named(bare_settings, name, configs, complaint):
    create(bare_settings, name, **configs)
    with pytest.raises(UserError, match=complaint):
        ensure_topics(bare_settings)


def test_more_replicas_than_brokers_are_refused(bare_settings):
    with pytest.raises(UserError, match=r"refused to create .*1 broker"):
        ensure_topics(bare_settings, replicas=3)


def test_a_changelog_with_fewer_replicas_than_the_inputs_is_refused(kafka_settings):
    found = check_topics(kafka_settings).topics
    replicated = {name: replace(topic, replicas=1 if name == "changelog" else 3) for name, topic in found.items()}
    with pytest.raises(UserError, match="changelog has 1 replicas; expected 3"):
        topics._check_replicas(kafka_settings, replicated)


def test_three_replicas_need_two_in_sync():
    topic = topics.Topic("id", 1, 3, {"min.insync.replicas": "1"})
    with pytest.raises(UserError, match=r"min.insync.replicas=1; expected at least 2"):
        topics.check_settings(KafkaSettings(), "activity", topic)
    topics.check_settings(KafkaSettings(), "activity", replace(topic, replicas=2))


def test_a_setting_that_a_provider_fixes_is_left_to_it(bare_settings, monkeypatch):
    create_topics, fixed = KafkaAdminClient.create_topics, {"segment.bytes", "unclean.leader.election.enable"}

    def as_a_provider(admin, wanted, **options):
        """The broker itself refuses a value that it cannot read."""
        spoilt = {
            name: topic | {"configs": {key: "?" if key in fixed else value for key, value in topic["configs"].items()}}
            for name, topic in wanted.items()
        }
        return create_topics(admin, spoilt, **options)

    monkeypatch.setattr(KafkaAdminClient, "create_topics", as_a_provider)
    config = ensure_topics(bare_settings, partitions=1).topics["changelog"].config
    assert config["cleanup.policy"] == "compact"
    assert config["max.message.bytes"] == "8388608"
    assert config["segment.bytes"] == str(2**30)


def test_a_missing_broker_gives_one_line():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(SystemExit) as stopped:
        main(["topics", "--broker", address])
    assert f"cannot connect to Kafka at {address}" in stopped.value.code
    assert "\n" not in stopped.value.code
