"""Turns a message into the compact event that the engine works on, several times faster than pydantic would."""

import re
import zoneinfo
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Annotated, Any

import msgspec

from lendstream.events import topics
from lendstream.events.inputs import (
    EARLIEST_MS,
    EPOCH_SECONDS,
    INPUT_SCHEMAS,
    LATEST_MS,
    MAX_AHEAD_MS,
    MAX_MESSAGE_BYTES,
    Attributes,
    EpochMs,
    Id,
    OutcomeName,
    Period,
    placeholder_problem,
    wrong_unit,
)
from lendstream.events.values import NO_ID
from lendstream.times import format_time, to_ms


class InvalidEventError(ValueError):
    """An event is refused. The error's text gives the cause, and goes into the dead letter."""


class InvalidTimeError(InvalidEventError):
    """An event is refused for its `time`."""


class InvalidZoneError(InvalidEventError):
    """An event is refused for its `time_zone`."""


class Event(msgspec.Struct, gc=False, omit_defaults=True):
    """A valid event of any input topic. Fields that its topic's schema lacks are None."""

    time: int
    event_id: Id
    applicant_id: Id
    attributes: Attributes | None = None
    application_id: Id | None = None
    action: Id | None = None
    outcome: OutcomeName | None = None
    period: Period | None = None
    consent: dict[Id, bool] | None = None
    time_zone: Id | None = None
    erase: bool | None = None


class EpochSecondsError(InvalidTimeError):
    """An event is valid but for a time that looks like epoch seconds. `event` has that time as milliseconds."""

    def __init__(self, event: Event) -> None:
        super().__init__(wrong_unit(event.time))
        self.event = event


def _wire_type(topic: str) -> Any:
    """The topic's pydantic schema as a struct, which ignores the other topics' fields but reads them as None."""
    schema = INPUT_SCHEMAS[topic].model_fields
    types = Event.__annotations__ | {"time": EpochMs | Annotated[datetime, msgspec.Meta(tz=True)]}
    fields: list[Any] = [
        (name, OutcomeName if name == "outcome" else types[name] if name == "time" else Id)
        if field.is_required()
        else (name, types[name], None)
        for name, field in schema.items()
    ]
    absent = dict.fromkeys(types.keys() - schema.keys())
    return msgspec.defstruct(topic, fields, namespace=absent, kw_only=True, gc=False, omit_defaults=True)


@cache
def _time_zones() -> set[str]:
    return zoneinfo.available_timezones()


@cache
def event_decoder(topic: str) -> Callable[[bytes | None], Event]:
    """The function that validates one message of an input topic, or raises `InvalidEventError`."""
    parse = msgspec.json.Decoder(_wire_type(topic)).decode
    least_seconds, most_seconds = EPOCH_SECONDS[0], EPOCH_SECONDS[-1]
    # What was stored under a placeholder can still be erased.
    placeholders = frozenset() if topic == topics.APPLICANTS else NO_ID

    def decode(message: bytes | None) -> Event:
        if not message:
            raise InvalidEventError("the message is empty; expected a JSON object")
        if len(message) > MAX_MESSAGE_BYTES:
            raise InvalidEventError(f"the message has {len(message):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}")
        try:
            event = parse(message)
        except (ValueError, RecursionError) as error:
            raise _refusal(message, error) from None
        if event.time_zone is not None and event.time_zone not in _time_zones():
            raise InvalidZoneError(f"`time_zone` is {event.time_zone!r}; expected an IANA name such as Europe/Prague")
        if event.applicant_id.strip().lower() in placeholders:
            raise InvalidEventError(placeholder_problem("applicant_id", event.applicant_id))
        if event.application_id is not None and event.application_id.strip().lower() in placeholders:
            if topic != topics.ACTIVITY:
                raise InvalidEventError(placeholder_problem("application_id", event.application_id))
            event.application_id = None
        if event.time.__class__ is not int:
            event.time = to_ms(event.time)
            if not EARLIEST_MS <= event.time <= LATEST_MS:
                raise InvalidTimeError("`time` is outside the years 1900 to 9000")
        elif most_seconds >= event.time >= least_seconds:
            raise EpochSecondsError(event)
        return event  # type: ignore[no-any-return]

    return decode


def check_time(time_ms: int, now_ms: int) -> None:
    """Refuses a time that is further ahead of `now_ms` than clocks differ."""
    if time_ms > now_ms + MAX_AHEAD_MS:
        raise InvalidTimeError("`time` is over five minutes ahead of now")


def read_event(topic: str, message: bytes | None, now_ms: int) -> Event:
    """Decodes a message and checks its time, or raises `InvalidEventError`.

    A refusal of consent or a request for erasure is never lost to a wrong time or time zone. It is dated `now_ms`
    instead, and any consent that the same message gives is dropped, as is a wrong zone.
    """
    try:
        event = event_decoder(topic)(message)
        check_time(event.time, now_ms)
    except (InvalidTimeError, InvalidZoneError):
        if topic != topics.APPLICANTS or message is None or (refusal := _redated_refusal(message, now_ms)) is None:
            raise
        return refusal
    return event


def redated(message: bytes, time_ms: int) -> bytes:
    """The same message with this time, in RFC 3339."""
    return msgspec.json.encode(_raw_fields(message) | {"time": format_time(time_ms)})


def _redated_refusal(message: bytes, now_ms: int) -> Event | None:
    if not (fields := _raw_fields(message)):
        return None
    decode = event_decoder(topics.APPLICANTS)
    try:
        event = decode(redated(message, now_ms))
    except InvalidZoneError:
        event = decode(redated(msgspec.json.encode(fields | {"time_zone": None}), now_ms))
    event.consent = {channel: False for channel, allowed in (event.consent or {}).items() if not allowed} or None
    return event if event.consent or event.erase else None


def _raw_fields(message: bytes) -> dict[str, msgspec.Raw]:
    try:
        return msgspec.json.decode(message, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return {}


def _refusal(message: bytes, error: Exception) -> InvalidEventError:
    """The parser's error, with advice."""
    text = str(error)[:300]
    if text.endswith(("`$.time`", "required field `time`")):
        digits = re.fullmatch(rb'"?([0-9]{1,20})(?:\.[0-9]*)?"?', _raw_fields(message).get("time", b""))
        cause = wrong_unit(int(digits[1])) if digits else None
        return InvalidTimeError(cause or f"{text}; `time` is RFC 3339 with an offset, or epoch milliseconds")
    if text.endswith("`$.attributes`") and "length" in text:
        text = f"too many attributes: {text}"
    elif text.endswith("`$.attributes[...]`"):
        text += "; an attribute is a number, a text or a boolean, and an integer above 2^53 is sent as text"
    return InvalidEventError(text)
