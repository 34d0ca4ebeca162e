"""Rings a partition's timers in time order, and no more of them than one step should carry."""

from itertools import islice

from lendstream.engine import keys
from lendstream.engine.agenda import MOST_PER_STEP, Agenda
from lendstream.engine.contacts import Contacts
from lendstream.engine.context import Context
from lendstream.engine.journeys import Journeys
from lendstream.engine.people import Person
from lendstream.engine.table import Table
from lendstream.times import DAY_MS, NEVER

# More than an event can start, so that timers keep up with any backlog.
_TIMERS_PER_EVENT = 8


class Timers:
    def __init__(
        self, context: Context, agenda: Agenda, people: Table[Person], journeys: Journeys, contacts: Contacts
    ) -> None:
        self._context, self._agenda = context, agenda
        self._people, self._journeys, self._contacts = people, journeys, contacts
        self._rung_until_ms = self._unrung_until_ms = -NEVER
        self._budget = MOST_PER_STEP

    def allow_for(self, event_count: int) -> None:
        self._budget += _TIMERS_PER_EVENT * event_count

    def watch_tape(self, key: bytes, person: Person, first_ms: int) -> None:
        person.wake_ms = self._agenda.move(key, NEVER, first_ms + self._memory_ms() + 1)

    def ring(self, before_ms: int, *, whatever_it_takes: bool = False) -> None:
        if self._agenda.next_due_ms < before_ms:
            most = None if whatever_it_takes else max(self._budget, 0)
            for due_ms, key in islice(self._agenda.take_before(before_ms), most):
                self._budget -= 1
                self._context.changed = True
                self._wake(key, due_ms)
        self._rung_until_ms = max(self._rung_until_ms, min(before_ms, self._agenda.next_due_ms))

    def ring_last(self, until_ms: int) -> None:
        """Ends the step. What its budget leaves is rung in the next."""
        until_ms = max(until_ms, self._unrung_until_ms)
        self.ring(until_ms)
        self._budget, self._unrung_until_ms = MOST_PER_STEP, -NEVER
        if self._agenda.next_due_ms < until_ms:
            self._unrung_until_ms = until_ms
            self._context.outputs.result.unfinished = True

    def take_rung_until_ms(self) -> int:
        """The time before which this step has left no timer unrung."""
        until_ms, self._rung_until_ms = self._rung_until_ms, -NEVER
        # A score can come in after its replay has ended, and the contacts that waited for it are then overdue.
        return max(until_ms, min(self._context.progress.replayed_until_ms, self._agenda.next_due_ms))

    def _wake(self, key: bytes, due_ms: int) -> None:
        applicant_id, rest = keys.split(key)
        if key.startswith(keys.CONTACT):
            self._contacts.wake(applicant_id)
            return
        person_key = keys.person(applicant_id)
        person = self._people.get(person_key)
        assert person is not None, "a person's timers are cancelled with them"
        if key.startswith(keys.JOURNEY):
            self._journeys.wake(person, applicant_id, rest.decode(), due_ms)
        else:
            self._expire(key, person, due_ms)
        if person.is_empty:
            self._people.delete(person_key)

    def _expire(self, key: bytes, person: Person, due_ms: int) -> None:
        """A tape goes as soon as its latest event has expired. Trimming rewrites it, so that is done seldom."""
        memory_ms, own, store = self._memory_ms(), self._context.roster.recording.own, self._context.store
        ends_ms, next_trim_ms = person.latest_ms + memory_ms + 1, due_ms + max(memory_ms // 2, DAY_MS)
        if ends_ms <= due_ms:
            own.erase(person.tape, key, store)
            person.wake_ms = NEVER
            return
        if next_trim_ms < ends_ms:
            own.expire(person.tape, key, store, due_ms - memory_ms)
        person.wake_ms = self._agenda.move(key, NEVER, min(ends_ms, next_trim_ms))

    def _memory_ms(self) -> int:
        """An application may be late, and its windows must still be whole."""
        return self._context.roster.recording.own_memory_ms + self._context.config.engine.max_lateness_ms
