"""Sends requests to the brokers, and sorts their errors into those that pass and those that need an operator."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, CoordinationType
from aiokafka.protocol.group import LeaveGroupRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.ports import TopicPartition
from lendstream.errors import UserError
from lendstream.streams.topics import ALL_TOPICS

REQUEST_TIMEOUT_MS = 15_000
LOG_START, LOG_END = -2, -1
NO_LEADER = -1
# About ten seconds in all.
PATIENT_WAITS_S = [0.001 * 1.3**attempt for attempt in range(30)]

# uvloop raises RuntimeError on a connection that has just been reset.
_UNREACHABLE = (errors.KafkaError, RuntimeError)
_FENCED = (errors.IllegalGenerationError, errors.UnknownMemberIdError, errors.RebalanceInProgressError)
_REFUSED = (
    errors.ClusterAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.InvalidTimestampError,
    errors.InvalidTransactionTimeout,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.TopicAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
)

T = TypeVar("T")


class Interrupted(Exception):
    """Work cannot go on from memory. The worker drops what is uncommitted, restores and reads on from there."""

    cause = "broker"


class Fenced(Interrupted):
    """The group has moved on without this worker."""

    cause = "fenced"


def check(action: str, codes: Iterable[int]) -> None:
    """Raises the gravest of a response's errors."""
    failures = {errors.for_code(code): code for code in codes if code}
    for failure in failures:
        if failure in _REFUSED:
            raise UserError(f"Kafka refused to {action}: {failure.message}. Check the broker's ACLs and limits.")
    for failure, code in failures.items():
        raise (Fenced if failure in _FENCED else Interrupted)(f"could not {action}: {failure.message} (code {code})")


async def together(requests: Sequence[Awaitable[T]]) -> list[T]:
    """Leaves no request running when one fails. A lone one, the usual case, costs no task."""
    if len(requests) == 1:
        return [await requests[0]]
    tasks = [asyncio.ensure_future(request) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Cluster:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self._full_names = {name: settings.topic(name) for name in ALL_TOPICS}
        self.short_names = {full_name: name for name, full_name in self._full_names.items()}
        self._leaders: dict[TopicPartition, int] = {}
        self._client = AIOKafkaClient(
            client_id="lendstream-worker", request_timeout_ms=REQUEST_TIMEOUT_MS, **settings.aiokafka()
        )

    async def connect(self) -> None:
        await self._client.bootstrap()
        self._client.set_topics(self.short_names)

    async def close(self) -> None:
        await self._client.close()

    async def refresh_leaders(self) -> None:
        """Asks by itself, since aiokafka's background refresh hangs its callers for ever if it once fails."""
        try:
            response = await self.send(self._client.get_random_node(), MetadataRequest(list(self.short_names)))
        except Interrupted:
            # Every broker may have moved to a new address.
            with suppress(*_UNREACHABLE):
                await self._client.bootstrap()
            raise
        metadata = self._client.cluster
        metadata.update_metadata(response)
        self._leaders = {
            (self.short_names[topic], partition): broker.nodeId
            for broker in metadata.brokers()
            for topic, partition in metadata.partitions_for_broker(broker.nodeId) or ()
        }

    def by_leader(self, lanes: Iterable[TopicPartition]) -> dict[int, list[TopicPartition]]:
        groups: dict[int, list[TopicPartition]] = defaultdict(list)
        for lane in lanes:
            groups[self._leaders.get(lane, NO_LEADER)].append(lane)
        return groups

    def by_topic(self, rows: Mapping[TopicPartition, T]) -> list[tuple[str, list[T]]]:
        """The nesting that every request uses."""
        groups: dict[str, list[T]] = defaultdict(list)
        for (topic, _), row in rows.items():
            groups[self._full_names[topic]].append(row)
        return list(groups.items())

    def by_lane(self, topics: Iterable[Sequence[Any]]) -> dict[TopicPartition, Any]:
        """The rows of a response. Each starts with its partition and its error code."""
        return {(self.short_names[topic[0]], row[0]): row for topic in topics for row in topic[1]}

    async def send(self, broker: int, request: object, channel: str = "requests") -> Any:
        """Each channel has its own connections, since a broker answers a connection's requests one by one."""
        try:
            return await self._client.send(broker, request, group=channel)
        except _UNREACHABLE as error:
            raise Interrupted(
                "a partition has no leader" if broker == NO_LEADER else f"broker {broker}: {error}"
            ) from error

    async def coordinator(self, kind: CoordinationType, name: str) -> int:
        for wait_s in PATIENT_WAITS_S:
            try:
                return int(await self._client.coordinator_lookup(kind, name))
            except errors.GroupCoordinatorNotAvailableError:
                # A new cluster creates its coordinators' topics when first asked.
                await asyncio.sleep(wait_s)
            except _UNREACHABLE as error:
                check(f"find the coordinator of {name}", [getattr(error, "errno", 0)])
                raise Interrupted(str(error)) from error
        raise Interrupted(f"{name} has no coordinator")

    async def log_offsets(self, lanes: Iterable[TopicPartition], edge: int) -> dict[TopicPartition, int]:
        """`LOG_END` is the true end, past any open transaction."""
        offsets: dict[TopicPartition, int] = {}
        for broker, led in self.by_leader(lanes).items():
            request = OffsetRequest(-1, 0, self.by_topic({lane: (lane[1], edge) for lane in led}))
            rows = self.by_lane((await self.send(broker, request)).topics)
            check("list offsets", (row[1] for row in rows.values()))
            offsets |= {lane: row[3] for lane, row in rows.items()}
        return offsets

    async def dismiss(self, member_id: str) -> None:
        """Spares the group from waiting out a dead member's session."""
        group = self.settings.group
        with suppress(Interrupted):
            await self.send(await self.coordinator(CoordinationType.GROUP, group), LeaveGroupRequest(group, member_id))
