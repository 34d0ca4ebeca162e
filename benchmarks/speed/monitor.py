"""How fast the monitor drains a backlog on Kafka, as the input events a second that it could keep up with.

python -m benchmarks.speed.monitor [--work DIR] [--copies N]

All messages but activity are shuffled, which is the worst case for its store. They overfill it, so sampling is timed.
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
from lendstream.events.topics import ACTIVITY
from lendstream.history.reader import History
from lendstream.history.slices import count_rows, slices
from lendstream.services.monitor.figures import Monitor
from lendstream.services.monitor.kafka_feed import KafkaFeed
from lendstream.services.monitor.row_batch import WATCHED_TOPICS, Arrival
from lendstream.simulator.broker import LocalBroker
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import ensure_topics

APPLICANTS, SEED = 4000, 901
ROWS_PER_COPY = 62_500


def activity_of(history: History) -> list[Arrival]:
    return [Arrival(ACTIVITY, text, 0) for piece in slices(history) for text in piece.messages[ACTIVITY]["message"]]


def publish(settings: KafkaSettings, stream: list[Arrival], copy_count: int) -> None:
    """Each copy of the stream is about other people."""
    ensure_topics(settings)
    with open_publisher(settings) as publisher:
        for topic in WATCHED_TOPICS:
            copies = [
                each.message.replace(f"{SEED}-".encode(), f"{SEED}.{copy}-".encode())
                for each in stream
                if each.topic == topic
                for copy in range(copy_count)
            ]
            if topic != ACTIVITY:
                random.Random(0).shuffle(copies)
            publisher.send(topic, ((msgspec.json.decode(message)["applicant_id"], message) for message in copies))
            publisher.confirm()


def main(*, work: Path | None = None, copies: int = 8) -> None:
    max_rows = copies * ROWS_PER_COPY
    with tempfile.TemporaryDirectory() as scratch:
        folder = (work or Path(scratch)) / "monitor"
        bundle = trained_bundle(folder)
        path, stream = scored_stream(folder, bundle, APPLICANTS, SEED)
        activity = activity_of(History.open(path))
        expected = copies * (len(stream) + len(activity))
        with LocalBroker(folder / "kafka") as broker:
            settings = KafkaSettings(broker=broker.address, prefix=f"{bundle.version}-{copies}")
            if not (published := folder / f"published-{settings.prefix}").exists():
                publish(settings, stream + activity, copies)
                published.touch()
            with Monitor(bundle, Path(scratch, "store"), max_rows) as monitor:
                feed, started = KafkaFeed(settings, monitor), time.perf_counter()
                (following := threading.Thread(target=feed.run)).start()
                while following.is_alive() and monitor.read.total() < expected:
                    time.sleep(0.05)
                feed.stop.set()
                following.join()
                drained = time.perf_counter()
                found = monitor.assess()
                assessing_s, draining_s = time.perf_counter() - drained, drained - started
        assert monitor.read.total() == expected and not monitor.skipped.total()
        assert found.store_rows <= max_rows and found.sample_share < 1
        rows = [
            ("messages read a second", f"{monitor.read.total() / draining_s:,.0f}"),
            ("as input events a second", f"{copies * count_rows(History.open(path)) / draining_s:,.0f}"),
            (f"seconds to assess {found.store_rows:,} rows", f"{assessing_s:.2f}"),
            ("MB on disk", f"{found.store_bytes / 1e6:.0f}"),
        ]
        print(text_table(f"The monitor on {monitor.read.total():,} messages", ["measure", "value"], rows))


if __name__ == "__main__":
    cyclopts.run(main)
