"""Validates request bodies with the workers' own decoder, so that a caller hears of a mistake at once."""

import msgspec
from fastapi import HTTPException

from lendstream.events.decoding import InvalidEventError, event_decoder
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.events.topics import APPLICATIONS, INPUT_TOPICS
from lendstream.services.gateway.desk import Checked
from lendstream.times import format_duration, format_time, now_ms

MAX_BODY_BYTES = 2 * 2**20
MAX_BATCH_EVENTS = 10_000
_ERRORS_SHOWN = 20
_split_batch = msgspec.json.Decoder(dict[str, list[msgspec.Raw]]).decode
_BATCH_SHAPE = f'expected {{"activity": [event, ...], ...}} with any of the keys {", ".join(INPUT_TOPICS)}'


def check_event(topic: str, message: bytes) -> Checked:
    try:
        return _check(topic, message)
    except InvalidEventError as error:
        raise HTTPException(422, str(error)) from None


def check_batch(body: bytes) -> list[Checked]:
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


def _check(topic: str, message: bytes) -> Checked:
    event = event_decoder(topic)(message)
    if event.time > now_ms() + MAX_AHEAD_MS:
        raise InvalidEventError(
            f"`time` is {format_time(event.time)}, over {format_duration(MAX_AHEAD_MS)} ahead of now"
        )
    return Checked(topic, message, event)
