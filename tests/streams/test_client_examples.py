import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from lendstream.events import Application
from lendstream.events.partitioning import partition_of
from lendstream.services.dispatcher.webhook import Webhook
from tests.support.kafka import as_bytes, fresh_prefix, records_of, transactions
from tests.support.messages import credit_score, intervention
from tests.support.services import WEBHOOK_SECRET

EXAMPLES = Path(__file__).parents[2] / "examples" / "clients"
# librdkafka's default partitioner puts this key in another of two partitions than murmur2 does.
APPLICANT = "u4"


def examples(pattern):
    no_kcat = pytest.mark.skipif(not shutil.which("kcat"), reason="kcat is not installed")
    paths = sorted(EXAMPLES.glob(pattern))
    return [pytest.param(path, id=path.stem, marks=[no_kcat] if "kcat" in path.name else []) for path in paths]


@contextmanager
def started(path, *arguments):
    command = [sys.executable if path.suffix == ".py" else "sh", path, *arguments]
    environment = os.environ | {"LENDSTREAM_WEBHOOK_SECRET": WEBHOOK_SECRET}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def settings(broker):
    with fresh_prefix(broker, partitions=2) as settings:
        with transactions(settings) as write:
            write("credit-scores", credit_score("s1", application_id="aborted"), end="abort")
            write("credit-scores", credit_score("s2", application_id="committed"))
        yield settings


@pytest.mark.kafka
@pytest.mark.parametrize("path", examples("produce_*"))
def test_a_producer_writes_a_valid_application_to_its_partition(settings, path):
    before = records_of(settings, "applications")
    with started(path, settings.broker, settings.topic("applications"), APPLICANT) as producer:
        assert producer.wait() == 0
    [record] = [record for record in records_of(settings, "applications") if record not in before]
    assert Application.model_validate_json(record.value).applicant_id == record.key.decode() == APPLICANT
    assert record.partition == partition_of(record.key, 2)


@pytest.mark.kafka
@pytest.mark.parametrize("path", examples("subscribe_*"))
def test_a_subscriber_sees_only_committed_scores(settings, path):
    place = settings.prefix if "lendstream" in path.name else settings.topic("credit-scores")
    with started(path, settings.broker, place) as subscriber:
        line = subscriber.stdout.readline()
    assert "committed" in line
    assert "0.125" in line


def test_the_webhook_takes_each_signed_intervention_once():
    async def post(url, secret, name):
        webhook = Webhook(url=url, secret=secret)
        async with webhook.new_client() as client:
            refusal = await webhook.post(client, name, as_bytes(intervention(name, applicant_id=name)))
        return refusal and refusal.text

    calls = [(WEBHOOK_SECRET, "ann"), (WEBHOOK_SECRET, "ann"), ("A" * 32, "forged"), (WEBHOOK_SECRET, "bob")]
    with started(EXAMPLES / "webhook.py", "0") as receiver:
        url = receiver.stdout.readline().split()[-1]
        assert [asyncio.run(post(url, *call)) for call in calls] == [None, None, "HTTP 401", None]
        assert [receiver.stdout.readline() for _ in range(2)] == ["sms to ann: silent\n", "sms to bob: silent\n"]
