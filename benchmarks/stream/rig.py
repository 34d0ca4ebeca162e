"""One engine, with all its workers, on its own core and its own topics. The broker and the load share the other."""

import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import psutil
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from prometheus_client.parser import text_string_to_metric_families

from lendstream.config.kafka import KafkaSettings
from lendstream.events.topics import INPUT_TOPICS
from lendstream.streams.topics import ensure_topics

LOAD_CORE, ENGINE_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
PATIENCE_S = 600


@dataclass(frozen=True)
class Contender:
    name: str
    # For Lendstream; the peers have none.
    bundle: Path | None = None
    commit_interval_s: float | None = None
    workers: int = 1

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
        self.folder, self._work = work / self.settings.prefix, work
        self._processes: dict[int, subprocess.Popen] = {}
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

    def stored_bytes(self, *topics: str) -> int:
        """The size of these topics' logs, with Kafka's framing and transaction markers."""
        return sum(
            segment.stat().st_size
            for each in self.partitions_of(*topics)
            for segment in self._work.glob(f"kafka/*/{each.topic}-{each.partition}/*.log")
        )

    @contextmanager
    def running(self, worker: int = 0) -> Iterator[psutil.Process]:
        command = [sys.executable, *self.contender.command(self.settings, self.folder / str(worker), self.partitions)]
        # Quix Streams pins other versions of some libraries, so it is installed apart.
        path = {"PYTHONPATH": str(Path(sys.prefix, "quix"))} if self.contender.commit_interval_s else {}
        self.folder.mkdir(exist_ok=True)
        with self._log(worker).open("wb") as log:
            process = self._processes[worker] = subprocess.Popen(
                ["taskset", "-c", *map(str, [ENGINE_CORE, *command])], stdout=log, stderr=log, env=os.environ | path
            )
        try:
            yield psutil.Process(process.pid)
        finally:
            del self._processes[worker]
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()

    @contextmanager
    def all_running(self) -> Iterator[list[psutil.Process]]:
        """Starts every worker. If there are several, it waits until they have shared the partitions out."""
        workers = range(self.contender.workers)
        with ExitStack() as stack:
            processes = [stack.enter_context(self.running(worker)) for worker in workers]
            for worker in workers if len(workers) > 1 else ():
                self.wait_for_partitions(self.partitions // len(workers), worker)
            yield processes

    def check_alive(self) -> None:
        for worker, process in self._processes.items():
            assert process.poll() is None, f"{self.contender.name} exited:\n{self._log(worker).read_text()}"

    def wait_for_log(self, pattern: str, worker: int = 0) -> re.Match:
        log = self._log(worker)
        return wait_for(lambda: self.check_alive() or re.search(pattern, log.read_text()), pattern, 0.005)

    def wait_for_partitions(self, count: int, worker: int = 0) -> None:
        """Waits until the worker's latest assignment is ready, with that many active partitions."""
        self.wait_for_log(rf"(?s)Ready: active partitions \d+(, \d+){{{count - 1}}};(?!.*Ready:)", worker)

    def metric(self, name: str, worker: int = 0) -> float:
        port = self.wait_for_log(r"/readyz on \S+:(\d+)", worker)[1]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def _log(self, worker: int) -> Path:
        return self._work / f"engine-{worker}.log"
