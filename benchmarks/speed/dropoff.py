"""What a drop-off score costs, beside a torch GRU of the same size that gets its inputs ready made."""

import statistics
import tempfile
import time
from pathlib import Path

import cyclopts
import numpy as np
import torch

from benchmarks.dropoff.served import events_of, served_scores
from benchmarks.speed.features import simulated_history
from lendstream.config import Config
from lendstream.history.reader import History
from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
from lendstream.models.dropoff.dropoff_training import train_dropoff
from lendstream.models.dropoff.examples import read_examples

ACTIONS = 20_000


def stream(scorer, batches):
    """The median microseconds an action, the scores by row, and the mean size of a written memory."""
    memories, costs, scores, sizes = {}, [], {}, []
    for rows, owners, indices, events in batches:
        before = [memories.get(owner, b"") for owner in owners]
        started = time.perf_counter()
        after, batch = scorer.score(before, indices, events)
        costs.append((time.perf_counter() - started) * 1e6 / len(events))
        memories.update(zip(owners, after, strict=True))
        scores.update(zip(rows, batch, strict=True))
        sizes += map(len, after)
    return statistics.median(costs), [scores[row] for row in sorted(scores)], statistics.mean(sizes)


def batches_of(order, size, journeys, events):
    for start in range(0, len(order), size):
        rows = order[start : start + size].tolist()
        owners, indices = np.unique(journeys[rows], return_inverse=True)
        yield rows, owners.tolist(), indices.tolist(), [events[row] for row in rows]


def torch_us(size):
    """One step of a GRU with as many units as the three members, and one output."""
    cell, head = torch.nn.GRUCell(26, 72), torch.nn.Linear(72, 1)
    inputs, state, costs = torch.randn(size, 26), torch.zeros(size, 72), []
    with torch.inference_mode():
        for _ in range(200):
            started = time.perf_counter()
            head(cell(inputs, state)).sigmoid().tolist()
            costs.append((time.perf_counter() - started) * 1e6 / size)
    return statistics.median(costs)


def measure(scorer, steps):
    events, journeys, expected = events_of(steps), steps["journey"].to_numpy(), served_scores(scorer, steps).tolist()
    live, replay = steps["step"].to_numpy().argsort(kind="stable"), np.arange(len(steps))
    print(f"{'batch':<36}{'us/action':>10}{'torch, network only':>22}")
    for name, order, size in [
        *(("of different journeys", live, size) for size in (1, 10, 100, 500)),
        *(("of whole journeys", replay, size) for size in (500, 2000)),
    ]:
        cost, scores, memory_bytes = stream(scorer, batches_of(order, size, journeys, events))
        assert scores == expected
        peer = f"{torch_us(size):.1f}" if order is live else ""
        print(f"{f'{size:,} {name}':<36}{cost:10.1f}{peer:>22}")
    print(f"A whole journey's memory has {memory_bytes:.0f} bytes on average.")


def main(*, applicants: int = 5000, work: Path | None = None) -> None:
    """`work` keeps the generated history between runs."""
    with tempfile.TemporaryDirectory() as scratch:
        history = History.open(simulated_history(work or Path(scratch), applicants))
        started = time.perf_counter()
        outcome = train_dropoff(history, Config(), Path(scratch, "model"))
        print(f"Trained on {outcome.summary['journeys']:,} journeys in {time.perf_counter() - started:.1f} s.")
        torch.set_num_threads(1)
        measure(DropoffScorer.load(Path(scratch, "model")), read_examples(history, Config().labels).steps.head(ACTIONS))


if __name__ == "__main__":
    cyclopts.run(main)
