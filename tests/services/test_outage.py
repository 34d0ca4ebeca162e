import httpx
import psutil
import pytest

from lendstream.config.kafka import KafkaSettings
from lendstream.simulator.broker import LocalBroker
from lendstream.streams.topics import ensure_topics
from tests.support.kafka import produce, records_of, start_or_skip
from tests.support.messages import credit_score, event, intervention
from tests.support.services import Webhook, running
from tests.support.workers import wait_until


@pytest.mark.kafka
def test_the_gateway_and_the_dispatcher_outlive_a_broker_outage(tmp_path):
    broker = LocalBroker(tmp_path / "kafka")
    start_or_skip(broker)
    settings = KafkaSettings(broker=broker.address)
    application = event(application_id="a2")
    try:
        ensure_topics(settings, partitions=1)
        with (
            Webhook() as webhook,
            running("gateway", settings) as gateway,
            running("dispatch", settings, "--url", webhook.url) as dispatcher,
            httpx.Client(base_url=gateway.url, timeout=90) as client,
        ):
            webhook.script["nudge"] = [lambda: broker.kill() or 503]
            produce(settings, "interventions", intervention("nudge"))
            wait_until(lambda: not psutil.pid_exists(broker.pid), "the webhook to kill the broker")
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
    finally:
        broker.stop()
