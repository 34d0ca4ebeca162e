"""Awkward values give the same, sound result in the table and on the tapes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lendstream.features.fields import entity_key, shorten
from tests.features.cases import START_MS, applications_of, by_topic, parse, recorded, table_rows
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
        ("mean", [True, False, True, True, "yes", None], 0.75),
        ("distinct", [1, 1.0, True, "1", 0, -0.0, False], 5),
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


def test_an_entity_has_one_spelling():
    assert entity_key(7) == entity_key(7.0) and entity_key(0) == entity_key(-0.0)
    assert entity_key(LONG) == entity_key(shorten(LONG))
    assert len({entity_key(value) for value in [1, "1", True, "true", "", LONG, LONG + "a"]}) == 7
    assert entity_key(None) is None
