"""Turns a batch of messages into rows of the store."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from lendstream.events import OUTPUT_SCHEMAS, AttributeValue, topics
from lendstream.events.control import Mark
from lendstream.events.decoding import event_decoder
from lendstream.events.encoding import output_decoder
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.history.labels import TARGETS
from lendstream.models.bundle import Bundle
from lendstream.models.reference import Distribution
from lendstream.services.monitor.bundles import Bundles
from lendstream.services.monitor.store import EVENT_TABLES, Row, person_of
from lendstream.times import NEVER, to_ms

INPUTS = (topics.APPLICANTS, topics.APPLICATIONS, topics.OUTCOMES)
OUTPUTS = (topics.CREDIT_SCORES, topics.DROPOFF_SCORES, topics.INTERVENTIONS)
WATCHED_TOPICS = (*INPUTS, *OUTPUTS)
# The bin of a feature that was computed on less than its whole window.
INCOMPLETE = 255
_LONGEST_TEXT = 500


class Intake:
    """`serving` is the bundle whose reference the applications' fields are sorted into."""

    def __init__(self, bundles: Bundles, serving: Bundle) -> None:
        self._bundles, self._serving = bundles, serving
        self.tables: dict[str, list[Row]] = {name: [] for name in EVENT_TABLES}
        self.people: dict[str, int] = {}
        self.erasures: list[tuple[str, int]] = []
        self.skipped: Counter[str] = Counter()
        self.clock_ms = -NEVER

    def take(self, topic: str, message: bytes | None, arrived_ms: int) -> None:
        try:
            if topic in INPUTS:
                self._take_input(topic, message, arrived_ms)
            else:
                self._take_output(topic, output_decoder(OUTPUT_SCHEMAS[topic])(message), arrived_ms)
        except (ValueError, RecursionError):
            with suppress(ValueError, RecursionError):
                self._tick(msgspec.json.decode(message or b"", type=Mark).until - 1, arrived_ms)
                return
            self.skipped[topic] += 1

    def _tick(self, time_ms: int, arrived_ms: int) -> None:
        if time_ms > arrived_ms + MAX_AHEAD_MS:
            raise ValueError("one wrong date must not make every cohort mature")
        if time_ms > self.clock_ms:
            self.clock_ms = time_ms

    def _person(self, applicant_id: str) -> int:
        if (person := self.people.get(applicant_id)) is None:
            person = self.people[applicant_id] = person_of(applicant_id)
        return person

    def _take_input(self, topic: str, message: bytes | None, arrived_ms: int) -> None:
        event = event_decoder(topic)(message)
        self._tick(event.time, arrived_ms)
        if topic == topics.APPLICANTS:
            if event.erase:
                self.erasures.append((event.applicant_id, event.time))
            return
        head = self._person(event.applicant_id), event.time, event.application_id, event.event_id
        if topic == topics.OUTCOMES:
            self.tables["outcomes"].append((*head, event.outcome, event.period))
        else:
            bins = _bins(self._serving.reference.fields, event.attributes or {})
            self.tables["applications"].append((*head, arrived_ms, self._serving.version, bins))

    def _take_output(self, topic: str, output: Any, arrived_ms: int) -> None:
        time_ms = to_ms(output.time)
        self._tick(time_ms, arrived_ms)
        person = self._person(output.applicant_id)
        head = person, time_ms, output.application_id
        if topic == topics.DROPOFF_SCORES:
            picked = output.step == person % MAX_JOURNEY_STEPS + 1
            row = *head, output.step, output.bundle, output.p_dropoff, output.action, picked
            self.tables["dropoff_scores"].append(row)
        elif topic == topics.CREDIT_SCORES:
            self.tables["credit_scores"].append((*head, output.id, arrived_ms, *self._score_cells(output)))
        else:
            texts = (text[:_LONGEST_TEXT] for text in (output.rule, output.channel, output.status, output.reason))
            self.tables["interventions"].append((*head, output.id, *texts))

    def _score_cells(self, score: Any) -> Row:
        bundle = self._bundles.get(score.bundle)
        reasons = [{"text": reason.text[:_LONGEST_TEXT], "effect": reason.effect} for reason in score.reasons]
        return (
            score.bundle,
            bundle and _bins(bundle.reference.features, score.features, score.incomplete_features),
            *(score.p_approve, score.p_draw, score.p_default),
            *map(score.targets.get, TARGETS),
            score.decision,
            score.rule and score.rule[:_LONGEST_TEXT],
            msgspec.json.encode(reasons).decode(),
        )


def _bins(
    reference: Mapping[str, Distribution], values: Mapping[str, AttributeValue], incomplete: Collection[str] = ()
) -> bytes:
    return bytes(INCOMPLETE if name in incomplete else one.bin(values.get(name)) for name, one in reference.items())
