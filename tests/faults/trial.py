"""One run of the suite."""

import uuid
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from random import Random

from lendstream.config.kafka import KafkaSettings
from lendstream.simulator.broker import LocalBroker
from lendstream.streams.topics import ensure_topics
from tests.faults.audit import compare_outputs, compare_stores
from tests.faults.feed import Feed
from tests.faults.fleet import Fleet
from tests.support.workers import wait_until_processed


@dataclass
class Verdict:
    sent: Counter
    outputs: int
    stores: int
    # By kind. Each list is empty if all is well.
    wrong: dict

    @property
    def wrong_counts(self):
        return {kind: len(found) for kind, found in self.wrong.items() if found}


def new_broker(folder):
    return LocalBroker(folder, properties={"log.cleaner.backoff.ms": 300})


def run_trial(broker, folder, history, bundle, expected, faults, *, seed, partitions, standbys, fencing=True):
    """`expected` is what `expected_outputs` gave for this history and bundle."""
    settings = KafkaSettings(broker=broker.address, prefix=f"faults-{uuid.uuid4().hex[:8]}")
    ensure_topics(settings, partitions)
    # Some faults wait for traffic, and use more than their own portion.
    with (
        # An unfenced commit also corrupts the state, which may crash a worker. The outputs so far are still compared.
        nullcontext() if fencing else suppress(AssertionError),
        Feed(history, settings, len(faults) * 5 // 4 + 3, Random(seed)) as feed,
        Fleet(broker, settings, bundle, folder, feed, Random(seed), standbys, fencing) as fleet,
    ):
        for fault in faults:
            fleet.suffer(fault)
        feed.finish()
        wait_until_processed(settings, *fleet.workers)
        fleet.stop()
    outputs, wrong = compare_outputs(settings, history, expected, feed.spoiled)
    stores, wrong["store keys"] = compare_stores(settings, folder)
    return Verdict(feed.sent, outputs, stores, wrong)
