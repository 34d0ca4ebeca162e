import json
from contextlib import suppress

import pytest
from kafka.admin import ConfigResource, ConfigResourceType

from lendstream.cli import main
from lendstream.errors import UserError
from lendstream.events.control import Span
from lendstream.streams.connecting import open_admin
from lendstream.streams.publishing import open_publisher, route
from lendstream.streams.topics import check_topics
from tests.support.kafka import eventually, kafka_arguments, records_of

pytestmark = pytest.mark.kafka


def test_pause_and_resume_reach_every_partition(kafka_settings):
    main(["pause", *kafka_arguments(kafka_settings)])
    main(["resume", *kafka_arguments(kafka_settings)])
    assert [(record.partition, json.loads(record.value)) for record in records_of(kafka_settings, "control")] == [
        (partition, {"command": "pause", "paused": paused}) for partition in (0, 1) for paused in (True, False)
    ]


def test_messages_keep_their_order_across_batches_whatever_their_size(kafka_settings):
    messages = [b"%d " % number * (300_000 if number == 70 else 2000) for number in range(150)]
    with open_publisher(kafka_settings) as publisher:
        publisher.send("activity", [("u1", message) for message in messages], [("kind", b"test")])
        publisher.broadcast("activity", Span(1, 2))
    records = [record for record in records_of(kafka_settings, "activity") if record.partition == route("u1", 2)[1]]
    assert [record.value for record in records] == [*messages, b"[1,2]"]
    assert all((record.key, record.headers) == (b"u1", (("kind", b"test"),)) for record in records[:-1])


def test_a_message_that_kafka_refuses_is_an_error_and_nothing_follows_it(kafka_settings):
    limit = ConfigResource(ConfigResourceType.TOPIC, kafka_settings.topic("activity"), {"max.message.bytes": "1000"})
    with open_admin(kafka_settings) as admin:
        admin.alter_configs([limit])
    eventually(lambda: check_topics(kafka_settings).topics["activity"].config["max.message.bytes"] == "1000")

    with pytest.raises(UserError, match="TooLarge"), open_publisher(kafka_settings) as publisher:
        publisher.send("activity", [("u1", b"x" * 2000)])
        with suppress(UserError):
            publisher.confirm()
        publisher.send("outcomes", [("u1", b"x")])
    assert records_of(kafka_settings, "activity", "outcomes") == []
