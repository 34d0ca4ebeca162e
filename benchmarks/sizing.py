"""Measures the bytes that an applicant costs, and prints the sizing tables of docs/operations.md.

python -m benchmarks.sizing [APPLICANTS...] --events-per-second RATE [--days 187] [--peak 20] [--work DIR]
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cyclopts
from cyclopts.types import PositiveFloat, PositiveInt

from benchmarks.drift import trained_bundle
from lendstream.config import ServingConfig
from lendstream.engine.deployment import Deployment, encode_deployment
from lendstream.engine.engine import Engine
from lendstream.engine.ports import FetchResult, StepResult
from lendstream.events import topics
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.models.bundle import Bundle
from lendstream.simulator.lender import simulate
from lendstream.store import Store
from lendstream.streams.store import RocksStore, open_database

MEASURED_APPLICANTS = 500
SIZES = (10_000, 1_000_000, 100_000_000)
# The rules of thumb that turn the measurements into a plan.
CORE_SHARE_AT_PEAK = 0.5
STATE_PER_PARTITION = 10e9
PARTITIONS_PER_WORKER = 6
STATE_COPIES, COMPACTION_ROOM = 2, 2
KAFKA_DAYS, KAFKA_REPLICAS = 7, 3


class Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes
    value: bytes
    headers: tuple[()] = ()


def step_each(bundle: Bundle, store: Store, events: Iterable[tuple[int, str, str, bytes]]) -> Iterator[StepResult]:
    """Gives one partition each (time, topic, applicant, message) in a step of its own, as it happens."""
    engine, offsets = Engine({0: store}, 1, {bundle.version: bundle}), Counter[str]()
    deployment = Record(0, 0, b"", encode_deployment(Deployment.first(bundle, ServingConfig())))
    batches = [FetchResult(topic, 0, (), 0, 0, 0) for topic in topics.SOURCE_TOPICS]
    batches.append(FetchResult(topics.CONTROL, 0, [deployment], 1, 1, 1))
    for time_ms, topic, applicant_id, message in events:
        record = Record(offsets[topic], time_ms, applicant_id.encode(), message)
        offsets[topic] = end = record.offset + 1
        yield engine.step([*batches, FetchResult(topic, 0, [record], end, end, end)], time_ms)
        batches = []


def measure(bundle: Bundle, folder: Path) -> dict[str, float]:
    """Per applicant. Each event is committed by itself, as in thin live traffic, which writes the most changelog."""
    # So short a history that nobody's state has expired by its end.
    simulate(MEASURED_APPLICANTS, 950, folder / "history", days=60)
    events = sorted(
        (time_ms, topic, applicant_id, message)
        for piece in slices(History.open(folder / "history"))
        for topic, table in piece.messages.items()
        for time_ms, applicant_id, message in table.select("time", "applicant_id", "message").iter_rows()
    )
    totals = Counter(events=len(events), inputs=sum(len(key) + len(message) for *_, key, message in events))
    with closing(open_database(folder / "state")) as database:
        store = RocksStore(database, shared_by=1)
        for result in step_each(bundle, store, events):
            store.mark_committed(changes := store.take_changes())
            totals["applied"] += result.tally.events.total()
            totals["outputs"] += sum(size_of(pairs) for pairs in result.outputs.values())
            totals["changelog"] += size_of(changes.items())
        store.flush()
        database.flush()
        database.compact_range(None, None)
        totals["state"] = size_of(database.items())
        totals["rocksdb"] = database.property_int_value("rocksdb.live-sst-files-size")
    assert totals["applied"] == len(events)
    return {name: total / MEASURED_APPLICANTS for name, total in totals.items()}


def size_of(pairs) -> int:
    return sum(len(key or b"") + len(value or b"") for key, value in pairs)


def plan(applicants: int, each: dict[str, float], events_per_second: float, days: float, peak: float) -> dict[str, str]:
    events, state = applicants * each["events"], applicants * each["rocksdb"]
    peak_rate = peak * events / (days * 86_400)
    cores = math.ceil(peak_rate / (CORE_SHARE_AT_PEAK * events_per_second))
    needed = max(2 * cores, state / STATE_PER_PARTITION)
    # Counts with many divisors share out evenly.
    partitions = 4 if needed <= 4 else 12 * math.ceil(needed / 12)
    least = max(cores + 1, partitions / PARTITIONS_PER_WORKER)
    workers = next(count for count in range(math.ceil(least), partitions + 1) if not partitions % count)
    written = (each["inputs"] + each["outputs"] + each["changelog"]) * min(1, KAFKA_DAYS / days)
    return {
        "events a second at the peak": f"{peak_rate:,.0f}",
        "partitions": str(partitions),
        "workers": str(workers),
        "state in RocksDB, one copy": in_units(state),
        "disk for each worker": in_units(state * STATE_COPIES * COMPACTION_ROOM / workers),
        "Kafka's disk, all replicas": in_units(applicants * (each["state"] + written) * KAFKA_REPLICAS),
        "minutes to warm up": f"{math.ceil(events / events_per_second / workers / 60):,}",
    }


def in_units(size: float) -> str:
    unit, scale = next(pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= pair[1] or pair[0] == "MB")
    return f"{size / scale:.{int(size < 10 * scale)}f} {unit}"


def markdown(headers: list[str], rows: list[list[str]]) -> str:
    lines = headers, ["---", *["--:"] * (len(headers) - 1)], *rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(
    *applicants: PositiveInt,
    events_per_second: PositiveFloat,
    days: PositiveFloat = 187,
    peak: PositiveFloat = 20,
    work: Path | None = None,
) -> None:
    """Plan the partitions, workers and disks for a number of applicants.

    Parameters
    ----------
    applicants
        How many people are in the state. Each number gets a column.
    events_per_second
        How fast one worker clears a backlog on your machine. This is not your traffic's rate.
    days
        How long an applicant stays in the state.
    peak
        Your busiest rate, as a multiple of the mean rate.
    work
        Keep the generated bundle in this folder.
    """
    sizes = applicants or SIZES
    with tempfile.TemporaryDirectory() as scratch:
        each = measure(trained_bundle((work or Path(scratch)) / "monitor"), Path(scratch))
    measures = {
        "events": "events",
        "rocksdb": "bytes of state in RocksDB, compacted",
        "state": "bytes of state before compression, as in a compacted changelog",
        "changelog": "bytes written to the changelog, at one commit for each event",
        "inputs": "bytes of input messages",
        "outputs": "bytes of output messages",
    }
    print(
        markdown(["for each applicant", "measured"], [[text, f"{each[name]:,.0f}"] for name, text in measures.items()])
    )
    plans = [plan(size, each, events_per_second, days, peak) for size in sizes]
    rows = [[name, *(one[name] for one in plans)] for name in plans[0]]
    print("\n" + markdown(["applicants in the state", *(f"{size:,}" for size in sizes)], rows))


if __name__ == "__main__":
    cyclopts.run(main)
