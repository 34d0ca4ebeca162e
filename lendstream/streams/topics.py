"""Creates Lendstream's topics, and checks that they are safe to run on."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.errors import (
    InvalidConfigurationError,
    NoError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)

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
# Ingest's own, which exist only where it runs. The inbox has the gateway's and resubmitted messages, keyed by origin.
INBOX, INGEST_EXCHANGE, INGEST_CHANGELOG = INGEST_TOPICS = "ingest-inbox", "ingest-exchange", "ingest-changelog"
_SOURCE = "source:"

_KEEP_FOR_EVER = {"retention.ms": "-1", "retention.bytes": "-1"}
_CONFIGS = {
    CONTROL: _KEEP_FOR_EVER,
    BUNDLES: _KEEP_FOR_EVER,
    # Kafka compacts only closed segments, and erased state lingers until it does.
    CHANGELOG: {
        "cleanup.policy": "compact",
        "segment.bytes": str(64 * 2**20),
        "max.compaction.lag.ms": str(7 * DAY_MS),
        "delete.retention.ms": str(7 * DAY_MS),
    },
}
_CONFIGS[INGEST_CHANGELOG] = _CONFIGS[CHANGELOG]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Topic:
    # Changes when the topic is deleted and created again.
    id: str
    partition_count: int
    replicas: int
    # A managed service may hide some settings.
    config: dict[str, str] = field(default_factory=dict)

    @property
    def delete_retention_ms(self) -> int:
        """How long a compacted topic keeps its tombstones. Kafka's default is a day."""
        return int(self.config.get("delete.retention.ms", DAY_MS))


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
        return self.topics[CHANGELOG].delete_retention_ms


def ensure_topics(settings: KafkaSettings, partitions: int | None = None, replicas: int | None = None) -> TopicLayout:
    """Creates the missing topics, by default in the shape of those that exist, and checks them all."""
    with open_admin(settings) as admin:
        found = describe_topics(admin, settings)
        aligned = [found[name] for name in ALIGNED_TOPICS if name in found]
        partitions = partitions or (aligned[0].partition_count if aligned else DEFAULT_PARTITIONS)
        replicas = replicas or (aligned[0].replicas if aligned else min(3, len(_describe_cluster(admin)["brokers"])))
        _check_partition_counts(settings, found, partitions)
        if missing := [name for name in ALL_TOPICS if name not in found]:
            _create(admin, settings, missing, partitions, replicas)
        return _checked_layout(admin, settings)


def ensure_ingest_topics(settings: KafkaSettings) -> TopicLayout:
    """Creates those that are missing, in the shape of the input topics. The layout has them and all the others."""
    with open_admin(settings) as admin:
        layout = _checked_layout(admin, settings)
        found = describe_topics(admin, settings, INGEST_TOPICS)
        if missing := [name for name in INGEST_TOPICS if name not in found]:
            _create(admin, settings, missing, layout.partition_count, layout.topics[CHANGELOG].replicas)
        return _checked_layout(admin, settings, (*ALL_TOPICS, *INGEST_TOPICS))


def source_name(topic: str) -> str:
    """What a lender's topic is called among Lendstream's, which go without their prefix."""
    return _SOURCE + topic if topic in (*ALL_TOPICS, *INGEST_TOPICS) else topic


def origin_of(name: str) -> str:
    """The lender's topic that a `source_name`, or a dead letter from the inbox, stands for."""
    return name.removeprefix(f"{INBOX}:").removeprefix(_SOURCE)


def check_topics(settings: KafkaSettings, optional: Sequence[str] = ()) -> TopicLayout:
    """Raises `UserError` unless every topic exists and is fit for exactly-once processing.

    The layout also has those of the `optional` topics that exist.
    """
    with open_admin(settings) as admin:
        present = describe_topics(admin, settings, optional) if optional else {}
        return _checked_layout(admin, settings, (*ALL_TOPICS, *present))


def missing_topic(settings: KafkaSettings, name: str) -> UserError:
    return UserError(
        f"Kafka at {settings.broker} has no topic {settings.topic(name)}. Check --prefix, or create the topics with: "
        f"lendstream topics --broker {settings.broker} --prefix {settings.prefix}"
    )


def describe_topics(
    admin: KafkaAdminClient, settings: KafkaSettings, names: Iterable[str] = ALL_TOPICS
) -> dict[str, Topic]:
    """Those of the topics that exist, by name without the prefix. Their settings are left out."""
    names = list(names)
    found = describe_named(admin, settings, [settings.topic(name) for name in names])
    return {name: found[settings.topic(name)] for name in names if settings.topic(name) in found}


def describe_named(admin: KafkaAdminClient, settings: KafkaSettings, full_names: list[str]) -> dict[str, Topic]:
    """Those of any topics that exist, by their full names."""
    found = {}
    for topic in admin.describe_topics(full_names):
        if (error := for_code(topic["error_code"])) is UnknownTopicOrPartitionError:
            continue
        if error is not NoError:
            raise error(f"Describe on topic {topic['name']}")
        if not topic.get("topic_id"):
            raise UserError(
                f"Kafka at {settings.broker} gives its topics no ids, so a replaced topic would go unnoticed. "
                "Lendstream needs Kafka 2.8 or later."
            )
        replicas = min(len(partition["replica_nodes"]) for partition in topic["partitions"])
        found[topic["name"]] = Topic(str(topic["topic_id"]), len(topic["partitions"]), replicas)
    return found


def _describe_cluster(admin: KafkaAdminClient) -> Any:
    """The library's `describe_cluster` ends in a `KeyError` on Kafka before 3.7."""
    return admin._manager.run(admin._get_cluster_metadata, [])


