"""Ingest's throughput on a backlog, and the latency that it adds at a steady rate.

The messages are Segment's, under examples/live/segment.toml. Each person sends 5 anonymous actions, 14 more once
logged in, and an application. Ingest is pinned to one core; the load, and a broker that this starts, to the other.
Latency runs from when a message was due to when a `read_committed` consumer has its event.
"""

import gc
import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import cyclopts
import msgspec
import numpy as np
from confluent_kafka import Consumer, Producer, TopicPartition

from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import ACTIVITY, APPLICATIONS
from lendstream.simulator.broker import LocalBroker
from lendstream.streams.connecting import open_admin
from lendstream.streams.topics import ensure_topics
from lendstream.times import format_time, now_ms

MAPPING = Path(__file__).parents[2] / "examples/live/segment.toml"
PARTITIONS, STEPS, ANONYMOUS_STEPS, PEOPLE_AT_ONCE = 4, 20, 5, 50


def message(number: int) -> tuple[str, bytes]:
    cohort, place = divmod(number, STEPS * PEOPLE_AT_ONCE)
    step, person = place // PEOPLE_AT_ONCE, cohort * PEOPLE_AT_ONCE + place % PEOPLE_AT_ONCE
    body = {
        "type": "track",
        "event": "Application Submitted" if step == STEPS - 1 else f"Step {step}",
        "messageId": str(number),
        "anonymousId": f"c{person}",
        "userId": f"u{person}" if step >= ANONYMOUS_STEPS else None,
        "timestamp": format_time(now_ms()),
        "context": {"device": {"id": f"d{person}"}, "library": {"name": "analytics-python", "version": "2.4.0"}},
        "properties": {"loan_id": person, "amount": 900},
    }
    return body["anonymousId"], msgspec.json.encode(body)


def receive(consumer: Consumer, numbers: range, received: dict[int, float]) -> None:
    while len(received) < len(numbers):
        first = consumer.poll(30)
        if first is None:
            raise TimeoutError("ingest has stopped publishing")
        for record in (first, *consumer.consume(5000, 0)):
            if (event_id := msgspec.json.decode(record.value())["event_id"]).isdigit():
                received[int(event_id)] = time.perf_counter()


def main(backlog: int = 500_000, rate: int = 1000, seconds: int = 10, broker: str | None = None) -> None:
    os.sched_setaffinity(0, {0})
    gc.disable()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = broker or stack.enter_context(LocalBroker(folder / "kafka")).address
        settings = KafkaSettings(broker=broker, prefix=f"bench-{uuid.uuid4().hex[:8]}")
        ensure_topics(settings, PARTITIONS)
        admin, topic = stack.enter_context(open_admin(settings)), settings.topic("segment")
        stack.callback(lambda: admin.delete_topics([t for t in admin.list_topics() if t.startswith(settings.prefix)]))
        admin.create_topics({topic: {"num_partitions": PARTITIONS, "replication_factor": 1}})
        (mapping := folder / "mapping.toml").write_text(
            MAPPING.read_text().replace("gateway = true", f'topic = "{topic}"')
        )
        producer = Producer({"bootstrap.servers": broker, "linger.ms": 0, "queue.buffering.max.messages": 10**7})
        consumer = Consumer({"bootstrap.servers": broker, "group.id": settings.prefix, "fetch.wait.max.ms": 100})
        stack.callback(consumer.close)
        outputs = map(settings.topic, (ACTIVITY, APPLICATIONS))
        consumer.assign([TopicPartition(name, partition, 0) for name in outputs for partition in range(PARTITIONS)])

        for key, value in map(message, range(backlog)):
            producer.produce(topic, value, key)
        producer.flush()
        command = [
            sys.executable,
            "-m",
            "lendstream",
            "ingest",
            mapping,
            "--broker",
            broker,
            "--prefix",
            settings.prefix,
        ]
        ingest = stack.enter_context(subprocess.Popen(["taskset", "-c", "1", *command, "--log-level", "warning"]))
        stack.callback(ingest.terminate)
        receive(consumer, range(backlog), received := {})
        # The clock starts with the first commit, whose messages are not counted.
        times = np.sort(list(received.values()))
        counted = times[times > times[0] + 0.1]
        print(f"backlog: {len(counted) / (times[-1] - times[0]):,.0f} messages a second", flush=True)

        numbers, received = range(backlog, backlog + rate * seconds), {}
        reader = threading.Thread(target=receive, args=(consumer, numbers, received))
        reader.start()
        due = time.perf_counter() + np.arange(len(numbers)) / rate
        for number, due_at in zip(numbers, due, strict=True):
            time.sleep(max(0, due_at - time.perf_counter()))
            key, value = message(number)
            producer.produce(topic, value, key)
        reader.join()
        producer.flush()
        latencies_ms = 1000 * (np.array([received[number] for number in numbers]) - due)[rate:]
        print("at {:,} a second: p50 {:.0f} ms, p99 {:.0f} ms".format(rate, *np.percentile(latencies_ms, [50, 99])))


if __name__ == "__main__":
    cyclopts.run(main)
