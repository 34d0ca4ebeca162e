import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from lendstream.history.reader import History
from lendstream.simulator.broker import free_port
from lendstream.times import format_time, now_ms
from tests.support.kafka import kafka_arguments, records_of
from tests.support.messages import event
from tests.support.workers import wait_until, write_feature_bundle

pytestmark = pytest.mark.kafka

FEATURES = {"logins": {"aggregate": "count", "window": "1d"}}
MAPPING = """
[tables.clicks]
file = "clicks.csv"
gateway = true

[[activity]]
table = "clicks"
applicant_id = "userId"
event_id = "messageId"
time = "timestamp"
action = "event"
"""
TOKEN = "a-token-for-the-test"


class Up:
    def __init__(self, process, log, port):
        self.process, self.log = process, log
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=90)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def service(self, command):
        return next(each for each in psutil.Process(self.process.pid).children() if command in each.cmdline())

    def logins_before(self, application_id):
        application = event(application_id, application_id=application_id)

        def score():
            with suppress(httpx.TransportError):
                return self.http.post("/applications?wait=5", json=application).json().get("features")

        return wait_until(score, self.log.read_text, 120)["logins"]


@contextmanager
def up(folder, *arguments):
    port, log = free_port(), folder / "log"
    places = "--bundle", folder / "bundle", "--data-dir", folder / "stack", "--port", port
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "lendstream", "up", *map(str, (*places, *arguments))],
            stdout=file,
            stderr=file,
            env=os.environ | {"LENDSTREAM_TOKEN": TOKEN, "LENDSTREAM_BROKER": ""},
        )
    try:
        wait_until(lambda: "is up" in log.read_text() or process.poll() is not None, log.read_text, 240)
        yield Up(process, log, port)
    finally:
        process.kill()
        process.wait()


def wait_until_gone(children):
    wait_until(lambda: all(not child.is_running() or child.status() == "zombie" for child in children), "the children")


def test_the_stack_scores_restarts_what_dies_stops_whole_and_goes_on_from_its_folder(tmp_path):
    write_feature_bundle(tmp_path / "bundle", FEATURES)
    with up(tmp_path, "--partitions", 1) as first:
        assert first.http.post("/events", json={"activity": [event(action="login")]}).status_code == 202
        assert first.logins_before("a1") == 1
        page = first.http.get("/")
        assert "<title>Lendstream" in page.text
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]
        assert first.http.get("/", headers={"Authorization": ""}).status_code == 401
        assert not re.search("kafka.net.selector|CoordinatorNotAvailable", first.log.read_text())
        monitor, worker = first.service("monitor"), first.service("worker")
        monitor.kill()
        assert first.http.get("/api/overview").status_code == 502
        worker.kill()
        assert first.logins_before("a2") == 1
        wait_until(lambda: first.http.get("/api/overview").is_success, first.log.read_text)
        [kafka] = [child for child in first.children() if child.name() == "java"]
        kafka.kill()
        wait_until(lambda: first.http.get("/applications/a2").status_code == 200, first.log.read_text)
        assert first.logins_before("a4") == 1
        wait_until(lambda: "a4" in first.http.get("/api/applicant?id=u1").text, first.log.read_text)
        children = first.children()
        first.process.send_signal(signal.SIGINT)
        assert first.process.wait(120) == 0
        assert "worker-1 stopped with status -9" in first.log.read_text()
        assert "Traceback" not in first.log.read_text()
    wait_until_gone(children)
    assert History.open(tmp_path / "stack" / "history").scan("applications").collect().height == 3
    with up(tmp_path) as second:
        assert second.logins_before("a3") == 1
        children = second.children()
    # It was killed, and still leaves nothing running.
    wait_until_gone(children)


def test_two_workers_are_warmed_and_a_mapping_is_ingested(tmp_path, bare_settings, lendstream):
    write_feature_bundle(tmp_path / "bundle", FEATURES)
    (tmp_path / "clicks.csv").write_text(f"messageId,userId,event,timestamp\nm0,u1,login,{format_time(now_ms())}\n")
    (mapping := tmp_path / "mapping.toml").write_text(MAPPING)
    lendstream("import", mapping, "--out", tmp_path / "past")
    options = "--workers", 2, "--partitions", 2, "--mapping", mapping, "--warm", tmp_path / "past"
    with up(tmp_path, *options, *kafka_arguments(bare_settings)) as stack:
        assert "worker-2" in stack.log.read_text()
        assert stack.logins_before("a1") == 1
        call = {"messageId": "m1", "userId": "u1", "event": "login", "timestamp": format_time(now_ms())}
        assert stack.http.post("/v1/track", json=call).status_code == 200
        wait_until(
            lambda: any(b"m1" in each.value for each in records_of(bare_settings, "activity")), stack.log.read_text
        )


def test_a_part_that_cannot_start_stops_the_stack_with_its_error(tmp_path, bare_settings):
    write_feature_bundle(tmp_path / "bundle", FEATURES)
    with up(tmp_path, "--webhook", "http://127.0.0.1:1/", *kafka_arguments(bare_settings)) as stack:
        assert stack.process.wait(60) == 1
    assert "LENDSTREAM_WEBHOOK_SECRET" in stack.log.read_text()
    assert "dispatcher stopped while the stack was starting" in stack.log.read_text()


def test_mistakes_are_refused_before_anything_starts(lendstream, tmp_path, kafka_settings):
    bundle = write_feature_bundle(tmp_path / "bundle", FEATURES)
    for arguments, complaint in [
        (["--bundle", tmp_path / "absent"], "absent"),
        (["--bundle", bundle, "--warm", tmp_path / "no-history"], "no-history"),
        (["--bundle", bundle, "--workers", 3], "have 2 partitions"),
        (["--bundle", bundle, "--kafka-port", 9092], "is for a local Kafka"),
    ]:
        with pytest.raises(SystemExit, match=complaint):
            lendstream(
                "up", "--data-dir", tmp_path / "stack", "--port", 0, *arguments, *kafka_arguments(kafka_settings)
            )
