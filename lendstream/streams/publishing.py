"""Writes events, marks and commands with kafka-python, and confirms that Kafka holds them."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import msgspec
from kafka import KafkaProducer
from kafka.errors import KafkaTimeoutError

from lendstream.config.kafka import KafkaSettings
from lendstream.events.control import Command
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import CONTROL
from lendstream.streams.connecting import open_producer
from lendstream.streams.topics import check_topics

_CONFIRM_TIMEOUT_S = 60


class Publisher:
    def __init__(self, settings: KafkaSettings, producer: KafkaProducer, partition_count: int) -> None:
        self._settings = settings
        self._producer = producer
        self._partition_count = partition_count
        self._unconfirmed: list[Any] = []
        self._deadline: float | None = None

    def send(
        self, topic: str, events: Iterable[tuple[str | None, bytes]], headers: Sequence[tuple[str, bytes]] = ()
    ) -> None:
        """Sends (applicant id, message) pairs. A message with no applicant goes to partition 0."""
        name, header_list = self._settings.topic(topic), list(headers)
        for applicant_id, message in events:
            key, partition = route(applicant_id, self._partition_count)
            self._unconfirmed.append(self._producer.send(name, message, key, header_list, partition))

    def broadcast(self, topic: str, message: msgspec.Struct) -> None:
        """Sends one copy to every partition."""
        name, value = self._settings.topic(topic), msgspec.json.encode(message)
        for partition in range(self._partition_count):
            self._unconfirmed.append(self._producer.send(name, value, partition=partition))

    def confirm(self) -> None:
        """Waits until Kafka has acknowledged all that was sent. A flush alone would ignore a refusal."""
        if not self._unconfirmed:
            return
        # Kept after a failure, so that asking again fails at once.
        self._deadline = self._deadline or time.monotonic() + _CONFIRM_TIMEOUT_S
        try:
            self._producer.flush(max(0, self._deadline - time.monotonic()))
        except KafkaTimeoutError:
            raise KafkaTimeoutError(f"no acknowledgement came in {_CONFIRM_TIMEOUT_S} s") from None
        for sent in self._unconfirmed:
            if not sent.succeeded():
                sent.get()
        self._unconfirmed, self._deadline = [], None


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
    with open_producer(settings, batch_size=2**18, linger_ms=100) as producer:
        publisher = Publisher(settings, producer, partition_count)
        yield publisher
        publisher.confirm()


def send_command(settings: KafkaSettings, command: Command) -> None:
    """Returns once every partition of the control topic holds the command."""
    with open_publisher(settings) as publisher:
        publisher.broadcast(CONTROL, command)
