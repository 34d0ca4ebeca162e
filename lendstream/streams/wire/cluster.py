"""Connections to the brokers, and which of them leads each partition."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, CoordinationType
from aiokafka.protocol.admin import DescribeGroupsRequest
from aiokafka.protocol.group import LeaveGroupRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.ports import TopicPartition
from lendstream.streams.connecting import KafkaUnavailableError, forbid_topic_creation
from lendstream.streams.wire.errors import Interrupted, check
from lendstream.streams.wire.requests import ListOffsetsRow

logger = logging.getLogger(__name__)

CLIENT_ID = "lendstream-worker"
REQUEST_TIMEOUT_MS = 15_000
LOG_START, LOG_END = -2, -1
NO_LEADER = -1
# About ten seconds in all.
BACKOFFS_S = [0.001 * 1.3**attempt for attempt in range(30)]
COMMAND_PATIENCE_S = 45
_THROTTLE_WARNING_EVERY_S = 60
# uvloop raises RuntimeError on a connection that has just been reset.
_UNREACHABLE = (errors.KafkaError, RuntimeError)

T = TypeVar("T")


class Cluster:
    """`topics` maps the short names that a `TopicPartition` holds to the topics' names in Kafka."""

    def __init__(self, settings: KafkaSettings, topics: Mapping[str, str]) -> None:
        self.settings = settings
        self.full_names = dict(topics)
        self._short_names = {full_name: name for name, full_name in topics.items()}
        self._leaders: dict[TopicPartition, int] = {}
        self._next_throttle_warning = 0.0
        self._client = AIOKafkaClient(client_id=CLIENT_ID, request_timeout_ms=REQUEST_TIMEOUT_MS, **settings.aiokafka())
        forbid_topic_creation(self._client)

    async def connect(self) -> None:
        try:
            await self._client.bootstrap()
        except _UNREACHABLE as error:
            raise Interrupted(f"could not connect: {error}") from error
        self._client.set_topics(self._short_names)

    async def close(self) -> None:
        await self._client.close()

    async def refresh_leaders(self, distrusted: Set[int] = frozenset()) -> None:
        """Asks any broker, but one of the `distrusted` only if there is no other.

        It sends its own request, since aiokafka's background refresh hangs its callers for ever if it once fails.
        """
        trusted = [broker.nodeId for broker in self._client.cluster.brokers() if broker.nodeId not in distrusted]
        request = MetadataRequest(list(self._short_names), allow_auto_topic_creation=False)
        try:
            response = await self.send(random.choice(trusted) if trusted else self._client.get_random_node(), request)
        except Interrupted:
            # Every broker may have moved to a new address.
            with suppress(Interrupted):
                await self.connect()
            raise
        self._client.cluster.update_metadata(response)
        self._leaders = {
            TopicPartition(self._short_names[topic], partition): leader
            for _error_code, topic, _is_internal, partitions in response.topics
            for _partition_error, partition, leader, *_replicas in partitions
        }
        for error_code, topic, *_ in response.topics:
            check(f"describe {topic}", [error_code])

    def partitions_of(self, topic: str) -> list[TopicPartition]:
        return sorted(partition for partition in self._leaders if partition.topic == topic)

    def describe(self, partition: TopicPartition) -> str:
        return f"{self.full_names[partition.topic]} partition {partition.partition}"

    def by_leader(self, partitions: Iterable[TopicPartition]) -> dict[int, list[TopicPartition]]:
        groups: dict[int, list[TopicPartition]] = defaultdict(list)
        for partition in partitions:
            groups[self._leaders.get(partition, NO_LEADER)].append(partition)
        return groups

    def by_topic(self, rows: Mapping[TopicPartition, T]) -> list[tuple[str, list[T]]]:
        """Nests a request's rows under their topics' names."""
        groups: dict[str, list[T]] = defaultdict(list)
        for (topic, _), row in rows.items():
            groups[self.full_names[topic]].append(row)
        return list(groups.items())

    def by_partition(self, topics: Iterable[Sequence[Any]], row_type: type[T]) -> dict[TopicPartition, T]:
        """Names a response's rows. `row_type` has the fields that follow the partition's number, without any tags."""
        size = len(row_type.__annotations__)
        return {
            TopicPartition(self._short_names[topic], partition): row_type(*fields[:size])
            for topic, rows, *_tags in topics
            for partition, *fields in rows
        }

    async def send(self, broker: int, request: object, channel: str = "requests") -> Any:
        """Each channel has its own connections, since a broker answers a connection's requests one by one."""
        if broker == NO_LEADER:
            raise Interrupted("a partition has no leader")
        try:
            return await self._client.send(broker, request, group=channel)
        except _UNREACHABLE as error:
            raise Interrupted(f"broker {broker}: {error}") from error

    def note_throttle(self, action: str, throttle_ms: int) -> None:
        if time.monotonic() >= self._next_throttle_warning:
            self._next_throttle_warning = time.monotonic() + _THROTTLE_WARNING_EVERY_S
            logger.warning("A Kafka quota makes this client wait %d ms to %s.", throttle_ms, action)

    async def coordinator(self, kind: CoordinationType, name: str) -> int:
        for wait_s in BACKOFFS_S:
            try:
                return int(await self._client.coordinator_lookup(kind, name))
            except errors.GroupCoordinatorNotAvailableError:
                # A new cluster creates its coordinators' topics when first asked.
                await asyncio.sleep(wait_s)
            except _UNREACHABLE as error:
                check(f"find the coordinator of {name}", [getattr(error, "errno", 0)])
                raise Interrupted(str(error)) from error
        raise Interrupted(f"{name} has no coordinator")

    async def log_offsets(self, partitions: Iterable[TopicPartition], edge: int) -> dict[TopicPartition, int]:
        """The offset at `LOG_START` or `LOG_END` of each partition. The end is past any open transaction."""
        offsets: dict[TopicPartition, int] = {}
        for broker, led in self.by_leader(partitions).items():
            request = OffsetRequest(-1, 0, self.by_topic({each: (each.partition, edge) for each in led}))
            for partition, row in self.by_partition((await self.send(broker, request)).topics, ListOffsetsRow).items():
                check(f"list the offsets of {self.describe(partition)}", [row.error_code])
                offsets[partition] = row.offset
        return offsets

    async def count_members(self, group: str) -> int:
        response = await self.send(
            await self.coordinator(CoordinationType.GROUP, group), DescribeGroupsRequest([group])
        )
        (description,) = response.to_object()["groups"]
        check(f"describe the group {group}", [description["error_code"]])
        return len(description["members"])

    async def remove_member(self, group: str, member_id: str) -> None:
        """Spares the group from waiting out a dead member's session."""
        with suppress(Interrupted):
            await self.send(await self.coordinator(CoordinationType.GROUP, group), LeaveGroupRequest(group, member_id))


