"""Collects what one partition publishes in a step."""

import base64
import hashlib
from typing import Any

import msgspec

from lendstream.engine.ports import Record, StepResult, TopicPartition
from lendstream.events import DeadLetter
from lendstream.events.encoding import encode_output, output_id, output_struct
from lendstream.events.inputs import MAX_ID_LENGTH, MAX_MESSAGE_BYTES
from lendstream.events.outputs import MAX_DEAD_LETTER_BYTES
from lendstream.events.topics import DEAD_LETTERS, OUTPUT_TOPICS
from lendstream.times import format_time

_DeadLetter = output_struct(DeadLetter)


class _Ids(msgspec.Struct):
    applicant_id: Any = None
    application_id: Any = None


class Emitter:
    def __init__(self, partition: int) -> None:
        self._places = {topic: TopicPartition(topic, partition) for topic in OUTPUT_TOPICS}
        # The versions that serve, and the result of the step in hand.
        self.bundle: str | None = None
        self.policy: str | None = None
        self.result = StepResult()

    def emit(self, topic: str, output: Any) -> None:
        """Publishes an `output_struct`, keyed by its applicant."""
        key = output.applicant_id and output.applicant_id.encode()
        self.result.outputs[self._places[topic]].append((key, encode_output(output)))

    def dead_letter(self, topic: str, partition: int, record: Record, error: str, time_ms: int | None = None) -> None:
        """Publishes a record that could not be used, with its place and the cause."""
        original = record.value or b""
        digest = hashlib.sha256(original).hexdigest()
        ids = _ids_in(original)
        letter = _DeadLetter(
            id=output_id(DEAD_LETTERS, topic, str(partition), str(record.offset), digest),
            # A message that cannot be read is still somebody's, and must be found when they are erased.
            applicant_id=_valid_id(ids.applicant_id) or _valid_id((record.key or b"").decode(errors="replace")),
            application_id=_valid_id(ids.application_id),
            time=None if time_ms is None else format_time(time_ms),
            bundle=self.bundle,
            policy=self.policy,
            topic=topic,
            partition=partition,
            offset=record.offset,
            error=error,
            original=base64.b64encode(original[:MAX_DEAD_LETTER_BYTES]).decode(),
            length=len(original),
            sha256=digest,
        )
        self.emit(DEAD_LETTERS, letter)
        self.count("dead")

    def count(self, irregularity: str, amount: int = 1) -> None:
        self.result.tally.irregular[irregularity] += amount


def _ids_in(message: bytes) -> _Ids:
    try:
        return msgspec.json.decode(message[: MAX_MESSAGE_BYTES + 1], type=_Ids)
    except (ValueError, RecursionError):
        return _Ids()


def _valid_id(value: object) -> str | None:
    return value if isinstance(value, str) and 0 < len(value) <= MAX_ID_LENGTH else None
