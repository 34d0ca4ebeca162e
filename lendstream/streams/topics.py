"""Creates Lendstream's topics, and checks that they are safe to run on."""

from dataclasses import dataclass
from typing import Any

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.errors import NoError, TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import BUNDLES, CONTROL, EXCHANGE, INPUT_TOPICS, OUTPUT_TOPICS, SOURCE_TOPICS
from lendstream.streams.connecting import MAX_RECORD_BYTES, open_admin
from lendstream.times import DAY_MS

DEFAULT_PARTITIONS = 4
# One partition of each of these makes up one partition of the engine.
ALIGNED_TOPICS = (*SOURCE_TOPICS, CHANGELOG)
# The dispatcher's receipts.
DELIVERIES = "deliveries"
ALL_TOPICS = (*ALIGNED_TOPICS, *OUTPUT_TOPICS, DELIVERIES, BUNDLES)

_CONFIGS: dict[str, dict[str, object]] = {
    # A pause holds until it is lifted, however long that takes.
    CONTROL: {"retention.ms": -1},
    BUNDLES: {"retention.ms": -1},
    # Kafka compacts only closed segments, and erased state lingers until it does.
    CHANGELOG: {
        "cleanup.policy": "compact",
        "segment.bytes": 64 * 2**20,
        "max.compaction.lag.ms": 7 * DAY_MS,
        "delete.retention.ms": 7 * DAY_MS,
    },
}


@dataclass(frozen=True)
class Topic:
    # Changes when the topic is deleted and created again.
    id: str
    partition_count: int
    replicas: int
    config: dict[str, str]


@dataclass(frozen=True)
class TopicLayout:
    cluster_id: str
    # By name, without the prefix.
    topics: dict[str, Topic]

    @property
    def topic_ids(self) -> dict[str, str]:
        return {name: self.topics[name].id for name in ALIGNED_TOPICS}

    @property
    def partition_count(self) -> int:
        return self.topics[CHANGELOG].partition_count

    @property
    def delete_retention_ms(self) -> int:
        """How long the changelog keeps its tombstones."""
        return int(self.topics[CHANGELOG].config["delete.retention.ms"])


def ensure_topics(settings: KafkaSettings, partitions: int | None = None, replicas: int | None = None) -> TopicLayout:
    """Creates the missing topics, by default in the shape of those that exist, and checks them all."""
    with open_admin(settings) as admin:
        found = _describe(admin, settings)
        aligned = [found[name] for name in ALIGNED_TOPICS if name in found]
        partitions = partitions or (aligned[0].partition_count if aligned else DEFAULT_PARTITIONS)
        replicas = replicas or (aligned[0].replicas if aligned else min(3, len(admin.describe_cluster()["brokers"])))
        _check_partition_counts(settings, found, partitions)
        if missing := [name for name in ALL_TOPICS if name not in found]:
            _create(admin, settings, missing, partitions, replicas)
        return _checked_layout(admin, settings)


def check_topics(settings: KafkaSettings) -> TopicLayout:
    """Raises `UserError` unless every topic exists and is fit for exactly-once processing."""
    with open_admin(settings) as admin:
        return _checked_layout(admin, settings)


def missing_topic(settings: KafkaSettings, name: str) -> UserError:
    return UserError(
        f"Kafka at {settings.broker} has no topic {settings.topic(name)}. Check --prefix, or create the topics with: "
        f"lendstream topics --broker {settings.broker} --prefix {settings.prefix}"
    )