def run_on_cluster(settings: KafkaSettings, topics: Iterable[str], work: Callable[[Cluster], Awaitable[T]]) -> T:
    """Blocks until `work` is done on these topics of the prefix. After an interruption, `work` starts over."""

    async def run() -> T:
        cluster = Cluster(settings, {name: settings.topic(name) for name in topics})
        deadline = time.monotonic() + COMMAND_PATIENCE_S
        try:
            await cluster.connect()
            while True:
                try:
                    await cluster.refresh_leaders()
                    return await work(cluster)
                except Interrupted:
                    if time.monotonic() > deadline:
                        raise
                    # At random, so that two writers do not keep fencing each other.
                    await asyncio.sleep(random.uniform(0.1, 1))
        except Interrupted as error:
            raise KafkaUnavailableError(
                f"Kafka at {settings.broker} failed ({error}). Check it, and try again."
            ) from None
        finally:
            await cluster.close()

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(run())
    # A notebook's thread already runs a loop.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(asyncio.run, run()).result()


async def together(requests: Sequence[Awaitable[T]]) -> list[T]:
    """Runs requests at once, and leaves none running when one fails. A lone one, the usual case, costs no task."""
    if len(requests) == 1:
        return [await requests[0]]
    tasks = [asyncio.ensure_future(request) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
