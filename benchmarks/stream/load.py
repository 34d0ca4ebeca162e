"""Sends events on a fixed schedule, whether or not the engine keeps up.

It shares a core with the broker, so it sends one request for all partitions, as Java's producer does. librdkafka
sends one for each, which fills that core at 24 partitions.
"""

import asyncio
import gc
import time
from collections import defaultdict

from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from lendstream.events.partitioning import partition_of
from lendstream.times import format_time

TICK_MS = 5

# By tick, topic and partition: each event's key, and its message before and after its time.
Ticks = dict[int, dict[tuple[str, int], list[tuple[bytes, bytes, bytes]]]]


def in_ticks(events, rate: int, partitions: int) -> Ticks:
    ticks = defaultdict(dict)
    for index, (topic, *parts) in enumerate(events.select("topic", "applicant_id", "head", "tail").iter_rows()):
        key, head, tail = (part.encode() for part in parts)
        ticks[index * 1000 // TICK_MS // rate].setdefault((topic, partition_of(key, partitions)), []).append(
            (key, head, tail)
        )
    return dict(ticks)


def send_load(broker: str, ticks: Ticks, starts_at: float) -> None:
    gc.disable()
    asyncio.run(_send(broker, ticks, starts_at))


async def _send(broker: str, ticks: Ticks, starts_at: float) -> None:
    client = AIOKafkaClient(bootstrap_servers=broker)
    await client.bootstrap()
    node, sent = client.get_random_node(), []
    await client.ready(node)
    for tick, lanes in ticks.items():
        due_ms = int(starts_at * 1000) + tick * TICK_MS
        stamp, topics = f'"{format_time(due_ms)}"'.encode(), defaultdict(list)
        for (topic, partition), events in lanes.items():
            batch = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**20)
            for offset, (key, head, tail) in enumerate(events):
                batch.append(offset, due_ms, key, head + stamp + tail, [])
            topics[topic].append((partition, bytes(batch.build())))
        await asyncio.sleep(due_ms / 1000 - time.time())
        sent.append(asyncio.create_task(client.send(node, ProduceRequest(None, 1, 30_000, list(topics.items())))))
        await asyncio.sleep(0)
    for response in await asyncio.gather(*sent):
        assert not any(row[1] for _, rows in response.topics for row in rows), response
    await client.close()
