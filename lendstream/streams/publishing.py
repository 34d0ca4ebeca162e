"""The producer, through which every service and command writes to Kafka, and a publisher for code that is not async."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple, Self

import msgspec
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaError, KafkaTimeoutError
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.structs import RecordMetadata
from anyio.from_thread import BlockingPortal, start_blocking_portal

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.partitioning import partition_of
from lendstream.streams.connecting import MAX_RECORD_BYTES, explained, forbid_topic_creation
from lendstream.streams.topics import check_topics
from lendstream.times import SECOND_MS

_CONFIRM_TIMEOUT_S = 60
_BATCH_BYTES = 2**18

Headers = Sequence[tuple[str, bytes]]


class Outgoing(NamedTuple):
    """A record to write. Its topic has no prefix. With no partition, it goes to its key's."""

    topic: str
    value: bytes
    key: bytes | None = None
    partition: int | None = None
    headers: Headers = ()


class Producer:
    """An idempotent producer that is usable again after a failed write. Use it with `async with`.

    A write that Kafka has not acknowledged within `timeout_s` raises `KafkaUnavailableError`, and may still have been
    stored. aiokafka's producer would then fail on that partition for ever, because its sequence numbers have a gap. So
    later writes go through a new one, which has a new producer id.
    """

    def __init__(self, settings: KafkaSettings, timeout_s: float = _CONFIRM_TIMEOUT_S) -> None:
        self._settings, self.timeout_s = settings, timeout_s
        self._current: AIOKafkaProducer | None = None
        self._starting = asyncio.Lock()
        self._retired: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        async with self._writing():
            return self

    async def __aexit__(self, *_: object) -> None:
        for closing in self._retired:
            closing.cancel()
        await asyncio.gather(*self._retired, return_exceptions=True)
        if self._current:
            await _close(self._current)

    async def send(self, records: Iterable[Outgoing]) -> list[RecordMetadata]:
        """Returns once Kafka has acknowledged every record, with the partition and offset of each."""
        async with self._writing() as producer:
            acknowledgements = []
            for topic, value, key, partition, headers in records:
                name = self._settings.topic(topic)
                acknowledgements.append(await producer.send(name, value, key, partition, headers=list(headers)))
            return await asyncio.gather(*acknowledgements)

    async def send_batch(self, batch: BatchBuilder, partition: TopicPartition) -> None:
        async with self._writing() as producer:
            await (await producer.send_batch(batch, partition.topic, partition=partition.partition))

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[AIOKafkaProducer]:
        producer = None
        with explained(self._settings):
            try:
                async with asyncio.timeout(self.timeout_s):
                    producer = self._current or await self._start()
                    yield producer
            except (KafkaError, TimeoutError, RuntimeError) as error:
                # Other writes that are under way on the old producer get their full time.
                if producer and producer is self._current:
                    self._current = None
                    self._retired.add(closing := asyncio.create_task(_close(producer, after_s=self.timeout_s)))
                    closing.add_done_callback(self._retired.discard)
                if isinstance(error, KafkaError):
                    raise
                raise KafkaTimeoutError(f"no acknowledgement came in {self.timeout_s:g} s") from error

    async def _start(self) -> AIOKafkaProducer:
        async with self._starting:
            if self._current is None:
                producer = AIOKafkaProducer(
                    **self._settings.aiokafka(),
                    enable_idempotence=True,
                    max_request_size=MAX_RECORD_BYTES,
                    # Also how long a batch waits for its partition to have a leader again.
                    request_timeout_ms=int(self.timeout_s * SECOND_MS),
                )
                forbid_topic_creation(producer.client)
                try:
                    await producer.start()
                except BaseException:
                    await _close(producer)
                    raise
                self._current = producer
            return self._current


async def _close(producer: AIOKafkaProducer, after_s: float = 0) -> None:
    """Drops what is unsent. `stop` would try to send it for ever."""
    try:
        await asyncio.sleep(after_s)
    finally:
        # The first cancellation only makes the sender wait for its requests.
        while (sender := producer._sender.sender_task) and sender.cancel():
            await asyncio.wait([sender], timeout=0.1)
        producer._closed = True
        with suppress(KafkaError, OSError):
            await producer.client.close()


class Publisher:
    """Holds messages back until `confirm`, and keeps their order in each partition. For one thread at a time."""

    def __init__(self, settings: KafkaSettings, partition_count: int, producer: Producer, portal: BlockingPortal):
        self._settings = settings
        self._partition_count = partition_count
        self._producer = producer
        self._portal = portal
        self._unsent: defaultdict[tuple[str, int], list[BatchBuilder]] = defaultdict(list)
        # A write goes on when Ctrl-C interrupts its caller, and the next must not overtake it.
        self._writing = asyncio.Lock()
        self._failure: UserError | None = None

    def send(self, topic: str, events: Iterable[tuple[str | None, bytes]], headers: Headers = ()) -> None:
        """Takes (applicant id, message) pairs. A message with no applicant goes to partition 0."""
        header_list = list(headers)
        for applicant_id, message in events:
            key, partition = route(applicant_id, self._partition_count)
            _append(self._unsent[topic, partition], key, message, header_list)

    def put(self, record: Outgoing) -> None:
        """One record with any key. It goes to partition 0 unless it names another."""
        _append(self._unsent[record.topic, record.partition or 0], record.key, record.value, list(record.headers))

    def broadcast(self, topic: str, message: msgspec.Struct, headers: Headers = ()) -> None:
        """One copy for every partition."""
        value = msgspec.json.encode(message)
        for partition in range(self._partition_count):
            self.put(Outgoing(topic, value, None, partition, headers))

    def confirm(self) -> None:
        """Returns once Kafka has acknowledged every message so far. After one failure, nothing more is written."""
        unsent, self._unsent = self._unsent, defaultdict(list)
        batches = {
            TopicPartition(self._settings.topic(topic), number): each for (topic, number), each in unsent.items()
        }
        self._portal.call(self._write, batches)

    async def _write(self, batches: dict[TopicPartition, list[BatchBuilder]]) -> None:
        async def write_partition(partition: TopicPartition) -> None:
            for batch in batches[partition]:
                if self._failure:
                    return
                try:
                    await self._producer.send_batch(batch, partition)
                except UserError as error:
                    self._failure = self._failure or error

        async with self._writing:
            await asyncio.gather(*map(write_partition, batches))
            if self._failure:
                raise self._failure


def _append(batches: list[BatchBuilder], key: bytes | None, value: bytes, headers: list[Any]) -> None:
    # A full batch refuses, and an empty one takes a message of any size.
    while not (batches and batches[-1].append(timestamp=None, key=key, value=value, headers=headers)):
        batches.append(BatchBuilder(_BATCH_BYTES, compression_type=0, is_transactional=False))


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
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Producer(settings)) as producer:
        publisher = Publisher(settings, partition_count, producer, portal)
        yield publisher
        publisher.confirm()
