"""Every client against a real broker's TLS and SASL listeners."""

import asyncio
import logging
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
    UserScramCredentialUpsertion,
)

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.simulator.broker import LocalBroker, free_port
from lendstream.streams.acls import Acl, acls_by_service, missing_acls
from lendstream.streams.connecting import open_admin
from lendstream.streams.lag import measure_lag
from lendstream.streams.publishing import Outgoing, Producer, open_publisher
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics, ensure_topics
from tests.support.kafka import eventually, kafka_arguments, produce, records_of, start_or_skip
from tests.support.messages import event, intervention
from tests.support.services import TokenEndpoint, Webhook, running, unsigned_token
from tests.support.workers import wait_until, write_feature_bundle

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("security")]
PASSWORD = "correct-horse"
COUNT = {"aggregate": "count", "window": "1d"}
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
def token_endpoint():
    with TokenEndpoint("lender", PASSWORD, lifetime_s=5) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def ways_in(tmp_path_factory, token_endpoint):
    """The settings' fields for each way to sign in. `lender` may do anything, and each service's user nothing yet."""
    folder = tmp_path_factory.mktemp("secure")
    server, client = certificate(folder, "server"), certificate(folder, "client")
    (folder / "keystore.pem").write_text(server.with_suffix(".key").read_text() + server.read_text())
    ports = {"SSL": free_port(), "SASL_SSL": free_port()}
    login = "org.apache.kafka.common.security"
    users = " ".join(f'user_{name}="{PASSWORD}"' for name in ("lender", "partial", *acls_by_service(KafkaSettings())))
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": client,
        "ssl.client.auth": "required",
        "sasl.enabled.mechanisms": ",".join(["PLAIN", "OAUTHBEARER", *SCRAM]),
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
            f'{login}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
        ),
        # The broker ends a connection when its token runs out.
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 60_000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:lender;User:CN=client",
        "auto.create.topics.enable": "true",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (f"{login}.plain.PlainLoginModule required {users};"),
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
    ways["OIDC"] = sasl | {"sasl_mechanism": "OAUTHBEARER", "oauth_token_url": token_endpoint.url}
    ways["certificate"] = {
        "broker": f"127.0.0.1:{ports['SSL']}",
        "tls_cert_file": client,
        "tls_key_file": client.with_suffix(".locked"),
        "tls_key_password": PASSWORD,
    }
    yield {name: fields | {"tls_ca_file": server} for name, fields in ways.items()}
    broker.kill()


@pytest.mark.parametrize("way", ["PLAIN", *SCRAM, "OIDC", "certificate"])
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
        (ways_in["OIDC"] | {"sasl_password": "wrong-horse"}, "cannot get a token"),
    ]

    def refusal(fields):
        command = [sys.executable, "-m", "lendstream", "topics"]
        return subprocess.run(command, env=os.environ | variables(fields), capture_output=True, text=True).stderr

    with ThreadPoolExecutor(len(attempts)) as pool:
        refusals = pool.map(refusal, [fields for fields, _ in attempts])
    for (_, complaint), text in zip(attempts, refusals, strict=True):
        assert (complaint in text, text.count("\n"), "horse" in text) == (True, 1, False), text


@pytest.mark.parametrize("way", ["SCRAM-SHA-512", "OIDC", "certificate"])
def test_the_worker_and_the_gateway_sign_in(ways_in, way, start_worker, tmp_path, monkeypatch):
    for name, value in variables(ways_in[way]).items():
        monkeypatch.setenv(name, value)
    settings = KafkaSettings(prefix=way)
    ensure_topics(settings, partitions=1)
    bundle = write_feature_bundle(tmp_path / "bundle", {"events": COUNT})
    worker = start_worker(settings, bundle)
    with running("gateway", settings) as gateway:
        worker.wait_until_ready()
        answer = httpx.post(f"{gateway.url}/applications?wait=60", json=event(application_id="a1"), timeout=90)
        assert answer.json()["features"] == {"events": 0}
        assert PASSWORD not in worker.log + gateway.log


def test_a_follower_and_a_producer_outlive_their_token(ways_in, token_endpoint):
    settings = KafkaSettings(**ways_in["OIDC"])

    async def write_across_an_expiry():
        async with Producer(settings) as producer:
            await producer.send([Outgoing("outcomes", b"before", partition=0)])
            await asyncio.sleep(token_endpoint.lifetime_s + 0.5)
            await producer.send([Outgoing("outcomes", b"after", partition=0)])

    with Reader(settings, ["outcomes"]) as reader:
        start = reader.ends()
        asyncio.run(write_across_an_expiry())
        assert [record.value for batch in reader.read(reader.unread(start)) for record in batch] == [
            b"before",
            b"after",
        ]


def test_msks_signer_is_asked_for_the_token(ways_in, monkeypatch):
    """Only MSK can check a real one."""
    signed = {"eu-west-1": (unsigned_token("lender", 900), (time.time() + 900) * 1000)}
    monkeypatch.setattr("aws_msk_iam_sasl_signer.MSKAuthTokenProvider.generate_auth_token", signed.get)
    fields = {name: ways_in["OIDC"][name] for name in ("broker", "sasl_mechanism", "tls_ca_file")}
    assert len(measure_lag(KafkaSettings(**fields, msk_region="eu-west-1"))) == 6


