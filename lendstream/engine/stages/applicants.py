"""The applicant stage: applies events and timers, in one order, to the people that this partition owns."""

from bisect import bisect_left

from msgspec.structs import replace

from lendstream.config.labels import JOURNEY_MEMORY_MS
from lendstream.engine.messages import EntityRow, Forget
from lendstream.engine.outputs import Emitter
from lendstream.engine.plan import Plan
from lendstream.engine.policy.contact import Consented, Contacted, Decided, Erased, Submitted
from lendstream.engine.shuffle import Shuffle
from lendstream.engine.stages.applicant_timers import ApplicantTimers
from lendstream.engine.stages.batches import Action, Applied
from lendstream.engine.stages.entities import entities_touched, entity_named, newer_than
from lendstream.engine.stages.features import view_of
from lendstream.engine.stages.journeys import Journeys
from lendstream.engine.stages.submissions import Submissions, first_to_name
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import Pending, Person, Submission
from lendstream.engine.time.merge import Arrival, by_time
from lendstream.engine.time.timers import NO_TIMER
from lendstream.engine.time.watermark import END_OF_TIME, START_OF_TIME
from lendstream.events.control import CONTACTED_BY, LIVE, REMEMBERS_FROM_HEADER, REPLAYED, SILENT
from lendstream.events.decoding import Event
from lendstream.events.erasure import erased_until
from lendstream.events.inputs import MOVED
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import ACTIVITY, APPLICANTS, APPLICATIONS, OUTCOMES
from lendstream.events.values import fingerprint
from lendstream.features.online.window_store import Appended, WindowState
from lendstream.models.dropoff.return_model import PAUSE_MS
from lendstream.times import MINUTE_MS, format_duration, format_time

# A live action that arrives later than this is scored, but leads to no contact. A clock that is an hour slow passes.
MAX_ACTION_DELAY_MS = 90 * MINUTE_MS
REUSED_ID = "this applicant has sent another event with this `event_id` on this topic. Give each event its own"


