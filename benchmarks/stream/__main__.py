"""Runs every engine in turn, several times, and prints the medians."""

import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import cyclopts

from benchmarks.stream import traffic
from benchmarks.stream.broker import collect_garbage, pinned_broker
from benchmarks.stream.bundles import default_bundle, own_bundle, wide_bundle
from benchmarks.stream.large_state import on_large_state
from benchmarks.stream.latency import under_load
from benchmarks.stream.rig import Contender, Rig
from benchmarks.stream.throughput import drain, restore

FAUST = Contender("plain Faust")
AT_ONCE = 3000
# Events a second, partitions, and the commit intervals that suit Quix Streams there.
LOADS = (
    (100, 4, [0.001, 0.01]),
    (1000, 4, [0.001, 0.01]),
    (5000, 4, [0.01, 0.03]),
    (10_000, 4, [0.03, 0.1]),
    (10_000, 24, [0.1]),
    (20_000, 4, []),
)
WARM_UP_RUNS = r"latency at 10,000/s \| Lendstream"

# A name, an engine, a partition count, and what to measure.
Run = tuple[str, Contender, int, Callable[[Rig], dict[str, float]]]


def quix(interval_s: float) -> Contender:
    return Contender(f"Quix Streams ({interval_s * 1000:g} ms)", commit_interval_s=interval_s)


def runs(work: Path, histories: Iterable[Path]) -> Iterator[Run]:
    ours, wide = Contender("Lendstream", default_bundle(work)), Contender("Lendstream, 200 features", wide_bundle(work))
    events = traffic.simulated(work, 8000)
    crowd, thin_crowd = traffic.crowded(events, AT_ONCE), traffic.crowded(events, 10)
    # A rate needs two commits within the timed part, even on a fast machine.
    sizes = {ours: len(events), quix(5): 400_000, FAUST: 20_000}

    def backlog(size: int) -> Callable:
        return lambda rig: drain(rig, events.head(size))

    def crowded_backlog(size: int) -> Callable:
        return lambda rig: (
            drain(rig, traffic.stamped(crowd.head(size)))
            | (restore(rig) if rig.partitions == 4 and not rig.contender.commit_interval_s else {})
        )

    def applications(rig: Rig) -> dict[str, float]:
        return drain(rig, traffic.stamped(traffic.applications_alone(crowd, 30_000)))

    def load(rate: int, seconds: int, flood_size: int = 0) -> Callable:
        return lambda rig: under_load(rig, crowd if rate > 1000 else thin_crowd, rate, seconds, flood_size)

    for partitions in 4, 24:
        for contender, size in sizes.items():
            yield "throughput", contender, partitions, backlog(size)
    for contender, size in sizes.items():
        yield "throughput, crowded", contender, 4, crowded_backlog(size)
    yield "throughput, crowded", ours, 24, crowded_backlog(len(events))
    for history in histories:
        whole = traffic.of_history(history)
        for contender in Contender("Lendstream", own_bundle(work, history)), quix(1), FAUST:
            own_events = whole.head(sizes.get(contender, len(whole)))
            yield f"throughput, {history.name}", contender, 4, partial(drain, events=own_events)
    yield "throughput, applications", ours, 4, applications
    yield "growth, features", wide, 4, backlog(len(events))
    for population in 100_000, 1_000_000:
        large = partial(on_large_state, work=work, events=crowd, population=population)
        yield f"growth, {population:,} applicants", ours, 4, large
    for rate, partitions, intervals_s in LOADS:
        for contender in ours, *map(quix, intervals_s):
            yield f"latency at {rate:,}/s", contender, partitions, load(rate, seconds=20 if rate < 1000 else 8)
    two = replace(ours, name="Lendstream, two workers", workers=2)
    for partitions in 4, 12, 24:
        yield "latency at 1,000/s", two, partitions, load(1000, seconds=20)
    for contender, partitions in (ours, 4), (two, 12):
        yield "latency beside a flood", contender, partitions, load(1000, seconds=8, flood_size=200_000)


def main(
    *histories: Path,
    work: Path | None = None,
    only: list[str] | None = None,
    repeats: int = 3,
    out: Path | None = None,
) -> None:
    """Time the worker beside its peers.

    Parameters
    ----------
    histories
        Also drain each of these, with a bundle trained on it.
    work
        Keep the generated traffic and bundles in this folder.
    only
        Just the runs whose line of the table matches this regular expression. May be repeated.
    repeats
        How many times each run is made.
    out
        Also write every run's figures to this JSON file.
    """
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        (work := work or Path(scratch)).mkdir(exist_ok=True)
        known = {
            f"{name} | {contender.name} | {partitions} partitions": (contender, partitions, measure)
            for name, contender, partitions, measure in runs(work, histories)
        }
        with pinned_broker(Path(scratch, "kafka")) as broker:

            def run(label: str) -> dict[str, float]:
                contender, partitions, measure = known[label]
                collect_garbage(broker)
                with Rig(contender, broker.address, Path(scratch), partitions) as rig:
                    return measure(rig)

            for label in 2 * matching(known, [WARM_UP_RUNS]):
                run(label)
            for label in repeats * matching(known, only or [""]):
                results[label].append(run(label))
                print(label, _line(results[label][-1:]), file=sys.stderr, flush=True)
                if out:
                    out.write_text(json.dumps(results, indent=1))
    for label, figures in results.items():
        print(label, _line(figures))


def matching(labels: Iterable[str], patterns: list[str]) -> list[str]:
    return [label for label in labels if any(re.search(pattern, label) for pattern in patterns)]


def _line(repeats: list[dict[str, float]]) -> str:
    names = dict.fromkeys(name for figures in repeats for name in figures)
    medians = {name: median(figures[name] for figures in repeats if name in figures) for name in names}
    return "| " + ", ".join(
        f"{name} {value:,.{0 if value >= 100 else 3 if value < 1 else 1}f}" for name, value in medians.items()
    )


if __name__ == "__main__":
    cyclopts.run(main)
