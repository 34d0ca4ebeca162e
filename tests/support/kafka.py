"""A real Kafka broker for the session, and fresh topics on it for each test."""

import json
import os
import uuid
from contextlib import contextmanager, suppress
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


@contextmanager
def fresh_prefix(broker, partitions=None):
    """Yields settings, with topics if `partitions` is given, and deletes the prefix's topics afterwards."""
    from lendstream.streams.connecting import open_admin
    from lendstream.streams.topics import ensure_topics

    settings = KafkaSettings(broker=broker.address, prefix=f"test-{uuid.uuid4().hex[:12]}")
    if partitions:
        ensure_topics(settings, partitions)
    yield settings
    with open_admin(settings) as admin:
        if names := [name for name in admin.list_topics() if name.startswith(settings.prefix)]:
            admin.delete_topics(names)


@pytest.fixture
def bare_settings(broker):
    """A fresh prefix with no topics yet."""
    with fresh_prefix(broker) as settings:
        yield settings


@pytest.fixture
def kafka_settings(bare_settings):
    """A fresh prefix whose topics have two partitions."""
    from lendstream.streams.topics import ensure_topics

    ensure_topics(bare_settings, partitions=2)
    return bare_settings


def kafka_arguments(settings):
    return ["--broker", settings.broker, "--prefix", settings.prefix]


@contextmanager
def open_producer(settings, **options):
    """kafka-python's producer, as a lender might use it. The caller waits for its acknowledgements."""
    from kafka import KafkaProducer
    from kafka.errors import KafkaTimeoutError

    from lendstream.streams.connecting import MAX_RECORD_BYTES, connect

    defaults = {"max_request_size": MAX_RECORD_BYTES, "allow_auto_create_topics": False, "metrics_enabled": False}
    producer = connect(KafkaProducer, settings, **defaults | options)
    try:
        yield producer
    finally:
        # `close` alone raises over unacknowledged records, before it stops the thread that would send them.
        producer._sender.force_close()
        producer._sender.join(4)
        with suppress(KafkaTimeoutError):
            producer.close(timeout=0)


def produce(settings, topic, *messages, partition=0, **options):
    """Writes bytes or dicts as they are, and returns their offsets."""
    with open_producer(settings) as producer:
        sent = [
            producer.send(settings.topic(topic), as_bytes(message), partition=partition, **options)
            for message in messages
        ]
        return [future.get(30).offset for future in sent]


def as_bytes(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode()


@contextmanager
def transactions(settings):
    """Yields `write(topic, *messages, end="commit")`. An `end` of None leaves it open, to `write.producer`."""
    with open_producer(settings, transactional_id=uuid.uuid4().hex) as producer:
        producer.init_transactions()

        def write(topic, *messages, end="commit"):
            producer.begin_transaction()
            for message in messages:
                producer.send(settings.topic(topic), as_bytes(message), partition=0).get(30)
            if end:
                getattr(producer, f"{end}_transaction")()

        write.producer = producer
        yield write


def records_of(settings, *topics):
    """Every committed record of those topics, by partition and offset."""
    from lendstream.streams.reading import Reader

    with Reader(settings, topics, skip_marks=False) as reader:
        records = [record for batch in reader.read(reader.extents()) for record in batch]
    return sorted(records, key=lambda record: (record.topic, record.partition, record.offset))


def eventually(condition):
    from tests.support.workers import wait_until

    return wait_until(condition, "the condition to come true")
