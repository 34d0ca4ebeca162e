"""One engine on its own core and its own topics. The broker and the load share the other core."""

import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import psutil
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import INPUT_TOPICS
from lendstream.streams.topics import ensure_topics

LOAD_CORE, ENGINE_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
PATIENCE_S = 240


@dataclass(frozen=True)
class Contender:
    name: str
    # For Lendstream; the peers have none.
    bundle: Path | None = None
    commit_interval_s: float | None = None

    def command(self, settings: KafkaSettings, folder: Path, partitions: int) -> list:
        if self.bundle:
            place = "--broker", settings.broker, "--prefix", settings.prefix, "--data-dir", folder
            return ["-m", "lendstream", "worker", *place, "--bundle", self.bundle, "--port", 0]
        peer, setting = ("quix", self.commit_interval_s) if self.commit_interval_s else ("plain_faust", partitions)
        return ["-m", f"benchmarks.stream.peers.{peer}", settings.broker, settings.prefix, folder, setting]


def wait_for(condition: Callable, what: str, every_s: float = 0.02):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(every_s)
    return value


class Rig:
    def __init__(self, contender: Contender, broker: str, work: Path, partitions: int) -> None:
        self.contender, self.partitions = contender, partitions
        self.settings = KafkaSettings(broker=broker, prefix=f"bench-{uuid.uuid4().hex[:8]}")
        self.folder, self._log = work / self.settings.prefix, work / "engine.log"
        self._client = {"bootstrap.servers": broker, "log_level": 3}
        ensure_topics(self.settings, partitions)

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        admin = AdminClient(self._client)
        names = [name for name in admin.list_topics(timeout=30).topics if self.settings.prefix in name]
        for deleted in admin.delete_topics(names).values():
            deleted.result()
        shutil.rmtree(self.folder, ignore_errors=True)

    def producer(self, linger_ms: int) -> Producer:
        options = {"partitioner": "murmur2_random", "linger.ms": linger_ms, "queue.buffering.max.messages": 1_000_000}
        return Producer(self._client | options | {"enable.idempotence": True})

    def publish(self, events: pl.DataFrame) -> None:
        producer = self.producer(linger_ms=50)
        names = {topic: self.settings.topic(topic) for topic in INPUT_TOPICS}
        for batch in events.select("topic", "applicant_id", "message").iter_slices(500_000):
            for topic, key, message in batch.iter_rows():
                producer.produce(names[topic], message, key)
            assert producer.flush(PATIENCE_S) == 0

    def partitions_of(self, *topics: str) -> list[TopicPartition]:
        return [
            TopicPartition(self.settings.topic(topic), number, 0)
            for topic in topics
            for number in range(self.partitions)
        ]

    @contextmanager
    def consumer(self, group: str = "reader", **options: object) -> Iterator[Consumer]:
        consumer = Consumer(
            self._client | {"group.id": group, "enable.auto.commit": False, "fetch.queue.backoff.ms": 5, **options}
        )
        try:
            yield consumer
        finally:
            consumer.close()

    def messages(self, *topics: str) -> Iterator:
        """Everything that is committed."""
        with self.consumer(**{"enable.partition.eof": True, "fetch.wait.max.ms": 10}) as consumer:
            consumer.assign(partitions := self.partitions_of(*topics))
            ended = set()
            while len(ended) < len(partitions):
                for message in consumer.consume(10_000, 0.05):
                    if message.error():
                        ended.add((message.topic(), message.partition()))
                    else:
                        yield message

    @contextmanager
    def running(self) -> Iterator[psutil.Process]:
        command = [sys.executable, *self.contender.command(self.settings, self.folder, self.partitions)]
        # Quix Streams pins other versions of some libraries, so it is installed apart.
        path = {"PYTHONPATH": str(Path(sys.prefix, "quix"))} if self.contender.commit_interval_s else {}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                ["taskset", "-c", *map(str, [ENGINE_CORE, *command])], stdout=log, stderr=log, env=os.environ | path
            )
        try:
            yield psutil.Process(self._process.pid)
        finally:
            self._process.terminate()
            try:
                self._process.wait(20)
            finally:
                self._process.kill()

    def check_alive(self) -> None:
        assert self._process.poll() is None, f"{self.contender.name} exited:\n{self._log.read_text()}"

    def wait_for_log(self, pattern: str) -> re.Match:
        return wait_for(lambda: self.check_alive() or re.search(pattern, self._log.read_text()), pattern, 0.005)
