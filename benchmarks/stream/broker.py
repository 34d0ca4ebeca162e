"""A broker that behaves like one that has been in service for a while, although it shares its core with the load."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.stream.rig import LOAD_CORE
from lendstream.simulator.broker import LocalBroker

_JVM_OPTIONS = (
    # A collection stops the broker for 50 to 150 ms. With this much room, none falls within a run.
    *("-Xms4g", "-Xmx4g", "-Xmn3500m", "-XX:MetaspaceSize=256m", "-XX:+UseSerialGC"),
    *("-XX:+AlwaysPreTouch", "-XX:+UseTransparentHugePages"),
    # The compiler works only while no request waits.
    *("-XX:ThreadPriorityPolicy=1", "-XX:CompilerThreadPriority=19"),
)


@contextmanager
def pinned_broker(folder: Path) -> Iterator[LocalBroker]:
    """Pins the caller to the same core."""
    os.sched_setaffinity(0, {LOAD_CORE})
    with LocalBroker(folder, properties={"log.segment.delete.delay.ms": 1000}, jvm_options=_JVM_OPTIONS) as broker:
        yield broker


def collect_garbage(broker: LocalBroker) -> None:
    subprocess.run(["jcmd", str(broker.pid), "GC.run"], check=True, capture_output=True)
