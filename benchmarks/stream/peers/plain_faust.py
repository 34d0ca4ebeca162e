"""Faust as its documentation teaches, at least once. Arguments: broker, prefix, state folder, partitions."""

import asyncio
import logging
import sys
import time

import faust
import uvloop

from benchmarks.stream.peers.light_job import score

broker, prefix, folder, partitions = sys.argv[1:]
loop = uvloop.new_event_loop()
asyncio.set_event_loop(loop)
app = faust.App(
    f"{prefix}.workers",
    broker=f"kafka://{broker}",
    store="rocksdb://",
    datadir=folder,
    loop=loop,
    topic_partitions=int(partitions),
    topic_disable_leader=True,
    web_enabled=False,
    broker_commit_interval=1.0,
    broker_session_timeout=10,
    broker_max_poll_records=2000,
    producer_linger=0.01,
    producer_max_batch_size=500_000,
    stream_buffer_maxsize=16_384,
    table_standby_replicas=0,
)
activity = app.topic(f"{prefix}.activity", key_serializer="raw", value_serializer="raw")
scores = app.topic(f"{prefix}.dropoff-scores", key_serializer="raw")
states = app.Table("states", key_type=bytes, value_type=bytes)
assigned_at = []


@app.agent(activity)
async def light_job(stream):
    async for key, message in stream.items():
        states[key], output = score(message, states.get(key))
        await scores.send(key=key, value=output)


@app.on_partitions_assigned.connect
async def on_assigned(*_, **__):
    assigned_at.append(time.monotonic())


@app.on_rebalance_complete.connect
async def on_restored(*_, **__):
    print(f"restored in {time.monotonic() - assigned_at[-1]:.3f} s", flush=True)


async def main():
    await app.start()
    await app.wait_until_stopped()


logging.basicConfig(level=logging.WARNING)
loop.run_until_complete(main())
