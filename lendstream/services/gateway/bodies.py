"""Validates request bodies with the workers' own decoder, so that a caller hears of a mistake at once."""

from typing import NamedTuple

import msgspec
from fastapi import HTTPException

from lendstream.events import Attributes
from lendstream.events.decoding import Event, InvalidEventError, read_event
from lendstream.events.topics import APPLICATIONS, INPUT_TOPICS
from lendstream.events.values import fold
from lendstream.times import now_ms

MAX_BODY_BYTES = 2 * 2**20
MAX_BATCH_EVENTS = 10_000
_ERRORS_SHOWN = 20
_split_batch = msgspec.json.Decoder(dict[str, list[msgspec.Raw]]).decode
_BATCH_SHAPE = f'expected {{"activity": [event, ...], ...}} with any of the keys {", ".join(INPUT_TOPICS)}'


class ValidMessage(NamedTuple):
    """A message as it was sent, and the event that it holds."""

    topic: str
    message: bytes
    event: Event


class _PatchBody(msgspec.Struct):
    attributes: Attributes


def check_event(topic: str, message: bytes) -> ValidMessage:
    try:
        return _check(topic, message)
    except InvalidEventError as error:
        raise HTTPException(422, str(error)) from None


def check_batch(body: bytes) -> list[ValidMessage]:
    """All of its events, or none. Applications come last, after the events that their features count."""
    try:
        messages = _split_batch(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"{_BATCH_SHAPE}: {error}") from None
    if unknown := [topic for topic in messages if topic not in INPUT_TOPICS]:
        raise HTTPException(422, f"{_BATCH_SHAPE}; found {unknown[0]!r:.80}")
    if (count := sum(map(len, messages.values()))) > MAX_BATCH_EVENTS:
        raise HTTPException(413, f"the batch has {count:,} events; the limit is {MAX_BATCH_EVENTS:,}")
    batch, errors = [], []
    for topic in sorted(messages, key=lambda topic: topic == APPLICATIONS):
        for index, message in enumerate(messages[topic]):
            try:
                batch.append(_check(topic, bytes(message)))
            except InvalidEventError as error:
                errors.append(f"{topic}[{index}]: {error}")
    if errors:
        raise HTTPException(422, f"nothing was published; {len(errors):,} invalid: {'; '.join(errors[:_ERRORS_SHOWN])}")
    return batch


def check_patch(body: bytes) -> Attributes:
    """The fields that a PATCH adds."""
    try:
        added = msgspec.json.decode(body, type=_PatchBody).attributes
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f'expected {{"attributes": {{name: value, ...}}}}: {error}') from None
    if len(set(map(fold, added))) < len(added):
        raise HTTPException(422, "two attributes' names differ only in letter case or padding; send one")
    return added


def _check(topic: str, message: bytes) -> ValidMessage:
    return ValidMessage(topic, message, read_event(topic, message, now_ms()))
