import json
import random
import time

import polars as pl
import pytest

from lendstream.errors import UserError
from lendstream.history.reader import History
from lendstream.services.recorder import journal, recorder
from lendstream.services.recorder.recorder import Recorder
from lendstream.times import DAY_MS, now_ms
from tests.support import messages
from tests.support.kafka import eventually, fresh_prefix, produce, transactions
from tests.support.services import running

pytestmark = pytest.mark.kafka


def record(settings, folder, **options):
    with Recorder(settings, folder, **options) as opened:
        opened.record_round()


def stored(folder, topic, column="event_id"):
    """Straight from the files, since History would hide a repeat."""
    return sorted(value for path in (folder / topic).rglob("*.parquet") for value in pl.read_parquet(path)[column])


def logins(first, count, **fields):
    return [messages.event(f"e{index:05}", action="login", **fields) for index in range(first, first + count)]


def test_inputs_and_committed_outputs_become_a_history(kafka_settings, tmp_path):
    events = [
        messages.event("e1", action="buy", attributes={"amount": 9}),
        messages.event("e2", action="buy", attributes={"amount": "x"}),
    ]
    produce(kafka_settings, "activity", *events, b"junk", messages.event("e3", action="buy", time=now_ms() + DAY_MS))
    produce(kafka_settings, "credit-scores", b"junk")
    with transactions(kafka_settings) as write:
        write("credit-scores", messages.credit_score("aborted"), end="abort")
        write("credit-scores", messages.credit_score("kept"))
    eventually(lambda: record(kafka_settings, tmp_path) or stored(tmp_path, "credit-scores", "id"))
    history = History.open(tmp_path)
    assert history.scan("activity").select("event_id", "number:amount", "text:amount").collect().rows() == [
        ("e1", 9, None),
        ("e2", None, "x"),
    ]
    assert history.outputs("credit-scores").select("id", "bundle", "policy").collect().rows() == [("kept", "b", "p")]
    assert history.complete_until_ms == events[1]["time"] <= stored(tmp_path, "activity", "arrived")[1]


@pytest.mark.parametrize("sync_count", range(1, 6))
def test_a_crash_at_each_step_of_a_commit_loses_and_repeats_nothing(kafka_settings, tmp_path, monkeypatch, sync_count):
    produce(kafka_settings, "activity", *logins(0, 5))
    produce(kafka_settings, "dropoff-scores", messages.dropoff_score("s1"))
    with Recorder(kafka_settings, tmp_path) as opened, monkeypatch.context() as patch:
        remaining = list(range(sync_count - 1))
        patch.setattr(journal, "_sync", lambda paths: remaining.pop())
        with pytest.raises(IndexError):
            opened.record_round()
    record(kafka_settings, tmp_path)
    assert stored(tmp_path, "activity") == [event["event_id"] for event in logins(0, 5)]
    assert stored(tmp_path, "dropoff-scores", "id") == ["s1"]


def test_a_stop_within_a_round_keeps_what_was_read_and_repeats_nothing(kafka_settings, tmp_path):
    for partition in 0, 1:
        produce(kafka_settings, "activity", *logins(5 * partition, 5), partition=partition)
    with Recorder(kafka_settings, tmp_path) as opened:
        opened.stopping.set()
        opened.record_round()
    assert 0 < len(stored(tmp_path, "activity")) < 10
    record(kafka_settings, tmp_path)
    assert stored(tmp_path, "activity") == [event["event_id"] for event in logins(0, 10)]


def test_kills_of_the_real_command_lose_and_repeat_nothing(kafka_settings, tmp_path):
    dice = random.Random(1)
    for kill in range(3):
        with running("record", kafka_settings, "--out", tmp_path, "--every", "0.01") as service:
            assert service.url
            for burst in range(4):
                produce(kafka_settings, "activity", *logins((kill * 4 + burst) * 200, 200), partition=burst % 2)
            time.sleep(dice.random() / 20)
            service.process.kill()
    record(kafka_settings, tmp_path)
    assert stored(tmp_path, "activity") == [event["event_id"] for event in logins(0, 2400)]


def test_erasure_waits_for_readers_and_a_hold_keeps_decisions_until_it_ends(kafka_settings, tmp_path, monkeypatch):
    produce(kafka_settings, "activity", *logins(0, 2), *logins(2, 1, applicant_id="other"))
    produce(
        kafka_settings,
        "applications",
        messages.event("new", application_id="a1"),
        messages.event("old", application_id="a0", time=now_ms() - 800 * DAY_MS),
    )
    record(kafka_settings, tmp_path)
    reading = History.open(tmp_path)
    produce(kafka_settings, "applicants", messages.event("request", erase=True))
    record(kafka_settings, tmp_path)
    assert len(reading.scan("activity").collect()) == 3
    del reading
    produce(kafka_settings, "activity", *logins(0, 1, time=now_ms() - DAY_MS), *logins(9, 1, time=now_ms() + 1000))
    record(kafka_settings, tmp_path)
    assert (stored(tmp_path, "activity"), stored(tmp_path, "applications")) == (["e00002", "e00009"], ["new"])

    monkeypatch.setattr(recorder, "now_ms", lambda: now_ms() + 763 * DAY_MS)
    record(kafka_settings, tmp_path)
    assert (stored(tmp_path, "activity"), stored(tmp_path, "applications")) == (["e00002", "e00009"], [])
    assert len(list((tmp_path / "activity").rglob("*.parquet"))) == 1


def test_a_folder_that_is_not_this_recording_is_refused(broker, kafka_settings, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        record(kafka_settings, tmp_path)
    with Recorder(kafka_settings, folder := tmp_path / "history"), pytest.raises(UserError, match="another recorder"):
        record(kafka_settings, folder)
    with fresh_prefix(broker, partitions=1) as other, pytest.raises(UserError, match="other topics"):
        record(other, folder)
    (folder / journal.JOURNAL).write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="has format 2"):
        record(kafka_settings, folder)


def test_input_lost_to_retention_is_not_hidden(kafka_settings, tmp_path):
    from kafka import TopicPartition

    from lendstream.streams.connecting import open_admin

    record(kafka_settings, tmp_path)
    produce(kafka_settings, "activity", *logins(0, 3))
    with open_admin(kafka_settings) as admin:
        admin.delete_records({TopicPartition(kafka_settings.topic("activity"), 0): 2})
    with pytest.raises(UserError, match="offsets 0 to 1"):
        record(kafka_settings, tmp_path)
    record(kafka_settings, tmp_path / "next")
    assert stored(tmp_path / "next", "activity") == ["e00002"]
