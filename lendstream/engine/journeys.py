"""Follows journeys: their steps, their ends, and the timers that notice silence."""

from collections.abc import Callable

from lendstream.config.labels import JOURNEY_MEMORY_MS
from lendstream.engine import keys
from lendstream.engine.agenda import Agenda
from lendstream.engine.arrivals import LIVE, REPLAYED, SILENT
from lendstream.engine.context import Context
from lendstream.engine.people import Journey, Person
from lendstream.engine.policy.signals import Request, Signal
from lendstream.engine.table import Table
from lendstream.times import NEVER, format_duration


class Journeys:
    def __init__(self, context: Context, timers: Agenda, signal: Callable[[str, Signal], None]) -> None:
        self._context, self._timers, self._signal = context, timers, signal
        self._others = Table(context.store, Journey)

    def find(self, person: Person, applicant_id: str, application_id: str) -> Journey | None:
        if person.journey is not None and person.journey.application_id == application_id:
            return person.journey
        return self._others.get(keys.journey(applicant_id, application_id)) if person.other_journeys else None

    def open(self, person: Person, applicant_id: str, application_id: str, time_ms: int) -> Journey:
        """Makes this the person's current journey, starting it if it is new or forgotten."""
        journey = self.find(person, applicant_id, application_id)
        if journey is not None and time_ms - journey.last_ms > JOURNEY_MEMORY_MS:
            self._forget(person, applicant_id, journey)
            journey = None
        if journey is None:
            journey = Journey(application_id, time_ms)
            self.watch(applicant_id, journey, SILENT)
        elif journey is person.journey:
            return journey
        else:
            self._others.delete(keys.journey(applicant_id, application_id))
            person.other_journeys -= 1
        if person.journey is not None:
            self._others.put(keys.journey(applicant_id, person.journey.application_id), person.journey)
            person.other_journeys += 1
        person.journey = journey
        return journey

    def watch(self, applicant_id: str, journey: Journey, mode: int) -> None:
        """Sets the journey's timer. Later actions leave it be: when it rings, it looks at the last one."""
        journey.mode = mode
        due_ms = min([journey.last_ms + JOURNEY_MEMORY_MS, *self._stalls(journey).values()])
        journey.wake_ms = self._timers.move(keys.journey(applicant_id, journey.application_id), journey.wake_ms, due_ms)

    def wake(self, person: Person, applicant_id: str, application_id: str, time_ms: int) -> None:
        journey = self.find(person, applicant_id, application_id)
        assert journey is not None, "a journey's timer is cancelled with it"
        journey.wake_ms = NEVER
        mode = journey.mode
        for name, due_ms in self._stalls(journey).items():
            if due_ms > time_ms:
                continue
            if mode == REPLAYED and due_ms >= self._context.progress.last_mark_ms:
                mode = SILENT  # The history ended before this silence did.
                break
            journey.fired += (name,)
            reason = f"silent for {format_duration(due_ms - journey.last_ms)} after action {journey.step}"
            self._signal(applicant_id, Request(due_ms, due_ms, application_id, name, reason, mode != LIVE))
        if journey.last_ms + JOURNEY_MEMORY_MS <= time_ms:
            self._forget(person, applicant_id, journey)
        else:
            self.watch(applicant_id, journey, mode)

    def erase(self, person: Person, applicant_id: str) -> None:
        if person.journey is not None:
            self._forget(person, applicant_id, person.journey)
        if person.other_journeys:
            start, stop = keys.span(keys.journey(applicant_id, ""))
            stored = {key for key, _ in self._context.store.scan(start, stop, NEVER)}
            for key in stored.union(key for key in self._others.open if start <= key < stop):
                if journey := self._others.get(key):
                    self._forget(person, applicant_id, journey)

    def save(self) -> None:
        self._others.save()

    def _stalls(self, journey: Journey) -> dict[str, int]:
        if journey.mode == SILENT:
            return {}
        rules = self._context.triggers.stalled.items()
        return {name: journey.last_ms + rule.silence_ms for name, rule in rules if name not in journey.fired}

    def _forget(self, person: Person, applicant_id: str, journey: Journey) -> None:
        key = keys.journey(applicant_id, journey.application_id)
        self._timers.move(key, journey.wake_ms, NEVER)
        if journey is person.journey:
            person.journey = None
        else:
            self._others.delete(key)
            person.other_journeys -= 1
