"""Every client against a real broker's TLS and SASL listeners."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from kafka.admin import UserScramCredentialUpsertion

from lendstream.config.kafka import KafkaSettings
from lendstream.simulator.broker import LocalBroker, free_port
from lendstream.streams.connecting import open_admin
from lendstream.streams.lag import measure_lag
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import ensure_topics
from tests.support.kafka import produce, start_or_skip
from tests.support.messages import event, intervention
from tests.support.services import Webhook, running
from tests.support.workers import wait_until, write_feature_bundle

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("security")]
PASSWORD = "correct-horse"
SCRAM = ["SCRAM-SHA-256", "SCRAM-SHA-512"]


def certificate(folder, name):
    """Self-signed for 127.0.0.1, with its key beside it, both as it is and encrypted."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    subject = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
    encrypt = f"openssl pkey -in {name}.key -aes256 -passout pass:{PASSWORD} -out {name}.locked"
    for command in (f"{request} {subject}", encrypt):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem"


def variables(fields):
    return {f"LENDSTREAM_{name.upper()}": str(value) for name, value in fields.items()}


@pytest.fixture(scope="module")
def ways_in(tmp_path_factory):
    """The settings' fields for each way to sign in."""
    folder = tmp_path_factory.mktemp("secure")
    server, client = certificate(folder, "server"), certificate(folder, "client")
    (folder / "keystore.pem").write_text(server.with_suffix(".key").read_text() + server.read_text())
    ports = {"SSL": free_port(), "SASL_SSL": free_port()}
    login = "org.apache.kafka.common.security"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": client,
        "ssl.client.auth": "required",
        "sasl.enabled.mechanisms": ",".join(["PLAIN", *SCRAM]),
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{login}.plain.PlainLoginModule required user_lender="{PASSWORD}";'
        ),
    }
    for name in SCRAM:
        properties[f"listener.name.sasl_ssl.{name.lower()}.sasl.jaas.config"] = (
            f"{login}.scram.ScramLoginModule required;"
        )
    broker = LocalBroker(folder / "kafka", properties=properties, listeners=ports)
    start_or_skip(broker)
    with open_admin(KafkaSettings(broker=broker.address)) as admin:
        for name in SCRAM:
            admin.alter_user_scram_credentials([UserScramCredentialUpsertion("lender", name, PASSWORD)])
    ensure_topics(KafkaSettings(broker=broker.address), partitions=1)
    sasl = {"broker": f"127.0.0.1:{ports['SASL_SSL']}", "sasl_username": "lender", "sasl_password": PASSWORD}
    ways = {name: sasl | {"sasl_mechanism": name} for name in ("PLAIN", *SCRAM)}
    ways["certificate"] = {
        "broker": f"127.0.0.1:{ports['SSL']}",
        "tls_cert_file": client,
        "tls_key_file": client.with_suffix(".locked"),
        "tls_key_password": PASSWORD,
    }
    yield {name: fields | {"tls_ca_file": server} for name, fields in ways.items()}
    broker.kill()


@pytest.mark.parametrize("way", ["PLAIN", *SCRAM, "certificate"])
def test_admin_producer_and_consumer_sign_in_and_log_no_password(ways_in, way, caplog):
    settings = KafkaSettings(**ways_in[way])
    with caplog.at_level(logging.DEBUG):
        with open_publisher(settings) as publisher:
            publisher.send("activity", [("u1", b"{}")])
        assert any(lag.messages for lag in measure_lag(settings))
    assert "Bootstrap complete" in caplog.text
    assert PASSWORD not in caplog.text


def test_a_refused_sign_in_says_why(ways_in):
    plain, mutual = ways_in["PLAIN"], ways_in["certificate"]
    attempts = [
        (plain | {"sasl_password": "wrong-horse"}, "user name and password"),
        (plain | {"tls_ca_file": mutual["tls_cert_file"]}, "certificate verify failed"),
        (plain | {"broker": plain["broker"].replace("127.0.0.1", "localhost")}, "Hostname mismatch"),
        (mutual | {"tls_key_password": "wrong-horse"}, "LENDSTREAM_TLS_KEY_PASSWORD"),
        ({"broker": plain["broker"]}, "with PLAINTEXT"),
    ]

    def refusal(fields):
        command = [sys.executable, "-m", "lendstream", "topics"]
        return subprocess.run(command, env=os.environ | variables(fields), capture_output=True, text=True).stderr

    with ThreadPoolExecutor(len(attempts)) as pool:
        refusals = pool.map(refusal, [fields for fields, _ in attempts])
    for (_, complaint), text in zip(attempts, refusals, strict=True):
        assert (complaint in text, text.count("\n"), "horse" in text) == (True, 1, False), text


@pytest.mark.parametrize("way", ["SCRAM-SHA-512", "certificate"])
def test_the_worker_and_the_gateway_sign_in(ways_in, way, start_worker, tmp_path, monkeypatch):
    for name, value in variables(ways_in[way]).items():
        monkeypatch.setenv(name, value)
    settings = KafkaSettings(prefix=way)
    ensure_topics(settings, partitions=1)
    bundle = write_feature_bundle(tmp_path / "bundle", {"events": {"aggregate": "count", "window": "1d"}})
    worker = start_worker(settings, bundle)
    with running("gateway", settings) as gateway:
        worker.wait_until_ready()
        answer = httpx.post(f"{gateway.url}/applications?wait=60", json=event(application_id="a1"), timeout=90)
        assert answer.json()["features"] == {"events": 0}
        assert PASSWORD not in worker.log + gateway.log


def test_the_dispatcher_signs_in(ways_in):
    settings = KafkaSettings(**ways_in["PLAIN"])
    produce(settings, "interventions", intervention("nudge"))
    with (
        Webhook() as webhook,
        running("dispatch", settings, "--url", webhook.url, environment=variables(ways_in["PLAIN"])) as dispatcher,
    ):
        wait_until(lambda: webhook.calls["nudge"], "the delivery")
        assert PASSWORD not in dispatcher.log
