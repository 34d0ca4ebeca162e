"""The table and the tapes against the brute-force oracle, and against each other bit for bit."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lendstream.features.online.window_store import Sizes
from tests.features import cases
from tests.features.cases import (
    START_MS,
    Recorder,
    applications_of,
    by_topic,
    event_lists,
    feature_sets,
    recorded,
    table_rows,
)
from tests.support.oracle import assert_same_features, oracle_features


def check_reads(recorder, pairs, applications):
    for application in applications:
        expected = oracle_features(recorder.features, by_topic(pairs), application)
        assert_same_features(recorder.read(application), expected)


@settings(max_examples=40)
@given(event_lists(), feature_sets())
def test_the_table_equals_the_oracle_and_the_tapes(tmp_path_factory, pairs, features):
    rows, recorder = table_rows(tmp_path_factory.mktemp("history"), pairs, features), recorded(features, pairs)
    for row, application in zip(rows, applications_of(pairs), strict=True):
        assert_same_features(row, oracle_features(features, by_topic(pairs), application))
        assert row == recorder.read(application)


@given(event_lists(), feature_sets(), st.sampled_from([cases.TINY, Sizes(head_bytes=60), Sizes()]), st.booleans())
def test_tapes_equal_the_oracle_in_any_order_of_arrival(pairs, features, sizes, in_order):
    pairs = sorted(pairs, key=lambda pair: pair[1]["time"]) if in_order else pairs
    check_reads(recorded(features, pairs, sizes), pairs, applications_of(pairs))


@settings(max_examples=40)
@given(event_lists(), feature_sets())
def test_later_events_change_no_earlier_feature(pairs, features):
    recorder, first_reads = Recorder(features), []
    for topic, event in sorted(pairs, key=lambda pair: pair[1]["time"]):
        first_reads.append((event, recorder.read(event)))
        recorder.append(topic, event)
    assert [(event, recorder.read(event)) for event, _ in first_reads] == first_reads


@settings(max_examples=60)
@given(event_lists(), feature_sets(), st.integers(0, 9))
def test_expiry_deletes_exactly_the_older_events_and_in_the_end_every_key(pairs, features, seconds):
    recorder, before_ms = recorded(features, pairs), START_MS + seconds * 1000
    due = {
        (by, key): recorder.tapes[by].expire(head, key, recorder.store, before_ms)
        for (by, key), head in recorder.heads.items()
    }
    check_reads(recorder, [pair for pair in pairs if pair[1]["time"] >= before_ms], applications_of(pairs))
    for (by, key), due_ms in due.items():
        tapes, place = recorder.tapes[by], (recorder.heads[by, key], key, recorder.store)
        while due_ms is not None:
            held = len(tapes.export(*place))
            due_ms = tapes.expire(*place, due_ms + 1)
            assert len(tapes.export(*place)) < held
        assert tapes.export(*place) == []
    assert not recorder.store


@settings(max_examples=60)
@given(event_lists(), feature_sets(), st.integers(0, 9))
def test_erasure_leaves_what_the_others_and_later_events_wrote(pairs, features, seconds):
    recorder, until_ms = recorded(features, pairs), START_MS + seconds * 1000
    for (by, key), head in recorder.heads.items():
        if by == "device" or key.endswith(b"u1"):
            recorder.tapes[by].erase(head, key, recorder.store, "u1", until_ms)
    left = [(topic, event) for topic, event in pairs if event["applicant_id"] != "u1" or event["time"] > until_ms]
    check_reads(recorder, left, applications_of(pairs))
    for (by, key), head in recorder.heads.items():
        recorder.tapes[by].erase(head, key, recorder.store)
    assert not recorder.store


@settings(max_examples=40)
@given(event_lists(), feature_sets(), feature_sets())
def test_a_tape_written_for_one_feature_set_serves_another(pairs, champion, challenger):
    writer, reader = Recorder(champion), Recorder(challenger)
    reader.store, reader.heads = writer.store, writer.heads
    for by, tapes in writer.tapes.items():
        tapes.keep_also(reader.tapes[by].kept)
    for topic, event in pairs:
        writer.append(topic, event)
    for recorder in (reader, writer):
        check_reads(recorder, pairs, applications_of(pairs))


@pytest.mark.parametrize("sizes", [Sizes(), Sizes(block_entries=16, fan_out=3, most_distinct=20)])
def test_a_busy_entity_with_many_applications(tmp_path, sizes):
    chance = random.Random(1)
    pairs = [
        (
            "applications" if number % 150 == 149 else "activity",
            {
                "event_id": f"e{number}",
                "applicant_id": "bot",
                "application_id": f"a{number}",
                "action": f"verb{chance.randrange(12)}",
                "time": START_MS + number // 3 * 1000 - (chance.random() < 0.01) * 200_000,
                "attributes": {"amount": round(chance.gauss(1e9, 50), 2)},
            },
        )
        for number in range(2400)
    ]
    definitions = {"verbs": {"aggregate": "distinct", "field": "action", "window": "10m"}}
    for aggregate in cases.AGGREGATES:
        field = {} if aggregate in cases.FIELDLESS_AGGREGATES else {"field": "amount"}
        for window in ("20s", "1m" if aggregate in ("median", "distinct") else "9m"):
            definitions[aggregate + window] = {"aggregate": aggregate, "window": window, **field}
    features = cases.parse(definitions)
    recorder = recorded(features, pairs, sizes)
    check_reads(recorder, pairs, applications_of(pairs)[::3])
    assert table_rows(tmp_path, pairs, features) == [recorder.read(event) for event in applications_of(pairs)]
