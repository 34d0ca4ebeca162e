"""Writes the fixtures. It runs only against a checkout of afcddbc, so its imports keep that commit's names.

    cd CHECKOUT && PYTHONPATH=. python PATH/write_fixtures.py SCRATCH_FOLDER HOST:PORT

HOST:PORT is a Kafka broker. Bundles that the scratch folder already holds are not trained again.
"""

# isort: skip_file
import json
import random
import shutil
import subprocess
import sys
import tarfile
import time
import tomllib
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import msgspec
import polars as pl

from lendstream import cli
from lendstream.config import load_config
from lendstream.config.labels import LabelSettings
from lendstream.engine import keys
from lendstream.events import topics
from lendstream.events.partitioning import partition_of
from lendstream.features.entities import entity_key
from lendstream.history.labels import credit_labels
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.models.bundle import Bundle
from lendstream.monitor.bundles import Bundles
from lendstream.monitor.core import Monitor
from lendstream.monitor.hosts import add_replay, live_page
from lendstream.monitor.store import export_person
from lendstream.services.http import Listener
from lendstream.simulator.lender import simulate
from lendstream.simulator.local_replay import replay_in_process
from lendstream.store import MemoryStore
from lendstream.streams import topics as kafka_topics
from lendstream.streams.connecting import open_producer
from lendstream.streams.reading import Reader
from tests.support.engines import Cluster, Record
from tests.support.kafka import fresh_prefix, kafka_arguments, records_of
from tests.support.workers import WorkerProcess, wait_until, wait_until_processed, write_feature_bundle

HERE = Path(__file__).resolve().parent
CONFIG_FILE = HERE / "lendstream.toml"
CONFIG = tomllib.loads(CONFIG_FILE.read_text())

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
LIVE_FROM = 1_767_603_600_000  # 2026-01-05T09:00:00Z
WARM_FROM = LIVE_FROM - 45 * DAY
STOPPED = LIVE_FROM + 29 * HOUR  # 14:00 in UTC, and so in quiet hours in Tokyo.
PARTITIONS = 2
FORM = [
    *("start_application", "view_loan", "focus_amount", "error_amount", "error_amount", "help_amount"),
    *("enter_amount", "view_rates", "save_for_later", "resume_application", "save_loan", "view_person"),
]
MAPPING = """
tables = { clicks.file = "clicks.csv", loans.file = "loans.csv", outcomes.file = "outcomes.csv" }

[[activity]]
table = "clicks"
applicant_id = "applicant_id"
application_id = "application_id"
time = "time"
action = "action"
attributes = { amount = "number", category = "text", device_id = "text" }

[[applications]]
table = "loans"
applicant_id = "applicant_id"
application_id = "application_id"
time = "time"
attributes = { income = "number", purpose = "text", has_credit_card = "flag", device_id = "text", phone = "text" }

[[outcomes]]
table = "outcomes"
application_id = "application_id"
time = "time"
outcome.column = "outcome"
period = "period"
"""


def lendstream(*arguments):
    cli.main(list(map(str, arguments)))


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(
        msgspec.json.format(msgspec.json.encode(content, enc_hook=lambda model: model.model_dump()), indent=1)
    )


def write_bundles(scratch, out):
    if not (scratch / "challenger").exists():
        simulate(1200, 7, scratch / "lender")
        more = (
            'account_applications_7d = { aggregate = "count", on = "applications", by = "bank_account", window = "7d" }'
        )
        text = CONFIG_FILE.read_text().replace("[policy]", f'{more}\n[credit]\nmodel = "xgboost"\n[policy]')
        (scratch / "challenger.toml").write_text(text)
        lendstream("train", scratch / "lender", "--config", CONFIG_FILE, "--out", scratch / "serving")
        lendstream(
            "train", scratch / "lender", "--config", scratch / "challenger.toml", "--out", scratch / "challenger"
        )
    for name in "serving", "challenger":
        shutil.copytree(scratch / name, out / "bundles" / name)
    fewer = {name: CONFIG["features"][name] for name in ("actions_1d", "device_people_30d")}
    write_feature_bundle(out / "bundles" / "previous", fewer)
    return {path.name: Bundle.load(path) for path in (out / "bundles").iterdir()}


