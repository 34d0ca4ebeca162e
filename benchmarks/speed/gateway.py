"""An application's latency through the gateway, beside the same worker's own latency on Kafka.

The load is open-loop: latency counts from when an application was due to be sent. The worker is pinned to one
core, and the broker and the load to the other. The gateway may use either, and is not running while the worker's own
latency is taken.
"""

import asyncio
import gc
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, cycle, islice
from pathlib import Path

import aiohttp
import cyclopts
import msgspec
import numpy as np
import uvloop

from benchmarks.stream.broker import collect_garbage, pinned_broker
from benchmarks.stream.bundles import default_bundle
from benchmarks.stream.rig import ENGINE_CORE, LOAD_CORE, Contender, Rig
from benchmarks.stream.traffic import simulated
from lendstream.events.topics import APPLICATIONS, CREDIT_SCORES
from lendstream.times import now_ms

WARM_UP_S = 1
# In applications, and applications a second.
BROKER_WARM_UP, BROKER_WARM_UP_RATE = 12_000, 200


class Scored(msgspec.Struct):
    application_id: str
    p_default: float


read_score = msgspec.json.Decoder(Scored).decode


def fresh_applications(samples: list[dict]) -> Iterator[dict]:
    for number, sample in zip(count(), cycle(samples)):
        yield sample | {"event_id": f"e{number}", "applicant_id": f"u{number}", "application_id": f"a{number}"}


def stamped(application: dict) -> bytes:
    return msgspec.json.encode(application | {"time": now_ms()})


def on_kafka(rig: Rig, applications: list[dict], rate: int) -> list[float]:
    """From a confluent-kafka producer to a `read_committed` confluent-kafka subscriber."""
    producer, topic, received = rig.producer(linger_ms=0), rig.settings.topic(APPLICATIONS), {}
    starts_at = time.perf_counter() + 0.5
    due = {each["application_id"]: starts_at + index / rate for index, each in enumerate(applications)}

    def send() -> None:
        for application in applications:
            time.sleep(max(0, due[application["application_id"]] - time.perf_counter()))
            producer.produce(topic, stamped(application), application["applicant_id"])
        producer.flush()

    with rig.consumer() as consumer:
        consumer.assign(rig.partitions_of(CREDIT_SCORES))
        threading.Thread(target=send, daemon=True).start()
        while len(received) < len(due):
            if not (message := consumer.poll(1)):
                rig.check_alive()
            elif (name := read_score(message.value()).application_id) in due:
                received[name] = time.perf_counter()
    return [received[name] - due_at for name, due_at in due.items()]


async def over_http(url: str, applications: list[dict], rate: int) -> list[float]:
    async def apply(application: dict, due_at: float) -> float:
        async with session.post(f"{url}/applications?wait=30", data=stamped(application)) as answer:
            assert read_score(await answer.read()).application_id == application["application_id"]
        return time.perf_counter() - due_at

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        starts_at, calls = time.perf_counter(), []
        for index, application in enumerate(applications):
            await asyncio.sleep(starts_at + index / rate - time.perf_counter())
            calls.append(asyncio.create_task(apply(application, starts_at + index / rate)))
        return await asyncio.gather(*calls)


@contextmanager
def gateway_for(rig: Rig) -> Iterator[str]:
    place = "--broker", rig.settings.broker, "--prefix", rig.settings.prefix
    cores = "taskset", "-c", f"{LOAD_CORE},{ENGINE_CORE}"
    command = [*cores, sys.executable, "-m", "lendstream", "gateway", "--port", "0", *place]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway:
        try:
            yield re.search(r"http://[\d.:]+", gateway.stderr.readline())[0]
        finally:
            gateway.terminate()


def main(
    *, work: Path | None = None, broker: str | None = None, rate: int = 200, seconds: int = 5, rounds: int = 3
) -> None:
    """Each round is one stretch on Kafka and one through the gateway.

    `broker` is the address of one that is warm already. Otherwise one is started, and warmed up for a minute.
    """
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        (work := work or Path(scratch)).mkdir(exist_ok=True)
        bundle, messages = default_bundle(work), simulated(work, 1000).filter(topic=APPLICATIONS)["message"]
        applications = fresh_applications([msgspec.json.decode(message) for message in messages])
        sent, skipped = rate * (WARM_UP_S + seconds), rate * WARM_UP_S
        own, through = [], []
        os.sched_setaffinity(0, {LOAD_CORE})
        started = None if broker else running.enter_context(pinned_broker(Path(scratch, "kafka")))
        rig = Rig(Contender("Lendstream", bundle), broker or started.address, Path(scratch), partitions=4)
        running.enter_context(running.enter_context(rig).running())
        rig.wait_for_log("Ready")
        gc.disable()
        warming = on_kafka(rig, list(islice(applications, BROKER_WARM_UP if started else 1)), BROKER_WARM_UP_RATE)
        for _ in range(rounds):
            if started:
                collect_garbage(started)
            own += on_kafka(rig, list(islice(applications, sent)), rate)[skipped:]
            with gateway_for(rig) as url:
                through += uvloop.run(over_http(url, list(islice(applications, sent)), rate))[skipped:]
        assert sum(1 for _ in rig.messages(CREDIT_SCORES)) == len(warming) + 2 * rounds * sent
    print(f"{rate} applications/s, {len(own):,} timed each way\n{'path':<20}{'p50 ms':>9}{'p99 ms':>9}")
    own_ms, through_ms = (np.percentile(latencies, [50, 99]) * 1000 for latencies in (own, through))
    rows = {"worker, on Kafka": own_ms, "through the gateway": through_ms, "added": through_ms - own_ms}
    for name, (median, p99) in rows.items():
        print(f"{name:<20}{median:>9.1f}{p99:>9.1f}")


if __name__ == "__main__":
    cyclopts.run(main)