def _create(admin: KafkaAdminClient, settings: KafkaSettings, names: list[str], partitions: int, replicas: int) -> None:
    common = {
        "cleanup.policy": "delete",
        "max.message.bytes": str(MAX_RECORD_BYTES),
        "min.insync.replicas": str(_least_in_sync(replicas)),
        "unclean.leader.election.enable": "false",
    }
    wanted = {settings.topic(name): common | _CONFIGS.get(name, {}) for name in names}

    def refusals(configs: dict[str, dict[str, str]], *, validate_only: bool = False) -> dict[str, str]:
        """Asks for those topics. Returns the reason for each whose settings were refused."""
        shape = {"num_partitions": partitions, "replication_factor": replicas}
        topics = {name: shape | {"configs": config} for name, config in configs.items()}
        refused = {}
        for topic in admin.create_topics(topics, validate_only=validate_only, raise_errors=False)["topics"]:
            if (error := for_code(topic["error_code"])) in (InvalidConfigurationError, PolicyViolationError):
                refused[topic["name"]] = topic["error_message"]
            elif error is TopicAuthorizationFailedError:
                raise error(f"Create on topic {topic['name']}")
            elif error not in (NoError, TopicAlreadyExistsError):
                raise UserError(f"Kafka refused to create {topic['name']}: {topic['error_message']}")
        return refused

    # A managed service fixes some settings itself. They are left to it, and the checks then judge its values.
    for name in refusals(wanted):
        config = wanted[name]
        allowed = {key: config[key] for key in config if not refusals({name: {key: config[key]}}, validate_only=True)}
        if refused := refusals({name: allowed}):
            raise UserError(f"Kafka refused to create {name}: {refused[name]}")
        log.warning("Kafka does not let %s be set on %s.", ", ".join(sorted(config.keys() - allowed.keys())), name)
    admin.wait_for_topics(list(wanted), timeout_ms=30_000)


def _checked_layout(admin: KafkaAdminClient, settings: KafkaSettings, names: Sequence[str] = ALL_TOPICS) -> TopicLayout:
    topics = describe_topics(admin, settings, names)
    if missing := [name for name in names if name not in topics]:
        raise missing_topic(settings, missing[0])
    resources = [ConfigResource(ConfigResourceType.TOPIC, settings.topic(name)) for name in topics]
    configs = admin.describe_configs(resources, config_filter="all").get("topic", {})
    for name, topic in topics.items():
        # kafka-python drops the error, and gives no settings.
        if not (config := configs.get(settings.topic(name))):
            raise TopicAuthorizationFailedError(f"DescribeConfigs on topic {settings.topic(name)}")
        values = {key: entry["value"] for key, entry in config.items() if entry["value"] is not None}
        topics[name] = replace(topic, config=values)
    _check_partition_counts(settings, topics, topics[INPUT_TOPICS[0]].partition_count)
    _check_replicas(settings, topics)
    for name, topic in topics.items():
        check_settings(settings, name, topic)
    return TopicLayout(_describe_cluster(admin)["cluster_id"], topics)


def _check_partition_counts(settings: KafkaSettings, topics: dict[str, Topic], expected: int) -> None:
    for name in (*ALIGNED_TOPICS, *INGEST_TOPICS):
        if name in topics and topics[name].partition_count != expected:
            raise UserError(
                f"{settings.topic(name)} has {topics[name].partition_count} partitions; expected {expected}. The "
                "input, control, exchange and changelog topics need equal partition counts, since each applicant's "
                "state lives in one partition. To change the count, create topics under a new --prefix and fill "
                "their state with `lendstream replay --warm`."
            )


def _check_replicas(settings: KafkaSettings, topics: dict[str, Topic]) -> None:
    replicas = min(topics[name].replicas for name in INPUT_TOPICS)
    for name in (CHANGELOG, EXCHANGE, CONTROL):
        if topics[name].replicas < replicas:
            raise UserError(
                f"{settings.topic(name)} has {topics[name].replicas} replicas; expected {replicas}, like the input "
                "topics, or losing one broker could lose state. Raise its replication factor."
            )


def _least_in_sync(replicas: int) -> int:
    """Two copies of every write, unless that would stop all writes while one broker is down."""
    return 2 if replicas > 2 else 1


def check_settings(settings: KafkaSettings, name: str, topic: Topic) -> None:
    """Raises `UserError` for the first of a topic's settings that could lose data. Hidden ones pass."""

    def require(key: str, expected: object, harm: str, *, or_more: bool = False) -> None:
        found = topic.config.get(key, str(expected))
        if int(found) < int(str(expected)) if or_more else found != expected:
            raise UserError(
                f"{settings.topic(name)} has {key}={found}; expected {'at least ' if or_more else ''}{expected}, or "
                f"{harm}. Set {key}={expected} on that topic."
            )

    if name in (CHANGELOG, INGEST_CHANGELOG):
        require("cleanup.policy", "compact", "state would be lost when the log is trimmed")
    else:
        require("cleanup.policy", "delete", "compaction would keep only each applicant's last message")
    require("unclean.leader.election.enable", "false", "a change of leader could lose acknowledged records")
    in_sync = _least_in_sync(topic.replicas)
    require("min.insync.replicas", in_sync, "losing one broker could lose acknowledged records", or_more=True)
    if name in (CHANGELOG, EXCHANGE, *OUTPUT_TOPICS, *INGEST_TOPICS):
        require("max.message.bytes", MAX_RECORD_BYTES, "one large event could stop the workers", or_more=True)
    if name in (CONTROL, BUNDLES):
        for key, value in _KEEP_FOR_EVER.items():
            require(key, value, "Kafka would in time delete the deployment, its bundles or a pause")
