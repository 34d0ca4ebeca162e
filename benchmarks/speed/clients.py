"""The Kafka replay, `tail`, the subscriber and the recorder, each beside a bare loop on the same client library.

python -m benchmarks.speed.clients [--applicants N | --history FOLDER] [--only PATTERN] [--repeats N]

The bare loops get the same batching settings, and the bare producer gets its messages ready in memory. There are as
many drop-off scores as events, which is several times what a worker writes.
"""

import asyncio
import json
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import cyclopts
import polars as pl
from aiokafka import AIOKafkaProducer
from kafka import KafkaConsumer, TopicPartition

from lendstream._util.terminal import text_table
from lendstream.config.kafka import KafkaSettings
from lendstream.events import DropoffScore
from lendstream.events.topics import DROPOFF_SCORES, INPUT_TOPICS
from lendstream.history.folder import topic_files
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.services.recorder.recorder import Recorder
from lendstream.simulator.broker import LocalBroker
from lendstream.simulator.kafka_replay import publish_history
from lendstream.simulator.lender import simulate
from lendstream.streams.publishing import open_publisher
from lendstream.streams.reading import Reader
from lendstream.streams.subscriber import Subscriber, json_lines
from lendstream.streams.topics import ensure_topics
from lendstream.times import format_time

PARTITIONS = 4
# Messages a second: ours, and the bare loop's.
Rates = tuple[float, float]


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


def per_second(count: int, transfer: Callable[[], object]) -> float:
    started = time.perf_counter()
    transfer()
    return count / (time.perf_counter() - started)


def fresh_topics(broker: str) -> KafkaSettings:
    settings = KafkaSettings(broker=broker, prefix=f"run-{uuid.uuid4().hex}")
    ensure_topics(settings, PARTITIONS)
    return settings


async def bare_produce(settings: KafkaSettings, events: Iterable[tuple[str, bytes, bytes]]) -> None:
    names = {topic: settings.topic(topic) for topic in INPUT_TOPICS}
    async with AIOKafkaProducer(
        **settings.aiokafka(), enable_idempotence=True, max_batch_size=2**18, linger_ms=100
    ) as producer:
        for topic, key, message in events:
            await producer.send(names[topic], message, key)


def bare_consume(settings: KafkaSettings, topics: Sequence[str], count: int, handle: Callable[[bytes], object]) -> None:
    options = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "metrics_enabled": False}
    with closing(KafkaConsumer(**settings.kafka_python(), **options, max_poll_records=1_000_000)) as consumer:
        consumer.assign([TopicPartition(settings.topic(topic), at) for topic in topics for at in range(PARTITIONS)])
        while count > 0:
            for records in consumer.poll(1000).values():
                count -= len(records)
                for record in records:
                    handle(record.value)


@dataclass
class Runs:
    """Each run times one path and its bare loop, and then checks what the path delivered."""

    history: History
    broker: str
    scratch: Path

    def __post_init__(self) -> None:
        self.events = [
            (topic, applicant_id.encode(), message)
            for piece in slices(self.history)
            for topic, table in piece.messages.items()
            for applicant_id, message in table.select("applicant_id", "message").iter_rows()
        ]
        self.count = len(self.events)
        self.filled = fresh_topics(self.broker)
        publish_history(self.history, self.filled)
        with open_publisher(self.filled) as publisher:
            publisher.send(DROPOFF_SCORES, map(score_of, range(self.count)))

    def replay(self) -> Rates:
        ours, bare = fresh_topics(self.broker), fresh_topics(self.broker)
        rate = per_second(self.count, lambda: publish_history(self.history, ours))
        with Reader(ours, INPUT_TOPICS) as reader:
            written = [record.value for batch in reader.read(reader.extents()) for record in batch if record.key]
        assert sorted(written) == sorted(message for _, _, message in self.events)
        return rate, per_second(self.count, lambda: asyncio.run(bare_produce(bare, self.events)))

    def tail(self) -> Rates:
        chunks, lines = [], json_lines(self.filled, DROPOFF_SCORES, from_start=True, follow=False)
        rate = per_second(self.count, lambda: chunks.extend(lines))
        self._check_scores(json.loads(line)["id"] for chunk in chunks for line in chunk.splitlines())
        return rate, self._bare_scores(lambda message: chunks.append(message + b"\n"))

    def subscriber(self, group: str | None = None) -> Rates:
        ids = []

        def subscribe() -> None:
            with Subscriber(DropoffScore, self.filled, group=group, follow=False) as scores:
                ids.extend(score.id for score in scores)

        rate = per_second(self.count, subscribe)
        self._check_scores(ids)
        return rate, self._bare_scores(json.loads)

    def recorder(self) -> Rates:
        folder, topics = self.scratch / uuid.uuid4().hex, (*INPUT_TOPICS, DROPOFF_SCORES)

        def record() -> None:
            with Recorder(self.filled, folder) as recorder:
                recorder.record_round()

        def stored(topic: str, column: str) -> list[str]:
            return [value for path in topic_files(folder, topic) for value in pl.read_parquet(path)[column]]

        rate = per_second(2 * self.count, record)
        self._check_scores(stored(DROPOFF_SCORES, "id"))
        event_ids = [event_id for topic in INPUT_TOPICS for event_id in stored(topic, "event_id")]
        assert sorted(event_ids) == sorted(json.loads(message)["event_id"] for _, _, message in self.events)
        return rate, per_second(2 * self.count, lambda: bare_consume(self.filled, topics, 2 * self.count, json.loads))

    def _check_scores(self, ids: Iterable[str]) -> None:
        assert sorted(int(score_id, 16) for score_id in ids) == list(range(self.count))

    def _bare_scores(self, handle: Callable[[bytes], object]) -> float:
        return per_second(self.count, lambda: bare_consume(self.filled, [DROPOFF_SCORES], self.count, handle))


PATHS: dict[str, Callable[[Runs], Rates]] = {
    "replay --broker": Runs.replay,
    "tail": Runs.tail,
    "subscriber": Runs.subscriber,
    "subscriber in a group": lambda runs: runs.subscriber(uuid.uuid4().hex),
    "record": Runs.recorder,
}


def main(
    *,
    work: Path | None = None,
    applicants: int = 1500,
    history: Path | None = None,
    only: str = "",
    repeats: int = 3,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if history is None and not (history := (work or Path(scratch)) / f"clients-history-{applicants}").exists():
            simulate(applicants, 102, history)
        rows = []
        with LocalBroker(Path(scratch, "kafka")) as broker:
            runs = Runs(History.open(history), broker.address, Path(scratch))
            for name, run in PATHS.items():
                if re.search(only, name):
                    ours, bare = map(median, zip(*(run(runs) for _ in range(repeats)), strict=True))
                    rows.append((name, f"{ours:,.0f}", f"{bare:,.0f}", f"{bare / ours:.2f}x"))
    title = f"{runs.count:,} events, {PARTITIONS} partitions, medians of {repeats}, connecting included"
    print(text_table(title, ("path", "messages/s", "bare loop", "time against bare"), rows))


if __name__ == "__main__":
    cyclopts.run(main)
