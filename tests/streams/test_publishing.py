import json

import pytest
from kafka.admin import ConfigResource, ConfigResourceType

from lendstream.cli import main
from lendstream.errors import UserError
from lendstream.streams.connecting import open_admin
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import check_topics
from tests.support.kafka import eventually, kafka_arguments, records_of

pytestmark = pytest.mark.kafka


def test_pause_and_resume_reach_every_partition(kafka_settings):
    main(["pause", *kafka_arguments(kafka_settings)])
    main(["resume", *kafka_arguments(kafka_settings)])
    assert [(record.partition, json.loads(record.value)) for record in records_of(kafka_settings, "control")] == [
        (partition, {"command": "pause", "paused": paused}) for partition in (0, 1) for paused in (True, False)
    ]


def test_a_message_that_kafka_refuses_is_an_error(kafka_settings):
    limit = ConfigResource(ConfigResourceType.TOPIC, kafka_settings.topic("activity"), {"max.message.bytes": "1000"})
    with open_admin(kafka_settings) as admin:
        admin.alter_configs([limit])
    eventually(lambda: check_topics(kafka_settings).topics["activity"].config["max.message.bytes"] == "1000")

    with pytest.raises(UserError, match="TooLarge"), open_publisher(kafka_settings) as publisher:
        publisher.send("activity", [("u1", b"x" * 2000)])
