"""Part of the applicant stage: follows journeys through their steps, their silences and their ends."""

from lendstream.config.labels import JOURNEY_MEMORY_MS
from lendstream.engine.plan import Plan
from lendstream.engine.policy.contact import Request
from lendstream.engine.stages.batches import Stall
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import Journey, Person
from lendstream.engine.time.timers import NO_TIMER
from lendstream.events.control import LIVE, REPLAYED, SILENT, Mode
from lendstream.models.dropoff.return_model import Silence
from lendstream.times import MINUTE_MS

# A stall is dated by event time, as in a replay, unless the last action took longer than this to arrive.
_USUAL_DELAY_MS = MINUTE_MS


class Journeys:
    def __init__(self, state: PartitionState, plan: Plan) -> None:
        self._others, self._timers, self._progress = state.journeys, state.timers, state.progress
        self._stall_rules = plan.triggers.stalled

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
            journey = Journey(application_id, time_ms, first_ms=time_ms)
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

    def submit(self, person: Person, applicant_id: str, application_id: str, time_ms: int) -> None:
        journey = self.open(person, applicant_id, application_id, time_ms)
        journey.submitted, journey.mode, journey.memory = True, SILENT, b""
        journey.last_action = journey.p_dropoff = journey.fields = None
        journey.last_ms = max(journey.last_ms, time_ms)

    def watch(self, applicant_id: str, journey: Journey, mode: Mode) -> None:
        """Sets the journey's timer. Later actions do not move it: when it fires, it looks at the last one."""
        journey.mode = mode
        due_ms = min([journey.last_ms + JOURNEY_MEMORY_MS, *self._stalls(journey).values()])
        journey.wake_ms = self._timers.move(keys.journey(applicant_id, journey.application_id), journey.wake_ms, due_ms)

    def wake(self, person: Person, applicant_id: str, application_id: str, time_ms: int) -> list[Stall]:
        """Handles the journey's timer. Returns a stall for each rule whose silence has now passed."""
        journey = self.find(person, applicant_id, application_id)
        assert journey is not None, "a journey's timer is cancelled with it"
        journey.wake_ms = NO_TIMER
        mode, stalls = journey.mode, []
        for name, due_ms in self._stalls(journey).items():
            if due_ms > time_ms:
                continue
            if mode is REPLAYED and due_ms >= self._progress.last_mark_ms:
                mode = SILENT  # The history ended before this silence did.
                break
            journey.considered += (name,)
            silence_ms = self._stall_rules[name].silence_ms
            fired_ms = journey.last_ms + silence_ms
            judged_ms = due_ms if due_ms - fired_ms > _USUAL_DELAY_MS else fired_ms
            request = Request(judged_ms, fired_ms, application_id, name, "", mode is not LIVE)
            stalls.append(Stall(journey, request, _summary(journey, silence_ms), journey.fields))
        if journey.last_ms + JOURNEY_MEMORY_MS <= time_ms:
            self._forget(person, applicant_id, journey)
        else:
            self.watch(applicant_id, journey, mode)
        return stalls

    def erase(self, person: Person, applicant_id: str, until_ms: int) -> None:
        """Forgets the person's journeys that have had no action after that time."""
        others = self._others.under(keys.journey(applicant_id, "")).values() if person.other_journeys else ()
        for journey in filter(None, [person.journey, *others]):
            if journey.last_ms <= until_ms:
                self._forget(person, applicant_id, journey)

    def _stalls(self, journey: Journey) -> dict[str, int]:
        """When each rule that may still fire is due. Live, the silence must have passed by arrival time too."""
        if journey.mode is SILENT:
            return {}
        since_ms = max(journey.last_ms, journey.arrived_ms) if journey.mode is LIVE else journey.last_ms
        rules, done = self._stall_rules.items(), journey.fired + journey.considered
        return {name: since_ms + rule.silence_ms for name, rule in rules if name not in done}

    def _forget(self, person: Person, applicant_id: str, journey: Journey) -> None:
        key = keys.journey(applicant_id, journey.application_id)
        self._timers.move(key, journey.wake_ms, NO_TIMER)
        if journey is person.journey:
            person.journey = None
        else:
            self._others.delete(key)
            person.other_journeys -= 1


def _summary(journey: Journey, silence_ms: int) -> Silence:
    return Silence(
        silence_ms=silence_ms,
        last_action=journey.last_action or "",
        step=journey.step,
        pauses=journey.pauses,
        visit_steps=journey.step - journey.steps_before_visit,
        elapsed_ms=0 if journey.first_ms is None else journey.last_ms - journey.first_ms,
        p_dropoff=journey.p_dropoff,
    )
