"""The worker's decoder and the public pydantic schemas must agree."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from lendstream.events import INPUT_SCHEMAS
from lendstream.events.decoding import InvalidEventError, event_decoder, read_event
from lendstream.times import format_time, to_datetime, to_ms

VALID = {
    "event_id": "e1",
    "applicant_id": "u7",
    "application_id": "a7",
    "time": "2026-05-01T12:00:00.123+02:00",
    "action": "login",
    "outcome": "overdue",
    "period": 2,
    "consent": {"email": True},
    "attributes": {"amount": 9.5, "count": 3, "new": True, "device": "d3", "gap": None},
}
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**53), 2**53)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=3)
)
VALUES = (
    SCALARS | st.lists(SCALARS, max_size=1) | st.dictionaries(st.text(max_size=2), SCALARS | st.just([]), max_size=2)
)
TIMES = st.sampled_from(
    ["2026-05-01", "2026-05-01T10:00:00", "2026-05-01T10:00:00Z", "2026-02-30T10:00:00Z", "1777629600000", "x" * 600]
)


@settings(max_examples=600)
@given(
    st.sampled_from(list(INPUT_SCHEMAS)),
    st.sampled_from(list(VALID)),
    VALUES | TIMES | st.sampled_from([" NULL", "0", 10**9]),
    st.booleans(),
)
def test_the_decoder_accepts_what_the_schema_does(topic, field, value, absent):
    message = json.dumps(
        {name: each for name, each in (VALID | {field: value}).items() if not (absent and name == field)}
    ).encode()
    try:
        expected = INPUT_SCHEMAS[topic].model_validate_json(message)
    except ValidationError:
        with pytest.raises(InvalidEventError):
            event_decoder(topic)(message)
        return
    event = event_decoder(topic)(message)
    assert {name: getattr(event, name) for name in type(expected).model_fields} == dict(expected) | {
        "time": expected.time_ms
    }


@settings(max_examples=500)
@given(st.integers(0, 250), st.integers(0, 5), st.binary(max_size=4))
def test_damaged_bytes_give_an_event_or_a_cause(place, length, noise):
    message = json.dumps(VALID).encode()
    try:
        assert event_decoder("activity")(message[:place] + noise + message[place + length :]).event_id
    except InvalidEventError as error:
        assert str(error).encode()


@given(st.integers(-2_208_988_800_000, 221_845_392_000_000))
def test_times_survive_their_text(time_ms):
    assert event_decoder("activity")(json.dumps(VALID | {"time": format_time(time_ms)}).encode()).time == time_ms
    assert to_ms(to_datetime(time_ms)) == time_ms


NOW_MS = 1_800_000_000_000


def read(topic, **fields):
    return read_event(topic, json.dumps(VALID | fields).encode(), NOW_MS)


@pytest.mark.parametrize(
    ("time", "cause"),
    [
        (1_777_629_600, "epoch seconds"),
        (1_777_629_600.25, "epoch seconds"),
        ("1777629600", "epoch seconds"),
        (1_777_629_600_000_000, "epoch microseconds"),
        (1_777_629_600_000_000_000, "epoch nanoseconds"),
        (NOW_MS + 300_001, "five minutes ahead"),
    ],
)
def test_a_wrong_time_is_refused_with_its_cause(time, cause):
    with pytest.raises(InvalidEventError, match=cause):
        read("activity", time=time)


@pytest.mark.parametrize("time", [1_777_629_600, NOW_MS + 300_001, "yesterday", None])
def test_a_refusal_of_consent_or_an_erasure_survives_a_wrong_time(time):
    refusal = read("applicants", time=time, consent={"sms": False, "email": True})
    assert (refusal.time, refusal.consent) == (NOW_MS, {"sms": False})
    erasure = read("applicants", time=time, erase=True)
    assert (erasure.time, erasure.erase, erasure.consent) == (NOW_MS, True, None)
    with pytest.raises(InvalidEventError, match="time"):
        read("applicants", time=time)


@pytest.mark.parametrize("time", [NOW_MS, "yesterday"])
def test_a_refusal_of_consent_or_an_erasure_survives_a_wrong_time_zone(time):
    refusal = read("applicants", time=time, time_zone="CEST", consent={"sms": False, "email": True})
    assert refusal.consent == {"sms": False}
    assert refusal.time_zone is None
    assert read("applicants", time=time, time_zone="CEST", erase=True).erase
    with pytest.raises(InvalidEventError, match="time"):
        read("applicants", time=time, time_zone="CEST", consent={"email": True})


@pytest.mark.parametrize("nobody", [" ", "null", "undefined", "None", "NaN", "00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_is_no_id(nobody):
    for topic, field in [("activity", "applicant_id"), ("outcomes", "application_id")]:
        with pytest.raises(InvalidEventError, match=f"`{field}` is .* a placeholder"):
            read(topic, **{field: nobody})
    assert read("activity", application_id=nobody).application_id is None
    assert read("applicants", applicant_id=nobody, erase=True).erase
