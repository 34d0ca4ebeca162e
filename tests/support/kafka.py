"""A real Kafka broker for the session, and fresh topics on it for each test."""

import os
import uuid
from types import SimpleNamespace

import pytest

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.simulator.broker import LocalBroker


def start_or_skip(local_broker):
    try:
        local_broker.start()
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Has an `address`. LENDSTREAM_TEST_BROKER names a running broker to use in place of a new one."""
    if address := os.environ.get("LENDSTREAM_TEST_BROKER"):
        yield SimpleNamespace(address=address)
        return
    local_broker = LocalBroker(tmp_path_factory.mktemp("kafka"))
    start_or_skip(local_broker)
    yield local_broker
    local_broker.kill()


@pytest.fixture
def bare_settings(broker):
    """A fresh prefix with no topics yet. Those that the test creates are deleted after it."""
    from lendstream.streams.connecting import open_admin

    settings = KafkaSettings(broker=broker.address, prefix=f"test-{uuid.uuid4().hex[:12]}")
    yield settings
    with open_admin(settings) as admin:
        if names := [name for name in admin.list_topics() if name.startswith(settings.prefix)]:
            admin.delete_topics(names)


@pytest.fixture
def kafka_settings(bare_settings):
    """A fresh prefix whose topics have two partitions."""
    from lendstream.streams.topics import ensure_topics

    ensure_topics(bare_settings, partitions=2)
    return bare_settings


def kafka_arguments(settings):
    return ["--broker", settings.broker, "--prefix", settings.prefix]