def applications_of(history):
    pieces = slices(history, rows=1_000_000)
    return [json.loads(text) for piece in pieces for text in piece.messages[topics.APPLICATIONS]["message"]]


def write_bundle_answers(bundles, applications, replayed, out):
    lines = (replayed / "credit-scores.jsonl").read_text().splitlines()
    features = {score["application_id"]: score["features"] for score in map(json.loads, lines)}
    attributes = [application["attributes"] for application in applications[-40:]]
    values = [features[one["application_id"]] | {"account_applications_7d": 0} for one in applications[-40:]]
    fields = "p_approve", "p_draw", "p_default", "targets", "reasons"
    scores = {
        name: [
            {field: getattr(score, field) for field in fields}
            for score in bundles[name].credit.score(attributes, values)
        ]
        for name in ("serving", "challenger")
    }
    versions = {name: bundle.version for name, bundle in bundles.items()}
    answers = {"versions": versions, "attributes": attributes, "features": values, "scores": scores}
    write_json(out / "expected" / "bundles.json", answers)


def history_answers(folder, scratch):
    history, table = History.open(folder), scratch / "features.parquet"
    lendstream("features", folder, "--config", CONFIG_FILE, "--out", table, "--overwrite")
    return {
        "rows": {topic: len(history.scan(topic).collect()) for topic in topics.INPUT_TOPICS},
        "complete_until_ms": history.complete_until_ms,
        "features": pl.read_parquet(table).sort("application_id").to_dicts(),
        "labels": credit_labels(history, LabelSettings()).table.sort("application_id").to_dicts(),
    }


def write_imported_history(scratch, out):
    simulate(100, 9, scratch / "exported", overwrite=True)
    for topic, name in ("activity", "clicks"), ("applications", "loans"), ("outcomes", "outcomes"):
        table = pl.read_parquet(scratch / "exported" / f"{topic}.parquet")
        table = table.unnest("attributes") if "attributes" in table.columns else table
        table.with_columns(pl.col("time").cast(pl.Datetime("ms", "UTC"))).write_csv(scratch / f"{name}.csv")
    (scratch / "mapping.toml").write_text(MAPPING)
    lendstream("import", scratch / "mapping.toml", "--out", out / "imported")
    write_json(out / "expected" / "imported.json", history_answers(out / "imported", scratch))


