import json

import pytest
from kafka import OffsetAndMetadata, TopicPartition

from lendstream.cli import main
from lendstream.streams.connecting import open_admin
from lendstream.streams.lag import LagMeter, measure_lag
from lendstream.times import HOUR_MS, now_ms
from tests.support.kafka import eventually, kafka_arguments, produce, transactions

pytestmark = pytest.mark.kafka


def commit(settings, topic, offset):
    with open_admin(settings) as admin:
        position = {TopicPartition(settings.topic(topic), 0): OffsetAndMetadata(offset, "", -1)}
        admin.alter_group_offsets(settings.group, position)


def behind(lags):
    return {(lag.topic, lag.partition): lag.messages for lag in lags if lag.messages or lag.seconds}


def test_lag_counts_from_the_oldest_unprocessed_message(kafka_settings):
    produce(kafka_settings, "activity", b"1", timestamp_ms=now_ms() - 5 * HOUR_MS)
    produce(kafka_settings, "activity", b"2", b"3", timestamp_ms=now_ms() - HOUR_MS)
    produce(kafka_settings, "outcomes", b"1", partition=1)
    with LagMeter(kafka_settings) as meter:
        assert behind(meter.measure()) == {("activity", 0): 3, ("outcomes", 1): 1}
        commit(kafka_settings, "activity", 1)
        lags = meter.measure()
        assert behind(lags) == behind(meter.measure()) == {("activity", 0): 2, ("outcomes", 1): 1}
    assert lags[0].seconds // 3600 == 1


def test_markers_and_aborted_records_are_no_lag(kafka_settings):
    with transactions(kafka_settings) as write:
        write("exchange", b"1", b"2")
        write("exchange", b"3", end="abort")
        commit(kafka_settings, "exchange", 2)
        eventually(lambda: behind(measure_lag(kafka_settings)) == {})


@pytest.mark.parametrize("topic", ["activity", "credit-scores"])
def test_what_an_open_transaction_hides_is_lag(kafka_settings, topic):
    with transactions(kafka_settings) as write:
        write(topic, b"open", end=None)
        produce(kafka_settings, topic, b"1", b"2")
        lags = measure_lag(kafka_settings)
    assert behind(lags) == {(topic, 0): 3}
    assert max(lag.seconds for lag in lags) > 0


def test_the_command_tells_of_input_lost_to_retention(kafka_settings, capsys):
    produce(kafka_settings, "activity", b"1", b"2", b"3", b"4")
    commit(kafka_settings, "activity", 1)
    with open_admin(kafka_settings) as admin:
        admin.delete_records({TopicPartition(kafka_settings.topic("activity"), 0): 3})

    main(["lag", "--json", *kafka_arguments(kafka_settings)])
    out, err = capsys.readouterr()
    first = json.loads(out.splitlines()[0])
    assert (first["topic"], first["partition"], first["messages"], first["lost"]) == ("activity", 0, 1, 2)
    assert "Retention deleted 2 unread messages of activity partition 0" in err

    main(["lag", *kafka_arguments(kafka_settings)])
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["total", "1"]
