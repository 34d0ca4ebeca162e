"""Puts the dispatcher together."""

import asyncio
from contextlib import AsyncExitStack

from prometheus_client import CollectorRegistry, Gauge

from lendstream._util.progress import notice
from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import INTERVENTIONS
from lendstream.services.dispatcher.courier import Courier, DeliveryMetrics
from lendstream.services.dispatcher.intake import Intake
from lendstream.services.dispatcher.second_look import MEMORY_MS, WATCHED_TOPICS, SecondLook
from lendstream.services.dispatcher.webhook import Webhook
from lendstream.services.feed import open_feed
from lendstream.services.http import Listener, new_app, serving
from lendstream.streams.async_clients import async_consumer, async_producer, started
from lendstream.streams.topics import check_topics

# The session timeout is how long a killed dispatcher's partitions wait. A rebalance waits for the slowest call.
_MEMBERSHIP = {
    "session_timeout_ms": 6000,
    "heartbeat_interval_ms": 1000,
    "rebalance_timeout_ms": 45_000,
    "request_timeout_ms": 60_000,
}


async def dispatch(settings: KafkaSettings, webhook: Webhook, listener: Listener | None = None) -> None:
    """Runs until cancelled. Dispatchers with the same prefix share the partitions."""
    layout = await asyncio.to_thread(check_topics, settings)
    registry, second_look = CollectorRegistry(), SecondLook()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        feed = await enter(open_feed(settings, layout, WATCHED_TOPICS, second_look, MEMORY_MS))
        if listener:
            url = await enter(serving(new_app("Lendstream dispatcher", registry, feed.is_healthy), listener))
            notice(f"Metrics are at {url}/metrics.")
        client, producer = await enter(webhook.new_client()), await enter(started(async_producer(settings)))
        courier = Courier(settings, webhook, client, producer, feed, second_look, DeliveryMetrics(registry))
        consumer = await enter(started(async_consumer(settings, group_id=settings.topic("dispatchers"), **_MEMBERSHIP)))
        tasks = await enter(asyncio.TaskGroup())
        intake = Intake(consumer, courier, tasks)
        in_hand = Gauge("lendstream_deliveries_in_progress", "Being sent, or waiting to retry.", registry=registry)
        in_hand.set_function(intake.count_in_hand)
        consumer.subscribe([settings.topic(INTERVENTIONS)], listener=intake)
        tasks.create_task(intake.commit_now_and_then())
        notice(f"Dispatching {settings.topic(INTERVENTIONS)}. Ctrl-C stops.")
        try:
            await intake.read()
        finally:
            await intake.hand_over()