class Story:
    """The events of a few people, each of whom leaves another kind of record in the state."""

    def __init__(self, applications):
        self.random, self.count = random.Random(1), 0
        self.forms = iter(one["attributes"] for one in applications if len(one["attributes"]) >= 31)
        self.warm, self.live, self.later = [], [], []
        self._windows()
        self._entities()
        self._journeys()
        self._contacts()
        self._erasure()

    def event(self, who, time_ms, **fields):
        self.count += 1
        return {"event_id": f"e{self.count}", "applicant_id": who, "time": time_ms, **fields}

    def purchases(self, who, count, device=None):
        return [
            self.event(
                who,
                self.random.randrange(WARM_FROM, LIVE_FROM),
                action="purchase",
                attributes={
                    "amount": self.random.randrange(4, 400) / 4,
                    "category": self.random.choice(["groceries", "fuel", "travel"]),
                    "device_id": device or f"d-{who}",
                },
            )
            for _ in range(count)
        ]

    def application(self, who, time_ms, number=1, **ids):
        own = {"device_id": f"d-{who}", "phone": f"p-{who}", "bank_account": f"b-{who}"}
        return self.event(who, time_ms, application_id=f"{who}-{number}", attributes=next(self.forms) | own | ids)

    def outcome(self, who, time_ms, outcome, number=1):
        return self.event(who, time_ms, application_id=f"{who}-{number}", outcome=outcome)

    def steps(self, who, time_ms, actions, number=1):
        shared = {"application_id": f"{who}-{number}", "attributes": {"device_id": f"d-{who}"}}
        return [self.event(who, time_ms + 7 * SECOND * n, action=action, **shared) for n, action in enumerate(actions)]

    def consent(self, who, time_ms=WARM_FROM + DAY, email=True, **fields):
        return self.event(who, time_ms, consent={"email": email, "sms": not email}, **fields)

    def _windows(self):
        """A head alone, chunks, and an archive with a branch. Each is later asked for its windows."""
        for index, (who, count) in enumerate({"quiet": 3, "regular": 60, "busy": 3300}.items()):
            device = "DEV-BUSY" if who == "busy" else f"d-{who}"
            purchases = self.purchases(who, count, device)
            first = self.application(who, LIVE_FROM + HOUR + index * MINUTE, device_id=device)
            self.warm += purchases
            self.live += [first, self.outcome(who, first["time"] + MINUTE, "rejected")]
            repeat = sorted(purchases, key=lambda event: event["time"])[count * 2 // 3]
            second = self.application(who, STOPPED + 2 * HOUR + index * MINUTE, 2, device_id=device)
            self.later += [repeat, first, second]

    def _entities(self):
        for n in range(5):
            ring = {"device_id": "Dev-Ring", "phone": 5550100}
            self.warm.append(self.application(f"ring{n}", LIVE_FROM - (n + 2) * DAY, **ring))
        self.later.append(self.application("ring5", STOPPED + 3 * HOUR, **ring))
        # No later event names these, since afcddbc took each spelling, and the placeholder, for an entity.
        twins = {"twin0": ("DEV-TWIN", 5550199), "twin1": ("dev-twin", "5550199")}
        for n, (who, (device, phone)) in enumerate(twins.items()):
            self.warm += self.purchases(who, 20, device)
            self.warm.append(self.application(who, LIVE_FROM - (n + 2) * DAY + HOUR, device_id=device, phone=phone))
        for n in range(3):
            self.warm.append(self.application(f"nameless{n}", LIVE_FROM - (n + 2) * DAY - HOUR, device_id="unknown"))

    def _journeys(self):
        self.warm.append(self.consent("two-journeys"))
        self.live += self.steps("two-journeys", STOPPED - 12 * MINUTE, FORM[:5])
        self.live += self.steps("two-journeys", STOPPED - 8 * MINUTE, FORM[:2], 2)
        self.later += self.steps("two-journeys", STOPPED + 6 * MINUTE, FORM[2:4], 2)
        self.later += self.steps("two-journeys", STOPPED + 8 * MINUTE, FORM[5:])
        self.live += self.steps("submitted", STOPPED - 3 * HOUR, FORM[:4])
        self.live.append(self.application("submitted", STOPPED - 3 * HOUR + 5 * MINUTE))
        self.later += self.steps("submitted", STOPPED + 10 * MINUTE, FORM[4:6])

    def _contacts(self):
        for n in range(6):
            self.warm.append(self.consent(f"stalling{n}"))
            self.live += self.steps(f"stalling{n}", STOPPED - (n + 3) * MINUTE, FORM[:2])
        self.warm += [self.consent("refusing"), self.consent("refusing", LIVE_FROM - DAY, email=False)]
        self.live += self.steps("refusing", STOPPED - 2 * MINUTE, FORM[:2])
        self.later.append(self.consent("refusing", LIVE_FROM - 2 * DAY))  # Older than the refusal, which stands.
        self.warm.append(self.consent("contacted"))
        self.live += self.steps("contacted", STOPPED - 4 * HOUR, FORM[:2])
        self.later += self.steps("contacted", STOPPED + 12 * MINUTE, FORM[:2], 2)
        self.warm.append(self.consent("asleep", time_zone="Asia/Tokyo"))
        self.live += self.steps("asleep", STOPPED - 90 * MINUTE, FORM[:2])
        self.warm += [self.consent("approved"), self.consent("undecided")]
        self.live += [self.application("approved", STOPPED - 5 * HOUR)]
        self.live += [self.outcome("approved", STOPPED - 4 * HOUR, "approved")]
        self.live += [self.application("undecided", STOPPED - 2 * HOUR)]
        self.later += [self.outcome("undecided", STOPPED + HOUR, "approved")]

    def _erasure(self):
        self.warm += [self.consent("erased"), *self.purchases("erased", 30)]
        application = self.application("erased", LIVE_FROM + 2 * HOUR)
        self.live += [application, self.event("erased", LIVE_FROM + 5 * HOUR, erase=True)]
        self.later += [application, *self.steps("erased", LIVE_FROM + 3 * HOUR, FORM[:3], 2)]


def in_order(events):
    return sorted(events, key=lambda event: event["time"])


def new_cluster(bundles, now_ms):
    by_version = {bundle.version: bundle for bundle in bundles.values()}
    cluster = Cluster(bundles["serving"], CONFIG, PARTITIONS, load_bundle=by_version.__getitem__)
    cluster.now = now_ms
    return cluster


def play(cluster, events, until_ms):
    for event in in_order(events):
        cluster.now = max(cluster.now, event["time"])
        cluster.send(event)
        cluster.wait(600)
    cluster.wait(until_ms - cluster.now).wait(1200).wait(1200)


def go_on(snapshot, bundles, events, owners):
    """What the engine emits from the snapshot on."""
    cluster = new_cluster(bundles, snapshot["now"])
    for log in snapshot["logs"]:
        if log["topic"] == "changelog":
            latest = {key: value for _, _, key, value, _ in log["records"]}
            cluster.stores[log["partition"]] = MemoryStore({k: v for k, v in latest.items() if v is not None})
        elif log["topic"] in topics.SOURCE_TOPICS:
            assert log["end"] == len(log["records"]), "a source topic has a gap"
            cluster.logs[log["topic"], log["partition"]] = [Record(*record) for record in log["records"]]
    cluster.restart(owners)
    play(cluster.wait(600).wait(600), events, STOPPED + 5 * DAY)
    return {topic: sorted(outputs, key=lambda output: output["id"]) for topic, outputs in cluster.outputs.items()}


def answers(snapshot, bundles, events):
    outputs = go_on(snapshot, bundles, events, [[0, 1]])
    assert topics.DEAD_LETTERS not in outputs
    return {"events": events, "until_ms": STOPPED + 5 * DAY, "outputs": outputs}


def as_log(topic, partition, records, end):
    rows = [[one.offset, one.timestamp, one.key, one.value, list(one.headers)] for one in records]
    return {"topic": topic, "partition": partition, "end": end, "records": rows}


def on_partition(partition, stem, by=None):
    """The first id of that stem whose state is on the partition."""
    for name in (f"{stem}{n}" for n in range(100)):
        key = keys.entity(by, entity_key(name)) if by else name.encode()
        if (keys.owner if by else partition_of)(key, PARTITIONS) == partition:
            return name
    raise LookupError(stem)


def write_interrupted(story, bundles, out):
    """Two engines, of which the second stops first, so that the first is left waiting for it."""
    parked, leaving, held, misplaced = (
        on_partition(partition, stem)
        for stem, partition in {"parked": 0, "leaving": 0, "held": 0, "misplaced": 1}.items()
    )
    near, far = on_partition(0, "Dev-Near", "device_id"), on_partition(1, "Phone-Far", "phone")
    gone = on_partition(0, "Dev-Gone", "device_id")
    warm = [
        *story.warm,
        story.consent(parked),
        *story.purchases(parked, 5, near),
        *story.purchases(leaving, 5, gone),
        story.application("neighbour", LIVE_FROM - DAY, device_id=near, phone=far),
    ]
    cluster = new_cluster(bundles, LIVE_FROM)
    cluster.restart([[0], [1]])
    cluster.replay(warm, until=LIVE_FROM - 1, warm=True, per_mark=1000, start=WARM_FROM)
    cluster.wait(600).wait(600)
    cluster.command(command="promote", bundle=bundles["previous"].version, accept_incomplete=False)
    cluster.command(command="promote", bundle=bundles["serving"].version, accept_incomplete=False)
    cluster.command(command="shadow", bundle=bundles["challenger"].version)
    play(cluster, story.live, STOPPED)
    cluster.command(command="pause", paused=True)
    cluster.wait(600)

    cluster.now += 5 * SECOND
    at_ms = cluster.now - 100
    cluster.send(
        story.application(parked, at_ms, device_id=near, phone=far),
        story.outcome(parked, at_ms + 10, "approved"),
        story.consent(parked, at_ms + 20, time_zone="America/Lima"),
        story.event(leaving, at_ms + 30, erase=True),
    )
    cluster.step(0)
    cluster.now += 200
    (stray,) = story.steps(misplaced, cluster.now - 50, FORM[:1])
    cluster.write(topics.ACTIVITY, 0, stray, misplaced.encode())
    cluster.send(*story.steps(held, cluster.now - 40, FORM[:1]))
    cluster.step(0)
    kinds = {key[:2] if key[:1] == b"q" else key[:1] for store in cluster.stores.values() for key in store}
    assert kinds == {b"p", b"r", b"a", b"c", b"e", b"j", b"w", b"x", b"t", b"qt", b"qr", b"qe", b"qx", b"qw"}, kinds

    def snapshot():
        logs = [as_log(*lane, records, len(records)) for lane, records in cluster.logs.items()]
        for partition, store in cluster.stores.items():
            records = [Record(n, cluster.now, *pair, ()) for n, pair in enumerate(sorted(store.items()))]
            logs.append(as_log("changelog", partition, records, len(records)))
        return {"now": cluster.now, "logs": logs}

    later = [*story.later, story.application("successor", STOPPED + 4 * HOUR, device_id=gone)]
    write_json(out / "expected" / "interrupted-paused.json", answers(snapshot(), bundles, later))
    cluster.command(command="pause", paused=False)
    write_json(out / "expected" / "interrupted.json", answers(snapshot(), bundles, later))
    (out / "interrupted.msgpack").write_bytes(msgspec.msgpack.encode(snapshot()))


def commands_at(now_ms):
    """How to start `lendstream` in a process whose wall clock runs on from that time."""
    shift_ns = now_ms * 1_000_000 - time.time_ns()
    code = (
        f"import time; real = time.time_ns; time.time_ns = lambda: real() + {shift_ns}; "
        "time.time = lambda: time.time_ns() / 1e9; from lendstream.cli import main; main()"
    )
    return [sys.executable, "-c", code]


def publish(settings, story, bundles):
    staged = new_cluster(bundles, LIVE_FROM)
    staged.replay(story.warm, until=LIVE_FROM - 1, warm=True, per_mark=1000, start=WARM_FROM)
    for event in in_order(story.live):
        staged.now = event["time"] + 20
        staged.send(event)
    with open_producer(settings) as producer:
        sent = [
            producer.send(settings.topic(topic), one.value, one.key, list(one.headers), partition, one.timestamp)
            for (topic, partition), records in staged.logs.items()
            for one in records
        ]
        for future in sent:
            future.get(60)


def read_topics(settings):
    names = [name for name in kafka_topics.ALL_TOPICS if name != kafka_topics.DELIVERIES]
    found = defaultdict(list)
    for record in records_of(settings, *names):
        # The archive holds each bundle as a folder, which a test packs again.
        packed = record.topic == settings.topic(topics.BUNDLES)
        kept = Record(record.offset, record.timestamp, record.key, None if packed else record.value, record.headers)
        found[record.topic, record.partition].append(kept)
    with Reader(settings, names) as reader:
        return [
            as_log(lane.topic.removeprefix(settings.topic("")), lane.partition, found[tuple(lane)], extent.stop)
            for lane, extent in reader.extents().items()
        ]


def write_from_kafka(settings, story, bundles, scratch, out):
    """A real worker, recorder and monitor."""
    publish(settings, story, bundles)
    command = commands_at(STOPPED)

    def launch(arguments, log_file):
        with log_file.open("wb") as log:
            return subprocess.Popen([*command, *arguments], stdout=log, stderr=log)

    def run(*arguments):
        subprocess.run([*command, *map(str, arguments), *kafka_arguments(settings)], check=True)

    folder = scratch / settings.prefix / "worker"
    worker = WorkerProcess(settings, bundles["serving"].path, folder, "--config", CONFIG_FILE, launch=launch)
    try:
        wait_until_processed(settings, worker.wait_until_ready())
        run("pause")
        run("promote", bundles["previous"].path)
        run("promote", bundles["serving"].path)
        run("shadow", bundles["challenger"].path)
        run("resume")
        assert worker.stop() == 0, worker.log
    finally:
        worker.kill()
    # RocksDB's own text logs name the machine that wrote them.
    shutil.copytree(folder, out / "worker", ignore=shutil.ignore_patterns("LOG", "LOG.old.*"))
    snapshot = {"now": STOPPED + 5 * MINUTE, "logs": read_topics(settings)}
    (out / "stopped.msgpack").write_bytes(msgspec.msgpack.encode(snapshot))
    write_json(out / "expected" / "stopped.json", answers(snapshot, bundles, story.later))

    run("record", "--out", out / "recorded", "--no-follow", "--hold-days", 900)
    scores = [json.loads(record.value) for record in records_of(settings, topics.CREDIT_SCORES)]
    recorded = history_answers(out / "recorded", scratch)
    write_json(out / "expected" / "recorded.json", recorded | {"scores": scores})

    with live_page(settings, bundles["serving"], out / "monitor", Listener(port=0)):
        time.sleep(5)
        wait_until(lambda: export_person(out / "monitor", "busy")["credit_scores"], "the monitor")


def write_monitor_answers(bundles, history, replayed, out):
    """Adds a replay to the store, which then has enough matured loans for every figure."""
    with Monitor(Bundles(bundles["serving"]), out / "monitor") as monitor:
        add_replay(monitor, history, replayed)
        assessment = monitor.latest
    people = {who: export_person(out / "monitor", who) for who in ("submitted", "contacted", "busy", "erased")}
    write_json(out / "expected" / "monitor.json", {"assessment": assessment, "people": people})


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=STOPPED // 1000, deep=False)


def main(scratch, broker):
    out = scratch / "fixtures"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    bundles = write_bundles(scratch, out)
    write_imported_history(scratch, out)

    simulate(350, 8, scratch / "newcomers", steady=True, overwrite=True)
    newcomers, replayed = History.open(scratch / "newcomers"), scratch / "replayed"
    shutil.rmtree(replayed, ignore_errors=True)
    replay_in_process(newcomers, bundles["serving"], load_config(CONFIG_FILE), replayed)
    applications = applications_of(newcomers)
    write_bundle_answers(bundles, applications, replayed, out)

    story = Story(applications)
    write_interrupted(story, bundles, out)
    for name in kafka_topics.ALL_TOPICS:  # The records' timestamps are long past.
        kafka_topics._CONFIGS.setdefault(name, {})["retention.ms"] = -1
    with fresh_prefix(SimpleNamespace(address=broker), PARTITIONS) as settings:
        write_from_kafka(settings, story, bundles, scratch, out)
    write_monitor_answers(bundles, newcomers, replayed, out)

    with tarfile.open(HERE / "afcddbc.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(out.iterdir()):
            archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
