"""A worker on a state far larger than its caches: a restore, a backlog, and a takeover by a standby."""

import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from benchmarks.sizing import step_each
from benchmarks.stream import traffic
from benchmarks.stream.checks import check_outputs
from benchmarks.stream.rig import PATIENCE_S, Rig, wait_for
from benchmarks.stream.throughput import time_drain, time_restore
from lendstream.config.kafka import CHANGELOG
from lendstream.events.partitioning import partition_of
from lendstream.models.bundle import Bundle
from lendstream.store import MemoryStore
from lendstream.times import DAY_MS, now_ms

TEMPLATES = 500
_PAST_MS = 20 * DAY_MS
_IDS = '("(?:event|application)_id":")'


def on_large_state(rig: Rig, work: Path, events: pl.DataFrame, population: int) -> dict[str, float]:
    """`events` are crowded ones. They are moved onto the members of the population."""
    figures = {"state_gb": _fill_changelog(rig, _templates(Bundle.load(rig.contender.bundle), work), population) / 1e9}
    backlog = traffic.stamped(traffic.among(events, population))
    rig.publish(backlog)
    with ExitStack() as standby:
        with rig.running() as first:
            figures |= time_restore(rig) | time_drain(rig, first, len(backlog))
            standby.enter_context(rig.running(1))
            rig.wait_for_partitions(rig.partitions // 2, 1)
            wait_for(lambda: rig.metric("lendstream_restored_records_total", 1) >= figures["records"], "the standby", 1)
            wait_for(lambda: rig.metric("lendstream_standby_lag_messages", 1) == 0, "the standby to catch up", 1)
            first.kill()
            killed_at = time.monotonic()
        rig.wait_for_partitions(rig.partitions, 1)
        figures["takeover_s"] = time.monotonic() - killed_at
    check_outputs(rig, backlog)
    return figures


def _templates(bundle: Bundle, work: Path) -> list[list[tuple[bytes, bytes]]]:
    """The records that the engine stores for each of the first members, after all of a simulated applicant's events."""
    events = traffic.crowded(traffic.simulated(work, TEMPLATES, seed=102), TEMPLATES)
    number = pl.col("applicant_id").rank("dense") - 1
    # So that no id of theirs recurs in the timed traffic.
    events = traffic.renamed(events, number).with_columns(pl.col("head", "tail").str.replace_all(_IDS, "${1}old-"))
    began_ms, gap_ms = now_ms() - _PAST_MS - DAY_MS, _PAST_MS // len(events)
    store, found = MemoryStore(), defaultdict(list)
    timed = (
        (time_ms := began_ms + index * gap_ms, topic, applicant_id, f"{head}{time_ms}{tail}".encode())
        for index, (topic, applicant_id, head, tail) in enumerate(events.iter_rows())
    )
    assert sum(step.tally.events.total() for step in step_each(bundle, store, timed)) == len(events)
    for key, value in store.items():
        if (at := key.find(b"member-")) >= 0:
            found[key[at : at + len(traffic.MEMBER % 0)]].append((key, value))
    return [found[member] for member in sorted(found)]


def _fill_changelog(rig: Rig, templates: list[list[tuple[bytes, bytes]]], population: int) -> int:
    """Gives each member a copy of one template's records, as a compacted changelog holds them. Returns their size."""
    producer, topic, size = rig.producer(linger_ms=50), rig.settings.topic(CHANGELOG), 0
    for number in range(population):
        member, template = ((traffic.MEMBER % each).encode() for each in (number, number % len(templates)))
        partition = partition_of(member, rig.partitions)
        for key, value in templates[number % len(templates)]:
            producer.produce(topic, value, key.replace(template, member), partition)
            size += len(key) + len(value)
        if number % 10_000 == 0:
            producer.flush(PATIENCE_S)
    assert producer.flush(PATIENCE_S) == 0
    return size
