import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from lendstream.cli import main
from lendstream.errors import UserError
from lendstream.events import CreditScore, DropoffScore
from lendstream.streams.connecting import open_admin
from lendstream.streams.subscriber import Subscriber
from tests.support.kafka import as_bytes, eventually, kafka_arguments, open_producer, produce, transactions
from tests.support.messages import credit_score, dropoff_score

pytestmark = pytest.mark.kafka
TOPIC = "dropoff-scores"


def ids(settings, **options):
    with Subscriber(DropoffScore, settings, follow=False, **options) as scores:
        return [score.id for score in scores]


def test_only_committed_outputs_are_seen(kafka_settings):
    with transactions(kafka_settings) as write:
        write(TOPIC, dropoff_score("aborted"), end="abort")
        write(TOPIC, dropoff_score("first"), dropoff_score("second"))
        write(TOPIC, dropoff_score("aborted too"), end="abort")
        write(TOPIC, dropoff_score("open"), end=None)
        assert ids(kafka_settings) == ["first", "second"]


def test_outputs_are_typed_and_the_topic_can_be_named(kafka_settings):
    produce(kafka_settings, "shadow-scores", credit_score("s1"))
    with Subscriber(CreditScore, kafka_settings, topic="shadow-scores", follow=False) as scores:
        assert [(type(score), score.p_default) for score in scores] == [(CreditScore, 0.125)]
    with Subscriber(CreditScore, kafka_settings, follow=False) as scores:
        assert list(scores) == []


def test_following_from_the_end_gives_only_new_outputs(kafka_settings):
    produce(kafka_settings, TOPIC, dropoff_score("old"))
    with Subscriber(DropoffScore, kafka_settings, from_start=False) as scores:
        produce(kafka_settings, TOPIC, dropoff_score("new"))
        assert next(iter(scores)).id == "new"


def test_a_group_goes_on_after_what_was_handled(kafka_settings):
    produce(kafka_settings, TOPIC, *(dropoff_score(name) for name in "abcd"))
    group = kafka_settings.topic("crm")
    with Subscriber(DropoffScore, kafka_settings, group=group) as scores:
        assert [score.id for score in islice(scores, 2)] == ["a", "b"]
    with pytest.raises(ZeroDivisionError), Subscriber(DropoffScore, kafka_settings, group=group) as scores:
        [score.step / 0 for score in scores]

    assert ids(kafka_settings, group=group) == ["c", "d"]
    assert ids(kafka_settings, group=group) == []


def test_a_group_that_starts_at_the_end_loses_nothing_of_a_quiet_partition(kafka_settings):
    group = kafka_settings.topic("crm")
    produce(kafka_settings, TOPIC, dropoff_score("old"), partition=1)
    with Subscriber(DropoffScore, kafka_settings, group=group, from_start=False) as scores:
        produce(kafka_settings, TOPIC, dropoff_score("busy"), partition=0)
        assert next(iter(scores)).id == "busy"
    produce(kafka_settings, TOPIC, dropoff_score("while stopped"), partition=1)
    assert ids(kafka_settings, group=group, from_start=False) == ["while stopped"]


def test_a_waiting_member_saves_its_position_in_every_partition(kafka_settings):
    group = kafka_settings.topic("crm")
    for partition in 0, 1:
        produce(kafka_settings, TOPIC, dropoff_score(f"first of {partition}"), partition=partition)

    def saved():
        with open_admin(kafka_settings) as admin:
            return [entry.offset for entry in admin.list_group_offsets(group)[group].values()]

    with Subscriber(DropoffScore, kafka_settings, group=group) as scores, ThreadPoolExecutor(1) as pool:
        assert len(list(islice(scores, 2))) == 2
        waiting = pool.submit(next, iter(scores))
        try:
            eventually(lambda: saved() == [1, 1])
        finally:
            produce(kafka_settings, TOPIC, dropoff_score("last"))
        assert waiting.result().id == "last"


def test_every_codec_is_read(kafka_settings):
    codecs = ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        with open_producer(kafka_settings, compression_type=codec) as producer:
            message = as_bytes(dropoff_score(codec)) + b" " * 1000
            producer.send(kafka_settings.topic(TOPIC), message, partition=0).get(30)
    assert ids(kafka_settings) == codecs


def test_a_foreign_record_is_named(kafka_settings):
    produce(kafka_settings, TOPIC, dropoff_score("fine"), {"id": "foreign"})
    with pytest.raises(UserError, match="partition 0 offset 1 is not a DropoffScore"):
        ids(kafka_settings)


def test_tail_prints_one_json_line_for_each_message(kafka_settings, capsysbinary):
    produce(kafka_settings, "activity", b'{\r\n "a": "x\\ny"\n}', b"not\njson \xff", b"")
    main(["tail", "activity", "--no-follow", *kafka_arguments(kafka_settings)])
    lines = capsysbinary.readouterr().out.splitlines()
    assert [json.loads(line) for line in lines] == [{"a": "x\ny"}, "not\njson \ufffd", ""]


def test_tail_follows_and_loads_no_worker_library(kafka_settings):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'faust', 'numpy', 'polars', 'numba']));"
        "import lendstream.streams.subscriber, lendstream.cli; lendstream.cli.main()"
    )
    command = [sys.executable, "-c", script, "tail", TOPIC, *kafka_arguments(kafka_settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
        try:
            for name in ("first", "second"):
                produce(kafka_settings, TOPIC, dropoff_score(name))
                assert json.loads(tail.stdout.readline())["id"] == name
        finally:
            tail.terminate()
        assert tail.stderr.read() == b""


@pytest.mark.parametrize(("topic", "complaint"), [("scores", "expected one of"), (TOPIC, "has no topic")])
def test_tail_names_a_wrong_topic(bare_settings, topic, complaint):
    with pytest.raises(SystemExit, match=complaint):
        main(["tail", topic, *kafka_arguments(bare_settings)])
