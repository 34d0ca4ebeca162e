"""The Kafka replay, `tail` and the subscriber, each beside a bare kafka-python loop that does the same transfer.

The bare loops get the same batching settings, and the bare producer gets its messages ready in memory.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import cyclopts
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from lendstream.config.kafka import KafkaSettings
from lendstream.events import DropoffScore
from lendstream.events.topics import DROPOFF_SCORES, INPUT_TOPICS
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.simulator.broker import LocalBroker
from lendstream.simulator.kafka_replay import publish_history
from lendstream.simulator.lender import simulate
from lendstream.streams.publishing import open_publisher
from lendstream.streams.reading import Reader
from lendstream.streams.subscriber import Subscriber
from lendstream.streams.tailing import json_lines
from lendstream.streams.topics import ensure_topics
from lendstream.times import format_time

PARTITIONS = 4


def bare_produce(settings: KafkaSettings, rows: list[tuple[str, bytes, bytes]]) -> int:
    names = {topic: settings.topic(topic) for topic in INPUT_TOPICS}
    options = {"batch_size": 2**18, "linger_ms": 100, "metrics_enabled": False}
    with closing(KafkaProducer(**settings.kafka_python(), **options)) as producer:
        for topic, key, message in rows:
            producer.send(names[topic], message, key)
        producer.flush()
    return len(rows)


def bare_consume(settings: KafkaSettings, count: int, handle: Callable[[bytes], object]) -> int:
    options = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "metrics_enabled": False}
    with closing(KafkaConsumer(**settings.kafka_python(), **options, max_poll_records=1_000_000)) as consumer:
        consumer.assign([TopicPartition(settings.topic(DROPOFF_SCORES), number) for number in range(PARTITIONS)])
        seen = 0
        while seen < count:
            for records in consumer.poll(1000).values():
                seen += len(records)
                for record in records:
                    handle(record.value)
    return seen


def tail(settings: KafkaSettings, write: Callable[[bytes], object]) -> int:
    lines = 0
    for chunk in json_lines(settings, DROPOFF_SCORES, from_start=True, follow=False):
        write(chunk)
        lines += chunk.count(b"\n")
    return lines


def subscribe(settings: KafkaSettings) -> int:
    with Subscriber(DropoffScore, settings, follow=False) as scores:
        return sum(1 for _ in scores)


def score_of(number: int) -> tuple[str, bytes]:
    score = {
        "id": f"{number:032x}",
        "applicant_id": f"u{number % 5000}",
        "application_id": f"a{number % 5000}",
        "time": format_time(1_780_000_000_000 + number),
        "bundle": "0123456789ab",
        "policy": "0123456789ab",
        "action": "connect_bank",
        "step": number % 30 + 1,
        "p_dropoff": 1 / (number + 2),
    }
    return score["applicant_id"], json.dumps(score, separators=(",", ":")).encode()


def per_second(count: int, transfer: Callable[[], int]) -> float:
    started = time.perf_counter()
    assert transfer() == count
    return count / (time.perf_counter() - started)


def main(*, work: Path | None = None, prepare: bool = False, applicants: int = 1500, repeats: int = 3) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = (work or Path(scratch)) / f"clients-history-{applicants}"
        if not path.exists():
            simulate(applicants, 102, path)
        if prepare:
            return
        history = History.open(path)
        rows = [
            (topic, applicant_id.encode(), message)
            for piece in slices(history)
            for topic, table in piece.messages.items()
            for applicant_id, message in table.select("applicant_id", "message").iter_rows()
        ]
        with LocalBroker(Path(scratch, "kafka")) as broker, open(os.devnull, "wb") as sink:

            def fresh_topics() -> KafkaSettings:
                settings = KafkaSettings(broker=broker.address, prefix=f"run-{time.time_ns()}")
                ensure_topics(settings, PARTITIONS)
                return settings

            def replays() -> tuple[float, float]:
                ours, bare = fresh_topics(), fresh_topics()
                rate = per_second(count, lambda: publish_history(history, ours))
                with Reader(ours, INPUT_TOPICS) as reader:
                    assert sum(map(len, reader.extents().values())) > count
                return rate, per_second(count, lambda: bare_produce(bare, rows))

            def tails() -> tuple[float, float]:
                rate = per_second(count, lambda: tail(scored, sink.write))
                return rate, per_second(count, lambda: bare_consume(scored, count, lambda m: sink.write(m + b"\n")))

            def subscribers() -> tuple[float, float]:
                rate = per_second(count, lambda: subscribe(scored))
                return rate, per_second(count, lambda: bare_consume(scored, count, json.loads))

            count, scored = len(rows), fresh_topics()
            with open_publisher(scored) as publisher:
                publisher.send(DROPOFF_SCORES, map(score_of, range(count)))
            print(f"{count:,} messages, {PARTITIONS} partitions, medians of {repeats}, connecting included")
            print(f"{'path':<18}{'messages/s':>12}{'bare loop':>12}{'time vs bare':>14}")
            for name, pair in {"replay --broker": replays, "tail": tails, "subscriber": subscribers}.items():
                ours, bare = map(median, zip(*(pair() for _ in range(repeats)), strict=True))
                print(f"{name:<18}{ours:>12,.0f}{bare:>12,.0f}{bare / ours:>13.2f}x", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
