"""One partition of an in-process replay, which runs in a thread or in a process of its own."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import repeat
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec
import polars as pl

from lendstream._util.gc_tuning import collect_seldom
from lendstream.engine.deployment import Deployment, encode_deployment
from lendstream.engine.engine import Engine
from lendstream.engine.ports import FetchResult, StepResult
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.events.control import MARK_HEADER, REPLAYED_HEADER, Mark
from lendstream.models.bundle import Bundle
from lendstream.streams.store import RocksStore, open_database


@dataclass(frozen=True)
class Place:
    folder: Path
    deployment: Deployment
    partition: int
    partition_count: int
    # Stands for the wall clock throughout, so that nothing times out.
    started_ms: int


class Delivery(NamedTuple):
    """What a worker would fetch: each input topic's `row` and `message`, a mark after them, and the exchange."""

    messages: dict[str, pl.DataFrame]
    mark: Mark | None
    mail: Sequence[bytes]


Submit = Callable[[Delivery], Future[StepResult]]


class _Row(msgspec.Struct, gc=False):
    """A history's row as the engine reads it. Its offset is its number in its file."""

    offset: int
    timestamp: int
    value: bytes
    key: ClassVar[bytes] = b""
    headers: ClassVar[tuple[tuple[str, bytes]]] = (REPLAYED_HEADER,)


class _MarkRow(_Row):
    headers: ClassVar[tuple[tuple[str, bytes]]] = (MARK_HEADER,)


class _LocalPartition:
    def __init__(self, place: Place, bundle: Bundle) -> None:
        self._place, self._database = place, open_database(place.folder)
        self._store = RocksStore(self._database, shared_by=1)
        self._engine = Engine(
            {place.partition: self._store}, place.partition_count, {bundle.version: bundle}, routed=True
        )
        self._control = [_Row(0, place.started_ms, encode_deployment(place.deployment))]

    def step(self, delivery: Delivery) -> StepResult:
        now_ms = self._place.started_ms
        records = {
            topics.CONTROL: self._control,
            topics.EXCHANGE: [_Row(0, now_ms, letter) for letter in delivery.mail],
        }
        self._control = []
        for topic, table in delivery.messages.items():
            records[topic] = list(map(_Row, table["row"].to_list(), repeat(now_ms), table["message"].to_list()))
        if delivery.mark:
            for topic in topics.INPUT_TOPICS:
                records.setdefault(topic, []).append(_MarkRow(0, now_ms, msgspec.json.encode(delivery.mark)))
        # Nothing is read twice, so the topics' offsets stay at zero.
        batches = [FetchResult(topic, self._place.partition, rows, 0, 0, 0) for topic, rows in records.items()]
        result = self._engine.step(batches, now_ms)
        self._store.mark_committed(self._store.take_changes())
        return result

    def close(self) -> None:
        self._database.close()


@contextmanager
def in_thread(place: Place, bundle: Bundle) -> Iterator[Submit]:
    """Polars works without the interpreter's lock, so the caller can read on meanwhile."""
    with closing(_LocalPartition(place, bundle)) as partition, ThreadPoolExecutor(1) as pool:
        yield lambda delivery: pool.submit(partition.step, delivery)


@contextmanager
def in_process(place: Place, bundle_path: Path) -> Iterator[Submit]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs, place, bundle_path), daemon=True)

    def step(delivery: Delivery) -> StepResult:
        try:
            ours.send(delivery)
            answer: StepResult | UserError = ours.recv()
        except (EOFError, OSError):
            child.join()
            raise UserError(
                f"one of the replay's processes ended with code {child.exitcode}. If memory ran out, set "
                "POLARS_MAX_THREADS=1 to use only one."
            ) from None
        if isinstance(answer, UserError):
            raise answer
        return answer

    with ours, ThreadPoolExecutor(1) as pool:
        with theirs:
            pool.submit(_start_deaf_to_ctrl_c, child).result()
        try:
            yield lambda delivery: pool.submit(step, delivery)
        finally:
            # Its state is of no further use.
            child.kill()
            child.join()


def _start_deaf_to_ctrl_c(child: BaseProcess) -> None:
    """A child inherits the signal mask of its thread, which starting the tracker would reset."""
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    child.start()


def _serve(parent: Connection, place: Place, bundle_path: Path) -> None:
    """Ends with the parent, whose end of the pipe then closes."""
    with suppress(EOFError, ConnectionError):
        delivery = parent.recv()
        try:
            partition = _LocalPartition(place, Bundle.load(bundle_path))
            collect_seldom()
            while True:
                parent.send(partition.step(delivery))
                delivery = parent.recv()
        except UserError as error:
            parent.send(error)
