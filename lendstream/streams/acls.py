"""The Kafka ACLs that each service needs if it has its own user, and which of them a user lacks."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from kafka import KafkaAdminClient
from kafka.errors import (
    GroupAuthorizationFailedError,
    RetriableError,
    TopicAuthorizationFailedError,
    TransactionalIdAuthorizationFailedError,
)
from kafka.protocol.metadata.find_coordinator import CoordinatorType

from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.events import topics
from lendstream.events.topics import BUNDLES, CONTROL, DEAD_LETTERS, INPUT_TOPICS, OUTPUT_TOPICS, SOURCE_TOPICS
from lendstream.streams.topics import ALL_TOPICS, DELIVERIES, INBOX, INGEST_CHANGELOG, INGEST_EXCHANGE, INGEST_TOPICS


@dataclass(frozen=True)
class Acl:
    operation: Literal["Read", "Write", "Create", "Describe", "DescribeConfigs"]
    resource: Literal["Topic", "Group", "TransactionalId"]
    name: str
    # Whether it covers every name that starts with `name`.
    prefixed: bool = False


def acls_by_service(settings: KafkaSettings) -> dict[str, list[Acl]]:
    """`operator` is whoever runs the other commands. A subscriber needs only Read on its topic and its group."""
    everything = settings.topic("")

    def service(reads: Collection[str], writes: Collection[str] = ()) -> list[Acl]:
        # Each service checks all topics when it starts.
        return [
            Acl("Describe", "Topic", everything, prefixed=True),
            Acl("DescribeConfigs", "Topic", everything, prefixed=True),
            *(Acl("Read", "Topic", settings.topic(name)) for name in (*ALL_TOPICS, *INGEST_TOPICS) if name in reads),
            *(Acl("Write", "Topic", settings.topic(name)) for name in (*ALL_TOPICS, *INGEST_TOPICS) if name in writes),
        ]

    transactions = Acl("Write", "TransactionalId", everything, prefixed=True)
    workers_offsets = Acl("Describe", "Group", settings.group)
    return {
        "worker": [
            *service(
                # It reads its outputs only to check that Kafka has kept them.
                (*SOURCE_TOPICS, CHANGELOG, BUNDLES, *OUTPUT_TOPICS),
                (*OUTPUT_TOPICS, topics.EXCHANGE, CHANGELOG, CONTROL, BUNDLES),
            ),
            Acl("Read", "Group", settings.group),
            transactions,
        ],
        # It also needs Read on the topics that its mapping names.
        "ingest": [
            *service(
                (topics.APPLICANTS, *INGEST_TOPICS), (*INPUT_TOPICS, DEAD_LETTERS, INGEST_EXCHANGE, INGEST_CHANGELOG)
            ),
            Acl("Create", "Topic", settings.topic("ingest-"), prefixed=True),
            Acl("Read", "Group", settings.ingest_group),
            transactions,
        ],
        "gateway": service(
            (topics.APPLICATIONS, topics.OUTCOMES, topics.APPLICANTS, topics.CREDIT_SCORES, DEAD_LETTERS),
            (*INPUT_TOPICS, INBOX),
        ),
        "dispatch": [
            *service(
                (topics.INTERVENTIONS, topics.APPLICATIONS, topics.OUTCOMES, topics.APPLICANTS, CONTROL, DELIVERIES),
                (DELIVERIES, DEAD_LETTERS),
            ),
            Acl("Read", "Group", settings.dispatcher_group),
        ],
        "record": service((*INPUT_TOPICS, *OUTPUT_TOPICS, CONTROL, BUNDLES)),
        "monitor": [*service((*SOURCE_TOPICS, *OUTPUT_TOPICS, DELIVERIES, BUNDLES)), workers_offsets],
        "operator": [
            *service(ALL_TOPICS, (*INPUT_TOPICS, CONTROL, BUNDLES, DELIVERIES, INBOX)),
            Acl("Create", "Topic", everything, prefixed=True),
            workers_offsets,
            Acl("Describe", "Group", settings.ingest_group),
            transactions,
        ],
    }


def missing_acls(admin: KafkaAdminClient, settings: KafkaSettings, needed: Iterable[Acl]) -> list[Acl]:
    """Those that Kafka says the signed-in user lacks. Asking needs no ACL, and changes nothing.

    Kafka tells what a user may do with a topic only once it exists. Of a group or a transactional id it tells only
    whether the user may describe it, which any other ACL on it implies.
    """
    described = admin.describe_topics([settings.topic(name) for name in (*ALL_TOPICS, *INGEST_TOPICS)])

    def lacks(acl: Acl) -> bool:
        if acl.resource != "Topic":
            return not _may_describe(admin, acl)
        operation = "DESCRIBE_CONFIGS" if acl.operation == "DescribeConfigs" else acl.operation.upper()
        return any(
            topic["error_code"] == TopicAuthorizationFailedError.errno
            or operation not in (topic.get("authorized_operations") or [operation])
            for topic in described
            if topic["name"] == acl.name or (acl.prefixed and topic["name"].startswith(acl.name))
        )

    return list(filter(lacks, needed))


def _may_describe(admin: KafkaAdminClient, acl: Acl) -> bool:
    kind = CoordinatorType.GROUP if acl.resource == "Group" else CoordinatorType.TRANSACTION
    try:
        # A new cluster has no coordinator yet, which it says only to a user who is allowed to ask.
        with suppress(RetriableError):
            admin._manager.run(admin._find_coordinator_id, acl.name, kind)
    except (GroupAuthorizationFailedError, TransactionalIdAuthorizationFailedError):
        return False
    return True
