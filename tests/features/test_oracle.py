"""The table and the window stores against the brute-force oracle, and against each other bit for bit."""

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
def test_the_table_equals_the_oracle_and_the_window_stores(tmp_path_factory, pairs, features):
    rows, recorder = table_rows(tmp_path_factory.mktemp("history"), pairs, features), recorded(features, pairs)
    for row, application in zip(rows, applications_of(pairs), strict=True):
        assert_same_features(row, oracle_features(features, by_topic(pairs), application))
        assert row == recorder.read(application)


@given(event_lists(), feature_sets(), st.sampled_from([cases.TINY, Sizes(head_bytes=60), Sizes()]), st.booleans())
def test_window_stores_equal_the_oracle_in_any_order_of_arrival(pairs, features, sizes, in_order):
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
@given(event_lists(revisions=False), feature_sets(), st.integers(0, 9))
def test_expiry_deletes_exactly_the_older_events_and_in_the_end_every_key(pairs, features, seconds):
    recorder, before_ms = recorded(features, pairs), START_MS + seconds * 1000
    due = {
        (by, key): recorder.windows[by].expire(state, key, recorder.store, before_ms)
        for (by, key), state in recorder.states.items()
    }
    check_reads(recorder, [pair for pair in pairs if pair[1]["time"] >= before_ms], applications_of(pairs))
    for (by, key), due_ms in due.items():
        windows, place = recorder.windows[by], (recorder.states[by, key], key, recorder.store)
        while due_ms is not None:
            held = len(windows.export(*place))
            due_ms = windows.expire(*place, due_ms + 1)
            assert len(windows.export(*place)) < held
        assert windows.export(*place) == []
    assert not recorder.store


@settings(max_examples=60)
@given(event_lists(revisions=False), feature_sets(), st.integers(0, 9))
def test_erasure_leaves_what_the_others_and_later_events_wrote(pairs, features, seconds):
    recorder, until_ms = recorded(features, pairs), START_MS + seconds * 1000
    for (by, key), state in recorder.states.items():
        if by == "device" or key.endswith(b"u1"):
            recorder.windows[by].erase(state, key, recorder.store, "u1", until_ms)
    left = [(topic, event) for topic, event in pairs if event["applicant_id"] != "u1" or event["time"] > until_ms]
    check_reads(recorder, left, applications_of(pairs))
    for (by, key), state in recorder.states.items():
        recorder.windows[by].erase(state, key, recorder.store)
    assert not recorder.store


@settings(max_examples=40)
@given(event_lists(revisions=False), feature_sets(), feature_sets())
def test_a_window_store_written_for_one_feature_set_serves_another(pairs, champion, challenger):
    writer, reader = Recorder(champion), Recorder(challenger)
    reader.store, reader.states, reader.earliest_ms = writer.store, writer.states, writer.earliest_ms
    for by, windows in writer.windows.items():
        windows.keep_also(reader.windows[by].kept)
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
        for window in ("20s", "1m" if aggregate in ("median", "distinct") else "9m"):
            definitions[aggregate + window] = cases.slots_of(aggregate, "amount") | {"window": window}
    features = cases.parse(definitions)
    recorder = recorded(features, pairs, sizes)
    check_reads(recorder, pairs, applications_of(pairs)[::3])
    assert table_rows(tmp_path, pairs, features) == [recorder.read(event) for event in applications_of(pairs)]


def test_each_application_on_a_busy_device_leaves_out_its_own_outcomes(tmp_path):
    chance, pairs = random.Random(2), []
    for number in range(1500):
        loan = {"applicant_id": f"u{number % 7}", "application_id": f"a{number // 21}", "event_id": f"e{number}"}
        attributes = {"device": "kiosk", "amount": chance.randrange(1200)}
        time_ms = START_MS + 1000 * chance.randrange(1500)
        pairs.append(("outcomes", loan | {"time": time_ms, "outcome": "approved", "attributes": attributes}))
        if number % 100 == 0:
            pairs.append(("applications", loan | {"time": START_MS + 1_400_000, "attributes": attributes}))
    slots = {"on": "outcomes", "by": "device", "window": "20m"}
    features = cases.parse({name: cases.slots_of(name, "amount") | slots for name in cases.AGGREGATES})
    recorder = recorded(features, pairs, Sizes(block_entries=16, fan_out=3))
    check_reads(recorder, pairs, applications_of(pairs)[::5])
    assert table_rows(tmp_path, pairs, features) == [recorder.read(event) for event in applications_of(pairs)]