class ApplicantStage:
    def __init__(self, state: PartitionState, plan: Plan, shuffle: Shuffle, out: Emitter) -> None:
        self._state, self._plan, self._shuffle, self._out = state, plan, shuffle, out
        self._windows, self._clock = plan.recording.own, state.progress.clock
        # An application may be late, and its windows must still be whole.
        memory_ms = plan.recording.own_memory_ms + plan.settings.max_lateness_ms
        self._journeys = Journeys(state, plan)
        self._submissions = Submissions(state, memory_ms)
        self.timers = ApplicantTimers(state, self._windows, memory_ms, self._journeys, self._submissions)
        self._now_ms, self._keeps_fields = 0, bool(plan.triggers.journey_fields)

    def apply(self, arrivals: list[Arrival], watermark_ms: int, now_ms: int) -> Applied:
        """Takes events in order, whose people are open, and empties the list. No timer fires past `watermark_ms`."""
        applied, state, plan, self._now_ms = Applied(), self._state, self._plan, now_ms
        if not arrivals:
            return applied
        people, queue, store = state.people.open, state.timers, state.store
        write_activity, append, new = self._windows.writers[ACTIVITY], self._windows.append, Appended.NEW
        codes = plan.missing_codes.get(ACTIVITY)
        is_shared = ACTIVITY in plan.recording.shared_topics
        timely_from_ms = self._clock.time_ms - plan.settings.max_lateness_ms
        late = arrivals[: bisect_left(arrivals, self._clock.latest_ms, key=by_time)]
        self._out.count("late", sum([arrival.mode is not SILENT for arrival in late]))
        self.timers.allow_for(len(arrivals))
        activity_count = 0
        # Each event is freed while the processor's cache still holds it.
        arrivals.reverse()
        try:
            while arrivals:
                arrival = arrivals.pop()
                event, time_ms, key = arrival.event, arrival.time_ms, arrival.person
                if time_ms > queue.next_due_ms and arrival.mode is not SILENT:
                    # A live timer may fire a step late. A replay keeps the exact order, however many are due.
                    before_ms = min(time_ms, arrival.record.timestamp, watermark_ms)
                    self.timers.fire(applied, before_ms, all_due=arrival.mode is REPLAYED)
                if arrival.topic != ACTIVITY:
                    self._apply_other(applied, arrival)
                    continue
                # Nearly every event is activity, so its path is kept in this loop.
                person = people[key]
                if (
                    person is None
                    or person.wake_ms == NO_TIMER
                    or time_ms < timely_from_ms
                    or time_ms <= person.erased_until_ms
                ) and (person := self._admit(arrival)) is None:
                    continue
                if codes and event.attributes:
                    event.attributes = codes.drop(event.attributes)
                if (verdict := append(person.windows, key, store, event.event_id, write_activity(event))) is not new:
                    self._turn_away(arrival, verdict)
                    continue
                if time_ms > person.latest_ms:
                    person.latest_ms = time_ms
                activity_count += 1
                if is_shared and not event.event_id.startswith(MOVED):
                    self._share(ACTIVITY, event)
                if event.application_id is not None:
                    self._take_step(applied, arrival, person, event.application_id)
        except Exception as error:
            error.add_note(f"while processing {arrival.topic}:{arrival.partition}:{arrival.offset}")
            raise
        self._out.result.tally.events[ACTIVITY] += activity_count
        return applied

    def _take_step(self, applied: Applied, arrival: Arrival, person: Person, application_id: str) -> None:
        """Counts an action as the next step of its application's journey."""
        journey, event, time_ms, mode = person.journey, arrival.event, arrival.time_ms, arrival.mode
        if (
            journey is None
            or journey.application_id != application_id
            or (gap_ms := time_ms - journey.last_ms) > JOURNEY_MEMORY_MS
        ):
            journey = self._journeys.open(person, event.applicant_id, application_id, time_ms)
            gap_ms = time_ms - journey.last_ms
        if is_latest := gap_ms >= 0:
            journey.last_ms = time_ms
        if journey.submitted:
            return
        if mode is LIVE:
            journey.arrived_ms = self._arrived_ms(arrival)
            if journey.arrived_ms - time_ms > MAX_ACTION_DELAY_MS:
                mode = SILENT
        if is_latest:
            journey.last_action = event.action
            if gap_ms > PAUSE_MS:
                journey.pauses, journey.steps_before_visit = journey.pauses + 1, journey.step
            if journey.considered:
                # A silence has ended, so the rules that did not fire in it wait for the next.
                journey.considered, journey.mode = (), SILENT
        if self._keeps_fields and event.attributes:
            journey.fields = self._plan.triggers.with_latest(journey.fields, event.attributes)
        journey.step = step = journey.step + 1
        if journey.mode is not mode and (is_latest or mode is not SILENT):
            self._journeys.watch(event.applicant_id, journey, mode)
        if step <= MAX_JOURNEY_STEPS:
            is_timely = mode is not SILENT and not event.event_id.startswith(MOVED)
            applied.actions.append(Action(journey, journey.memory, step, arrival, is_timely, journey.fields))

    def _apply_other(self, applied: Applied, arrival: Arrival) -> None:
        if arrival.topic == APPLICANTS:
            self._apply_update(applied, arrival)
        elif person := self._admit(arrival):
            event = arrival.event
            if (codes := self._plan.missing_codes.get(arrival.topic)) and event.attributes:
                event = replace(event, attributes=codes.drop(event.attributes))
            apply = self._apply_application if arrival.topic == APPLICATIONS else self._apply_outcome
            apply(applied, arrival, event, person, event.application_id or "")

    def _apply_application(
        self, applied: Applied, arrival: Arrival, event: Event, person: Person, application_id: str
    ) -> None:
        """`event` is the arrival's, without missing codes."""
        applicant_id, mode, sent = event.applicant_id, arrival.mode, arrival.event.attributes or {}
        known = self._submission(person, event, application_id)
        submission = known or Submission(event.time)
        # Windows count an application once, however often it is sent.
        write = self._windows.revision_writer if submission.revision else self._windows.writers[APPLICATIONS]
        fields = fingerprint(sent)
        if submission.scored and fields == submission.fingerprint and _sender_has_forgotten(arrival, submission):
            standing = f"revision {submission.revision} is the same, and is dated {format_time(submission.time_ms)}"
            self._refuse(arrival, f"already scored: {standing}, which is before the gateway's --memory")
            return
        if not self._append(arrival, person, write(event)):
            return
        own_since_ms = submission.first_ms if known else None
        self._submissions.keep(applicant_id, application_id, submission, event.time)
        is_changed = fields != submission.fingerprint
        if is_changed and event.time < submission.time_ms:
            if mode is not SILENT:
                standing = f"revision {submission.revision} is dated {format_time(submission.time_ms)}"
                self._refuse(arrival, f"out of date: {standing}. To change the fields, send them with a later `time`")
            return
        if is_changed:
            submission.revision, submission.time_ms, submission.fingerprint = (
                submission.revision + 1,
                event.time,
                fields,
            )
            submission.scored = False
            self._share(APPLICATIONS, event, submission)
        elif submission.scored or mode is SILENT:
            self._out.count("repeated")
            return
        self._journeys.submit(person, applicant_id, application_id, event.time)
        applied.signal(applicant_id, Submitted(event.time, application_id, event.event_id, mode is not SILENT))
        if mode is not SILENT:
            submission.scored = True
            pending = Pending(
                applicant_id,
                application_id,
                event.event_id,
                event.time,
                sent,
                mode,
                self._arrived_ms(arrival) if mode is LIVE else min(arrival.record.timestamp, self._now_ms),
                revision=submission.revision,
                own_since_ms=own_since_ms,
                has_unknown_past=submission.has_unknown_past,
                decided=submission.decided,
                keyless=arrival.record.key is None,
            )
            applied.applications.append(view_of(pending, self._state, self._plan))

    def _apply_outcome(
        self, applied: Applied, arrival: Arrival, event: Event, person: Person, application_id: str
    ) -> None:
        applicant_id, outcome = event.applicant_id, event.outcome or ""
        if not self._append(arrival, person, self._windows.writers[OUTCOMES](event)):
            return
        self._share(OUTCOMES, event)
        submission = self._submission(person, event, application_id) or Submission(event.time)
        self._submissions.keep(applicant_id, application_id, submission, event.time)
        if outcome != "abandoned":
            # Any other outcome shows that it was submitted, even if that was before the state began.
            submission.decided = True
            self._journeys.submit(person, applicant_id, application_id, event.time)
        elif journey := self._journeys.find(person, applicant_id, application_id):
            journey.mode = SILENT
        arrived_ms = self._arrived_ms(arrival) if arrival.mode is LIVE else START_OF_TIME
        applied.signal(applicant_id, Decided(event.time, application_id, outcome, arrival.mode, arrived_ms))

    def _apply_update(self, applied: Applied, arrival: Arrival) -> None:
        """A live refusal or erasure takes effect whatever its time or id. No update is too old."""
        event, state, is_live = arrival.event, self._state, arrival.mode is LIVE
        person = self._person(arrival)
        heard_ms, consent = max(arrival.time_ms, self._clock.time_ms), event.consent or {}
        is_barred = event.time <= person.erased_until_ms
        if event.erase and (is_live or not is_barred):
            self._erase(arrival, person)
            applied.signal(event.applicant_id, Erased(heard_ms))
            return
        if arrival.mode is SILENT and not is_barred and (channel := (event.attributes or {}).get(CONTACTED_BY)):
            applied.signal(event.applicant_id, Contacted(heard_ms, event.time, str(channel)))
        if not is_barred and event.time < self._oldest_kept_ms(arrival):
            is_new = True  # Its id is not remembered, but hearing it twice does no harm.
        else:
            admitted = self._admit(arrival)
            is_new = admitted is not None and self._append(arrival, admitted, self._windows.writers[APPLICANTS](event))
        if is_new:
            applied.signal(event.applicant_id, Consented(heard_ms, event.time, consent, event.time_zone, is_live))
        elif is_live and (state.people.open[arrival.person] or state.contacts.get(keys.contact(event.applicant_id))):
            refusals = {channel: False for channel, allowed in consent.items() if not allowed}
            applied.signal(event.applicant_id, Consented(heard_ms, event.time, refusals, None, is_live))

    def _erase(self, arrival: Arrival, person: Person) -> None:
        event, key, state = arrival.event, arrival.person, self._state
        arrived_ms = min(arrival.record.timestamp, self._now_ms)
        until_ms = max(erased_until(event.time, arrived_ms, live=arrival.mode is LIVE), person.erased_until_ms)
        if arrival.mode is not SILENT:
            # Only a warm replay runs beside later events, which it must leave alone.
            until_ms = max(until_ms, person.latest_ms)
        is_whole = until_ms >= person.latest_ms
        rows = self._windows.export(person.windows, key, state.store)
        fresh_from_ms = newer_than(arrival.mode, arrived_ms, self._now_ms)
        for entity in entities_touched(rows, state.upkeep.entity_kinds):
            request = Forget(entity, until_ms, arrival.mode, fresh_from_ms, event.applicant_id, event.event_id)
            self._shuffle.send_to_owner(request)
        self._windows.erase(person.windows, key, state.store, until_ms=END_OF_TIME if is_whole else until_ms)
        self._journeys.erase(person, event.applicant_id, until_ms)
        self._submissions.erase(event.applicant_id, until_ms)
        state.bar_until(event.applicant_id, until_ms)
        person.erased_until_ms = until_ms
        if is_whole:
            state.timers.move(key, person.wake_ms, NO_TIMER)
            state.people.delete(key)
        self._out.result.tally.events[APPLICANTS] += 1

    def _person(self, arrival: Arrival) -> Person:
        known = self._state.people.open[arrival.person]
        return known or Person(WindowState(), self._state.erased_until(arrival.event.applicant_id))

    def _submission(self, person: Person, event: Event, application_id: str) -> Submission | None:
        journey = self._journeys.find(person, event.applicant_id, application_id)
        return self._submissions.find(event.applicant_id, application_id, journey, event.time)

    def _admit(self, arrival: Arrival) -> Person | None:
        """The event's person, stored and with a timer for their windows, unless the event is erased or too old."""
        event = arrival.event
        person = self._person(arrival)
        if event.time <= person.erased_until_ms:
            self._out.count("erased")
            return None
        if event.time < (oldest_ms := self._oldest_kept_ms(arrival)):
            if arrival.mode is not SILENT and not event.event_id.startswith(MOVED):
                limit = "max_lateness" if arrival.topic == APPLICATIONS else "the longest window and max_lateness"
                allowed, clock = format_duration(self._clock.time_ms - oldest_ms), format_time(self._clock.time_ms)
                self._refuse(arrival, f"too old: over {allowed} ({limit}) behind the clock, {clock}")
            return None
        if person.wake_ms == NO_TIMER:
            self.timers.watch_windows(arrival.person, person, event.time)
        self._state.people.put(arrival.person, person)
        return person

    def _oldest_kept_ms(self, arrival: Arrival) -> int:
        """An application that is to be scored needs whole windows before it. Other events need only be in one."""
        is_scored = arrival.topic == APPLICATIONS and arrival.mode is not SILENT
        window_ms = 0 if is_scored else self._plan.recording.window_ms
        return self._clock.time_ms - self._plan.settings.max_lateness_ms - window_ms

    def _arrived_ms(self, arrival: Arrival) -> int:
        """When a live event came. A slow producer's stamp is no earlier than the clock, which a backlog holds back."""
        stamp_ms, clock_ms = arrival.record.timestamp, self._clock.time_ms
        return clock_ms if stamp_ms < clock_ms else stamp_ms if stamp_ms < self._now_ms else self._now_ms

    def _append(self, arrival: Arrival, person: Person, entry: bytes) -> bool:
        """Adds the event to the person's windows. Returns False if its id is known."""
        event = arrival.event
        verdict = self._windows.append(person.windows, arrival.person, self._state.store, event.event_id, entry)
        if verdict is not Appended.NEW:
            self._turn_away(arrival, verdict)
            return False
        person.latest_ms = max(person.latest_ms, event.time)
        self._out.result.tally.events[arrival.topic] += 1
        return True

    def _turn_away(self, arrival: Arrival, verdict: Appended) -> None:
        # A warm replay overlaps live traffic, and an export may give an event less precisely than it was sent.
        is_repeat = verdict is Appended.REPEAT or arrival.mode is SILENT
        # A refusal with an unusable time is dated at its arrival, so each retry has another time.
        is_refusal = arrival.topic == APPLICANTS and set((arrival.event.consent or {}).values()) == {False}
        if is_repeat or (is_refusal and arrival.event.time == self._arrived_ms(arrival)):
            self._out.count("repeated")
        else:
            self._refuse(arrival, REUSED_ID)

    def _refuse(self, arrival: Arrival, cause: str) -> None:
        self._out.dead_letter(arrival.topic, arrival.partition, arrival.record, cause, arrival.event.time)

    def _share(self, topic: str, event: Event, submission: Submission | None = None) -> None:
        """Sends the event to the windows of the other entities that it names."""
        for by, windows in self._plan.recording.others.items():
            entity = entity_named(event.attributes or {}, by) if windows.wants(topic) else None
            if entity and (submission is None or first_to_name(submission, entity)):
                row = EntityRow(entity, event.time, event.event_id, windows.writers[topic](event))
                self._shuffle.send_to_owner(row)


def _sender_has_forgotten(arrival: Arrival, submission: Submission) -> bool:
    """Whether a gateway sent it that no longer knows its score, and would wait for a new one for ever."""
    from_ms = dict(arrival.record.headers).get(REMEMBERS_FROM_HEADER) or b""
    return from_ms.isdigit() and len(from_ms) < 20 and submission.time_ms < int(from_ms)
