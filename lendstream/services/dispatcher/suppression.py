"""The dispatcher's view: what has happened since a worker issued an intervention, and whether it may still be sent."""

from contextlib import suppress

import msgspec

from lendstream.engine.deployment import Deployment, PauseCommand, read_deployment
from lendstream.events import Intervention
from lendstream.events.consent import Consent, updated
from lendstream.events.control import is_live
from lendstream.events.decoding import Event
from lendstream.events.deliveries import Receipt
from lendstream.events.inputs import EARLIEST_MS
from lendstream.events.topics import APPLICANTS, APPLICATIONS, CONTROL, OUTCOMES
from lendstream.services.views import Erasures, Recent, valid_event
from lendstream.streams.follower import Message, arrived_ms
from lendstream.streams.topics import DELIVERIES
from lendstream.times import DAY_MS, to_ms

WATCHED_TOPICS = (APPLICATIONS, OUTCOMES, APPLICANTS, CONTROL, DELIVERIES)
MEMORY_MS = 7 * DAY_MS
# What overtook an intervention may have reached Kafka before it did, while the worker was behind.
_OLDEST_CHECKABLE_MS = MEMORY_MS - DAY_MS


class SuppressionCheck:
    """Knows the recent receipts, submissions, outcomes, consents and erasures, and the pauses."""

    def __init__(self) -> None:
        # Failed deliveries that an operator has asked for again, by the intervention's id.
        self.resubmitted: dict[str, Receipt] = {}
        self._statuses = Recent[str, str]()
        self._deployment: Deployment | None = None
        self._paused_partitions: set[int] = set()
        # By applicant and application. Any outcome but an approval leaves nothing to nudge about.
        self._submitted = Recent[tuple[str, str | None], bool]()
        self._closed = Recent[tuple[str, str | None], str]()
        # By applicant, and then by channel.
        self._consents = Recent[str, dict[str, Consent]]()
        self._erasures = Erasures()

    def has_ended(self, intervention: Intervention) -> bool:
        return bool(self._statuses.get(intervention.id)) and intervention.id not in self.resubmitted

    def objection(self, intervention: Intervention, issued_ms: int, now_ms: int) -> str | None:
        """Why it must not be sent now, if there is a reason."""
        if now_ms >= min(to_ms(intervention.expires), issued_ms + _OLDEST_CHECKABLE_MS):
            return "expired"
        if self._erasures.cover(intervention.applicant_id, to_ms(intervention.time)):
            return "erased"
        # A staff alert contacts no applicant.
        if intervention.trigger == "review":
            return None
        return "paused" if self._was_paused_since(issued_ms) else self._objection_to_contact(intervention)

    def note(self, topic: str, record: Message) -> None:
        if topic == DELIVERIES:
            with suppress(ValueError, RecursionError):
                self._note_receipt(msgspec.json.decode(record.value or b"", type=Receipt), arrived_ms(record))
        elif topic == CONTROL:
            self._note_control(record)
        elif event := valid_event(topic, record):
            journey = event.applicant_id, event.application_id
            if topic == APPLICANTS:
                self._note_update(event, record)
            elif topic == APPLICATIONS:
                self._submitted.put(journey, True, arrived_ms(record))
            elif event.outcome and event.outcome != "approved":
                self._closed.put(journey, event.outcome, arrived_ms(record))

    def forget(self, before_ms: int) -> None:
        for facts in (self._statuses, self._submitted, self._closed, self._consents, self._erasures):
            facts.forget(before_ms)

    def _was_paused_since(self, issued_ms: int) -> bool:
        """A pause stops what was waiting to be sent, even if it is lifted before the dispatcher gets to that."""
        if self._deployment is None:
            return bool(self._paused_partitions)
        return any(pause.until_ms is None or pause.until_ms > issued_ms for pause in self._deployment.pauses)

    def _objection_to_contact(self, intervention: Intervention) -> str | None:
        journey = intervention.applicant_id, intervention.application_id
        consent = (self._consents.get(intervention.applicant_id) or {}).get(intervention.channel)
        if consent and not consent.allowed:
            return "opted out"
        # An erasure takes all earlier consent with it.
        if self._erasures.cover(intervention.applicant_id, consent.given_ms if consent else EARLIEST_MS):
            return "erased"
        if intervention.trigger != "undrawn" and self._submitted.get(journey):
            return "submitted"
        return self._closed.get(journey)

    def _note_receipt(self, receipt: Receipt, stamp_ms: int) -> None:
        if receipt.status != "resubmitted":
            self._statuses.put(receipt.id, receipt.status, stamp_ms)
            self.resubmitted.pop(receipt.id, None)
        elif self._statuses.get(receipt.id) == "failed":
            self.resubmitted[receipt.id] = receipt

    def _note_control(self, record: Message) -> None:
        if deployment := read_deployment(record.value):
            if self._deployment is None or deployment.number > self._deployment.number:
                self._deployment = deployment
            return
        with suppress(ValueError, RecursionError):
            if msgspec.json.decode(record.value or b"", type=PauseCommand).paused:
                self._paused_partitions.add(record.partition)
            else:
                self._paused_partitions.discard(record.partition)

    def _note_update(self, update: Event, record: Message) -> None:
        consents, live = self._consents.get(update.applicant_id) or {}, is_live(record.headers)
        for channel, allowed in (update.consent or {}).items():
            consents[channel] = updated(consents.get(channel), allowed, update.time, live=live)
        if update.erase and live:
            # A consent from a fast clock is dated after the cut-off, but it came before the request.
            consents = {channel: consent for channel, consent in consents.items() if not consent.allowed}
        self._consents.put(update.applicant_id, consents, arrived_ms(record))
        self._erasures.note(update, record)
