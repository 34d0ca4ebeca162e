import threading

import httpx
import pytest

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.http_server import Listener
from lendstream.services.monitor.hosts import live_page
from lendstream.simulator.broker import LocalBroker
from lendstream.streams import publishing
from lendstream.streams.topics import ensure_topics
from tests.support.kafka import as_bytes, produce, records_of, start_or_skip
from tests.support.messages import credit_score, event, intervention
from tests.support.monitoring import plain_bundle
from tests.support.services import Webhook, running
from tests.support.workers import wait_until


@pytest.mark.kafka
def test_a_broker_outage_fails_a_publisher_and_only_delays_the_services(tmp_path, monkeypatch):
    broker = LocalBroker(tmp_path / "kafka")
    start_or_skip(broker)
    settings = KafkaSettings(broker=broker.address)
    application, down = event(application_id="a2"), threading.Event()
    try:
        ensure_topics(settings, partitions=1)
        with (
            Webhook() as webhook,
            running("gateway", settings) as gateway,
            running("dispatch", settings, "--url", webhook.url) as dispatcher,
            live_page(settings, plain_bundle(), tmp_path / "monitor", Listener(port=0)) as monitor_url,
            httpx.Client(base_url=gateway.url, timeout=90) as client,
        ):
            with (
                pytest.raises(UserError, match="no acknowledgement came"),
                publishing.open_publisher(settings) as publisher,
            ):
                webhook.script["nudge"] = [lambda: down.wait(60) and 503]
                publisher.send("interventions", [("u1", as_bytes(intervention("nudge")))])
                publisher.confirm()
                wait_until(lambda: webhook.calls["nudge"], "the first call")
                broker.kill()
                down.set()
                monkeypatch.setattr(publisher._producer, "timeout_s", 1)
                publisher.send("interventions", [("u1", b"lost")])
            assert client.post("/applications", json=application).status_code == 503
            wait_until(lambda: client.get("/healthz").status_code == 503, "the gateway to notice")
            assert len(webhook.calls["nudge"]) == 1

            broker.start()
            wait_until(lambda: records_of(settings, "deliveries"), lambda: dispatcher.log)
            assert len(webhook.calls["nudge"]) == 2
            wait_until(lambda: client.post("/applications?wait=0", json=application).status_code == 202, "a retry")
            produce(settings, "credit-scores", credit_score("s2", application_id="a2"))
            assert client.get("/applications/a2?wait=60").json()["id"] == "s2"
            assert client.get("/healthz").status_code == 200
            overview = f"{monitor_url}/api/overview"
            wait_until(lambda: client.get(overview).json()["assessment"]["applicants"] == ["u1"], "the monitor")
    finally:
        broker.stop()
