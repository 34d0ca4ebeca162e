import base64
import json
import random
import time

import polars as pl
import pytest

from lendstream.config import ServingConfig
from lendstream.engine.deployment import Deployment, encode_deployment
from lendstream.errors import UserError
from lendstream.events.control import REPLAYED_HEADER
from lendstream.history.folder import read_manifest
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.services.recorder import journal, recorder
from lendstream.services.recorder.archive import archived_config
from lendstream.services.recorder.recorder import Recorder
from lendstream.times import DAY_MS, now_ms
from tests.support import messages
from tests.support.kafka import eventually, fresh_prefix, produce, transactions
from tests.support.services import running
from tests.support.workers import deploy, write_feature_bundle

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
    produce(kafka_settings, "activity", *logins(0, 1, time=now_ms() - DAY_MS), *logins(9, 1))
    record(kafka_settings, tmp_path)
    assert (stored(tmp_path, "activity"), stored(tmp_path, "applications")) == (["e00002", "e00009"], ["new"])

    monkeypatch.setattr(recorder, "now_ms", lambda: now_ms() + 793 * DAY_MS)
    record(kafka_settings, tmp_path)
    assert (stored(tmp_path, "activity"), stored(tmp_path, "applications")) == (["e00002", "e00009"], [])
    assert len(list((tmp_path / "activity").rglob("*.parquet"))) == 1


def test_an_application_is_held_from_its_notice_even_if_it_was_withdrawn(kafka_settings, tmp_path):
    def days_ago(event_id, days, **fields):
        return messages.event(event_id, application_id=event_id, time=now_ms() - days * DAY_MS, **fields)

    applied = {"declined late": 790, "withdrawn": 770, "unanswered": 780, "over": 770, "unanswered long ago": 800}
    produce(kafka_settings, "applications", *(days_ago(name, days) for name, days in applied.items()))
    answers = ("declined late", 760, "rejected"), ("withdrawn", 761, "abandoned"), ("over", 763, "approved")
    produce(kafka_settings, "outcomes", *(days_ago(name, days, outcome=outcome) for name, days, outcome in answers))
    produce(kafka_settings, "applicants", messages.event("request", erase=True))
    record(kafka_settings, tmp_path)
    assert stored(tmp_path, "applications") == ["declined late", "unanswered", "withdrawn"]
    assert stored(tmp_path, "outcomes") == ["declined late", "withdrawn"]


@pytest.mark.parametrize("clock", [lambda: now_ms() - DAY_MS, lambda: now_ms() // 1000, lambda: now_ms() + DAY_MS])
def test_an_erasure_with_any_clock_leaves_no_event_and_no_dead_letter(kafka_settings, tmp_path, clock):
    def letter(name, original=b"{", **fields):
        text = base64.b64encode(original).decode()
        return {"id": name, "topic": "activity", "partition": 0, "offset": 0, "original": text, **fields}

    produce(kafka_settings, "activity", *logins(0, 1), *logins(1, 1, time=now_ms() + 200_000))
    produce(kafka_settings, "dead-letters", letter("by key"), key=b"u1")
    produce(kafka_settings, "dead-letters", letter("another's key"), key=b"u11")
    produce(
        kafka_settings,
        "dead-letters",
        letter("ahead", applicant_id="u1", time=now_ms() + DAY_MS),
        letter("in the text", b'{"applicantId": "\\u00751", "income": NaN, \xff'),
        letter("another's text", b'{"applicantId": "u11"'),
    )
    record(kafka_settings, tmp_path)
    produce(kafka_settings, "applicants", messages.event(erase=True, time=clock(), attributes={"email": "a@b.example"}))
    produce(kafka_settings, "dead-letters", letter("after the request"), key=b"u1")
    record(kafka_settings, tmp_path)
    assert stored(tmp_path, "activity") == []
    assert stored(tmp_path, "dead-letters", "id") == ["another's key", "another's text"]
    assert stored(tmp_path, "applicants", "attributes") == [None]


def test_a_replayed_erasure_spares_the_persons_later_history(kafka_settings, tmp_path):
    produce(
        kafka_settings, "activity", *logins(0, 1, time=now_ms() - 3 * DAY_MS), *logins(1, 1, time=now_ms() - DAY_MS)
    )
    request = messages.event(erase=True, time=now_ms() - 2 * DAY_MS)
    produce(kafka_settings, "applicants", request, headers=[REPLAYED_HEADER])
    record(kafka_settings, tmp_path)
    assert stored(tmp_path, "activity") == ["e00001"]


def test_a_refusal_from_a_slow_clock_still_stands_when_the_history_is_read_by_date(kafka_settings, tmp_path):
    given_ms = now_ms()
    produce(kafka_settings, "applicants", messages.event("yes", time=given_ms, consent={"sms": True}))
    record(kafka_settings, tmp_path)
    produce(
        kafka_settings, "applicants", messages.event("no", time=given_ms - 9, consent={"sms": False, "email": False})
    )
    record(kafka_settings, tmp_path)
    rows = pl.read_parquet(tmp_path / "applicants" / "*" / "*.parquet").select("time", "consent").rows()
    assert rows[1:] == [(given_ms - 9, '{"sms":false,"email":false}'), (given_ms, '{"sms":false}')]


def test_every_policy_and_bundle_is_archived_with_the_missing_codes(kafka_settings, tmp_path):
    folder, logins = tmp_path / "recorded", {"logins": {"aggregate": "count", "window": "1h"}}
    bundle = Bundle.load(write_feature_bundle(tmp_path / "bundle", logins))
    policy = {"knockouts": {"poor": {"attribute": "income", "below": 100}}}
    coded = ServingConfig.model_validate({"fields": {"income": {"missing": [-999]}}, "policy": policy})
    first = Deployment.first(bundle, ServingConfig())
    produce(kafka_settings, "control", *map(encode_deployment, [first, first.promote(None, coded)]))
    record(kafka_settings, folder)
    for config in ServingConfig(), coded:
        assert archived_config([tmp_path, folder], config.policy_version).fields == config.fields
    assert archived_config([folder], "unknown") is None

    deploy(kafka_settings, tmp_path / "bundle")
    record(kafka_settings, folder)
    assert Bundle.load(folder / "bundles" / bundle.version).version == bundle.version
    assert read_manifest(folder).missing["applications"] == {"income": [-999]}


def test_parts_with_other_columns_are_merged(kafka_settings, tmp_path, monkeypatch):
    for name in "old", "new":
        produce(kafka_settings, "credit-scores", messages.credit_score(name))
        record(kafka_settings, tmp_path)
    first = min((tmp_path / "credit-scores").rglob("*.parquet"))
    pl.read_parquet(first).drop("revision").write_parquet(first)
    monkeypatch.setattr(recorder, "now_ms", lambda: now_ms() + DAY_MS)
    record(kafka_settings, tmp_path)
    assert pl.read_parquet(first)["id"].to_list() == ["old", "new"]


def test_a_folder_that_is_not_this_recording_is_refused(broker, kafka_settings, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        record(kafka_settings, tmp_path)
    with Recorder(kafka_settings, folder := tmp_path / "history"), pytest.raises(UserError, match="another recorder"):
        record(kafka_settings, folder)
    with fresh_prefix(broker, partitions=1) as other, pytest.raises(UserError, match="other topics"):
        record(other, folder)
    (folder / journal.JOURNAL).write_text(json.dumps({"format": 3}))
    with pytest.raises(UserError, match="has format 3"):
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
