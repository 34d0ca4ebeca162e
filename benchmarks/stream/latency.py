"""Open-loop load: from the time an event is due to be sent to a `read_committed` subscriber's receipt of its score."""

import gc
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import msgspec
import numpy as np
import polars as pl

from benchmarks.stream.checks import check_outputs, expected_outputs
from benchmarks.stream.load import check_answers, paced, schedule, send_load
from benchmarks.stream.rig import Rig
from benchmarks.stream.traffic import flood
from lendstream.config.kafka import CHANGELOG
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import ACTIVITY, CREDIT_SCORES, DROPOFF_SCORES, INPUT_TOPICS

WARM_UP_S = 4
# An engine that is this far behind when the load ends has not kept up.
GRACE_S = 4
# Faster than a worker, so that the flood is a backlog.
FLOOD_RATE = 400_000


class Caused(msgspec.Struct):
    time: datetime


def under_load(rig: Rig, events: pl.DataFrame, rate: int, seconds: int, flood_size: int = 0) -> dict[str, float]:
    """With a flood, a bot sends that many events as the timing starts, and only other partitions' scores count."""
    if rig.contender.bundle is None:
        events = events.filter(topic=ACTIVITY)
    events = paced(events.tail(len(events) // 2).head(1 + rate * (WARM_UP_S + seconds)), rate)
    events = pl.concat([events, paced(flood(flood_size), FLOOD_RATE, WARM_UP_S)])
    flooded = partition_of(b"bot", rig.partitions) if flood_size else None
    whole = events.with_columns(message=pl.concat_str("head", "tail"))
    probe = '{"event_id":"probe","applicant_id":"probe","application_id":"probe","action":"login","time":%d}'
    probes = pl.DataFrame({"topic": ACTIVITY, "applicant_id": "probe", "message": probe % (time.time() * 1000)})
    whole = pl.concat([probes, whole.select(probes.columns)])
    expected, receipts = expected_outputs(rig, whole).total(), []
    rig.publish(probes)
    events = events.with_columns(topic=rig.settings.topic("") + pl.col("topic"))
    launched = time.monotonic()
    with (
        rig.consumer(**{"fetch.wait.max.ms": 100}) as consumer,
        rig.all_running() as processes,
        ThreadPoolExecutor() as pool,
    ):

        def cpu_s() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        consumer.assign(rig.partitions_of(DROPOFF_SCORES, CREDIT_SCORES))
        while consumer.poll(0.05) is None:
            rig.check_alive()
        figures = {"first_score_s": time.monotonic() - launched}
        # A collection would hold up both the load and the subscriber.
        gc.disable()
        requests = schedule(events, rig.partitions)
        starts_at, load = min(requests) / 1000, pool.submit(send_load, rig.settings.broker, requests)
        timed_from, timed_to, cpu = starts_at + WARM_UP_S, starts_at + WARM_UP_S + seconds, []
        while len(receipts) + 1 < expected and (now := time.time()) < timed_to + GRACE_S:
            if timed_from < now < timed_to and (not cpu or now > cpu[-1][0] + 0.5):
                cpu.append((now, cpu_s()))
            if first := consumer.poll(0.05):
                batch = [first, *consumer.consume(10_000, 0)]
                received = time.time()
                receipts += [(received, message) for message in batch]
        gc.enable()
        check_answers(load.result())
        figures["cpu_share"] = (cpu[-1][1] - cpu[0][1]) / (cpu[-1][0] - cpu[0][0])
        if len(receipts) + 1 < expected:
            kinds = ("dropoff", "credit") if rig.contender.bundle else ("dropoff",)
            return figures | {f"{kind}_{share}_ms": np.inf for kind in kinds for share in ("p50", "p99")}
        time.sleep(1)
        before = cpu_s()
        time.sleep(2)
        figures["idle_cpu_share"] = (cpu_s() - before) / 2
    check_outputs(rig, whole)
    if rig.contender.bundle and not flood_size:
        figures["changelog_per_input_byte"] = rig.stored_bytes(CHANGELOG) / rig.stored_bytes(*INPUT_TOPICS)
    decode, latencies = msgspec.json.Decoder(Caused).decode, defaultdict(list)
    for received, message in receipts:
        if (due := decode(message.value()).time.timestamp()) >= timed_from and message.partition() != flooded:
            latencies["credit" if message.topic().endswith(CREDIT_SCORES) else "dropoff"].append(
                (received - due) * 1000
            )
    for kind, values in latencies.items():
        figures |= {
            f"{kind}_p50_ms": np.median(values),
            f"{kind}_p99_ms": np.percentile(values, 99),
            f"{kind}_scores": len(values),
        }
    return figures
