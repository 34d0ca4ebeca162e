"""Checks that what earlier workers committed is still committed, which Kafka 4.3 and 4.4 do not ensure (KAFKA-20734).

Those versions skip a commit marker on a partition that has no leader at that moment. The records then stay in an open
transaction there, and their producer's next abort discards them. The producer may be dead by then. So each commit
notes where the producer's latest records are, in the metadata of its group offsets, for the partitions' next owner.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from aiokafka.client import CoordinationType
from aiokafka.protocol.commit import OffsetFetchRequest

from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.streams.wire.cluster import Cluster
from lendstream.streams.wire.errors import Interrupted, check
from lendstream.streams.wire.fetch import fate_of
from lendstream.streams.wire.requests import OffsetFetchRow

logger = logging.getLogger(__name__)

# Brokers take 4,096 characters of metadata by default.
_MOST_CHARACTERS = 4000
_RECHECK_S = 1


class CommittedWrite(NamedTuple):
    """Where one committed transaction's records begin on one partition."""

    topic: str
    partition: int
    producer_id: int
    offset: int


def encode_writes(writes: list[CommittedWrite]) -> str:
    """As many of the first ones as fit."""
    while len(text := msgspec.json.encode(writes)) > _MOST_CHARACTERS:
        writes = writes[: len(writes) * _MOST_CHARACTERS // len(text)]
    return text.decode()


async def noted_writes(cluster: Cluster, group: str, sources: Iterable[TopicPartition]) -> set[CommittedWrite]:
    """The writes that the group's last commits on these partitions noted."""
    request = OffsetFetchRequest(group, cluster.by_topic({each: each.partition for each in sources}))
    response = await cluster.send(await cluster.coordinator(CoordinationType.GROUP, group), request)
    rows = cluster.by_partition(response.topics, OffsetFetchRow).values()
    check(f"read the offsets of {group}", [response.error_code, *(row.error_code for row in rows)])
    writes: set[CommittedWrite] = set()
    for row in rows:
        with suppress(msgspec.DecodeError):
            writes.update(msgspec.json.decode(row.metadata or "", type=list[CommittedWrite]))
    return writes


async def confirm_writes(cluster: Cluster, writes: set[CommittedWrite], *, skip_lost: bool) -> None:
    """Removes each write from the set once its fate is known. A discarded one is an error, unless `skip_lost`."""
    while writes:
        for write in sorted(writes):
            partition = TopicPartition(write.topic, write.partition)
            with suppress(Interrupted):
                fate = await fate_of(cluster, partition, write.producer_id, write.offset)
                if fate.aborted_from is not None:
                    loss = describe_loss(cluster, partition, fate.aborted_from)
                    if not skip_lost:
                        raise UserError(
                            f"{loss} Unless a worker has logged that it published them again, the state or the outputs "
                            "are incomplete. Move to a Kafka version without that fault, and fill a new --prefix with "
                            "`lendstream replay --warm`. Or pass --skip-lost-input once to go on without them."
                        )
                    logger.error("%s Going on without them.", loss)
                if fate.is_settled:
                    writes.remove(write)
        if writes:
            await asyncio.sleep(_RECHECK_S)
            with suppress(Interrupted):
                await cluster.refresh_leaders()


def describe_loss(cluster: Cluster, partition: TopicPartition, offset: int) -> str:
    return (
        f"Kafka acknowledged a commit, then discarded its records from offset {offset} of "
        f"{cluster.describe(partition)} (KAFKA-20734)."
    )
