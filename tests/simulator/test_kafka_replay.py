import json
import signal
import subprocess
import sys
from itertools import groupby

import pytest

from lendstream.errors import UserError
from lendstream.events.control import MARK_HEADER, REPLAY_LEASE_MS, REPLAYED_HEADER, WARM_HEADER
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import INPUT_TOPICS
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.simulator import kafka_replay
from lendstream.simulator.kafka_replay import publish_history
from lendstream.times import DAY_MS, MINUTE_MS, now_ms
from tests.support.kafka import eventually, produce, records_of
from tests.support.messages import event

pytestmark = pytest.mark.kafka
START_MS = 1_400_000_000_000
ACTIVITY = [event(f"e{i}", f"u{i % 7}", time=START_MS + i * MINUTE_MS, action="login") for i in range(100)]
APPLICATION = event("a", "u3", time=START_MS + 50 * MINUTE_MS, application_id="a3")
END_MS = ACTIVITY[-1]["time"]


@pytest.fixture
def small_history(tmp_path):
    (tmp_path / "activity.jsonl").write_text("\n".join(map(json.dumps, reversed(ACTIVITY))))
    (tmp_path / "applications.jsonl").write_text(json.dumps(APPLICATION) + '\n{"event_id": "no applicant"}\n')
    return History.open(tmp_path)


def partitions(settings, warm=False):
    """Each input partition's messages, after checking that its marks keep their promise."""
    found, first = [], "done" if warm else "progress"
    for _, records in groupby(records_of(settings, *INPUT_TOPICS), lambda record: (record.topic, record.partition)):
        messages = [json.loads(record.value) for record in records]
        times = [message.get("until", message.get("time", START_MS)) for message in messages]
        assert times == sorted(times)
        assert (messages[0]["mark"], messages[0]["until"], messages[-1]["mark"]) == (first, START_MS, "done")
        found.append(messages)
    assert len(found) == 8
    return found


def marks(settings):
    return [json.loads(record.value) for record in records_of(settings, "outcomes") if record.partition == 0]


@pytest.mark.parametrize(("speed", "warm"), [(None, False), (None, True), (6000, False)])
def test_every_row_is_published_between_marks(kafka_settings, small_history, speed, warm, capsys):
    assert publish_history(small_history, kafka_settings, speed, warm) == 102
    assert ("applications are referred while their windows lack" in capsys.readouterr().err) == warm

    assert {log[-1]["until"] for log in partitions(kafka_settings, warm)} == {END_MS + 1}
    assert marks(kafka_settings)[-1]["covers"] == [[START_MS, END_MS + 1]]
    records = records_of(kafka_settings, *INPUT_TOPICS)
    events = [record for record in records if b"event_id" in record.value]
    assert len({json.loads(record.value)["event_id"] for record in events}) == len(events) == 102
    assert all(list(record.headers) == [WARM_HEADER if warm else REPLAYED_HEADER] for record in events)
    assert all(record.partition == partition_of(record.key, 2) for record in events if record.key)
    assert min(record.timestamp for record in records) > now_ms() - DAY_MS


def test_marks_go_on_while_reading_is_slow(kafka_settings, small_history, monkeypatch):
    def slow_slices(history):
        eventually(lambda: len(marks(kafka_settings)) >= 2)
        yield from slices(history)

    monkeypatch.setattr(kafka_replay, "slices", slow_slices)
    publish_history(small_history, kafka_settings)
    assert (marks(kafka_settings)[1]["mark"], marks(kafka_settings)[1]["until"]) == ("progress", START_MS)


def test_ctrl_c_closes_at_the_last_progress_and_the_replay_can_be_repeated(kafka_settings, small_history):
    arguments = [small_history.path, "--speed", "300", "--broker", kafka_settings.broker]
    command = [sys.executable, "-m", "lendstream", "replay", *arguments, "--prefix", kafka_settings.prefix]
    # As a shell starts a background job: with SIGINT ignored.
    with subprocess.Popen(["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command], stderr=subprocess.PIPE) as replay:
        try:
            eventually(lambda: len(marks(kafka_settings)) >= 3)
            with pytest.raises(UserError, match="another replay is writing"):
                publish_history(small_history, kafka_settings)
        finally:
            replay.send_signal(signal.SIGINT)
        assert b"Traceback" not in replay.stderr.read()

    interrupted = partitions(kafka_settings)
    [until_ms] = {log[-1]["until"] for log in interrupted}
    published = {message["event_id"] for log in interrupted for message in log if "action" in message}
    assert published == {activity["event_id"] for activity in ACTIVITY if activity["time"] < until_ms}
    assert 0 < len(published) < len(ACTIVITY)
    assert publish_history(small_history, kafka_settings) == 102


def test_a_killed_replay_can_be_repeated_once_its_lease_is_over(kafka_settings, small_history):
    opening = {"mark": "progress", "replay": 1, "until": START_MS}
    produce(kafka_settings, "activity", opening, headers=[MARK_HEADER], timestamp_ms=now_ms() - REPLAY_LEASE_MS + 1000)
    assert publish_history(small_history, kafka_settings) == 102


def test_only_a_warm_replay_may_join_live_traffic(kafka_settings, small_history):
    opening, closing = ({"mark": kind, "replay": 1, "until": START_MS} for kind in ("progress", "done"))
    for message, headers in (opening, [MARK_HEADER]), (event(), []), (closing, [MARK_HEADER]):
        produce(kafka_settings, "outcomes", message, partition=1, headers=headers)
    with pytest.raises(UserError, match=r"outcomes already holds live traffic \(partition 1, offset 1\)"):
        publish_history(small_history, kafka_settings)
    assert records_of(kafka_settings, "activity") == []
    assert publish_history(small_history, kafka_settings, warm=True) == 102


@pytest.mark.parametrize("speed", [0, -1, float("nan"), float("inf")])
def test_a_senseless_speed_is_refused(bare_settings, small_history, speed):
    with pytest.raises(UserError, match="expected a number above 0"):
        publish_history(small_history, bare_settings, speed)
