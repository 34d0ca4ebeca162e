"""The in-process host: runs the engine over a history, with its state in temporary RocksDBs."""

import tempfile
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path

import polars as pl

from lendstream._util.atomic_write import atomic_write
from lendstream._util.progress import notice, progress
from lendstream.config import Config
from lendstream.engine.deployment import Deployment
from lendstream.engine.policy.checks import config_warnings
from lendstream.engine.ports import StepResult, TopicPartition
from lendstream.events import topics
from lendstream.events.control import Mark
from lendstream.history.reader import History
from lendstream.history.slices import count_rows, slices
from lendstream.models.bundle import Bundle
from lendstream.simulator.local_partition import Delivery, Place, Submit, in_process, in_thread
from lendstream.times import now_ms

# A process takes about as long to start as the engine takes for this many events.
ROWS_PER_PROCESS = 150_000
# Each holds its own models and caches.
MOST_PROCESSES = 4
_ROWS_PER_STEP = 5000
# Steps that are handed out before the first is awaited, so that no partition sits idle.
_STEPS_AHEAD = 3
_REPLAY_ID = 1

# A mark, and each partition's rows before it, by topic.
Round = tuple[Mark | None, Sequence[dict[str, pl.DataFrame]]]


def replay_outputs(
    history: History, bundle: Bundle, config: Config, partitions: int | None = None
) -> Generator[StepResult, None, None]:
    """By default a large history is shared among the cores. That changes only the order of the outputs."""
    count = partitions or max(1, min(count_rows(history) // ROWS_PER_PROCESS, pl.thread_pool_size(), MOST_PROCESSES))
    count, started_ms = count if bundle.path else 1, now_ms()
    deployment = Deployment.first(bundle, config)
    for warning in config_warnings(bundle, config):
        notice(warning)
    with tempfile.TemporaryDirectory(prefix="lendstream-") as folder, ExitStack() as stack:
        places = [Place(Path(folder, str(number)), deployment, number, count, started_ms) for number in range(count)]
        hosts = [
            stack.enter_context(
                in_process(place, bundle.path) if count > 1 and bundle.path else in_thread(place, bundle)
            )
            for place in places
        ]
        yield from _drive(hosts, _rounds(history, count))


def replay_in_process(
    history: History, bundle: Bundle, config: Config, out: Path, overwrite: bool = False
) -> Counter[str]:
    """Writes `<output topic>.jsonl` for each output, and returns how many lines each has."""
    counts: Counter[str] = Counter()
    with atomic_write(out, overwrite=overwrite) as draft, ExitStack() as stack:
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


def _rounds(history: History, count: int) -> Iterator[Round]:
    # An invalid row has no applicant, and its dead letter must not depend on the count.
    applicant = pl.col("applicant_id")
    owner = pl.when(applicant.is_not_null()).then(applicant.hash() % count).otherwise(0)
    yield Mark("progress", _REPLAY_ID, history.start_ms, history.extents), [{}] * count
    for piece in slices(history, rows=_ROWS_PER_STEP * count):
        shares: list[dict[str, pl.DataFrame]] = [{} for _ in range(count)]
        for topic, table in piece.messages.items():
            owned = table.select("row", "message", owner=owner).partition_by("owner", as_dict=True, include_key=False)
            for (number,), share in owned.items():
                shares[number][topic] = share
        yield Mark("progress", _REPLAY_ID, piece.until_ms, history.extents), shares
    yield Mark("done", _REPLAY_ID, history.complete_until_ms + 1, history.extents), [{}] * count


def _drive(hosts: Sequence[Submit], rounds: Iterator[Round]) -> Iterator[StepResult]:
    """Carries the exchange topic's records between the partitions, until none of them has anything left to do."""
    under_way: deque[list[Future[StepResult]]] = deque()
    mail: list[list[bytes]] = [[] for _ in hosts]
    has_more = False
    while (upcoming := next(rounds, None)) or has_more or under_way:
        if upcoming or has_more:
            mark, shares = upcoming or (None, [{}] * len(hosts))
            under_way.append(
                [
                    submit(Delivery(share, mark, letters))
                    for submit, share, letters in zip(hosts, shares, mail, strict=True)
                ]
            )
            mail, has_more = [[] for _ in hosts], False
        if upcoming and len(under_way) < _STEPS_AHEAD:
            continue
        for step in under_way.popleft():
            result = step.result()
            for number, letters in enumerate(mail):
                letters += (letter for _, letter in result.outputs.pop(TopicPartition(topics.EXCHANGE, number), ()))
            has_more |= result.unfinished or any(mail)
            yield result
