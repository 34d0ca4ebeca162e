"""How fast the monitor drains a backlog on Kafka, as the input events a second that it could keep up with.

python -m benchmarks.speed.monitor [--work DIR]

The messages are shuffled, which is the worst case for its store, and they overfill it, so sampling is timed too.
"""

import random
import tempfile
import threading
import time
from pathlib import Path

import cyclopts
import msgspec

from benchmarks.drift import scored_stream, trained_bundle
from lendstream._util.terminal import text_table
from lendstream.config.kafka import KafkaSettings
from lendstream.history.reader import History
from lendstream.history.slices import count_rows
from lendstream.services.monitor.figures import Monitor
from lendstream.services.monitor.kafka_feed import KafkaFeed
from lendstream.services.monitor.row_batch import WATCHED_TOPICS, Arrival
from lendstream.simulator.broker import LocalBroker
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import ensure_topics

APPLICANTS, SEED, COPIES = 4000, 901, 8
MAX_ROWS = 500_000


def publish(settings: KafkaSettings, stream: list[Arrival]) -> None:
    """Each copy of the stream is about other people."""
    ensure_topics(settings)
    with open_publisher(settings) as publisher:
        for topic in WATCHED_TOPICS:
            copies = [
                message.replace(f"{SEED}-".encode(), f"{SEED}.{copy}-".encode())
                for name, message, *_ in stream
                if name == topic
                for copy in range(COPIES)
            ]
            random.Random(0).shuffle(copies)
            publisher.send(topic, ((msgspec.json.decode(message)["applicant_id"], message) for message in copies))
            publisher.confirm()


def main(*, work: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = (work or Path(scratch)) / "monitor"
        bundle = trained_bundle(folder)
        path, stream = scored_stream(folder, bundle, APPLICANTS, SEED)
        with LocalBroker(folder / "kafka") as broker:
            settings = KafkaSettings(broker=broker.address, prefix=bundle.version)
            if not (published := folder / f"published-{bundle.version}").exists():
                publish(settings, stream)
                published.touch()
            with Monitor(bundle, Path(scratch, "store"), MAX_ROWS) as monitor:
                feed, started = KafkaFeed(settings, monitor), time.perf_counter()
                (following := threading.Thread(target=feed.run)).start()
                while following.is_alive() and monitor.read.total() < COPIES * len(stream):
                    time.sleep(0.05)
                feed.stop.set()
                following.join()
                drained = time.perf_counter()
                found = monitor.assess()
                assessing_s, draining_s = time.perf_counter() - drained, drained - started
        assert monitor.read.total() == COPIES * len(stream) and not monitor.skipped.total()
        assert found.store_rows <= MAX_ROWS and found.sample_share < 1
        rows = [
            ("messages read a second", f"{monitor.read.total() / draining_s:,.0f}"),
            ("as input events a second", f"{COPIES * count_rows(History.open(path)) / draining_s:,.0f}"),
            (f"seconds to assess {found.store_rows:,} rows", f"{assessing_s:.2f}"),
            ("MB on disk", f"{found.store_bytes / 1e6:.0f}"),
        ]
        print(text_table(f"The monitor on {monitor.read.total():,} messages", ["measure", "value"], rows))


if __name__ == "__main__":
    cyclopts.run(main)
