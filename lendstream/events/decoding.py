"""Turns a message into the compact event that the engine works on, several times faster than pydantic would."""

import zoneinfo
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Annotated, Any

import msgspec

from lendstream.events.inputs import (
    EARLIEST_MS,
    INPUT_SCHEMAS,
    LATEST_MS,
    MAX_MESSAGE_BYTES,
    Attributes,
    EpochMs,
    Id,
    OutcomeName,
    Period,
)
from lendstream.times import to_ms


class InvalidEventError(ValueError):
    """The message says why, in words fit for a dead letter."""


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

    def decode(message: bytes | None) -> Event:
        if not message:
            raise InvalidEventError("the message is empty; expected a JSON object")
        if len(message) > MAX_MESSAGE_BYTES:
            raise InvalidEventError(f"the message has {len(message):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}")
        try:
            event = parse(message)
        except (ValueError, RecursionError) as error:
            raise InvalidEventError(_explain(error)) from None
        if event.time.__class__ is not int:
            event.time = to_ms(event.time)
            if not EARLIEST_MS <= event.time <= LATEST_MS:
                raise InvalidEventError("`time` is outside the years 1900 to 9000")
        if event.time_zone is not None and event.time_zone not in _time_zones():
            raise InvalidEventError(f"`time_zone` is {event.time_zone!r}; expected an IANA name such as Europe/Prague")
        return event  # type: ignore[no-any-return]

    return decode


def _explain(error: Exception) -> str:
    text = str(error)[:300]
    if text.endswith("`$.attributes`") and "length" in text:
        return f"too many attributes: {text}"
    if text.endswith("`$.attributes[...]`"):
        return f"{text}; an attribute is a number, a text or a boolean, and an integer above 2^53 is sent as text"
    if text.endswith("`$.time`"):
        return f"{text}; `time` is RFC 3339 with an offset, or epoch milliseconds"
    return text
