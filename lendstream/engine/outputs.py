"""Writes one partition's output events, in the shapes of `events.outputs`."""

import base64
import hashlib
from typing import Any

import msgspec

from lendstream.engine.ports import Record, StepResult
from lendstream.engine.roster import Roster
from lendstream.events import topics
from lendstream.events.encoding import output_id
from lendstream.events.inputs import MAX_ID_LENGTH, MAX_MESSAGE_BYTES
from lendstream.events.outputs import MAX_DEAD_LETTER_BYTES
from lendstream.times import format_time

encode_json = msgspec.json.Encoder().encode


class _Ids(msgspec.Struct):
    applicant_id: Any = None
    application_id: Any = None


class Outputs:
    def __init__(self, partition: int, roster: Roster, policy_version: str) -> None:
        self._partition, self._roster, self._policy_version = partition, roster, policy_version
        self.result = StepResult()

    def emit(
        self,
        topic: str,
        cause: tuple[str, ...],
        applicant_id: str,
        application_id: str,
        time_ms: int,
        fields: dict[str, Any],
    ) -> None:
        """`cause` tells this output apart from the applicant's others on the topic."""
        output = {
            "id": output_id(topic, applicant_id, *cause),
            "applicant_id": applicant_id,
            "application_id": application_id,
            "time": format_time(time_ms),
            "bundle": self._roster.plan.bundle.version,
            "policy": self._policy_version,
            **fields,
        }
        self.result.outputs[topic, self._partition].append((applicant_id.encode(), encode_json(output)))

    def dead_letter(self, topic: str, partition: int, record: Record, error: str, time_ms: int | None = None) -> None:
        original = record.value or b""
        digest = hashlib.sha256(original).hexdigest()
        applicant_id, application_id = _known_ids(original)
        letter = {
            "id": output_id(topics.DEAD_LETTERS, topic, str(partition), str(record.offset), digest),
            "applicant_id": applicant_id,
            "application_id": application_id,
            "time": None if time_ms is None else format_time(time_ms),
            "bundle": self._roster.plan.bundle.version,
            "policy": self._policy_version,
            "topic": topic,
            "partition": partition,
            "offset": record.offset,
            "error": error,
            "original": base64.b64encode(original[:MAX_DEAD_LETTER_BYTES]).decode(),
            "length": len(original),
            "sha256": digest,
        }
        key = applicant_id.encode() if applicant_id else None
        self.result.outputs[topics.DEAD_LETTERS, self._partition].append((key, encode_json(letter)))
        self.result.tally.irregular["dead"] += 1


def _known_ids(message: bytes) -> tuple[str | None, str | None]:
    try:
        ids = msgspec.json.decode(message[: MAX_MESSAGE_BYTES + 1], type=_Ids)
    except (ValueError, RecursionError):
        return None, None
    applicant_id, application_id = (
        value if isinstance(value, str) and 0 < len(value) <= MAX_ID_LENGTH else None
        for value in (ids.applicant_id, ids.application_id)
    )
    return applicant_id, application_id
