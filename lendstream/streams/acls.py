"""The Kafka ACLs that each service needs, for a cluster that gives each its own user."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.events import topics
from lendstream.events.topics import BUNDLES, CONTROL, DEAD_LETTERS, INPUT_TOPICS, OUTPUT_TOPICS, SOURCE_TOPICS
from lendstream.streams.topics import ALL_TOPICS, DELIVERIES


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
            *(Acl("Read", "Topic", settings.topic(name)) for name in ALL_TOPICS if name in reads),
            *(Acl("Write", "Topic", settings.topic(name)) for name in ALL_TOPICS if name in writes),
        ]

    transactions = Acl("Write", "TransactionalId", everything, prefixed=True)
    workers_offsets = Acl("Describe", "Group", settings.group)
    return {
        "worker": [
            *service(
                (*SOURCE_TOPICS, CHANGELOG, BUNDLES), (*OUTPUT_TOPICS, topics.EXCHANGE, CHANGELOG, CONTROL, BUNDLES)
            ),
            Acl("Read", "Group", settings.group),
            transactions,
        ],
        "gateway": service(
            (topics.APPLICATIONS, topics.OUTCOMES, topics.APPLICANTS, topics.CREDIT_SCORES, DEAD_LETTERS), INPUT_TOPICS
        ),
        "dispatch": [
            *service(
                (topics.INTERVENTIONS, topics.APPLICATIONS, topics.OUTCOMES, topics.APPLICANTS, CONTROL, DELIVERIES),
                (DELIVERIES, DEAD_LETTERS),
            ),
            Acl("Read", "Group", settings.dispatcher_group),
        ],
        "record": service((*INPUT_TOPICS, *OUTPUT_TOPICS, CONTROL, BUNDLES)),
        "monitor": [*service((*SOURCE_TOPICS, *OUTPUT_TOPICS, BUNDLES)), workers_offsets],
        "operator": [
            *service(ALL_TOPICS, (*INPUT_TOPICS, CONTROL, BUNDLES, DELIVERIES)),
            Acl("Create", "Topic", everything, prefixed=True),
            workers_offsets,
            transactions,
        ],
    }
