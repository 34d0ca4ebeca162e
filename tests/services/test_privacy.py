import pytest

from lendstream.analysis.privacy import erasure
from lendstream.analysis.privacy.export import STATE, history_place, rows_in_history
from lendstream.analysis.privacy.state import PersonState
from lendstream.models.bundle import Bundle
from lendstream.services.recorder.recorder import Recorder
from lendstream.streams.publishing import Outgoing, open_publisher
from lendstream.streams.reading import Reader
from lendstream.streams.topics import Topic, check_topics
from lendstream.times import DAY_MS, format_time, now_ms
from tests.support.engines import NOW, Cluster
from tests.support.kafka import produce
from tests.support.messages import event
from tests.support.workers import write_feature_bundle

pytestmark = pytest.mark.kafka


def test_many_devices_cost_one_more_pass_over_the_changelog(kafka_settings, tmp_path, monkeypatch):
    by_device = {"logins": {"aggregate": "count", "window": "1d", "by": "device_id"}}
    cluster = Cluster(Bundle.load(write_feature_bundle(tmp_path / "bundle", by_device)), partitions=2)
    # The first device is used so often that its windows spill into chunks.
    devices = [f"d{number}" for number in range(40)] + ["d0"] * 400
    for person in "u1", "u2":
        for number, device in enumerate(devices):
            cluster.send(
                event(f"e{number}", person, time=NOW - number, action="login", attributes={"device_id": device})
            )
    with open_publisher(kafka_settings) as publisher:
        for partition, store in cluster.run().stores.items():
            for key, value in store.items():
                publisher.put(Outgoing("changelog", value, key, partition))
    read, spans_read = Reader.read, []
    monkeypatch.setattr(Reader, "read", lambda reader, spans: spans_read.extend(spans.values()) or read(reader, spans))

    with PersonState(kafka_settings, "u1") as state:
        assert len(state.read()["shared tapes"]) == len(devices)
        assert len(state.read()["events"]) == len(devices)
    assert sum(map(len, spans_read)) <= 2 * sum(map(len, cluster.stores.values()))


def test_the_receipt_counts_every_wait_of_kafka(kafka_settings):
    topics = check_topics(kafka_settings).topics
    assert erasure.kafka_expiry("changelog", topics["changelog"], 0) == format_time(21 * DAY_MS)
    assert erasure.kafka_expiry("activity", topics["activity"], 0) == format_time(14 * DAY_MS)
    assert erasure.kafka_expiry("changelog", Topic("id", 1, 1, {"segment.ms": "1"}), 0) is None


def test_the_receipt_dates_the_hold_from_the_decision(kafka_settings, tmp_path):
    decided_ms = now_ms() - DAY_MS
    produce(kafka_settings, "applications", event("applied", application_id="a1", time=decided_ms - 9 * DAY_MS))
    produce(kafka_settings, "outcomes", event("declined", application_id="a1", outcome="rejected", time=decided_ms))
    with Recorder(kafka_settings, tmp_path) as recorder:

        def recorded():
            recorder.record_round()
            return rows_in_history(tmp_path, "u1")

        # No worker runs, so its state is given as already erased.
        state = {"events": [], erasure.ERASURE_MARKER: [{"time": now_ms() + DAY_MS}]}
        places = {STATE: lambda: state, history_place(tmp_path): recorded}
        receipt = erasure.erase(kafka_settings, "u1", places, tmp_path, 60)
    until = format_time(decided_ms + 762 * DAY_MS)
    assert receipt.not_yet_erased == []
    assert receipt.kept_by_retention_hold == [
        erasure.Held("applications", 1, until),
        erasure.Held("outcomes", 1, until),
    ]
