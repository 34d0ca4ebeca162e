"""Part of the applicant stage: keeps track of each application's versions, so that it has one standing decision."""

from zlib import crc32

from lendstream.config.labels import JOURNEY_MEMORY_MS
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import Journey, Submission
from lendstream.engine.time.timers import NO_TIMER


class Submissions:
    """A submission is remembered for as long as the applicant's windows hold it, and at least as long as a journey."""

    def __init__(self, state: PartitionState, window_memory_ms: int) -> None:
        self._table, self._timers = state.submissions, state.timers
        self._memory_ms = max(window_memory_ms, JOURNEY_MEMORY_MS)

    def find(self, applicant_id: str, application_id: str, journey: Journey | None, time_ms: int) -> Submission | None:
        """The application's record as of that time, if any of its versions or outcomes is remembered."""
        submission = self._table.get(key := keys.submission(applicant_id, application_id))
        if submission is not None and submission.last_ms + self._memory_ms < time_ms:
            # Its timer is late, which must not change the result.
            self._forget(key, submission)
            submission = None
        if submission is None and journey and journey.submitted and time_ms - journey.last_ms <= JOURNEY_MEMORY_MS:
            return Submission(journey.last_ms, revision=1, scored=True, has_unknown_past=True)
        return submission

    def keep(self, applicant_id: str, application_id: str, submission: Submission, time_ms: int) -> None:
        """Stores the record, after a version or an outcome of that time."""
        key = keys.submission(applicant_id, application_id)
        submission.first_ms, submission.last_ms = min(submission.first_ms, time_ms), max(submission.last_ms, time_ms)
        if submission.wake_ms == NO_TIMER:
            submission.wake_ms = self._timers.move(key, NO_TIMER, submission.last_ms + self._memory_ms + 1)
        self._table.put(key, submission)

    def wake(self, key: bytes, time_ms: int) -> None:
        """Handles the record's timer, which later versions and outcomes have not moved."""
        submission = self._table.get(key)
        assert submission is not None, "a submission's timer is cancelled with it"
        if (due_ms := submission.last_ms + self._memory_ms + 1) > time_ms:
            submission.wake_ms = self._timers.move(key, NO_TIMER, due_ms)
        else:
            self._table.delete(key)

    def erase(self, applicant_id: str, until_ms: int) -> None:
        """Forgets the person's applications that began at or before that time."""
        for key, submission in self._table.under(keys.submission(applicant_id, "")).items():
            if submission.first_ms <= until_ms:
                self._forget(key, submission)

    def _forget(self, key: bytes, submission: Submission) -> None:
        self._timers.move(key, submission.wake_ms, NO_TIMER)
        self._table.delete(key)


def first_to_name(submission: Submission, entity: bytes) -> bool:
    """Whether no earlier version has named this entity. An entity counts an application only once."""
    if submission.has_unknown_past or (entity_hash := crc32(entity)) in submission.counted_by:
        return False
    submission.counted_by.append(entity_hash)
    return True
