import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lendstream.events.values import (
    MissingCodes,
    UnreadableError,
    as_category,
    as_flag,
    as_identifier,
    as_number,
    comparable,
    fingerprint,
    lookup,
    matches,
)

NUMBERS = st.floats(-1e15, 1e15) | st.integers(-(10**14), 10**14)


@pytest.mark.parametrize(
    ("read", "sent", "expected"),
    [
        (as_number, " 720 ", 720),
        (as_number, "-1.5E3", -1500),
        (as_number, "007", 7),
        (as_number, "  ", None),
        (as_number, "N/A", None),
        (as_flag, "Y", True),
        (as_flag, " FALSE", False),
        (as_flag, 1.0, True),
        (as_flag, "", None),
        (as_category, 36, "36"),
        (as_category, "36.0", "36"),
        (as_category, " Small_Business", "small_business"),
        (as_category, "NA", "na"),
        (as_category, "NULL", None),
        (as_identifier, 420777123456, "420777123456"),
        (as_identifier, "D3 ", "d3"),
        (as_identifier, "99", "99"),
    ],
)
def test_a_sure_spelling_is_read(read, sent, expected):
    assert read(sent) == expected


@pytest.mark.parametrize("sent", ["1,200", "12 000", "$5", "1_000", "inf", "1e999", "٣", "0x10", True])
def test_a_doubtful_number_is_unreadable(sent):
    with pytest.raises(UnreadableError):
        as_number(sent)


@pytest.mark.parametrize("sent", ["maybe", 2, "0.5"])
def test_a_doubtful_flag_is_unreadable(sent):
    with pytest.raises(UnreadableError):
        as_flag(sent)


@pytest.mark.parametrize(
    "sent",
    ["", " ", "Unknown", "0", 0, -1, False, "00000000-0000-0000-0000-000000000000", "999-999-9999", "--", "XXXX"],
)
def test_a_placeholder_is_nobody(sent):
    assert as_identifier(sent) is None


@pytest.mark.parametrize(("one", "other"), [("007", "7"), ("0e12", "0e34"), ("12345678901234567", "12345678901234568")])
def test_ids_that_look_like_numbers_stay_apart(one, other):
    assert comparable(one) != comparable(other)


@pytest.mark.parametrize(
    ("sent", "choice", "expected"),
    [
        ("Small_Business", "small_business", True),
        ("7995", 7995, True),
        (36, "36", True),
        ("Y", True, True),
        (1, True, True),
        (True, "Y", True),
        ("no", True, False),
        ("N", "F", False),
        ("0", "N", False),
        ("", "", False),
    ],
)
def test_a_value_matches_a_choice_in_any_sure_spelling(sent, choice, expected):
    assert matches(sent, choice) == expected


@given(NUMBERS)
def test_a_number_sent_as_text_is_the_same_number(number):
    assert as_number(f" {number} ") == number
    assert comparable(f" {number} ") == number
    assert fingerprint({"Amount": str(number), "note": ""}) == fingerprint({"amount": number})


@given(st.text() | st.text("0123456789.e+-, xf") | NUMBERS | st.booleans())
def test_any_value_is_read_or_called_unreadable(value):
    assert as_category(as_category(value)) == as_category(value)
    assert comparable(comparable(value)) == comparable(value)
    assert as_identifier(value) in (None, as_category(value))
    try:
        number = as_number(value)
    except UnreadableError:
        return
    assert number is None or number == float(value)


def test_changed_fields_change_the_fingerprint():
    variants = [{"a": 1}, {"a": 2}, {"b": 1}, {"a": "one"}, {"a": True}, {"a": 1, "b": 1}, {"a": 1, "A": "x"}, {}]
    assert len(set(map(fingerprint, variants))) == len(variants)


def test_names_and_missing_codes_match_in_any_spelling():
    assert lookup({"income": None, " Income": 5}, "income") == 5
    assert MissingCodes({"Score": ["-9999"]}).drop({"score ": -9999.0, "dti": -9999}) == {"dti": -9999}


def test_a_long_text_is_read_like_a_short_one_but_not_kept_in_memory():
    document = " Scan" * 100_000
    references = sys.getrefcount(document)
    assert comparable(document) == document.strip().lower()
    assert fingerprint({"scan": document}) == fingerprint({"SCAN": document.upper()})
    assert sys.getrefcount(document) == references
