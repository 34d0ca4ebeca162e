"""Gathers an application's features. One that waits for other entities is parked in the state, and blocks nothing."""

import msgspec

from lendstream.engine import keys
from lendstream.engine.agenda import Agenda
from lendstream.engine.arrivals import LIVE, Arrival
from lendstream.engine.context import Context
from lendstream.engine.messages import Query
from lendstream.engine.people import Person
from lendstream.engine.reach import wait_after
from lendstream.engine.table import Table
from lendstream.events import AttributeValue
from lendstream.features.fields import entity_key
from lendstream.features.online.window_store import View, WindowState
from lendstream.times import NEVER


class Pending(msgspec.Struct, array_like=True):
    applicant_id: str
    application_id: str
    event_id: str
    time_ms: int
    attributes: dict[str, AttributeValue]
    mode: int
    arrived_ms: int
    plan: str = ""
    values: dict[str, AttributeValue] = msgspec.field(default_factory=dict)
    unanswered: list[str] = msgspec.field(default_factory=list)
    # By the wall clock. A replay or a backlog waits as long as it takes.
    deadline_ms: int = NEVER


class Applications:
    def __init__(self, context: Context, people: Table[Person]) -> None:
        self._context, self._people = context, people
        self._parked = Table(context.store, Pending)
        self.timeouts = Agenda(context.store, keys.TIMEOUTS)
        self._unread: list[tuple[Pending, View]] = []
        # To be scored in this step.
        self.ready: list[Pending] = []

    def submit(self, arrival: Arrival) -> None:
        time_ms, event_id, _, _, _, mode, event, record = arrival
        assert event.application_id is not None
        attributes = event.attributes or {}
        self._begin(
            Pending(event.applicant_id, event.application_id, event_id, time_ms, attributes, mode, record.timestamp)
        )

    def read_features(self, now_ms: int) -> None:
        """Reads the applicants' own windows, and asks for those of other entities."""
        if not self._unread:
            return
        context, unread, self._unread = self._context, self._unread, []
        plan, timeout_ms = context.roster.plan, context.config.engine.entity_timeout_ms
        for (pending, _), values in zip(unread, plan.own.read([view for _, view in unread]), strict=True):
            pending.plan, pending.values, pending.unanswered = plan.key, values, []
            for by, definitions in plan.queries.items():
                values.update(dict.fromkeys(plan.names_by[by]))
                if (value := entity_key(pending.attributes.get(by))) is not None:
                    pending.unanswered.append(by)
                    self._ask(pending, keys.entity(by, value), definitions)
            if not pending.unanswered:
                self.ready.append(pending)
                continue
            key = keys.parked(pending.applicant_id, pending.event_id)
            self._parked.put(key, pending)
            context.progress.parked += 1
            if pending.mode == LIVE and now_ms - pending.arrived_ms < timeout_ms:
                pending.deadline_ms = self.timeouts.move(key, NEVER, now_ms + timeout_ms)

    def join(self, now_ms: int) -> None:
        context, mailbox = self._context, self._context.mailbox
        answers, mailbox.answers = mailbox.answers, []
        for answer in answers:
            context.changed = True
            pending = self._parked.get(answer.parked)
            if pending is not None and pending.plan == answer.plan and answer.by in pending.unanswered:
                pending.values.update(answer.values)
                pending.unanswered.remove(answer.by)
                if not pending.unanswered:
                    self._unpark(answer.parked, pending)
        # An answer may be among the records that this partition has yet to read.
        if mailbox.caught_up:
            for _, key in self.timeouts.take_before(now_ms):
                context.changed = True
                if pending := self._parked.get(key):
                    pending.deadline_ms = NEVER
                    context.outputs.result.tally.irregular["timed_out"] += 1
                    self._unpark(key, pending)
        self.read_features(now_ms)

    def save(self) -> None:
        self._parked.save()
        self.timeouts.save()
        self.ready.clear()

    def _begin(self, pending: Pending) -> None:
        key = keys.person(pending.applicant_id)
        person, own = self._people.get(key), self._context.roster.plan.own
        self._unread.append(
            (pending, own.view(person.tape if person else WindowState(), key, self._context.store, pending.time_ms))
        )

    def _ask(self, pending: Pending, entity: bytes, definitions: bytes) -> None:
        after_ms = wait_after(pending.mode, pending.arrived_ms)
        asker = pending.applicant_id, pending.event_id
        query = Query(
            entity, pending.time_ms, pending.mode, after_ms, *asker, definitions, pending.plan, self._context.partition
        )
        self._context.exchange.send_to_owner(query)

    def _unpark(self, key: bytes, pending: Pending) -> None:
        self._parked.delete(key)
        self._context.progress.parked -= 1
        pending.deadline_ms = self.timeouts.move(key, pending.deadline_ms, NEVER)
        if pending.plan == self._context.roster.plan.key:
            self.ready.append(pending)
        else:
            self._begin(pending)  # The bundle changed meanwhile.
