"""Turns a batch of messages into rows of the store."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from lendstream.config import ServingConfig
from lendstream.engine.policy.assessment import Assessor
from lendstream.events import OUTPUT_SCHEMAS, topics
from lendstream.events.control import MARK_HEADER, REPLAYED_HEADER, WARM_HEADER, Mark, is_live
from lendstream.events.decoding import Event, check_time, event_decoder, read_event
from lendstream.events.deliveries import Receipt
from lendstream.events.encoding import output_decoder
from lendstream.events.erasure import erased_until
from lendstream.events.final_decision import DECIDED_BY, REASON, text_of
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.values import Value, fold, lookup
from lendstream.history.labels import LATENESS, TARGETS, default_targets
from lendstream.history.typed_columns import read_or_none
from lendstream.models.bundle import Bundle
from lendstream.models.reference import Distribution
from lendstream.models.registry import BundleRegistry
from lendstream.services.monitor.database import EVENT_TABLES, Delivery, Row, person_of
from lendstream.streams.topics import DELIVERIES
from lendstream.times import NEVER, to_ms

INPUTS = (topics.APPLICANTS, topics.APPLICATIONS, topics.OUTCOMES)
OUTPUTS = (topics.CREDIT_SCORES, topics.DROPOFF_SCORES, topics.INTERVENTIONS)
WATCHED_TOPICS = (*INPUTS, *OUTPUTS, topics.ACTIVITY, DELIVERIES)
# The bin of a feature that was computed on less than its whole window.
INCOMPLETE = 255
_LONGEST_TEXT = 500
_NO_RECEIPT = (None, None, None)
_read_activity = event_decoder(topics.ACTIVITY)


class Arrival(msgspec.Struct, gc=False):
    """A message, with its topic (without the prefix), its Kafka timestamp and its Kafka headers."""

    topic: str
    message: bytes | None
    arrived_ms: int
    headers: Sequence[tuple[str, bytes]] = ()


class FieldReader:
    """Reads applications' fields as one bundle does, under one config."""

    def __init__(self, bundle: Bundle, config: ServingConfig) -> None:
        self.bundle, self.config = bundle, config
        assessor = Assessor(bundle, config)
        self._missing = assessor.missing[topics.APPLICATIONS]
        # Ids have no reference, and withheld fields no profile, so neither is kept unless it decides.
        known = (name for name in bundle.reference.fields if name in bundle.profile.fields)
        self._kept = set(map(fold, (*known, *bundle.model_fields, *assessor.scope.fields_read)))

    def bins(self, attributes: Mapping[str, Value]) -> bytes:
        present = self._missing.drop(attributes) if self._missing else attributes
        fields = self.bundle.reference.fields
        return _bins(fields, {name: lookup(present, name) for name in fields})

    def kept(self, attributes: Mapping[str, Value]) -> str:
        return _json_of({name: value for name, value in attributes.items() if fold(name) in self._kept})


