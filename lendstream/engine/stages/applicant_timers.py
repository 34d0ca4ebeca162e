"""Part of the applicant stage: fires a partition's timers in time order, no more of them than one step should carry."""

from itertools import islice

from lendstream.engine.stages.batches import Applied
from lendstream.engine.stages.journeys import Journeys
from lendstream.engine.stages.submissions import Submissions
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import Person
from lendstream.engine.time.timers import MOST_PER_STEP, NO_TIMER, Timer
from lendstream.engine.time.watermark import START_OF_TIME
from lendstream.features.online.window_store import WindowStore
from lendstream.times import DAY_MS

# More than an event can start, so that timers keep up with any backlog.
_TIMERS_PER_EVENT = 8


class ApplicantTimers:
    def __init__(
        self, state: PartitionState, windows: WindowStore, memory_ms: int, journeys: Journeys, submissions: Submissions
    ) -> None:
        self._state, self._queue, self._windows, self._memory_ms = state, state.timers, windows, memory_ms
        self._journeys, self._submissions = journeys, submissions
        self._budget = MOST_PER_STEP
        self._overdue_before_ms = START_OF_TIME

    def allow_for(self, event_count: int) -> None:
        self._budget += _TIMERS_PER_EVENT * event_count

    def watch_windows(self, key: bytes, person: Person, first_ms: int) -> None:
        person.wake_ms = self._queue.move(key, NO_TIMER, first_ms + self._memory_ms + 1)

    def fire(self, applied: Applied, before_ms: int, *, all_due: bool = False) -> None:
        """Fires the timers that are due before that time: within the step's budget, or else all of them."""
        if self._queue.next_due_ms < before_ms:
            for timer in islice(self._queue.take_before(before_ms), None if all_due else max(self._budget, 0)):
                self._budget -= 1
                self._wake(applied, timer)
        applied.fired_before_ms = max(applied.fired_before_ms, min(before_ms, self._queue.next_due_ms))

    def end_step(self, applied: Applied, before_ms: int) -> bool:
        """Fires what is due after the step's last event. Returns whether the budget left any for the next step."""
        before_ms = max(before_ms, self._overdue_before_ms)
        self.fire(applied, before_ms)
        # A score can come in after its replay has ended, and the contacts that waited for it are then overdue.
        replayed_ms = min(self._state.progress.clock.replayed_ms, self._queue.next_due_ms)
        applied.fired_before_ms = max(applied.fired_before_ms, replayed_ms)
        has_more = self._queue.next_due_ms < before_ms
        self._budget, self._overdue_before_ms = MOST_PER_STEP, before_ms if has_more else START_OF_TIME
        return has_more

    def _wake(self, applied: Applied, timer: Timer) -> None:
        applicant_id = (parts := keys.split(timer.name)).first
        if timer.name.startswith(keys.CONTACT):
            applied.woken.append(applicant_id)
            return
        if timer.name.startswith(keys.SUBMISSION):
            self._submissions.wake(timer.name, timer.due_ms)
            return
        key = keys.person(applicant_id)
        person = self._state.people.get(key)
        assert person is not None, "a person's timers are cancelled with them"
        if timer.name.startswith(keys.JOURNEY):
            for stall in self._journeys.wake(person, applicant_id, parts.rest.decode(), timer.due_ms):
                applied.stalls.append(stall)
                applied.signal(applicant_id, stall.request)
        else:
            self._expire(key, person, timer.due_ms)
        if person.is_empty:
            self._state.people.delete(key)

    def _expire(self, key: bytes, person: Person, due_ms: int) -> None:
        """The windows go as soon as their latest event has expired. Trimming rewrites them, so that is done seldom."""
        memory_ms, store = self._memory_ms, self._state.store
        ends_ms, next_trim_ms = person.latest_ms + memory_ms + 1, due_ms + max(memory_ms // 2, DAY_MS)
        if ends_ms <= due_ms:
            self._windows.erase(person.windows, key, store)
            person.wake_ms = NO_TIMER
            return
        if next_trim_ms < ends_ms:
            self._windows.expire(person.windows, key, store, due_ms - memory_ms)
        person.wake_ms = self._queue.move(key, NO_TIMER, min(ends_ms, next_trim_ms))
