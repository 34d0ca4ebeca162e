"""Awkward values give the same, sound result in the table and in the window stores."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lendstream.events.values import _PLACEHOLDERS
from lendstream.features.fields import entity_key, shorten
from lendstream.features.offline.field_values import entity_keys
from tests.features.cases import START_MS, Recorder, applications_of, by_topic, parse, recorded, table_rows
from tests.support.oracle import assert_same_features, oracle_features


def events_of(attribute_sets):
    common = {"applicant_id": "u", "application_id": "a"}
    pairs = [
        ("activity", common | {"event_id": f"e{at}", "time": START_MS + at, "action": "buy", "attributes": attributes})
        for at, attributes in enumerate(attribute_sets)
    ]
    return [*pairs, ("applications", common | {"event_id": "last", "time": START_MS + len(pairs)})]


LONG = "é" * 300


@pytest.mark.parametrize(
    ("aggregate", "values", "expected"),
    [
        ("sum", [1e16, 1, 1, -1e16, 1], 3),
        ("sum", [0.1] * 10, 1),
        ("sum", [1.5e308, 1.5e308], None),
        ("std", [1e15 + 1, 1e15 + 3] * 5, 1),
        ("std", [0.1] * 7, 0),
        ("std", [1e308, -1e308], None),
        ("median", [1.5e308, 1.5e308], 1.5e308),
        ("median", [-1, -5, 2, -3], -2),
        ("mean", [True, False, True, True, "maybe", None], 0.75),
        ("sum", [1, "720", " 0.5 ", "Y", "no", "", "N/A", "1,200"], 722.5),
        ("distinct", [1, 1.0, True, "1", 0, -0.0, False], 4),
        ("distinct", ["Shop", " shop", "SHOP", "", "null", "007", 7], 3),
        ("distinct", [LONG, " " + LONG.upper()], 1),
        ("last", ["a", " Shop ", " ", "NULL"], " Shop "),
        ("distinct", [LONG + "a", LONG + "b", LONG + "a"], 2),
        ("last", ["short", LONG], shorten(LONG)),
        ("first", [None, False, 3], False),
    ],
)
def test_awkward_values(tmp_path, aggregate, values, expected):
    features = parse({"f": {"aggregate": aggregate, "field": "x", "window": "1d"}})
    pairs = events_of({"x": value} for value in values)
    assert table_rows(tmp_path, pairs, features) == [{"f": expected}]
    assert recorded(features, pairs).read(pairs[-1][1]) == {"f": expected}


def test_a_filter_tells_long_texts_apart(tmp_path):
    features = parse({"f": {"aggregate": "count", "where": {"x": LONG + "a"}, "window": "1d"}})
    pairs = events_of({"x": LONG + end} for end in "aab")
    assert table_rows(tmp_path, pairs, features) == [recorded(features, pairs).read(pairs[-1][1])] == [{"f": 2}]


NAMES = [f"field{'é' * number}" for number in range(20)]
PICKS = parse({f"f{at}": {"aggregate": "last", "field": name, "window": "1d"} for at, name in enumerate(NAMES)})
VALUES = (
    st.none()
    | st.booleans()
    | st.integers(-(2**53), 2**53)
    | st.builds(
        lambda sign, bits, off: sign * 2**bits + off, st.sampled_from([1, -1]), st.integers(0, 40), st.integers(-1, 1)
    )
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.builds(lambda text, times: text * times, st.text(max_size=4), st.integers(1, 64))
)


@given(st.lists(st.lists(VALUES, max_size=20) | st.lists(VALUES, min_size=17, max_size=20), max_size=4))
def test_the_compiled_unpacker_reads_every_value_that_a_row_can_hold(rows):
    pairs = events_of(dict(zip(NAMES, values, strict=False)) for values in rows)
    [application] = applications_of(pairs)
    assert_same_features(recorded(PICKS, pairs).read(application), oracle_features(PICKS, by_topic(pairs), application))


@pytest.mark.parametrize("spellings", [(7, 7.0, "7", " 7.0 "), ("ab", "AB "), (LONG, LONG.upper(), shorten(LONG))])
def test_an_entity_has_one_key_in_any_spelling(spellings):
    assert len(set(map(entity_key, spellings))) == 1


def test_different_entities_have_different_keys():
    assert len({entity_key(value) for value in [7, "007", "7a", LONG, LONG + "a", None]}) == 6


@pytest.mark.parametrize("value", [None, "", " Unknown", 0, "00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_is_no_entity(value):
    assert entity_key(value) is None


@given(st.lists(st.text("019fFxX_+-. \nİ", max_size=14), max_size=30))
def test_a_column_of_identifiers_has_the_keys_that_the_worker_gives_them(texts):
    texts = [*texts, *_PLACEHOLDERS, "Dev-123", "123456.0", "123456\n", "999-999-9999", "A1" * 128, "A1" * 129, None]
    expected = [key and key.decode() for key in map(entity_key, texts)]
    assert entity_keys([pl.Series(texts)]).to_list() == expected


def test_a_long_identifier_names_its_entity_after_it_was_stored():
    """Erasure finds a person's devices from the person's own entries."""
    device = "Ab" * 200
    recorder = Recorder(parse({"f": {"aggregate": "count", "by": "device", "window": "1d"}}))
    own = recorder.windows["applicant_id"]
    own.keep_also([("activity", "device")])
    recorder.append(*events_of([{"DEVICE": device}])[0])
    [stored] = own.export(recorder.states["applicant_id", b"applicant_idu"], b"applicant_idu", recorder.store)
    assert entity_key(stored["fields"]["device"]) == entity_key(device)


def test_a_ratio_reads_a_number_that_was_sent_as_text(tmp_path):
    slots = {"field": "x", "window": "1d"}
    parts = {"last": {"aggregate": "last", **slots}, "total": {"aggregate": "sum", **slots}}
    features, pairs = parse(parts | {"share": {"ratio": ["last", "total"]}}), events_of([{"x": 30}, {"X": "10"}])
    expected = {"last": "10", "total": 40, "share": 0.25}
    assert table_rows(tmp_path, pairs, features) == [expected]
    assert recorded(features, pairs).read(pairs[-1][1]) == expected


def test_an_application_counts_once_and_never_for_itself(tmp_path):
    def submission(second, person, application_id, device):
        ids = {"event_id": f"e{second}", "applicant_id": person, "application_id": application_id}
        return "applications", ids | {"time": START_MS + 1000 * second, "attributes": {"device": device, "n": second}}

    sent = [("u", "a", "d1"), ("u", "a", "d2"), ("u", "a", "d2"), ("u", "b", "d1"), ("v", "a", "d2")]
    pairs = [submission(second, *fields) for second, fields in enumerate(sent)]
    count = {"aggregate": "count", "on": "applications", "window": "1d"}
    features = parse({"own": count, "shared": count | {"by": "device"}})
    expected = [{"own": own, "shared": shared} for own, shared in [(0, 0), (0, 0), (0, 0), (1, 1), (0, 1)]]
    assert table_rows(tmp_path, pairs, features) == expected
    recorder = recorded(features, pairs)
    assert [recorder.read(event) for _, event in pairs] == expected
