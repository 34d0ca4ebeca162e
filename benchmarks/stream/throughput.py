"""Draining a backlog, and restoring the state that it left."""

import shutil
import time
import urllib.request

import polars as pl
from confluent_kafka import TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.stream.checks import check_outputs
from benchmarks.stream.rig import Rig, wait_for
from lendstream.events.topics import ACTIVITY, DROPOFF_SCORES


def drain(rig: Rig, events: pl.DataFrame, warm_up: int = 0) -> dict[str, float]:
    """The rate between the first commit past the warm-up and a fifth of the rest, and the last commit but one."""
    ours = rig.contender.bundle is not None
    if not ours:
        events = events.filter(topic=ACTIVITY)
    rig.publish(events)
    partitions, seen_at = rig.partitions_of(ACTIVITY), {}
    with rig.consumer(rig.settings.group, **{"isolation.level": "read_uncommitted"}) as group, rig.running() as process:

        def drained() -> bool:
            rig.check_alive()
            if ours:  # Its group offsets move only once a second.
                done = metric(rig, "lendstream_events_total")
            elif rig.contender.commit_interval_s:
                done = sum(max(partition.offset, 0) for partition in group.committed(partitions, timeout=30))
            else:  # Faust commits in fits and starts, so it is credited with each output as soon as that is sent.
                done = sum(group.get_watermark_offsets(partition)[1] for partition in rig.partitions_of(DROPOFF_SCORES))
            seen_at.setdefault(done, time.monotonic())
            return done == len(events)

        # Reading our metrics takes the worker's own time, so a long drain is looked at less often.
        wait_for(drained, "the backlog to drain", every_s=min(len(events) / 1e6, 0.5) if ours else 0.05)
        with open(f"/proc/{process.pid}/status") as status:
            peak_mb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
        if ours:
            wait_for(lambda: metric(rig, "lendstream_parked_applications") == 0, "the last scores")
    check_outputs(rig, events)
    first, *_, last = (done for done in seen_at if warm_up + (len(events) - warm_up) / 5 <= done < len(events))
    return {"events_per_s": (last - first) / (seen_at[last] - seen_at[first]), "peak_mb": peak_mb}


def metric(rig: Rig, name: str) -> float:
    port = rig.wait_for_log(r"/readyz on \S+:(\d+)")[1]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def restore(rig: Rig) -> dict[str, float]:
    """From an empty disk, counted from Faust's assignment of partitions, and from just before ours."""
    shutil.rmtree(rig.folder)
    with rig.running():
        if rig.contender.bundle:
            rig.wait_for_log("is serving")
            began = time.monotonic()
            rig.wait_for_log("Ready")
            seconds, records = time.monotonic() - began, metric(rig, "lendstream_restored_records_total")
        else:
            seconds = float(rig.wait_for_log(r"restored in (\S+) s")[1])
            with rig.consumer() as reader:
                partitions = (
                    TopicPartition(f"{rig.settings.group}-states-changelog", number) for number in range(rig.partitions)
                )
                records = sum(reader.get_watermark_offsets(partition)[1] for partition in partitions)
    return {"records_per_s": records / seconds, "records": records}
