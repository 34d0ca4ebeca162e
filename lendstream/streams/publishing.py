"""Writes events, marks and commands in whole record batches, and confirms that Kafka holds them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import lru_cache

import msgspec
from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, KafkaTimeoutError
from aiokafka.producer.message_accumulator import BatchBuilder
from anyio.from_thread import BlockingPortal, start_blocking_portal

from lendstream.config.kafka import KafkaSettings
from lendstream.events.control import Command
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import CONTROL
from lendstream.streams.async_clients import async_producer, started
from lendstream.streams.connecting import explained
from lendstream.streams.topics import check_topics

_CONFIRM_TIMEOUT_S = 60
_BATCH_BYTES = 2**18

_Batches = defaultdict[tuple[str, int], list[BatchBuilder]]


class Publisher:
    """Holds messages back until `confirm`, and keeps their order in each partition. For one thread at a time."""

    def __init__(
        self, settings: KafkaSettings, partition_count: int, producer: AIOKafkaProducer, portal: BlockingPortal
    ) -> None:
        self._settings = settings
        self._partition_count = partition_count
        self._producer = producer
        self._portal = portal
        self._unsent: _Batches = defaultdict(list)
        # A write goes on when Ctrl-C interrupts its caller, and the next must not overtake it.
        self._writing = asyncio.Lock()
        self._failure: KafkaError | None = None

    def send(
        self, topic: str, events: Iterable[tuple[str | None, bytes]], headers: Sequence[tuple[str, bytes]] = ()
    ) -> None:
        """Takes (applicant id, message) pairs. A message with no applicant goes to partition 0."""
        header_list = list(headers)
        for applicant_id, message in events:
            key, partition = route(applicant_id, self._partition_count)
            self._append(self._unsent[topic, partition], key, message, header_list)

    def broadcast(self, topic: str, message: msgspec.Struct, headers: Sequence[tuple[str, bytes]] = ()) -> None:
        """One copy for every partition."""
        value = msgspec.json.encode(message)
        for partition in range(self._partition_count):
            self._append(self._unsent[topic, partition], None, value, list(headers))

    def confirm(self) -> None:
        """Returns once Kafka has acknowledged every message so far. After one failure, nothing more is written."""
        unsent, self._unsent = self._unsent, defaultdict(list)
        self._portal.call(self._write, unsent)

    def _append(
        self, batches: list[BatchBuilder], key: bytes | None, value: bytes, headers: list[tuple[str, bytes]]
    ) -> None:
        # A full batch refuses, and an empty one takes a message of any size.
        while not (batches and batches[-1].append(timestamp=None, key=key, value=value, headers=headers)):
            batches.append(self._producer.create_batch())

    async def _write(self, unsent: _Batches) -> None:
        async with self._writing:
            if self._failure:
                raise self._failure
            try:
                await asyncio.gather(*(self._write_partition(*place, batches) for place, batches in unsent.items()))
            except KafkaError as error:
                self._failure = error
                raise

    async def _write_partition(self, topic: str, partition: int, batches: list[BatchBuilder]) -> None:
        for batch in batches:
            async with _deadline():
                acknowledgement = await self._producer.send_batch(
                    batch, self._settings.topic(topic), partition=partition
                )
                await acknowledgement


@asynccontextmanager
async def _deadline() -> AsyncIterator[None]:
    """An idempotent producer would try for ever."""
    try:
        async with asyncio.timeout(_CONFIRM_TIMEOUT_S):
            yield
    except TimeoutError:
        raise KafkaTimeoutError(f"no acknowledgement came in {_CONFIRM_TIMEOUT_S} s") from None


@lru_cache(maxsize=2**16)
def route(applicant_id: str | None, partition_count: int) -> tuple[bytes | None, int]:
    """A message's key and partition."""
    if applicant_id is None:
        return None, 0
    key = applicant_id.encode()
    return key, partition_of(key, partition_count)


@contextmanager
def open_publisher(settings: KafkaSettings) -> Iterator[Publisher]:
    """Confirms what is left at the end of the block."""
    partition_count = check_topics(settings).partition_count
    with (
        explained(settings, KafkaError),
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(_batch_producer(settings)) as producer,
    ):
        publisher = Publisher(settings, partition_count, producer, portal)
        yield publisher
        publisher.confirm()


@asynccontextmanager
async def _batch_producer(settings: KafkaSettings) -> AsyncIterator[AIOKafkaProducer]:
    # The request timeout is also how long a batch waits for its partition to have a leader again.
    producer = async_producer(settings, max_batch_size=_BATCH_BYTES, request_timeout_ms=_CONFIRM_TIMEOUT_S * 1000)
    async with AsyncExitStack() as stack:
        async with _deadline():
            await stack.enter_async_context(started(producer))
        yield producer


def send_command(settings: KafkaSettings, command: Command) -> None:
    """Returns once every partition of the control topic holds the command."""
    with open_publisher(settings) as publisher:
        publisher.broadcast(CONTROL, command)
