"""Puts the gateway together."""

import asyncio
import gc

from lendstream._util.progress import notice
from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import CREDIT_SCORES
from lendstream.services.feed import open_feed
from lendstream.services.gateway.checking import MAX_BODY_BYTES
from lendstream.services.gateway.desk import Desk
from lendstream.services.gateway.register import WATCHED_TOPICS, Register
from lendstream.services.gateway.routes import gateway_app
from lendstream.services.http import Listener, serving
from lendstream.streams.async_clients import async_producer, started
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics


async def serve_gateway(settings: KafkaSettings, listener: Listener, wait_s: float, memory_ms: int) -> None:
    """Runs until cancelled. It listens only once it knows the last `memory_ms` of applications."""
    layout = await asyncio.to_thread(check_topics, settings)
    register = Register()
    with await asyncio.to_thread(Reader, settings, [CREDIT_SCORES], max_partition_fetch_bytes=1) as old_scores:
        async with (
            open_feed(settings, layout, [CREDIT_SCORES], register, memory_ms, unhurried=WATCHED_TOPICS) as feed,
            started(async_producer(settings)) as producer,
        ):
            desk = Desk(settings, layout.partition_count, producer, feed, register, old_scores)
            async with serving(gateway_app(desk, wait_s), listener, MAX_BODY_BYTES) as url:
                # A full collection would otherwise walk every loaded module while callers wait.
                gc.freeze()
                notice(f"The gateway is at {url}, described by {url}/openapi.json. Ctrl-C stops it.")
                await asyncio.Event().wait()
