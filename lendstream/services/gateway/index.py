"""The recent applications. Every gateway builds the same index from Kafka, so any of them can answer."""

import asyncio
from collections import OrderedDict
from contextlib import suppress

import msgspec

from lendstream.events import CreditScore, DeadLetter
from lendstream.events.control import WARM_HEADER
from lendstream.events.decoding import Event
from lendstream.events.encoding import output_decoder, output_id
from lendstream.events.final_decision import FINAL_OUTCOMES
from lendstream.events.topics import APPLICANTS, APPLICATIONS, CREDIT_SCORES, DEAD_LETTERS, OUTCOMES
from lendstream.events.values import fingerprint
from lendstream.services.gateway.revisions import Patch, Position, Revisions, Score, Submission, Verdict
from lendstream.services.views import Erasures, Recent, valid_event
from lendstream.streams.follower import Message, arrived_ms
from lendstream.streams.publishing import Headers
from lendstream.times import to_ms

# Besides the scores, which callers wait for.
WATCHED_TOPICS = (APPLICATIONS, APPLICANTS, DEAD_LETTERS, OUTCOMES)
PATCH_HEADER = "lendstream-patch"
# Older messages are read back from Kafka when they are needed.
CACHE_BYTES = 16 * 2**20


class ApplicationIndex:
    """Holds ids, times and positions for each application, and whole messages only for the latest."""

    def __init__(self) -> None:
        self.erasures = Erasures()
        self._applications = Recent[str, Revisions]()
        self._messages: OrderedDict[tuple[str, Position], bytes] = OrderedDict()
        self._cached_bytes = 0
        self._last_offsets: dict[int, int] = {}
        self._waiting: dict[str, set[asyncio.Event]] = {}

    def revisions(self, application_id: str) -> Revisions:
        return self._applications.get(application_id) or Revisions()

    def has_read(self, position: Position) -> bool:
        """Whether the applications topic has been read as far as that record."""
        return position.offset <= self._last_offsets.get(position.partition, -1)

    def cached_message(self, topic: str, position: Position) -> bytes | None:
        return self._messages.get((topic, position))

    async def wait_for_change(self, application_id: str) -> None:
        changed, waiting = asyncio.Event(), self._waiting.setdefault(application_id, set())
        waiting.add(changed)
        try:
            await changed.wait()
        finally:
            waiting.remove(changed)
            if not waiting:
                del self._waiting[application_id]

    def add_submission(
        self, event: Event, message: bytes, headers: Headers, position: Position, stamp_ms: int
    ) -> Submission:
        submission = Submission(
            applicant_id=event.applicant_id,
            time_ms=event.time,
            fingerprint=fingerprint(event.attributes),
            position=position,
            score_id=output_id(CREDIT_SCORES, event.applicant_id, event.event_id),
            patch=_read_patch(headers),
        )
        self._change(event.application_id or "", stamp_ms).add(submission)
        self._cache(APPLICATIONS, position, message)
        return submission

    def note(self, topic: str, record: Message) -> None:
        position = Position(record.partition, record.offset)
        if topic == APPLICATIONS and self.cached_message(topic, position):
            # This gateway published it, and added it then.
            self._last_offsets[record.partition] = record.offset
        elif topic in (CREDIT_SCORES, DEAD_LETTERS):
            with suppress(ValueError):
                (self._note_score if topic == CREDIT_SCORES else self._note_letter)(record)
        elif event := valid_event(topic, record):
            self.erasures.note(event, record)
            # Warming up emits no scores.
            if topic == APPLICATIONS and WARM_HEADER not in record.headers:
                self._last_offsets[record.partition] = record.offset
                self.add_submission(event, record.value or b"", record.headers, position, arrived_ms(record))
            elif event.outcome in FINAL_OUTCOMES and WARM_HEADER not in record.headers:
                verdicts = self._change(event.application_id or "", arrived_ms(record)).verdicts
                verdict = Verdict(event.time, position)
                verdicts[event.applicant_id] = max(verdict, verdicts.get(event.applicant_id, verdict))
                self._cache(OUTCOMES, position, record.value or b"")

    def forget(self, before_ms: int) -> None:
        self._applications.forget(before_ms)
        self.erasures.forget(before_ms)

    def _note_score(self, record: Message) -> None:
        read, position = output_decoder(CreditScore)(record.value), Position(record.partition, record.offset)
        score = Score(read.applicant_id, to_ms(read.time), read.revision, position)
        self._change(read.application_id, arrived_ms(record)).scores.setdefault(read.id, score)
        self._cache(CREDIT_SCORES, position, record.value or b"")

    def _note_letter(self, record: Message) -> None:
        letter = output_decoder(DeadLetter)(record.value)
        if letter.topic == APPLICATIONS and letter.application_id:
            refusals = self._change(letter.application_id, arrived_ms(record)).refusals
            refusals[Position(letter.partition, letter.offset)] = letter.error

    def _change(self, application_id: str, stamp_ms: int) -> Revisions:
        """The entry for the caller to change at once. Those who wait for it are woken."""
        revisions = self.revisions(application_id)
        self._applications.put(application_id, revisions, stamp_ms)
        for changed in self._waiting.get(application_id, ()):
            changed.set()
        return revisions

    def _cache(self, topic: str, position: Position, message: bytes) -> None:
        if (topic, position) not in self._messages:
            self._messages[topic, position] = message
            self._cached_bytes += len(message)
        while self._cached_bytes > CACHE_BYTES:
            _, oldest = self._messages.popitem(last=False)
            self._cached_bytes -= len(oldest)


def _read_patch(headers: Headers) -> Patch | None:
    for name, value in headers:
        if name == PATCH_HEADER:
            with suppress(ValueError, RecursionError):
                return msgspec.json.decode(value or b"", type=Patch)
    return None
