"""Segment's own library, and Debezium on Kafka Connect with PostgreSQL, each from its call to a worker's score."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

import duckdb
import httpx
import pytest

from lendstream.events.topics import ACTIVITY, CREDIT_SCORES, DEAD_LETTERS, OUTCOMES
from lendstream.simulator.broker import QUICK_JVM, find_java, free_port, kafka_class_path
from lendstream.streams.topics import INBOX
from tests.ingest.rig import EXAMPLES
from tests.support.kafka import kafka_arguments, produce, records_of
from tests.support.monitoring import program
from tests.support.services import running
from tests.support.workers import wait_until, write_feature_bundle

pytestmark = pytest.mark.kafka

TOKEN = "a-token-of-enough-characters"
CONNECT = (
    "org.apache.kafka:connect-runtime:4.1.2+io.debezium:debezium-connector-postgres:3.4.3.Final"
    "+org.slf4j:slf4j-simple:1.7.36"
)
SEGMENT_CALLS = """
import sys, time
from segment.analytics import Client

failures = []
client = Client(sys.argv[2], host=sys.argv[1], gzip=True, on_error=lambda error, _: failures.append(error))
client.page(anonymous_id="cookie", name="Rates")
client.track(anonymous_id="cookie", event="Amount Chosen")
time.sleep(0.01)
client.identify(user_id="ann", anonymous_id="cookie")
client.track(user_id="ann", event="Application Submitted", properties={"loan_id": 7, "amount": 900})
client.shutdown()
assert not failures, failures
"""


@pytest.fixture
def worker(kafka_settings, start_worker, tmp_path):
    features = {
        "clicks": {"aggregate": "count", "window": "1d"},
        "asked": {"aggregate": "sum", "field": "amount", "on": "applications", "window": "1d"},
    }
    return start_worker(kafka_settings, write_feature_bundle(tmp_path / "bundle", features), "--accept-incomplete")


def once_there_are(count, settings, topic, ingest):
    ingest.wait_for(lambda: len(records_of(settings, topic)) >= count, f"{count} of {topic}")
    return [json.loads(record.value) for record in records_of(settings, topic)]


def test_segments_library_gets_an_application_scored_with_its_anonymous_clicks(kafka_settings, start_ingest, worker):
    settings, mapping, python = kafka_settings, EXAMPLES / "segment.toml", program("segment-python")
    ingest = start_ingest(settings, mapping.read_text())
    with running("gateway", settings, "--mapping", mapping, environment={"LENDSTREAM_TOKEN": TOKEN}) as gateway:
        subprocess.run([python, "-c", SEGMENT_CALLS, gateway.url, TOKEN], check=True)
        (score,) = once_there_are(1, settings, CREDIT_SCORES, ingest)
        assert (score["applicant_id"], score["application_id"], score["features"]["clicks"]) == ("ann", "7", 2)

        with httpx.Client(base_url=gateway.url, auth=(TOKEN, ""), trust_env=False) as client:
            assert client.post("/v1/track", json={"userId": "bo", "event": "Hello", "writeKey": TOKEN}).is_success
            assert client.post("/v1/track", json={"event": "Nobody"}).is_success
            assert client.post("/v1/track", json={}, auth=("wrong", "")).status_code == 401
            assert client.post("/v1/batch", json={"batch": 1}).status_code == 400
            packed = {"content": gzip.compress(b" " * 2**22), "headers": {"Content-Encoding": "gzip"}}
            assert client.post("/v1/batch", **packed).status_code == 413
    assert "Hello" in [event["action"] for event in once_there_are(5, settings, ACTIVITY, ingest)]
    assert "applicant_id" in once_there_are(1, settings, DEAD_LETTERS, ingest)[0]["error"]
    assert not any(TOKEN.encode() in record.value for record in records_of(settings, INBOX))


@contextmanager
def in_background(command, log, **options):
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(3 if "postgres" in command[0] else 9)


@pytest.fixture
def database(tmp_path):
    """Runs SQL. PostgreSQL refuses to run as root."""
    initdb, postgres, psql = map(program, ("initdb", "postgres", "psql"))
    port, user = str(free_port()), "nobody" if os.geteuid() == 0 else None
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder}
        subprocess.run(
            [initdb, "-D", "data", "-U", "debezium", "--no-sync"], check=True, capture_output=True, **options
        )
        command = [postgres, "-D", "data", "-p", port, "-h", "127.0.0.1", "-k", "", "-c", "wal_level=logical"]
        stack.enter_context(in_background(command, log := tmp_path / "postgres.log", **options))
        wait_until(lambda: "ready to accept" in log.read_text(), log.read_text)

        def run(sql):
            address = f"postgresql://debezium@127.0.0.1:{port}/postgres"
            subprocess.run([psql, address, "-v", "ON_ERROR_STOP=1", "-c", sql], check=True, capture_output=True)

        run.port = port
        yield run


def test_debezium_carries_an_insert_to_a_score(kafka_settings, start_ingest, worker, database, tmp_path, lendstream):
    settings = kafka_settings
    database(
        "CREATE TABLE loans (id int PRIMARY KEY, customer_id text, applied_at timestamp DEFAULT timezone('UTC', now()),"
        " amount numeric(12, 2), income numeric, purpose text, status text DEFAULT 'new', note text);"
        "INSERT INTO loans (id, customer_id, amount, income) VALUES (1, 'ann', 1200.50, 30000.125)"
    )
    connector = (EXAMPLES / "debezium.properties").read_text()
    (tmp_path / "loans.properties").write_text(
        connector.replace("5432", database.port).replace("bank", settings.prefix)
    )
    converters = [line for line in connector.splitlines() if ".converter=" in line]
    connect = [
        f"bootstrap.servers={settings.broker}",
        f"listeners=http://127.0.0.1:{free_port()}",
        f"offset.storage.file.filename={tmp_path}/offsets",
        "plugin.discovery=service_load",
    ]
    (tmp_path / "connect.properties").write_text("\n".join(connect + converters))
    java = [find_java(), *QUICK_JVM, "-cp", kafka_class_path(CONNECT), "org.apache.kafka.connect.cli.ConnectStandalone"]
    with in_background(
        [*java, "connect.properties", "loans.properties"], log := tmp_path / "connect.log", cwd=tmp_path
    ):
        wait_until(lambda: "Created topic" in log.read_text(), lambda: log.read_text()[-4000:])
        ingest = start_ingest(settings, (EXAMPLES / "debezium.toml").read_text().replace("bank", settings.prefix))
        once_there_are(1, settings, CREDIT_SCORES, ingest)
        for sql in (
            "INSERT INTO loans (id, customer_id, amount) VALUES (2, 'ann', 500)",
            "UPDATE loans SET note = 'called'",
            "UPDATE loans SET amount = 600 WHERE id = 2",
            "DELETE FROM loans WHERE id = 1",
            "UPDATE loans SET status = 'offered'",
        ):
            database(sql)
        outcomes = once_there_are(1, settings, OUTCOMES, ingest)
        scores = once_there_are(3, settings, CREDIT_SCORES, ingest)
    assert [(each["application_id"], each["outcome"]) for each in outcomes] == [("2", "approved")]
    assert [(each["application_id"], each["revision"]) for each in scores] == [("1", 1), ("2", 1), ("2", 2)]
    assert scores[1]["features"]["asked"] == 1200.5
    assert json.loads(records_of(settings, "applications")[0].value)["attributes"]["income"] == 30000.125
    assert records_of(settings, DEAD_LETTERS) == []

    # The manual's query reads the recording as a table.
    lendstream("record", "--out", tmp_path / "recorded", "--no-follow", *kafka_arguments(settings))
    query = re.search(r"```sql\n(.*?)```", (EXAMPLES.parents[1] / "docs/audit.md").read_text(), re.DOTALL)[1]
    days = duckdb.sql(query.replace("'recorded", f"'{tmp_path}/recorded")).fetchall()
    assert sum(applications for _, applications, _ in days) == 2


def test_tail_goes_on_where_its_group_left_off(kafka_settings):
    command = [sys.executable, "-m", "lendstream", "tail", ACTIVITY, "--no-follow", "--group", kafka_settings.prefix]
    for number in (1, 2):
        produce(kafka_settings, ACTIVITY, {"number": number})
        printed = subprocess.run(command + kafka_arguments(kafka_settings), check=True, capture_output=True).stdout
        assert json.loads(printed) == {"number": number}
