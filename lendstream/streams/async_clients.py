"""Opens aiokafka clients."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from lendstream.config.kafka import KafkaSettings
from lendstream.streams.connecting import MAX_RECORD_BYTES

_CLOSE_TIMEOUT_S = 5

Client = TypeVar("Client", AIOKafkaConsumer, AIOKafkaProducer)


@asynccontextmanager
async def started(client: Client) -> AsyncIterator[Client]:
    # It logs each retry, ten times a second while a broker is away. Its users report an outage once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        await client.start()
        yield client
    finally:
        # Stopping waits for a broker that may be gone.
        with suppress(TimeoutError):
            await asyncio.wait_for(client.stop(), _CLOSE_TIMEOUT_S)


def async_consumer(settings: KafkaSettings, **options: Any) -> AIOKafkaConsumer:
    defaults = {"isolation_level": "read_committed", "enable_auto_commit": False, "auto_offset_reset": "earliest"}
    return AIOKafkaConsumer(**settings.aiokafka() | defaults | options)


def async_producer(settings: KafkaSettings, **options: Any) -> AIOKafkaProducer:
    defaults = {"enable_idempotence": True, "max_request_size": MAX_RECORD_BYTES}
    return AIOKafkaProducer(**settings.aiokafka() | defaults | options)
