"""Ingest without Kafka, and random traffic for it."""

import asyncio
import json
import random
import tomllib
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from lendstream.engine.ports import FetchResult
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import APPLICANTS, DEAD_LETTERS, INPUT_TOPICS
from lendstream.history.mapping.schema import Mapping
from lendstream.services.ingest.converter import converters_by_origin
from lendstream.services.ingest.processor import IngestProcessor, Plan
from lendstream.store import MemoryStore
from lendstream.streams.connecting import open_admin
from lendstream.streams.topics import INBOX, INGEST_EXCHANGE, Topic
from lendstream.times import DAY_MS, MINUTE_MS, NEVER, now_ms
from tests.support.engines import Record
from tests.support.kafka import as_bytes

EXAMPLES = Path(__file__).parents[2] / "examples/live"
START = now_ms() // DAY_MS * DAY_MS - 4 * DAY_MS + 1


class Ingest:
    """A step counts as committed, unless it is told to die. The lender's topics have `widths` partitions."""

    def __init__(self, mapping, partitions=1, widths=None, registry=None):
        self.mapping = Mapping.model_validate(tomllib.loads(mapping))
        named = {
            table.topic: (widths or {}).get(table.topic, 1) for table in self.mapping.tables.values() if table.topic
        }
        counts = dict.fromkeys((INBOX, INGEST_EXCHANGE, APPLICANTS), partitions) | named
        topics = {name: Topic(name, count, 1) for name, count in counts.items()}
        self.plan = Plan(self.mapping, converters_by_origin(self.mapping), topics, registry)
        self.stores = {number: MemoryStore() for number in range(partitions)}
        self.logs, self.outputs, self.now = defaultdict(list), defaultdict(list), now_ms()
        self.events = []
        self.restart([list(self.stores)])

    def restart(self, owners):
        self.owners = owners
        self.processors = [
            IngestProcessor(self.plan, {number: self.stores[number] for number in owned}, lambda: self.now)
            for owned in owners
        ]
        self.cursors = {place: offset for each in self.processors for place, offset in each.positions().items()}

    def send(self, topic, *messages, key=b"key"):
        log = self.logs[topic, partition_of(key, self.plan.topics[topic].partition_count)]
        for message in messages:
            log.append(Record(len(log), self.now, key, message and as_bytes(message), ()))
        return self

    def step(self, index, most=lambda: NEVER, dies=False):
        self.now += 1
        processor, batches = self.processors[index], []
        before = {number: MemoryStore(store) for number, store in self.stores.items()} if dies else None
        for place in self.plan.places(set(self.owners[index])):
            if place not in processor.paused():
                log, start = self.logs[place], self.cursors.get(place, 0)
                records = log[start : start + most()]
                self.cursors[place] = start + len(records)
                batches.append(FetchResult(*place, records, self.cursors[place], len(log), len(log)))
        if self.plan.registry:
            asyncio.run(processor.prepare(batches))
        result = processor.step(batches, self.now)
        if dies:
            self.stores = before
            return
        for place, records in result.outputs.items():
            log = self.logs[place]
            for key, value in records:
                log.append(Record(len(log), self.now, key, value, ()))
                self.outputs[place.topic] += [json.loads(value)] if place.topic != INGEST_EXCHANGE else []
                self.events += [json.loads(value)] if place.topic in INPUT_TOPICS else []

    def run(self):
        for _ in range(4):
            for index in range(len(self.owners)):
                self.step(index)
        return self

    def run_chaotically(self, chance, steps):
        """Short polls, and deaths after which the partitions are dealt anew."""
        for _ in range(steps):
            dies = chance.random() < 0.15
            self.step(chance.randrange(len(self.owners)), lambda: chance.choice([0, 2, 15, 40]), dies)
            if dies:
                hands = defaultdict(list)
                for number in self.stores:
                    hands[chance.randrange(3)].append(number)
                self.restart(list(hands.values()))

    def rows(self, topic, *fields):
        return [tuple(event.get(field) for field in fields) for event in self.outputs[topic]]

    @property
    def errors(self):
        return [letter["error"] for letter in self.outputs[DEAD_LETTERS]]


def change(op, changed_ms, **row):
    """Debezium's envelope, as it is without a schema."""
    before, after = (row, None) if op == "d" else (None, row)
    return {"before": before, "after": after, "op": op, "source": {"ts_ms": changed_ms}, "ts_ms": changed_ms + 7}


MAPPING = """
whole_from_start = true
missing = -999
strip = "$"
decimal = "."

[tables.clicks]
topic = "PREFIXclicks"
file = "clicks.jsonl"
derive.page = "LOWER(name)"

[tables.logins]
topic = "PREFIXlogins"
file = "logins.jsonl"

[tables.loans]
topic = "PREFIXloans"
file = "loans.jsonl"

[[visitors]]
table = "logins"
visitor_id = "cookie"
applicant_id = "user"
time = "at"

[[activity]]
table = "clicks"
unless = { name = "ping" }
applicant_id = "user"
visitor_id = "cookie"
time = "at"
action = "page"
journey = { gap = "30m" }
attributes.device = { kind = "text", column = "context.device" }
attributes.amount = { kind = "number", column = "form.amount" }

[[applications]]
table = "loans"
application_id = "id"
applicant_id = "customer"
visitor_id = "cookie"
time = "applied_at"
attributes = { amount = "number", device = "text" }

[[outcomes]]
table = "loans"
application_id = "id"
outcome = { column = "status", values = { new = [], yes = "approved", no = "rejected" } }
"""
WIDTHS = {"clicks": 5, "logins": 1, "loans": 2}


def random_traffic(seed, count):
    """(topic, key, message) in order of time: people with several cookies, some shared, and loans that change."""
    chance, time_ms, loans = random.Random(seed), START, []
    for number in range(count):
        time_ms += chance.choice([1, 900, 20_000, 3 * MINUTE_MS, 9 * MINUTE_MS])
        person = number // 40 + chance.randrange(3)
        user, cookie = f"u{person}", f"c{person + (chance.random() < 0.04)}-{chance.randrange(3)}"
        at, kind = datetime.fromtimestamp(time_ms / 1000, UTC).isoformat(), chance.random()
        device = f"d{chance.randrange(3)}"
        if kind < 0.75:
            click = {"cookie": cookie, "at": chance.choice([at, time_ms]), "context": {"device": device}}
            click |= {"name": chance.choice(["Form", "Rates", "ping"]), "user": user if chance.random() < 0.1 else None}
            yield "clicks", cookie, click | {"form": {"amount": chance.choice([250, "$1,200.50", -999, None])}}
        elif kind < 0.8:
            yield "logins", user, {"cookie": cookie, "user": user, "at": at}
        elif kind < 0.88 or not loans:
            loan = {"id": number, "cookie": cookie, "applied_at": time_ms * 1000, "status": "new", "device": device}
            loans.append(loan | {"amount": 500, "customer": user if chance.random() < 0.8 else None})
            yield "loans", str(number), change("c", time_ms, **loans[-1])
        else:
            loan = chance.choice(loans[-4:])
            loan |= chance.choice([{"amount": 500}, {"amount": 800}, {"status": "yes"}, {"status": "no"}, {"note": at}])
            yield "loans", str(loan["id"]), change("u", time_ms, **loan)


def create_topics(settings, widths):
    """The lender's topics. They take the prefix too, so that they are deleted with it."""
    wanted = {
        settings.topic(name): {"num_partitions": count, "replication_factor": 1} for name, count in widths.items()
    }
    with open_admin(settings) as admin:
        admin.create_topics(wanted)
        admin.wait_for_topics(list(wanted))
