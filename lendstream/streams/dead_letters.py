"""Sends dead letters' messages back to their input topics, and failed interventions back to the dispatchers."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import msgspec
from pydantic import ValidationError

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events import DeadLetter, Intervention
from lendstream.events.decoding import InvalidEventError, read_event
from lendstream.events.deliveries import Receipt
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import DEAD_LETTERS, INPUT_TOPICS, INTERVENTIONS
from lendstream.streams.follower import Message
from lendstream.streams.publishing import Outgoing, Publisher, open_publisher
from lendstream.streams.reading import Reader
from lendstream.streams.subscriber import Subscriber
from lendstream.streams.topics import ALL_TOPICS, DELIVERIES, INBOX, check_topics, origin_of
from lendstream.times import now_ms, to_ms


@dataclass
class Resubmission:
    sent: list[str] = field(default_factory=list)
    # Why not, by the dead letter's id.
    refused: dict[str, str] = field(default_factory=dict)


class _UnfitError(Exception):
    """Sending it again could only fail again."""


def resubmit(settings: KafkaSettings, ids: Collection[str] | None, corrected: bytes | None = None) -> Resubmission:
    """Resubmits the dead letters with those ids, or all for None. Safe to repeat: workers ignore a repeated event."""
    if corrected is not None and (ids is None or len(ids) != 1):
        raise UserError("--corrected replaces one message. Name exactly one dead letter's id.")
    letters = _distinct_letters(settings) if ids is None else _named_letters(settings, ids)
    outcome, receipt_partitions = Resubmission(), check_topics(settings).topics[DELIVERIES].partition_count
    with open_publisher(settings) as publisher, Reader(settings, INPUT_TOPICS, max_partition_fetch_bytes=1) as inputs:
        for letter in letters:
            try:
                if letter.topic == INTERVENTIONS and corrected is None:
                    publisher.put(_request_to_deliver(letter, receipt_partitions))
                elif letter.topic not in ALL_TOPICS:
                    publisher.put(_message_to_ingest(letter, corrected))
                else:
                    _send(publisher, inputs, letter, corrected)
                outcome.sent.append(letter.id)
            except _UnfitError as error:
                outcome.refused[letter.id] = str(error)
    return outcome


def _distinct_letters(settings: KafkaSettings) -> Iterator[DeadLetter]:
    """A message that died twice is sent once."""
    seen = set()
    with Subscriber(DeadLetter, settings, follow=False) as letters:
        for letter in letters:
            if (message := (origin_of(letter.topic), letter.sha256)) not in seen:
                seen.add(message)
                yield letter


def _named_letters(settings: KafkaSettings, ids: Collection[str]) -> Iterator[DeadLetter]:
    with Subscriber(DeadLetter, settings, follow=False) as letters:
        found = {letter.id: letter for letter in letters if letter.id in ids}
    if unknown := [letter_id for letter_id in ids if letter_id not in found]:
        raise UserError(
            f"{settings.topic(DEAD_LETTERS)} holds no dead letter with id {unknown[0]!r}, so nothing was sent. "
            "List them with `lendstream tail dead-letters --no-follow`."
        )
    return iter(found.values())


def _send(publisher: Publisher, inputs: Reader, letter: DeadLetter, corrected: bytes | None) -> None:
    if letter.topic not in INPUT_TOPICS:
        raise _UnfitError(f"it came from {letter.topic}, which is not an input topic")
    message = letter.original if corrected is None and len(letter.original) == letter.length else corrected
    if message is not None:
        _applicant_of(letter.topic, message)
    record = _original_record(inputs, letter)
    if message is None and not (record and (message := record.value)):
        raise _UnfitError(
            f"the dead letter keeps {len(letter.original):,} of its {letter.length:,} bytes, and Kafka no longer holds "
            "the original; pass the whole message with --corrected"
        )
    # The headers keep a replayed event from passing for live traffic, which could contact someone.
    publisher.send(letter.topic, [(_applicant_of(letter.topic, message), message)], record.headers if record else ())


def _message_to_ingest(letter: DeadLetter, corrected: bytes | None) -> Outgoing:
    """It goes to ingest's inbox, since the lender's topic has other readers. Only the mapping can tell if it fits."""
    if corrected is None and len(letter.original) < letter.length:
        raise _UnfitError(
            f"the dead letter keeps {len(letter.original):,} of its {letter.length:,} bytes; pass the whole message "
            "with --corrected"
        )
    return Outgoing(INBOX, corrected or letter.original, origin_of(letter.topic).encode())


def _request_to_deliver(letter: DeadLetter, partition_count: int) -> Outgoing:
    """The dispatchers follow it only if the last delivery failed, and check again that the person may be contacted."""
    try:
        intervention = Intervention.model_validate_json(letter.original)
    except ValidationError:
        raise _UnfitError(f"it came from {letter.topic}, but is not an intervention") from None
    if to_ms(intervention.expires) <= now_ms():
        raise _UnfitError("the intervention has expired")
    request = Receipt(intervention.id, "resubmitted", None, 0, partition=letter.partition, offset=letter.offset)
    key = request.id.encode()
    return Outgoing(DELIVERIES, msgspec.json.encode(request), key, partition_of(key, partition_count))


def _original_record(inputs: Reader, letter: DeadLetter) -> Message | None:
    record = inputs.record_at(letter.topic, letter.partition, letter.offset)
    return record if record and hashlib.sha256(record.value or b"").hexdigest() == letter.sha256 else None


def _applicant_of(topic: str, message: bytes) -> str:
    try:
        return read_event(topic, message, now_ms()).applicant_id
    except InvalidEventError as error:
        raise _UnfitError(f"still not valid ({error}); pass a mended message with --corrected") from None
