"""The in-process host: runs the engine over a history, with its state in a temporary RocksDB."""

import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import ClassVar

import msgspec

from lendstream.config import Config
from lendstream.engine.core import Engine
from lendstream.engine.ports import Fetched, StepResult
from lendstream.events import topics
from lendstream.events.control import REPLAYED_HEADER, Mark
from lendstream.history.reader import History
from lendstream.history.slices import Slice, count_rows, slices
from lendstream.models.bundle import Bundle
from lendstream.progress import progress
from lendstream.staging import staged
from lendstream.streams.store import RocksStore, open_database
from lendstream.times import now_ms

_REPLAY_ID = "in-process"


class _Row(msgspec.Struct, gc=False):
    """A history's row as the engine reads it. Its offset is its number in its file."""

    offset: int
    timestamp: int
    value: bytes
    key: ClassVar[bytes] = b""
    headers: ClassVar[tuple[tuple[str, bytes]]] = (REPLAYED_HEADER,)


def replay_outputs(history: History, bundle: Bundle, config: Config) -> Generator[StepResult, None, None]:
    with tempfile.TemporaryDirectory(prefix="lendstream-") as folder, closing(open_database(Path(folder))) as database:
        store = RocksStore(database, shared_by=1)
        engine = Engine(bundle, config, {0: store}, partition_count=1)
        started_ms = now_ms()
        for fetched in _polls(history, started_ms):
            while True:
                result = engine.step(fetched, started_ms)
                store.mark_committed(store.take_changes())
                yield result
                if not result.unfinished:
                    break
                fetched = []


def replay_in_process(
    history: History, bundle: Bundle, config: Config, out: Path, overwrite: bool = False
) -> Counter[str]:
    """Writes `<output topic>.jsonl` for each output, and returns how many lines each has."""
    counts: Counter[str] = Counter()
    with staged(out, overwrite=overwrite) as draft, ExitStack() as stack:
        draft.mkdir()
        written = [topic for topic in topics.OUTPUT_TOPICS if topic != topics.SHADOW_SCORES]
        files = {topic: stack.enter_context((draft / f"{topic}.jsonl").open("wb")) for topic in written}
        advance = stack.enter_context(progress("Replaying", count_rows(history)))
        for result in stack.enter_context(closing(replay_outputs(history, bundle, config))):
            for (topic, _), outputs in result.outputs.items():
                files[topic].write(b"\n".join([value for _, value in outputs]) + b"\n")
                counts[topic] += len(outputs)
            advance(result.tally.events.total())
    return counts


def _polls(history: History, timestamp: int) -> Iterator[list[Fetched]]:
    """What a worker would fetch from a replay: each slice, followed by its mark. Nothing is read twice, so
    the lanes' own offsets stay at zero.
    """

    def poll(mark: Mark, piece: Slice | None = None) -> list[Fetched]:
        fetched = []
        for topic in topics.INPUT_TOPICS:
            rows = piece.messages[topic] if piece else {"row": (), "message": ()}
            records = [
                _Row(row, timestamp, message)
                for row, message in zip(list(rows["row"]), list(rows["message"]), strict=True)
            ]
            records.append(_Row(0, timestamp, msgspec.json.encode(mark)))
            fetched.append(Fetched(topic, 0, records, 0, 0, 0))
        return fetched

    idle = [Fetched(topic, 0, (), 0, 0, 0) for topic in (topics.CONTROL, topics.EXCHANGE)]
    yield idle + poll(Mark("open", _REPLAY_ID, history.start_ms))
    for piece in _read_ahead(slices(history, rows=5000)):
        yield poll(Mark("progress", _REPLAY_ID, piece.until_ms), piece)
    yield poll(Mark("close", _REPLAY_ID, history.complete_until_ms + 1))


def _read_ahead(pieces: Iterator[Slice]) -> Iterator[Slice]:
    """Polars works without the interpreter's lock, so the next slice is read on another core."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, pieces, None)
        while (piece := upcoming.result()) is not None:
            upcoming = pool.submit(next, pieces, None)
            yield piece
