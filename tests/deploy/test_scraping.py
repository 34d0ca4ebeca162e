"""Runs the Compose stack's own command lines as processes on loopback, under a real Prometheus."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
import yaml

from lendstream.history.reader import History
from lendstream.simulator.broker import free_port
from lendstream.simulator.kafka_replay import publish_history
from tests.deploy.files import DEPLOY, ROOT, alerts, dashboard_queries, read_yaml
from tests.support.kafka import kafka_arguments
from tests.support.messages import event
from tests.support.monitoring import program
from tests.support.services import WEBHOOK_SECRET, Webhook
from tests.support.workers import wait_until

pytestmark = pytest.mark.kafka

SERVICES = "worker-1", "worker-2", "gateway", "dispatcher", "recorder", "monitor"
NOT_IN_THE_IMAGE = "jgo", "jinja2", "onnx", "rapidfuzz", "sklearn", "threadpoolctl", "torch"
TOKEN = "a-token-for-the-test"
SELECTOR = re.compile(r"\b((?:lendstream|process)_\w+|up)\b(\{[^}]*\})?")


class Stack:
    def __init__(self, folder, exits):
        self.folder, self._exits, self._processes = folder, exits, {}
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in (*SERVICES, "prometheus")}
        self.client = exits.enter_context(httpx.Client(trust_env=False, headers={"Authorization": f"Bearer {TOKEN}"}))

    def start(self, name, *command, **variables):
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
        self._processes[name] = self._exits.enter_context(process)
        self._exits.callback(process.kill)

    def start_services(self, settings, bundle, webhook_url):
        services = read_yaml("compose.yaml")["services"]
        (absent := self.folder / "absent").mkdir()
        for module in NOT_IN_THE_IMAGE:
            (absent / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
        for name in SERVICES:
            host, port = self.addresses[name].split(":")
            here = {"0.0.0.0": host, "8080": port, "/bundle": bundle}
            here["/config/lendstream.toml"] = DEPLOY / "kubernetes/lendstream.toml"
            arguments = [
                here.get(word) or word.replace("/data", str(self.folder / name)) for word in services[name]["command"]
            ]
            variables = {"TOKEN": TOKEN, "WEBHOOK_URL": webhook_url, "WEBHOOK_SECRET": WEBHOOK_SECRET}
            given = {f"LENDSTREAM_{key}": value for key, value in variables.items()}
            given = {key: value for key, value in given.items() if key in services[name]["environment"]}
            given["PYTHONPATH"] = str(absent)
            self.start(name, sys.executable, "-m", "lendstream", *arguments, *kafka_arguments(settings), **given)

    def start_prometheus(self, path):
        text = (DEPLOY / "prometheus/prometheus.yml").read_text()
        text = re.sub(r"([\w-]+):8080", lambda match: self.addresses[match[1]], text)
        config = yaml.safe_load(re.sub(r"/run/secrets/[\w-]+", "token", text))
        config |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(DEPLOY / "prometheus/alerts.yml")]}
        (self.folder / "token").write_text(TOKEN)
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        options = {
            "config.file": self.folder / "prometheus.yml",
            "storage.tsdb.path": self.folder / "prometheus",
            "web.listen-address": self.addresses["prometheus"],
        }
        self.start("prometheus", path, *(f"--{name}={value}" for name, value in options.items()))

    def ask(self, path, **parameters):
        answer = self.client.get(f"http://{self.addresses['prometheus']}/api/v1/{path}", params=parameters)
        return answer.raise_for_status().json()["data"]

    def query(self, expression):
        return self.ask("query", query=expression.replace("$__rate_interval", "1m"))["result"]

    def wait_for(self, expression):
        def has_answer():
            for name, process in self._processes.items():
                assert process.poll() is None, (self.folder / f"{name}.log").read_text()
            try:
                return self.query(expression)
            except httpx.HTTPError:
                return None

        return wait_until(has_answer, expression)


def test_every_query_finds_the_real_services_metrics(kafka_settings, history, bundle, tmp_path):
    prometheus = program("prometheus")
    with ExitStack() as exits:
        stack = Stack(tmp_path, exits)
        stack.start_services(kafka_settings, bundle, exits.enter_context(Webhook()).url)
        stack.start_prometheus(prometheus)
        count = publish_history(History.open(history), kafka_settings)
        stack.wait_for(f"sum(up) == {len(SERVICES)} and sum(lendstream_ready) == 2")
        stack.wait_for(f"sum(lendstream_events_total) == {count} and sum(lendstream_monitor_worker_lag_seconds) < 5")
        application = event(application_id="a1", attributes={"amount": 900})
        stack.client.post(f"http://{stack.addresses['gateway']}/applications", json=application).raise_for_status()
        stack.wait_for('lendstream_monitor_auc{target="mob6"}')
        for expression in dashboard_queries():
            if "restore_remaining" not in expression:
                stack.wait_for(expression)

        known = stack.ask("metadata")
        for expression in [*dashboard_queries(), *(rule["expr"] for rule in alerts().values())]:
            stack.query(expression)
            for name, matchers in SELECTOR.findall(expression):
                if name == "lendstream_restore_remaining_messages":
                    assert name in known
                else:
                    # No request has failed, but the label must be there.
                    assert stack.query(name + matchers.replace("5..", "2..")), f"no {name}{matchers}"

    documented = set(re.findall(r"^\| `(lendstream_\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE))
    exported = {name for name in known if name.startswith("lendstream_") and not name.endswith("_created")}
    assert {name.removesuffix("_total") for name in documented} == {name.removesuffix("_total") for name in exported}
