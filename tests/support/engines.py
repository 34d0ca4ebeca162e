"""Drives engines over lists in memory, with an injected clock. For tests of the engine's logic, not of Kafka."""

import json
import random
from collections import defaultdict, namedtuple

from lendstream.events import topics
from lendstream.events.control import MARK_HEADER, REPLAYED_HEADER, WARM_HEADER
from lendstream.events.partitioning import partition_of
from lendstream.store import MemoryStore
from lendstream.times import NEVER

Record = namedtuple("Record", "offset timestamp key value headers")
NOW = 1_800_000_000_000  # 2027-01-15T08:00:00Z


def topic_of(event):
    if "action" in event:
        return topics.ACTIVITY
    if "outcome" in event:
        return topics.OUTCOMES
    return topics.APPLICATIONS if "application_id" in event else topics.APPLICANTS


class Cluster:
    """`owners` lists each engine's partitions. Every step counts as committed, except in `run_chaotically`."""

    def __init__(self, bundle, config=None, partitions=1, owners=None, seed=0, bundles=(), **options):
        from lendstream.config import Config
        from lendstream.engine.deployment import Deployment

        self.bundles, self.options = {each.version: each for each in (bundle, *bundles)}, options
        self.config = Config.model_validate(config or {})
        self.partitions, self.now, self.random = partitions, NOW, random.Random(seed)
        self.logs = defaultdict(list)
        self.stores = {number: MemoryStore() for number in range(partitions)}
        self.outputs = defaultdict(list)
        self.tallies = []
        # By topic and partition, the offset from which an open transaction hides the records.
        self.hidden_from = {}
        self.deploy(Deployment.first(bundle, self.config))
        self.restart(owners)

    def restart(self, owners=None):
        from lendstream.engine.engine import Engine

        self.owners = owners or [list(range(self.partitions))]
        self.engines = [
            Engine({number: self.stores[number] for number in owned}, self.partitions, self.bundles, **self.options)
            for owned in self.owners
        ]
        self.cursors = {place: offset for engine in self.engines for place, offset in engine.positions().items()}

    def write(self, topic, partition, value, key=b"key", headers=(), timestamp=None):
        log = self.logs[topic, partition]
        value = json.dumps(value).encode() if isinstance(value, dict) else value
        log.append(Record(len(log), self.now if timestamp is None else timestamp, key, value, headers))

    def send(self, *events, headers=(), on_time=False):
        """With `on_time`, each record is stamped as if it had been sent when it happened."""
        for event in events:
            key = event["applicant_id"].encode()
            timestamp = event["time"] if on_time else None
            self.write(topic_of(event), partition_of(key, self.partitions), event, key, headers, timestamp)

    def deploy(self, deployment):
        from lendstream.engine.deployment import encode_deployment

        self.deployment = deployment
        for partition in range(self.partitions):
            self.write(topics.CONTROL, partition, encode_deployment(deployment))

    def mark(self, kind, until, covers_from=-NEVER, replay=1):
        mark = {"mark": kind, "replay": replay, "until": until, "covers": [[covers_from, NEVER]]}
        for topic in topics.INPUT_TOPICS:
            for partition in range(self.partitions):
                self.write(topic, partition, mark, headers=[MARK_HEADER])

    def replay(self, events, until=None, warm=False, per_mark=7, close=True, whole=True):
        """With `whole`, nothing happened before the first event."""
        # The versions of an application keep their order.
        events = sorted(events, key=lambda event: event["time"])
        kind, covers_from = "done" if warm else "progress", -NEVER if whole else events[0]["time"]
        for index, event in enumerate(events):
            if index % per_mark == 0:
                self.mark(kind, event["time"], covers_from)
            self.send(event, headers=[WARM_HEADER if warm else REPLAYED_HEADER])
        if close:
            self.mark("done", (events[-1]["time"] if until is None else until) + 1, covers_from)

    def warmed(self):
        """Covers every window up to now, as the warm replay of an empty history would."""
        self.mark("done", self.now)
        return self.run()

    def step(self, index=0, most=lambda place: NEVER, announce=False):
        """One poll of one engine: at most `most(place)` records of each partition, and perhaps word of the rest."""
        from lendstream.engine.ports import FetchResult

        engine, batches = self.engines[index], []
        for place in [(topic, number) for topic in topics.SOURCE_TOPICS for number in self.owners[index]]:
            log, start = self.logs[place], self.cursors.get(place, 0)
            stable = self.hidden_from.get(place, len(log))
            records = [] if place in engine.paused else log[start : min(start + most(place), stable)]
            self.cursors[place] = start + len(records)
            upcoming = log[self.cursors[place] :] if announce and place[0] == topics.APPLICATIONS else ()
            batches.append(FetchResult(*place, records, self.cursors[place], stable, len(log), upcoming))
        result = engine.step(batches, self.now)
        self.tallies.append(result.tally)
        for (topic, partition), records in result.outputs.items():
            for key, value in records:
                if topic == topics.EXCHANGE:
                    self.write(topic, partition, value, key)
                else:
                    self.outputs[topic].append(json.loads(value))
        return result

    def unread(self):
        return any(
            self.cursors.get(place, 0) < self.hidden_from.get(place, len(log)) for place, log in self.logs.items()
        )

    def run(self):
        """Until nothing is left to read."""
        for _ in range(1000):
            for index in range(len(self.engines)):
                self.step(index)
            if not self.unread():
                return self
        raise AssertionError("the engines never caught up")

    def run_chaotically(self, restart_share=0.05):
        """Random polls of random engines, with crashes that deal the partitions anew.

        As in a worker, most commits hold only the partitions that a step relies on, so a crash loses the others' work.
        """
        committed = {number: dict(store) for number, store in self.stores.items()}
        for _ in range(100_000):
            if not self.unread():
                return self.wait(600).wait(600)
            if self.random.random() < restart_share:
                hands = defaultdict(list)
                for number in range(self.partitions):
                    hands[self.random.randrange(3)].append(number)
                    self.stores[number] = MemoryStore(committed[number])
                self.restart(list(hands.values()))
            index, announce = self.random.randrange(len(self.engines)), self.random.random() < 0.3
            relied_on = self.step(index, lambda place: self.random.choice([0, 1, 3, 20, 200]), announce).relies_on
            for number in self.owners[index] if relied_on is None or self.random.random() < 0.1 else relied_on:
                committed[number] = dict(self.stores[number])
        raise AssertionError("the engines never caught up")

    def wait(self, duration_ms):
        self.run()
        self.now += duration_ms
        return self.run()

    def counted(self, kind):
        return sum(tally.irregular[kind] for tally in self.tallies)

    def by_id(self):
        found = {(topic, output["id"]): output for topic, outputs in self.outputs.items() for output in outputs}
        assert len(found) == sum(map(len, self.outputs.values())), "an output was repeated"
        return found

    def personal_keys(self):
        return [key for store in self.stores.values() for key in store if len(key) > 1]
