"""The long form of the live fault suite. It fails unless the oracle finds nothing wrong."""

import logging
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import cyclopts

from lendstream.simulator import broker
from tests.faults.live.brokers import Brokers
from tests.faults.live.injector import GROUPS
from tests.faults.live.live_trial import run_live_trial


def main(*, rounds: int = 50, seed: int = 0, kafka: str | None = None, work: Path | None = None) -> None:
    """Send live traffic through three brokers, the workers and the services, while all of them fail in turn.

    Parameters
    ----------
    rounds
        Each has four faults that overlap: of a broker, of a worker, of a service, and a quota or an open transaction.
    seed
        Chooses the faults and the traffic. Their timing differs from run to run all the same.
    kafka
        Another version of Apache Kafka to run, such as 4.4.0.
    work
        Keep the logs, the state folders and what was sent in this new folder.
    """
    for library in ("kafka", "aiokafka", "lendstream"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    broker.KAFKA_VERSION = kafka or broker.KAFKA_VERSION
    random, began = Random(seed), time.monotonic()
    turns = [[fault for _ in range(rounds) for fault in random.sample(group, len(group))][:rounds] for group in GROUPS]

    def tell(faults: tuple[str, ...]) -> None:
        print(f"{time.monotonic() - began:4.0f} s: {', '.join(faults)}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        (work := work or Path(scratch)).mkdir(exist_ok=True)
        brokers = Brokers(work / "kafka")
        try:
            brokers.start()
            findings = run_live_trial(brokers, work, zip(*turns, strict=True), seed=seed, tell=tell)
        finally:
            brokers.kill()
    print(dict(Counter(fault for faults in turns for fault in faults)))
    print(f"{time.monotonic() - began:.0f} s: {dict(findings.counts)}")
    if findings.wrong:
        sys.exit("\n".join(f"{len(found)} {kind}: {found[:8]}" for kind, found in findings.wrong.items()))
    print("nothing wrong")


if __name__ == "__main__":
    cyclopts.run(main)
