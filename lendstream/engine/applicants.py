"""The applicant stage: applies events and timers, in one order, to the people that this partition owns."""

from bisect import bisect_left
from itertools import islice

from lendstream.config.labels import JOURNEY_MEMORY_MS
from lendstream.engine import keys
from lendstream.engine.agenda import MOST_PER_STEP, Agenda
from lendstream.engine.applications import Applications
from lendstream.engine.arrivals import LIVE, SILENT, Arrival
from lendstream.engine.contacts import Contacts
from lendstream.engine.context import Context
from lendstream.engine.dropoff_scores import Action
from lendstream.engine.erasure import erase_elsewhere, erased_until
from lendstream.engine.journeys import Journeys
from lendstream.engine.messages import EntityRow
from lendstream.engine.people import Person
from lendstream.engine.policy.signals import Consented, Decided, Erased, Signal, Submitted
from lendstream.engine.table import Table, encode
from lendstream.events.decoding import Event
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import ACTIVITY, APPLICANTS, APPLICATIONS
from lendstream.features.entities import entity_key
from lendstream.features.tape import Tape
from lendstream.times import DAY_MS, NEVER, format_duration, format_time

# More than an event can start, so that timers keep up with any backlog.
_TIMERS_PER_EVENT = 8


class Applicants:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.people = Table(context.store, Person)
        self.timers = Agenda(context.store, keys.TIMERS)
        self.applications = Applications(context, self.people)
        self.contacts = Contacts(context, self.timers)
        self._journeys = Journeys(context, self.timers, self._signal)
        # The steps of this batch that the drop-off model is to score.
        self.actions: list[Action] = []
        self.rung_until_ms = self._unrung_until_ms = -NEVER
        self._budget = MOST_PER_STEP

    def apply(self, arrivals: list[Arrival]) -> None:
        """`arrivals` are in order, and their people are open."""
        context = self._context
        people, timers, store, actions = self.people.open, self.timers, context.store, self.actions
        recording, tally = context.roster.recording, context.outputs.result.tally
        row_of, append = recording.own.row, recording.own.append
        shares_activity = any(tapes.wants(ACTIVITY) for tapes in recording.others.values())
        timely_from_ms = context.progress.clock_ms - context.config.engine.max_lateness_ms
        tally.irregular["late"] += bisect_left(arrivals, (context.progress.latest_ms,))
        self._budget += _TIMERS_PER_EVENT * len(arrivals)
        activity_count = 0
        try:
            for arrival in arrivals:
                time_ms, event_id, topic, _, _, mode, event, record = arrival
                if time_ms > timers.next_due_ms:
                    # A live timer may ring a step late. A replay keeps the exact order, whatever that takes.
                    self._ring(min(time_ms, record.timestamp), self._budget if mode == LIVE else None)
                key = keys.PERSON + event.applicant_id.encode()
                person = people[key]
                if (
                    person is None
                    or person.wake_ms == NEVER
                    or time_ms < timely_from_ms
                    or time_ms <= person.erased_until_ms
                ) and (person := self._admit(arrival, key)) is None:
                    continue
                if not append(person.tape, key, store, time_ms, event_id, row_of(topic, event)):
                    tally.irregular["repeated"] += 1
                    continue
                if time_ms > person.latest_ms:
                    person.latest_ms = time_ms
                if topic != ACTIVITY:
                    tally.events[topic] += 1
                    self._apply_rare(arrival, key, person)
                    continue
                activity_count += 1
                if shares_activity:
                    self._share(topic, event)
                if (application_id := event.application_id) is None:
                    continue
                journey = person.journey
                if (
                    journey is None
                    or journey.application_id != application_id
                    or time_ms - journey.last_ms > JOURNEY_MEMORY_MS
                ):
                    journey = self._journeys.open(person, event.applicant_id, application_id, time_ms)
                if time_ms > journey.last_ms:
                    journey.last_ms = time_ms
                if not journey.submitted:
                    journey.step += 1
                    if journey.mode != mode:
                        self._journeys.watch(event.applicant_id, journey, mode)
                    if journey.step <= MAX_JOURNEY_STEPS:
                        actions.append((journey, journey.memory, journey.step, mode, event, record))
        except Exception as error:
            error.add_note("while processing {2}:{3}:{4}".format(*arrival))
            raise
        tally.events[ACTIVITY] += activity_count

    def ring_due(self, until_ms: int) -> None:
        """Ends the step. What its budget leaves is rung in the next."""
        until_ms = max(until_ms, self._unrung_until_ms)
        self._ring(until_ms, self._budget)
        self._budget = MOST_PER_STEP
        self._unrung_until_ms = until_ms if self.timers.next_due_ms < until_ms else -NEVER
        self._context.outputs.result.unfinished |= self._unrung_until_ms != -NEVER

    def _ring(self, before_ms: int, most: int | None) -> None:
        for due_ms, key in islice(self.timers.take_before(before_ms), most and max(most, 0)):
            self._budget -= 1
            self._context.changed = True
            applicant_id, rest = keys.split(key)
            if key.startswith(keys.CONTACT):
                self.contacts.wake(applicant_id)
                continue
            person_key = keys.person(applicant_id)
            person = self.people.get(person_key)
            assert person is not None, "a person's timers are cancelled with them"
            if key.startswith(keys.JOURNEY):
                self._journeys.wake(person, applicant_id, rest.decode(), due_ms)
            else:
                self._expire(key, person, due_ms)
            if person.is_empty:
                self.people.delete(person_key)
        self.rung_until_ms = max(self.rung_until_ms, min(before_ms, self.timers.next_due_ms))

    def save(self) -> None:
        for part in self.people, self._journeys, self.applications, self.contacts, self.timers:
            part.save()
        self.actions.clear()

    def _signal(self, applicant_id: str, signal: Signal) -> None:
        self.contacts.signals.append((len(self.actions), False, applicant_id, signal))

    def _memory_ms(self) -> int:
        """An application may be late, and its windows must still be whole."""
        return self._context.roster.recording.own_memory_ms + self._context.config.engine.max_lateness_ms

    def _admit(self, arrival: Arrival, key: bytes) -> Person | None:
        """The person, with a timer for their tape, unless the event is not to go on it."""
        time_ms, _, topic, partition, _, _, event, record = arrival
        context = self._context
        person = self.people.open[key] or Person(Tape(), erased_until(context.store, event.applicant_id))
        if time_ms <= person.erased_until_ms:
            context.outputs.result.tally.irregular["erased"] += 1
            return None
        allowed_ms = context.config.engine.max_lateness_ms
        if topic != APPLICATIONS:
            allowed_ms += context.roster.recording.window_ms
        if time_ms < (clock_ms := context.progress.clock_ms) - allowed_ms:
            if topic == APPLICANTS:
                self._update_applicant(arrival, key, person)  # A refusal or an erasure is never too old.
            else:
                limit = "max_lateness" if topic == APPLICATIONS else "the longest window and max_lateness"
                error = (
                    f"too old: over {format_duration(allowed_ms)} ({limit}) behind the clock, {format_time(clock_ms)}"
                )
                context.outputs.dead_letter(topic, partition, record, error, time_ms)
            return None
        if person.wake_ms == NEVER:
            person.wake_ms = self.timers.move(key, NEVER, time_ms + self._memory_ms() + 1)
        self.people.put(key, person)
        return person

    def _apply_rare(self, arrival: Arrival, key: bytes, person: Person) -> None:
        time_ms, event_id, topic, _, _, mode, event, _ = arrival
        applicant_id, application_id = event.applicant_id, event.application_id
        if application_id is None:
            self._update_applicant(arrival, key, person)
            return
        self._share(topic, event)
        if event.outcome == "abandoned":
            if journey := self._journeys.find(person, applicant_id, application_id):
                journey.mode = SILENT
        else:
            # Any other outcome shows that it was submitted, even if that was before the state began.
            journey = self._journeys.open(person, applicant_id, application_id, time_ms)
            journey.submitted, journey.mode, journey.memory = True, SILENT, b""
            journey.last_ms = max(journey.last_ms, time_ms)
        if event.outcome is not None:
            self._signal(applicant_id, Decided(time_ms, application_id, event.outcome, mode))
            return
        self._signal(applicant_id, Submitted(time_ms, application_id, event_id, awaits_score=mode != SILENT))
        if mode != SILENT:
            self.applications.submit(arrival)

    def _share(self, topic: str, event: Event) -> None:
        """Copies the event to the tapes of the other entities that it names."""
        for by, tapes in self._context.roster.recording.others.items():
            if tapes.wants(topic) and (value := entity_key((event.attributes or {}).get(by))) is not None:
                entity = keys.entity(by, value)
                self._context.send_to_owner(
                    entity, EntityRow(entity, event.time, event.event_id, tapes.row(topic, event))
                )

    def _update_applicant(self, arrival: Arrival, key: bytes, person: Person) -> None:
        context, event = self._context, arrival[6]
        heard_ms = max(event.time, context.progress.clock_ms)
        if not event.erase:
            self._signal(event.applicant_id, Consented(heard_ms, event.time, event.consent or {}, event.time_zone))
            return
        erase_elsewhere(context, arrival, key, person.tape)
        context.roster.recording.own.erase(person.tape, key, context.store)
        context.store.put(keys.erased(event.applicant_id), encode(max(event.time, person.latest_ms)))
        self._journeys.erase(person, event.applicant_id)
        self.timers.move(key, person.wake_ms, NEVER)
        self.people.delete(key)
        self._signal(event.applicant_id, Erased(heard_ms))

    def _expire(self, key: bytes, person: Person, due_ms: int) -> None:
        """A tape goes as soon as its latest event has expired. Trimming rewrites it, so that is done seldom."""
        memory_ms, own = self._memory_ms(), self._context.roster.recording.own
        ends_ms, next_trim_ms = person.latest_ms + memory_ms + 1, due_ms + max(memory_ms // 2, DAY_MS)
        person.wake_ms = NEVER
        if not due_ms < ends_ms <= next_trim_ms:
            own.expire(person.tape, key, self._context.store, due_ms - memory_ms)
        if due_ms < ends_ms:
            person.wake_ms = self.timers.move(key, NEVER, min(ends_ms, next_trim_ms))