def _describe(admin: KafkaAdminClient, settings: KafkaSettings) -> dict[str, Topic]:
    names = {settings.topic(name): name for name in ALL_TOPICS}
    found: dict[str, Any] = {}
    for topic in admin.describe_topics(list(names)):
        if (error := for_code(topic["error_code"])) is NoError:
            found[topic["name"]] = topic
        elif error is not UnknownTopicOrPartitionError:
            raise error(topic["name"])
    if not found:
        return {}
    resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in found]
    configs = admin.describe_configs(resources, config_filter="all")["topic"]
    return {
        name: Topic(
            id=str(topic["topic_id"]),
            partition_count=len(topic["partitions"]),
            replicas=min(len(partition["replica_nodes"]) for partition in topic["partitions"]),
            config={key: entry["value"] for key, entry in configs[full_name].items()},
        )
        for full_name, name in names.items()
        if (topic := found.get(full_name))
    }


def _create(admin: KafkaAdminClient, settings: KafkaSettings, names: list[str], partitions: int, replicas: int) -> None:
    common = {
        "cleanup.policy": "delete",
        "max.message.bytes": MAX_RECORD_BYTES,
        "min.insync.replicas": max(1, replicas - 1),
    }
    wanted = {
        settings.topic(name): {
            "num_partitions": partitions,
            "replication_factor": replicas,
            "configs": {key: str(value) for key, value in (common | _CONFIGS.get(name, {})).items()},
        }
        for name in names
    }
    for topic in admin.create_topics(wanted, raise_errors=False)["topics"]:
        if for_code(topic["error_code"]) not in (NoError, TopicAlreadyExistsError):
            raise UserError(f"Kafka refused to create {topic['name']}: {topic['error_message']}")
    admin.wait_for_topics(list(wanted), timeout_ms=30_000)


def _checked_layout(admin: KafkaAdminClient, settings: KafkaSettings) -> TopicLayout:
    topics = _describe(admin, settings)
    if missing := [name for name in ALL_TOPICS if name not in topics]:
        raise missing_topic(settings, missing[0])
    _check_partition_counts(settings, topics, topics[INPUT_TOPICS[0]].partition_count)
    _check_cleanup(settings, topics)
    _check_internal_topics(settings, topics)
    return TopicLayout(admin.describe_cluster()["cluster_id"], topics)


def _check_partition_counts(settings: KafkaSettings, topics: dict[str, Topic], expected: int) -> None:
    for name in ALIGNED_TOPICS:
        if name in topics and topics[name].partition_count != expected:
            raise UserError(
                f"{settings.topic(name)} has {topics[name].partition_count} partitions; expected {expected}. The "
                "input, control, exchange and changelog topics need equal partition counts, since each applicant's "
                "state lives in one partition. To change the count, create topics under a new --prefix and fill "
                "their state with `lendstream replay --warm`."
            )


def _check_cleanup(settings: KafkaSettings, topics: dict[str, Topic]) -> None:
    for name, topic in topics.items():
        expected, harm = (
            ("compact", "state would be lost when the log is trimmed")
            if name == CHANGELOG
            else ("delete", "compaction would keep only each applicant's last message")
        )
        if (policy := topic.config["cleanup.policy"]) != expected:
            raise UserError(
                f"{settings.topic(name)} has cleanup.policy={policy}; expected {expected} alone, or {harm}. "
                f"Set cleanup.policy={expected} on that topic."
            )


def _check_internal_topics(settings: KafkaSettings, topics: dict[str, Topic]) -> None:
    replicas = min(topics[name].replicas for name in INPUT_TOPICS)
    for name in (CHANGELOG, EXCHANGE, CONTROL):
        if topics[name].replicas < replicas:
            raise UserError(
                f"{settings.topic(name)} has {topics[name].replicas} replicas; expected {replicas}, like the input "
                "topics, or losing one broker could lose state. Raise its replication factor."
            )
    for name in (CHANGELOG, EXCHANGE, *OUTPUT_TOPICS):
        if (limit := int(topics[name].config["max.message.bytes"])) < MAX_RECORD_BYTES:
            raise UserError(
                f"{settings.topic(name)} has max.message.bytes={limit}; expected at least {MAX_RECORD_BYTES}, or one "
                "large event could stop the workers. Raise that setting on the topic."
            )
