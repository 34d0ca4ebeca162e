"""Draining a backlog, and restoring the state that it left."""

import shutil
import time

import polars as pl
import psutil
from confluent_kafka import TopicPartition

from benchmarks.stream.checks import check_outputs
from benchmarks.stream.rig import Rig, wait_for
from lendstream.events.topics import ACTIVITY, DROPOFF_SCORES


def drain(rig: Rig, events: pl.DataFrame) -> dict[str, float]:
    if rig.contender.bundle is None:
        events = events.filter(topic=ACTIVITY)
    rig.publish(events)
    with rig.running() as process:
        figures = time_drain(rig, process, len(events))
    check_outputs(rig, events)
    return figures


def time_drain(rig: Rig, process: psutil.Process, count: int) -> dict[str, float]:
    """The rate between the first commit past a fifth of the events, and the last commit but one."""
    ours, partitions, seen_at = rig.contender.bundle is not None, rig.partitions_of(ACTIVITY), {}
    with rig.consumer(rig.settings.group, **{"isolation.level": "read_uncommitted"}) as group:

        def drained() -> bool:
            rig.check_alive()
            if ours:  # Its group offsets move only once a second.
                done = rig.metric("lendstream_events_total")
            elif rig.contender.commit_interval_s:
                done = sum(max(partition.offset, 0) for partition in group.committed(partitions, timeout=30))
            else:  # Faust commits in fits and starts, so it is credited with each output as soon as that is sent.
                done = sum(group.get_watermark_offsets(partition)[1] for partition in rig.partitions_of(DROPOFF_SCORES))
            seen_at.setdefault(done, time.monotonic())
            return done == count

        # Reading our metrics takes the worker's own time, so a long drain is looked at less often.
        wait_for(drained, "the backlog to drain", every_s=min(max(count / 1e6, 0.2), 0.5) if ours else 0.05)
    with open(f"/proc/{process.pid}/status") as status:
        peak_mb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    if ours:
        wait_for(lambda: rig.metric("lendstream_parked_applications") == 0, "the last scores")
    first, *_, last = (done for done in seen_at if count / 5 <= done < count)
    return {"events_per_s": (last - first) / (seen_at[last] - seen_at[first]), "peak_mb": peak_mb}


def restore(rig: Rig) -> dict[str, float]:
    """From an empty disk, counted from Faust's assignment of partitions, and from just before ours."""
    shutil.rmtree(rig.folder)
    with rig.running():
        if rig.contender.bundle:
            return time_restore(rig)
        seconds = float(rig.wait_for_log(r"restored in (\S+) s")[1])
    with rig.consumer() as reader:
        changelog = f"{rig.settings.group}-states-changelog"
        partitions = (TopicPartition(changelog, number) for number in range(rig.partitions))
        records = sum(reader.get_watermark_offsets(partition)[1] for partition in partitions)
    return {"records_per_s": records / seconds, "records": records, "restore_s": seconds}


def time_restore(rig: Rig) -> dict[str, float]:
    rig.wait_for_log("is serving")
    began = time.monotonic()
    rig.wait_for_log("Ready")
    seconds, records = time.monotonic() - began, rig.metric("lendstream_restored_records_total")
    return {"records_per_s": records / seconds, "records": records, "restore_s": seconds}
