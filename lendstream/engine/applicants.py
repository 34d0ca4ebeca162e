"""The applicant stage: applies events and timers, in one order, to the people that this partition owns."""

from bisect import bisect_left

from lendstream.config.labels import JOURNEY_MEMORY_MS
from lendstream.engine import keys
from lendstream.engine.agenda import Agenda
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
from lendstream.engine.timers import Timers
from lendstream.events.decoding import Event
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import ACTIVITY, APPLICANTS, APPLICATIONS
from lendstream.features.fields import entity_key
from lendstream.features.online.window_store import Appended, WindowState
from lendstream.times import NEVER, format_duration, format_time


class Applicants:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.people = Table(context.store, Person)
        self._agenda = Agenda(context.store, keys.TIMERS)
        self.applications = Applications(context, self.people)
        self.contacts = Contacts(context, self._agenda)
        self._journeys = Journeys(context, self._agenda, self._signal)
        self.timers = Timers(context, self._agenda, self.people, self._journeys, self.contacts)
        # The steps of this batch that the drop-off model is to score.
        self.actions: list[Action] = []

    def apply(self, arrivals: list[Arrival]) -> None:
        """`arrivals` are in order, and their people are open. Empties the list."""
        context = self._context
        people, agenda, store, actions = self.people.open, self._agenda, context.store, self.actions
        recording, tally = context.roster.recording, context.outputs.result.tally
        writers, append = recording.own.writers, recording.own.append
        shares_activity = recording.shares_activity
        timely_from_ms = context.progress.clock_ms - context.config.engine.max_lateness_ms
        tally.irregular["late"] += bisect_left(arrivals, (context.progress.latest_ms,))
        self.timers.allow_for(len(arrivals))
        activity_count = 0
        # Each event is freed while the processor's cache still holds it.
        arrivals.reverse()
        try:
            while arrivals:
                time_ms, event_id, topic, _, _, mode, event, record = arrival = arrivals.pop()
                if time_ms > agenda.next_due_ms:
                    # A live timer may ring a step late. A replay keeps the exact order, whatever that takes.
                    self.timers.ring(min(time_ms, record.timestamp), whatever_it_takes=mode != LIVE)
                key = keys.PERSON + event.applicant_id.encode()
                person = people[key]
                if (
                    person is None
                    or person.wake_ms == NEVER
                    or time_ms < timely_from_ms
                    or time_ms <= person.erased_until_ms
                ) and (person := self._admit(arrival, key)) is None:
                    continue
                if append(person.tape, key, store, event_id, writers[topic](event)) is not Appended.NEW:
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

    def save(self) -> None:
        for part in self.people, self._journeys, self.applications, self.contacts, self._agenda:
            part.save()
        self.actions.clear()

    def _signal(self, applicant_id: str, signal: Signal) -> None:
        self.contacts.signals.append((len(self.actions), False, applicant_id, signal))

    def _admit(self, arrival: Arrival, key: bytes) -> Person | None:
        """The person, with a timer for their tape, unless the event is not to go on it."""
        time_ms, _, topic, partition, _, _, event, record = arrival
        context = self._context
        person = self.people.open[key] or Person(WindowState(), erased_until(context.store, event.applicant_id))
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
            self.timers.watch_tape(key, person, time_ms)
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
                self._context.exchange.send_to_owner(
                    EntityRow(entity, event.time, event.event_id, tapes.writers[topic](event))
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
        self._agenda.move(key, person.wake_ms, NEVER)
        self.people.delete(key)
        self._signal(event.applicant_id, Erased(heard_ms))