def test_a_deleted_topic_is_not_created_again_by_a_broker_that_would(ways_in):
    settings = KafkaSettings(**ways_in["PLAIN"], prefix="deleted")

    async def write():
        async with Producer(settings, timeout_s=1) as producer:
            await producer.send([Outgoing("activity", b"{}", partition=0)])

    with pytest.raises(UserError):
        asyncio.run(write())
    with open_admin(settings) as admin:
        assert "deleted.activity" not in admin.list_topics()


def grant(ways_in, user, acls):
    def constant(kind, name):
        return kind[re.sub("(?<=.)([A-Z])", r"_\1", name).upper()]

    def binding(acl):
        pattern = ACLResourcePatternType.PREFIXED if acl.prefixed else ACLResourcePatternType.LITERAL
        resource = ResourcePattern(constant(ResourceType, acl.resource), acl.name, pattern)
        return ACL(f"User:{user}", "*", constant(ACLOperation, acl.operation), ACLPermissionType.ALLOW, resource)

    with open_admin(KafkaSettings(**ways_in["PLAIN"])) as admin:
        assert not admin.create_acls(list(map(binding, acls)))["failed"]


def test_each_missing_acl_is_named(ways_in):
    settings = KafkaSettings(**ways_in["PLAIN"] | {"sasl_username": "partial"})

    def refusal():
        with pytest.raises(UserError, match="lendstream acls") as refused:
            check_topics(settings)
            measure_lag(settings)
        return str(refused.value)

    assert "Describe on topic lendstream." in refusal()
    grant(ways_in, "partial", [Acl("Describe", "Topic", "lendstream.", prefixed=True)])
    eventually(lambda: "DescribeConfigs on topic lendstream." in refusal())
    grant(ways_in, "partial", [Acl("DescribeConfigs", "Topic", "lendstream.", prefixed=True)])
    eventually(lambda: "GroupAuthorizationFailed" in refusal())
    with (
        pytest.raises(UserError, match=r"AuthorizationFailed.*lendstream acls"),
        open_publisher(settings) as publisher,
    ):
        publisher.send("activity", [("u1", b"{}")])


def test_check_names_the_acls_that_a_user_lacks(ways_in, lendstream, monkeypatch, capsys):
    settings = KafkaSettings(**ways_in["PLAIN"], prefix="checked")
    ensure_topics(settings, partitions=1)
    needed = acls_by_service(settings)["worker"]
    withheld = [acl for acl in needed if acl.resource != "Topic" or acl == Acl("Write", "Topic", "checked.exchange")]
    grant(ways_in, "partial", [acl for acl in needed if acl not in withheld])
    for name, value in variables(ways_in["PLAIN"] | {"sasl_username": "partial"}).items():
        monkeypatch.setenv(name, value)

    def lacking():
        with open_admin(KafkaSettings(prefix="checked")) as admin:
            return missing_acls(admin, settings, needed)

    eventually(lambda: lacking() == withheld)
    with pytest.raises(SystemExit, match="failed: ACLs"):
        lendstream("check", "--service", "worker", "--prefix", "checked")
    assert "lacks: Write on Topic checked.exchange; Read on Group" in capsys.readouterr().out
    grant(ways_in, "partial", withheld)
    eventually(lambda: not lacking())


def test_each_service_works_with_only_its_own_acls(ways_in, start_worker, lendstream, tmp_path, monkeypatch):
    settings = KafkaSettings(**ways_in["PLAIN"], prefix="least")
    for service, acls in acls_by_service(settings).items():
        grant(ways_in, service, acls)

    def sign_in_as(service):
        for name, value in variables(ways_in["PLAIN"] | {"sasl_username": service}).items():
            monkeypatch.setenv(name, value)

    def service(command, *arguments):
        sign_in_as(command)
        return running(command, settings, *arguments)

    kafka, bundle = kafka_arguments(settings), write_feature_bundle(tmp_path / "bundle", {"events": COUNT})
    sign_in_as("operator")
    lendstream("topics", "--partitions", 1, *kafka)
    sign_in_as("worker")
    worker = start_worker(settings, bundle)
    produce(settings, "interventions", intervention("nudge"), b"not an intervention")
    with (
        Webhook() as webhook,
        service("gateway") as gateway,
        service("dispatch", "--url", webhook.url) as dispatcher,
        service("monitor", "--bundle", bundle, "--data-dir", tmp_path / "monitor") as monitor,
    ):
        assert httpx.post(f"{gateway.url}/applications?wait=60", json=event(application_id="a2"), timeout=90).json()[
            "id"
        ]
        wait_until(
            lambda: records_of(settings, "deliveries") and records_of(settings, "dead-letters"), lambda: dispatcher.log
        )
        wait_until(lambda: "worker_lag_seconds{" in httpx.get(f"{monitor.url}/metrics").text, lambda: monitor.log)
        sign_in_as("operator")
        for command in (
            ["pause"],
            ["lag"],
            ["erase", "u1"],
            ["promote", write_feature_bundle(tmp_path / "new", {"n": COUNT})],
        ):
            lendstream(*command, *kafka)
        sign_in_as("record")
        lendstream("record", "--out", tmp_path / "recorded", "--no-follow", *kafka)
        logs = worker.log + gateway.log + dispatcher.log + monitor.log
    assert len(list((tmp_path / "recorded" / "bundles").iterdir())) == 2
    assert not re.search(f"(?i)authoriz|{PASSWORD}", logs)
