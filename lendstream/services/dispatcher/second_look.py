"""What has happened since a worker issued an intervention, and whether it may still be sent."""

from contextlib import suppress

import msgspec

from lendstream.events import Intervention
from lendstream.events.control import Command, Pause
from lendstream.events.decoding import Event
from lendstream.events.inputs import EARLIEST_MS, MAX_AHEAD_MS
from lendstream.events.topics import APPLICANTS, APPLICATIONS, CONTROL, OUTCOMES
from lendstream.services.recent import Erasures, Recent, valid_event
from lendstream.streams.reading import Message
from lendstream.streams.topics import DELIVERIES
from lendstream.times import DAY_MS, to_ms

WATCHED_TOPICS = (APPLICATIONS, OUTCOMES, APPLICANTS, CONTROL, DELIVERIES)
MEMORY_MS = 7 * DAY_MS
# What overtook an intervention may have reached Kafka before it did, while the worker was behind.
_OLDEST_CHECKABLE_MS = MEMORY_MS - DAY_MS


class SecondLook:
    def __init__(self) -> None:
        self._paused_partitions: set[int] = set()
        self._settled = Recent[bytes, bool]()
        self._submitted = Recent[tuple[str, str | None], bool]()
        # The outcome that left nothing to nudge about: any but an approval.
        self._closed = Recent[tuple[str, str | None], str]()
        # By applicant and channel: the time of the latest word, and whether it was a refusal.
        self._consent = Recent[tuple[str, str], tuple[int, bool]]()
        self._erasures = Erasures()

    def has_receipt(self, intervention: Intervention) -> bool:
        return bool(self._settled.get(intervention.id.encode()))

    def objection(self, intervention: Intervention, issued_ms: int, now_ms: int) -> str | None:
        """Why it must not be sent now, if there is a reason."""
        if now_ms >= min(to_ms(intervention.expires), issued_ms + _OLDEST_CHECKABLE_MS):
            return "expired"
        if self._erasures.cover(intervention.applicant_id, to_ms(intervention.time)):
            return "erased"
        # A staff alert contacts no applicant.
        return None if intervention.trigger == "review" else self._objection_to_contact(intervention)

    def _objection_to_contact(self, intervention: Intervention) -> str | None:
        journey = intervention.applicant_id, intervention.application_id
        consent = self._consent.get((intervention.applicant_id, intervention.channel))
        if self._paused_partitions:
            return "paused"
        if consent and consent[1]:
            return "opted out"
        # An erasure takes all earlier consent with it.
        if self._erasures.cover(intervention.applicant_id, consent[0] if consent else EARLIEST_MS):
            return "erased"
        if intervention.trigger != "undrawn" and self._submitted.get(journey):
            return "submitted"
        return self._closed.get(journey)

    def note(self, topic: str, record: Message) -> None:
        if topic == DELIVERIES:
            self._settled.put(record.key or b"", True, record.timestamp)
        elif topic == CONTROL:
            self._note_command(record)
        elif event := valid_event(topic, record):
            self._note_event(topic, event, record.timestamp)

    def forget(self, before_ms: int) -> None:
        for facts in (self._settled, self._submitted, self._closed, self._consent, self._erasures):
            facts.forget(before_ms)

    def _note_command(self, record: Message) -> None:
        with suppress(ValueError, RecursionError):
            command = msgspec.json.decode(record.value or b"", type=Command)
            if isinstance(command, Pause) and command.paused:
                self._paused_partitions.add(record.partition)
            elif isinstance(command, Pause):
                self._paused_partitions.discard(record.partition)

    def _note_event(self, topic: str, event: Event, stamp_ms: int) -> None:
        journey = event.applicant_id, event.application_id
        if topic == APPLICATIONS:
            self._submitted.put(journey, True, stamp_ms)
        elif event.outcome and event.outcome != "approved":
            self._closed.put(journey, event.outcome, stamp_ms)
        self._erasures.note(event, stamp_ms)
        for channel, allowed in (event.consent or {}).items():
            if allowed and event.time > stamp_ms + MAX_AHEAD_MS:
                continue  # A dead letter for the workers, which here would outrank every later refusal.
            # The latest word wins, and on a tie a refusal.
            word = event.time, not allowed
            known = self._consent.get((event.applicant_id, channel))
            self._consent.put((event.applicant_id, channel), max(word, known or word), stamp_ms)
