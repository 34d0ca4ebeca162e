from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.streams.worker.scoring import MAX_SET_ASIDE, parse_set_aside

SETTINGS = KafkaSettings(prefix="bank")


def test_places_take_either_topic_name_and_ranges():
    assert parse_set_aside("activity:3:7", SETTINGS) == {("activity", 3, 7)}
    assert parse_set_aside("bank.outcomes:0:7-8", SETTINGS) == {("outcomes", 0, 7), ("outcomes", 0, 8)}


@pytest.mark.parametrize(
    "text", ["", "credit-scores:0:1", "activity:0:-1", "activity:0:2-1", "activity:0:0-" + "9" * 18]
)
def test_bad_places_are_refused(text):
    with pytest.raises(UserError, match="--dead-letter: expected"):
        parse_set_aside(text, SETTINGS)


@given(st.text() | st.text("0123456789:-").map("activity:".__add__))
def test_any_text_is_parsed_or_refused(text):
    with suppress(UserError):
        assert 0 < len(parse_set_aside(text, SETTINGS)) <= MAX_SET_ASIDE
