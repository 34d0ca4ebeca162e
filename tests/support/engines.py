"""Drives engines over lists in memory, with an injected clock. For tests of the engine's logic, not of Kafka."""

import json
import random
from collections import defaultdict, namedtuple

from lendstream.events import topics
from lendstream.events.control import REPLAYED_HEADER, WARM_HEADER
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
    """`owners` lists each engine's partitions. Every step counts as committed."""

    def __init__(self, bundle, config=None, partitions=1, owners=None, seed=0, **options):
        from lendstream.config import Config

        self.bundle, self.config, self.options = bundle, Config.model_validate(config or {}), options
        self.partitions, self.now, self.random = partitions, NOW, random.Random(seed)
        self.logs = defaultdict(list)
        self.stores = {number: MemoryStore() for number in range(partitions)}
        self.outputs = defaultdict(list)
        self.tallies = []
        self.restart(owners)

    def restart(self, owners=None):
        from lendstream.engine.core import Engine

        self.owners = owners or [list(range(self.partitions))]
        self.engines = [
            Engine(
                self.bundle,
                self.config,
                {number: self.stores[number] for number in owned},
                self.partitions,
                **self.options,
            )
            for owned in self.owners
        ]
        self.cursors = {lane: offset for engine in self.engines for lane, offset in engine.positions().items()}

    def write(self, topic, partition, value, key=b"key", headers=(), timestamp=None):
        log = self.logs[topic, partition]
        value = json.dumps(value).encode() if isinstance(value, dict) else value
        log.append(Record(len(log), self.now if timestamp is None else timestamp, key, value, headers))

    def send(self, *events, headers=()):
        for event in events:
            key = event["applicant_id"].encode()
            self.write(topic_of(event), partition_of(key, self.partitions), event, key, headers)

    def command(self, **command):
        for partition in range(self.partitions):
            self.write(topics.CONTROL, partition, command)

    def mark(self, kind, until, replay="r1"):
        for topic in topics.INPUT_TOPICS:
            for partition in range(self.partitions):
                self.write(topic, partition, {"mark": kind, "replay": replay, "until": until})

    def replay(self, events, until=None, warm=False, per_mark=7, close=True, replay="r1", start=None):
        events = sorted(events, key=lambda event: (event["time"], event["event_id"]))
        self.mark("open", events[0]["time"] if start is None else start, replay)
        for index, event in enumerate(events):
            if index and index % per_mark == 0:
                self.mark("progress", event["time"], replay)
            self.send(event, headers=[WARM_HEADER if warm else REPLAYED_HEADER])
        if close:
            self.mark("close", (events[-1]["time"] if until is None else until) + 1, replay)

    def step(self, index=0, most=lambda lane: NEVER, announce=False):
        """One poll of one engine, bringing at most `most(lane)` records of each lane, and perhaps word of the rest."""
        from lendstream.engine.ports import FetchResult

        engine, fetched = self.engines[index], []
        for lane in [(topic, number) for topic in topics.SOURCE_TOPICS for number in self.owners[index]]:
            log, start = self.logs[lane], self.cursors.get(lane, 0)
            records = [] if lane in engine.paused else log[start : start + most(lane)]
            self.cursors[lane] = start + len(records)
            upcoming = log[self.cursors[lane] :] if announce and lane[0] == topics.APPLICATIONS else ()
            fetched.append(FetchResult(*lane, records, self.cursors[lane], len(log), len(log), upcoming))
        result = engine.step(fetched, self.now)
        self.tallies.append(result.tally)
        for (topic, partition), records in result.outputs.items():
            for key, value in records:
                if topic == topics.EXCHANGE:
                    self.write(topic, partition, value, key)
                else:
                    self.outputs[topic].append(json.loads(value))

    def unread(self):
        return any(self.cursors.get(lane, 0) < len(log) for lane, log in self.logs.items())

    def run(self):
        """Until nothing is left to read."""
        for _ in range(1000):
            for index in range(len(self.engines)):
                self.step(index)
            if not self.unread():
                return self
        raise AssertionError("the engines never caught up")

    def run_chaotically(self, restart_share=0.05):
        """Random polls of random engines, with restarts that deal the partitions anew."""
        for _ in range(100_000):
            if not self.unread():
                return self.wait(600).wait(600)
            if self.random.random() < restart_share:
                hands = defaultdict(list)
                for number in range(self.partitions):
                    hands[self.random.randrange(3)].append(number)
                self.restart(list(hands.values()))
            index, announce = self.random.randrange(len(self.engines)), self.random.random() < 0.3
            self.step(index, lambda lane: self.random.choice([0, 1, 3, 20, 200]), announce)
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
        return [key for store in self.stores.values() for key in store if key not in (b"p", b"r")]
