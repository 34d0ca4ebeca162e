"""Segment's tracking API. Its messages go to ingest's inbox as they are, and the mapping makes events of them."""

import asyncio
import uuid
import zlib
from pathlib import Path
from typing import Any

import msgspec
from fastapi import FastAPI, HTTPException, Request

from lendstream.config import read_toml
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.partitioning import partition_of
from lendstream.history.mapping.schema import GATEWAY, Mapping
from lendstream.services.gateway.bodies import MAX_BATCH_EVENTS, MAX_BODY_BYTES
from lendstream.streams.connecting import KafkaUnavailableError
from lendstream.streams.publishing import Outgoing, Producer
from lendstream.streams.topics import INBOX, ensure_ingest_topics
from lendstream.times import format_time, now_ms

# Segment's own limit.
MAX_MESSAGE_BYTES = 32 * 2**10
Message = dict[str, Any]


class _Batch(msgspec.Struct):
    batch: list[Message]
    context: Message | None = None


async def add_segment_routes(app: FastAPI, mapping: Path, settings: KafkaSettings, producer: Producer) -> None:
    """A message that does not fit the mapping is taken too, since Segment's libraries drop a batch that is refused."""
    if not any(table.gateway for table in read_toml(mapping, Mapping).tables.values()):
        raise UserError(f"No table of {mapping} takes the gateway's messages. Set gateway = true in one.")
    partition_count = (await asyncio.to_thread(ensure_ingest_topics, settings)).topics[INBOX].partition_count

    async def publish(messages: list[Message], context: Message | None = None) -> dict[str, bool]:
        received = format_time(now_ms())
        records = [_record(message, context, received, partition_count) for message in messages]
        try:
            await producer.send(records)
        except KafkaUnavailableError as error:
            raise HTTPException(503, f"Kafka did not confirm: {error}") from None
        return {"success": True}

    @app.post("/v1/batch", operation_id="segment_batch")
    async def batch(request: Request) -> dict[str, bool]:
        """Takes a batch of Segment's messages."""
        body: _Batch = await _read(request, _Batch)
        if len(body.batch) > MAX_BATCH_EVENTS:
            raise HTTPException(413, f"the batch has {len(body.batch):,} messages; the limit is {MAX_BATCH_EVENTS:,}")
        return await publish(body.batch, body.context)

    @app.post("/v1/track", operation_id="segment_track")
    async def track(request: Request) -> dict[str, bool]:
        """Takes one of Segment's `track` messages."""
        return await publish([await _read(request, Message) | {"type": "track"}])


async def _read(request: Request, shape: Any) -> Any:
    body = await request.body()
    try:
        if request.headers.get("content-encoding") == "gzip":
            body = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY_BYTES + 1)
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"unpacked, the body has over {MAX_BODY_BYTES:,} bytes")
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError, zlib.error) as error:
        raise HTTPException(400, f"expected JSON as Segment's tracking API takes it: {error}") from None


def _record(message: Message, context: Message | None, received: str, partition_count: int) -> Outgoing:
    # The write key is the gateway's token.
    message.pop("writeKey", None)
    if context and isinstance(own := message.get("context") or {}, dict):
        message["context"] = context | own
    message["messageId"] = message.get("messageId") or uuid.uuid4().hex
    message["timestamp"] = message.get("timestamp") or message.get("originalTimestamp") or received
    if len(value := msgspec.json.encode(message | {"receivedAt": received})) > 2 * MAX_MESSAGE_BYTES:
        raise HTTPException(413, f"a message has {len(value):,} bytes; Segment's limit is {MAX_MESSAGE_BYTES:,}")
    whose = str(message.get("anonymousId") or message.get("userId")).encode()
    return Outgoing(INBOX, value, GATEWAY.encode(), partition_of(whose, partition_count))