class RowBatch:
    """Collects one transaction's rows."""

    def __init__(self, bundles: BundleRegistry, fields: FieldReader) -> None:
        self._bundles, self._fields = bundles, fields
        self.tables: dict[str, list[Row]] = {name: [] for name in EVENT_TABLES}
        self.actions: defaultdict[tuple[int, str], list[Event]] = defaultdict(list)
        self.people: dict[str, int] = {}
        self.erasures: dict[str, int] = {}
        self.deliveries: list[Delivery] = []
        self.skipped: Counter[str] = Counter()
        self.clock_ms = -NEVER
        self.has_replayed = self.has_live = False

    def add(self, arrival: Arrival) -> None:
        try:
            if MARK_HEADER in arrival.headers:
                self._advance_clock(msgspec.json.decode(arrival.message or b"", type=Mark).until - 1, arrival)
            elif arrival.topic == topics.ACTIVITY:
                self._add_action(arrival)
            elif arrival.topic in INPUTS:
                self._add_input(arrival)
            elif arrival.topic == DELIVERIES:
                self._add_receipt(arrival)
            else:
                self._add_output(arrival)
        except (ValueError, RecursionError):
            self.skipped[arrival.topic] += 1

    def _advance_clock(self, time_ms: int, arrival: Arrival) -> None:
        # One wrong date must not make every cohort mature.
        check_time(time_ms, arrival.arrived_ms)
        if time_ms > self.clock_ms:
            self.clock_ms = time_ms

    def _person(self, applicant_id: str) -> int:
        if (person := self.people.get(applicant_id)) is None:
            person = self.people[applicant_id] = person_of(applicant_id)
        return person

    def _add_row(self, table: str, source: Any, time_ms: int, *cells: Any) -> None:
        self.tables[table].append(Row(self._person(source.applicant_id), time_ms, (source.application_id, *cells)))

    def _add_action(self, arrival: Arrival) -> None:
        """Most messages come here, so it does no more than it must."""
        if WARM_HEADER not in arrival.headers:
            event = _read_activity(arrival.message)
            self._advance_clock(event.time, arrival)
            if event.application_id is not None:
                self.actions[self._person(event.applicant_id), event.application_id].append(event)

    def _add_input(self, arrival: Arrival) -> None:
        # A warm-up is never scored, but an erasure in it holds.
        if WARM_HEADER in arrival.headers and arrival.topic != topics.APPLICANTS:
            return
        event = read_event(arrival.topic, arrival.message, arrival.arrived_ms)
        self.clock_ms = max(self.clock_ms, event.time)
        self.has_replayed |= REPLAYED_HEADER in arrival.headers
        self.has_live |= is_live(arrival.headers)
        if arrival.topic == topics.OUTCOMES:
            texts = text_of(event.attributes, DECIDED_BY), text_of(event.attributes, REASON)
            days = read_or_none("number", lookup(event.attributes or {}, LATENESS))
            self._add_row("outcomes", event, event.time, event.event_id, event.outcome, event.period, *texts, days)
        elif arrival.topic == topics.APPLICATIONS:
            attributes, fields = event.attributes or {}, self._fields
            cells = fields.bundle.version, fields.bins(attributes), fields.kept(attributes)
            self._add_row("applications", event, event.time, event.event_id, arrival.arrived_ms, *cells)
        elif event.erase:
            until_ms = erased_until(event.time, arrival.arrived_ms, live=is_live(arrival.headers))
            self.erasures[event.applicant_id] = max(until_ms, self.erasures.get(event.applicant_id, until_ms))

    def _add_receipt(self, arrival: Arrival) -> None:
        receipt = msgspec.json.decode(arrival.message or b"", type=Receipt)
        time_ms, reason = to_ms(msgspec.convert(receipt.time, datetime)), receipt.reason
        self.deliveries.append(Delivery(receipt.status, reason and reason[:_LONGEST_TEXT], time_ms, receipt.id))

    def _add_output(self, arrival: Arrival) -> None:
        output = output_decoder(OUTPUT_SCHEMAS[arrival.topic])(arrival.message)
        time_ms = to_ms(output.time)
        self._advance_clock(time_ms, arrival)
        if arrival.topic == topics.DROPOFF_SCORES:
            picked = output.step == self._person(output.applicant_id) % MAX_JOURNEY_STEPS + 1
            cells = output.step, output.bundle, output.p_dropoff, output.action, picked
            self._add_row("dropoff_scores", output, time_ms, *cells)
        elif arrival.topic == topics.CREDIT_SCORES:
            self._add_row("credit_scores", output, time_ms, output.id, arrival.arrived_ms, *self._score_cells(output))
        else:
            texts = (text[:_LONGEST_TEXT] for text in (output.rule, output.channel, output.status, output.reason))
            self._add_row("interventions", output, time_ms, output.id, *texts, *_NO_RECEIPT)

    def _score_cells(self, score: Any) -> tuple[Any, ...]:
        bundle = self._bundles.find(score.bundle)
        reasons = [
            {"text": reason.text[:_LONGEST_TEXT], "effect": reason.effect}
            | ({"code": reason.code[:_LONGEST_TEXT]} if reason.code else {})
            for reason in score.reasons
        ]
        for issue in score.input_issues:
            issue.field, issue.problem = issue.field[:_LONGEST_TEXT], issue.problem[:_LONGEST_TEXT]
        return (
            score.bundle,
            bundle and _bins(bundle.reference.features, score.features, set(score.incomplete_features)),
            *(score.p_approve, score.p_draw, score.p_default),
            *map(score.targets.get, TARGETS),
            score.decision,
            score.rule and score.rule[:_LONGEST_TEXT],
            msgspec.json.encode(reasons).decode(),
            score.revision,
            msgspec.json.encode(score.input_issues).decode(),
            score.points,
            _json_of(score.terms),
            next(reversed(default_targets(score.targets)), None),
        )


def _json_of(values: Mapping[str, Value]) -> str:
    short = {name: value[:_LONGEST_TEXT] if isinstance(value, str) else value for name, value in values.items()}
    return msgspec.json.encode(short).decode()


def _bins(
    reference: Mapping[str, Distribution], values: Mapping[str, Value], incomplete: Collection[str] = ()
) -> bytes:
    return bytes(INCOMPLETE if name in incomplete else one.bin(values.get(name)) for name, one in reference.items())
