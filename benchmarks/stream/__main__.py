"""Runs every engine in turn, several times, and prints the medians."""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import cyclopts

from benchmarks.stream import traffic
from benchmarks.stream.bundles import default_bundle, wide_bundle
from benchmarks.stream.latency import under_load
from benchmarks.stream.rig import LOAD_CORE, Contender, Rig
from benchmarks.stream.throughput import drain, restore
from lendstream.simulator.broker import LocalBroker

FAUST = Contender("plain Faust")
AT_ONCE = 3000
# The JVM's optimising compiler would take more of the load's core, for minutes, than the requests do.
JVM_OPTIONS = "-Xms768m", "-Xmx768m", "-XX:+AlwaysPreTouch", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"

# A name, an engine, a partition count, and what to measure.
Run = tuple[str, Contender, int, Callable[[Rig], dict[str, float]]]


def quix(interval_s: float) -> Contender:
    return Contender(f"Quix Streams ({interval_s * 1000:g} ms)", commit_interval_s=interval_s)


def runs(work: Path) -> Iterator[Run]:
    ours, wide = Contender("Lendstream", default_bundle(work)), Contender("Lendstream, 200 features", wide_bundle(work))
    events = traffic.simulated(work, 8000)
    crowd, thin_crowd = traffic.crowded(events, AT_ONCE), traffic.crowded(events, 10)
    sizes = {ours: len(events), quix(5): 200_000, FAUST: 20_000}

    def backlog(size: int) -> Callable:
        return lambda rig: drain(rig, events.head(size))

    def crowded_backlog(size: int) -> Callable:
        return lambda rig: (
            drain(rig, traffic.stamped(crowd.head(size)))
            | (restore(rig) if rig.partitions == 4 and not rig.contender.commit_interval_s else {})
        )

    def growth(population: int) -> Callable:
        first, rest = traffic.among(crowd, population)
        both = first.vstack(rest.select(first.columns))
        return lambda rig: drain(rig, traffic.stamped(both), warm_up=population)

    def load(rate: int, seconds: int = 10) -> Callable:
        return lambda rig: under_load(rig, crowd if rate >= 10_000 else thin_crowd, rate, seconds)

    for partitions in 4, 24:
        for contender, size in sizes.items():
            yield "throughput", contender, partitions, backlog(size)
    for contender, size in sizes.items():
        yield "throughput, crowded", contender, 4, crowded_backlog(size)
    yield "throughput, crowded", ours, 24, crowded_backlog(len(events))
    yield "growth, features", wide, 4, backlog(len(events))
    for population in 100_000, 1_000_000:
        yield f"growth, {population:,} applicants", ours, 4, growth(population)
    for contender in ours, quix(0.03), quix(0.1):
        yield "latency at 10,000/s", contender, 4, load(10_000)
    for contender in ours, quix(0.1):
        yield "latency at 10,000/s", contender, 24, load(10_000)
    for contender in ours, quix(0.01):
        yield "latency at 100/s", contender, 4, load(100, seconds=15)
    for contender in ours, quix(0.01):
        yield "latency at 1,000/s", contender, 4, load(1000, seconds=8)
    yield "latency at 25,000/s", ours, 4, load(25_000, seconds=8)


def main(
    *,
    work: Path | None = None,
    only: list[str] | None = None,
    repeats: int = 3,
    out: Path | None = None,
    prepare: bool = False,
) -> None:
    """Time the worker beside its peers.

    Parameters
    ----------
    work
        Keep the generated traffic and bundles in this folder.
    only
        Just the runs whose line of the table matches this regular expression. May be repeated.
    repeats
        How many times each run is made.
    out
        Also write every run's figures to this JSON file.
    prepare
        Only generate the traffic and bundles.
    """
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        (work := work or Path(scratch)).mkdir(exist_ok=True)
        chosen = {
            f"{name} | {contender.name} | {partitions} partitions": (contender, partitions, measure)
            for name, contender, partitions, measure in runs(work)
        }
        if prepare:
            return
        os.sched_setaffinity(0, {LOAD_CORE})
        with LocalBroker(
            Path(scratch, "kafka"),
            properties={"log.segment.delete.delay.ms": 1000},
            jvm_options=JVM_OPTIONS,
        ) as broker:
            for _ in range(repeats):
                for label, (contender, partitions, measure) in chosen.items():
                    if not only or any(re.search(pattern, label) for pattern in only):
                        with Rig(contender, broker.address, Path(scratch), partitions) as rig:
                            results[label].append(measure(rig))
                        print(label, _line(results[label][-1:]), file=sys.stderr, flush=True)
                        if out:
                            out.write_text(json.dumps(results, indent=1))
    for label, figures in results.items():
        print(label, _line(figures))


def _line(repeats: list[dict[str, float]]) -> str:
    names = dict.fromkeys(name for figures in repeats for name in figures)
    medians = {name: median(figures[name] for figures in repeats if name in figures) for name in names}
    return "| " + ", ".join(
        f"{name} {value:,.{0 if value >= 100 else 3 if value < 1 else 1}f}" for name, value in medians.items()
    )


if __name__ == "__main__":
    cyclopts.run(main)
