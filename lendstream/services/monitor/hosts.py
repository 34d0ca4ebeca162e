"""Runs the monitor and its page in the background: on Kafka, or on a history and its replay's outputs."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from lendstream._util.progress import progress
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.control import REPLAYED_HEADER
from lendstream.events.topics import INPUT_TOPICS
from lendstream.history.reader import History
from lendstream.history.slices import count_rows, slices
from lendstream.http_server import Listener, serving_in_thread
from lendstream.models.bundle import Bundle
from lendstream.services.monitor.figures import Monitor
from lendstream.services.monitor.kafka_feed import KafkaFeed
from lendstream.services.monitor.row_batch import OUTPUTS, Arrival
from lendstream.services.monitor.trimming import DEFAULT_MAX_ROWS
from lendstream.services.monitor.web import page_app
from lendstream.streams.bundles import KafkaBundleRegistry
from lendstream.streams.topics import check_topics
from lendstream.times import NEVER, now_ms

_BATCH_LINES = 20_000


@contextmanager
def live_page(
    settings: KafkaSettings,
    bundle: Bundle,
    data_dir: Path,
    listener: Listener,
    max_rows: int = DEFAULT_MAX_ROWS,
    on_failure: Callable[[], object] = lambda: None,
) -> Iterator[str]:
    """Follows Kafka during the block, and yields the page's URL. A failure is raised when the block ends."""
    check_topics(settings)
    registry = KafkaBundleRegistry(settings, data_dir / "bundles", [bundle])
    with Monitor(bundle, data_dir, max_rows, registry=registry) as monitor:
        feed = KafkaFeed(settings, monitor)
        with serving_in_thread(page_app(monitor, feed), listener) as url, ThreadPoolExecutor(1) as pool:
            following = pool.submit(feed.run)
            following.add_done_callback(lambda done: done.exception() and on_failure())
            try:
                yield url
            finally:
                feed.stop.set()
                following.result()


@contextmanager
def replay_page(
    history: History, outputs: Path, bundle: Bundle, listener: Listener, max_rows: int = DEFAULT_MAX_ROWS
) -> Iterator[str]:
    """Yields the URL of the page for a history and the folder that its in-process replay wrote."""
    with (
        tempfile.TemporaryDirectory(prefix="lendstream-") as folder,
        # The store lasts only as long as the page, so nothing need expire.
        Monitor(bundle, Path(folder), max_rows, keep_ms=NEVER) as monitor,
        serving_in_thread(page_app(monitor, None), listener) as url,
    ):
        add_replay(monitor, history, outputs)
        yield url


def add_replay(monitor: Monitor, history: History, outputs: Path) -> None:
    """Feeds the monitor a history and its replay's output folder, and assesses them."""
    files = {topic: outputs / f"{topic}.jsonl" for topic in OUTPUTS}
    if missing := [path.name for path in files.values() if not path.is_file()]:
        raise UserError(f"{outputs} has no {missing[0]}. Name the folder that `lendstream replay --out` wrote.")
    started_ms = now_ms()
    with progress("Reading the outputs", sum(path.stat().st_size for path in files.values())) as advance:
        for topic, path in files.items():
            with path.open("rb") as file:
                while lines := list(islice(file, _BATCH_LINES)):
                    monitor.add(Arrival(topic, line, started_ms) for line in lines)
                    advance(sum(map(len, lines)))
    with progress("Reading the history", count_rows(history)) as advance:
        for piece in slices(history, rows=200_000):
            monitor.add(
                Arrival(topic, text, started_ms, [REPLAYED_HEADER])
                for topic in INPUT_TOPICS
                for text in piece.messages[topic]["message"]
            )
            advance(sum(map(len, piece.messages.values())))
    monitor.note_watched(history.complete_until_ms)
    monitor.assess()
