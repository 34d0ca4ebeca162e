import asyncio

import pytest
from aiokafka.errors import OffsetOutOfRangeError
from kafka import TopicPartition
from kafka.admin import ConfigResource, ConfigResourceType

from lendstream.events.control import MARK_HEADER
from lendstream.streams import follower
from lendstream.streams.connecting import KafkaUnavailableError, open_admin
from lendstream.streams.follower import TopicReplacedError
from lendstream.streams.publishing import Outgoing, Producer
from lendstream.streams.reading import Reader
from lendstream.streams.topics import check_topics, ensure_topics
from tests.support.kafka import eventually, open_producer, produce, records_of

pytestmark = pytest.mark.kafka


class NotUtf8(str):
    def encode(self, *_):
        return b"\xff\xfe"


def values(batches):
    return [record.value for batch in batches for record in batch]


def activity(settings):
    return TopicPartition(settings.topic("activity"), 0)


def delete_until(settings, offset):
    with open_admin(settings) as admin:
        admin.delete_records({activity(settings): offset})


def test_marks_are_left_out_by_their_header(kafka_settings):
    produce(kafka_settings, "activity", b"event")
    produce(kafka_settings, "activity", b"mark", headers=[MARK_HEADER])
    with Reader(kafka_settings, ["activity"]) as reader:
        assert values(reader.read(reader.extents())) == [b"event"]


@pytest.mark.parametrize("codec", [None, "gzip"])
def test_a_header_name_that_is_not_utf8_costs_no_record(kafka_settings, codec):
    with open_producer(kafka_settings, compression_type=codec, linger_ms=100) as producer:
        for value, name in (b"before", "fine"), (b"odd", NotUtf8("xx")), (b"after", "fine"):
            sent = producer.send(kafka_settings.topic("activity"), value, partition=0, headers=[(name, b"1")])
        sent.get(30)
    found = [(record.value, dict(record.headers)) for record in records_of(kafka_settings, "activity")]
    assert found == [(b"before", {"fine": b"1"}), (b"odd", {"\ufffd\ufffd": b"1"}), (b"after", {"fine": b"1"})]


def test_lost_input_is_reported_after_stored_positions_and_while_following(kafka_settings):
    losses, partition = [], activity(kafka_settings)
    produce(kafka_settings, "activity", b"0", b"1", b"2", b"3")
    kept_ms = records_of(kafka_settings, "activity")[3].timestamp
    delete_until(kafka_settings, 3)
    with Reader(kafka_settings, ["activity"], on_loss=losses.append) as reader:
        assert reader.unread({partition: 1})[partition] == range(3, 4)
        reader.seek({partition: 2})
        assert eventually(lambda: values(reader.poll(0.1))) == [b"3"]
        with pytest.raises(TopicReplacedError, match="ends before offset 9"):
            reader.unread({partition: 9})
    assert [(loss.offsets, loss.until_ms) for loss in losses] == [(range(1, 3), kept_ms), (range(2, 3), kept_ms)]


def test_a_topic_that_was_created_again_is_noticed(kafka_settings, monkeypatch):
    monkeypatch.setattr(follower, "_CHECK_TOPICS_EVERY_S", 0.1)
    with Reader(kafka_settings, ["activity"]) as reader:
        reader.seek(reader.ends())
        with open_admin(kafka_settings) as admin:
            admin.delete_topics([kafka_settings.topic("activity")])
            eventually(lambda: kafka_settings.topic("activity") not in admin.list_topics())
        ensure_topics(kafka_settings)
        with pytest.raises(TopicReplacedError, match="created again"):
            eventually(lambda: reader.poll(0.1))
    with pytest.raises(TopicReplacedError):
        Reader(kafka_settings, ["activity"], topic_ids=reader.topic_ids)


def test_the_producer_works_again_after_a_failed_write(kafka_settings):
    limit = ConfigResource(ConfigResourceType.TOPIC, kafka_settings.topic("activity"), {"max.message.bytes": "1000"})
    with open_admin(kafka_settings) as admin:
        admin.alter_configs([limit])
    eventually(lambda: check_topics(kafka_settings).topics["activity"].config["max.message.bytes"] == "1000")

    async def write():
        async with Producer(kafka_settings) as producer:
            await producer.send([Outgoing("activity", b"before", partition=0)])
            # The refused batch leaves a gap in the partition's sequence numbers.
            with pytest.raises(KafkaUnavailableError, match="TooLarge"):
                await producer.send([Outgoing("activity", b"x" * 2000, partition=0)])
            await producer.send([Outgoing("activity", b"after", partition=0)])

    asyncio.run(write())
    assert [record.value for record in records_of(kafka_settings, "activity")] == [b"before", b"after"]


def test_a_false_out_of_range_answer_does_not_undo_a_seek_back(kafka_settings):
    """A replaced leader gives that answer, and a rebalance can seek back while it is being checked."""
    produce(kafka_settings, "activity", b"0", b"1", b"2")

    async def read_again():
        async with follower.Follower(kafka_settings, ["activity"]) as reader:
            partition, consumer = reader.partitions[0], reader._consumer
            fetch = consumer.getmany

            async def refuse_the_old_position(**_):
                consumer.getmany = fetch
                raise OffsetOutOfRangeError({partition: 3})

            consumer.getmany = refuse_the_old_position
            reader.seek({partition: 1})
            return values([batch async for batch in reader.read_until({partition: 3})])

    assert asyncio.run(read_again()) == [b"1", b"2"]
