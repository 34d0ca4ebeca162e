"""What Kafka says of each recent application. Every gateway builds the same register, so any of them can answer."""

import asyncio
import hashlib
from collections import OrderedDict
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import msgspec

from lendstream.events.control import WARM_HEADER
from lendstream.events.decoding import Event
from lendstream.events.topics import APPLICANTS, APPLICATIONS, CREDIT_SCORES, DEAD_LETTERS
from lendstream.services.recent import Erasures, Recent, valid_event
from lendstream.streams.reading import Message
from lendstream.times import to_ms

# Besides the scores, which callers wait for.
WATCHED_TOPICS = (APPLICATIONS, APPLICANTS, DEAD_LETTERS)
# Older scores are read back from Kafka when asked for.
_SCORES_AT_HAND = 2000

# A partition and an offset.
Place = tuple[int, int]


class Submission(NamedTuple):
    applicant_id: str
    time_ms: int
    content: bytes
    place: Place


class Score(NamedTuple):
    applicant_id: str
    time_ms: int
    place: Place


class _ScoreHead(msgspec.Struct):
    applicant_id: str
    application_id: str
    time: datetime


class _LetterHead(msgspec.Struct):
    topic: str
    partition: int
    offset: int
    error: str
    application_id: str | None = None


def content_of(application: Event) -> bytes:
    """What makes two submissions the same application. A retry may well carry a new event id or time."""
    attributes = {name: value for name, value in (application.attributes or {}).items() if value is not None}
    spelling = msgspec.json.encode([application.applicant_id, attributes], order="sorted")
    return hashlib.blake2b(spelling, digest_size=12).digest()


class Register:
    def __init__(self) -> None:
        self.scores = Recent[str, Score]()
        self.scores_at_hand: OrderedDict[Place, bytes] = OrderedDict()
        self.erasures = Erasures()
        self._submissions = Recent[str, tuple[Submission, ...]]()
        self._errors = Recent[Place, str]()
        self._waiting: dict[str, set[asyncio.Event]] = {}

    def standing(self, application_id: str) -> Submission | None:
        """The first submission that the workers have not refused."""
        submissions = self._submissions.get(application_id) or ()
        return next((each for each in submissions if self._errors.get(each.place) is None), None)

    def refusal(self, application_id: str) -> str | None:
        """Why the workers refused it, if they refused every submission."""
        submissions = self._submissions.get(application_id)
        return self._errors.get(submissions[-1].place) if submissions and not self.standing(application_id) else None

    async def wait_for_news(self, application_id: str) -> None:
        news, waiting = asyncio.Event(), self._waiting.setdefault(application_id, set())
        waiting.add(news)
        try:
            await news.wait()
        finally:
            waiting.remove(news)
            if not waiting:
                del self._waiting[application_id]

    def submit(self, application: Event, place: Place, stamp_ms: int) -> None:
        application_id = application.application_id or ""
        earlier = self._submissions.get(application_id) or ()
        submission = Submission(application.applicant_id, application.time, content_of(application), place)
        if submission not in earlier:
            # Bounded, for a producer that sends one application again and again.
            self._submissions.put(application_id, (*earlier[:7], submission), stamp_ms)

    def note(self, topic: str, record: Message) -> None:
        if topic in (CREDIT_SCORES, DEAD_LETTERS):
            with suppress(ValueError, TypeError, RecursionError):
                (self._note_score if topic == CREDIT_SCORES else self._note_letter)(record, record.value or b"")
        elif event := valid_event(topic, record):
            self.erasures.note(event, record.timestamp)
            # Warming up emits no scores.
            if topic == APPLICATIONS and WARM_HEADER not in record.headers:
                self.submit(event, (record.partition, record.offset), record.timestamp)

    def forget(self, before_ms: int) -> None:
        for facts in (self.scores, self.erasures, self._submissions, self._errors):
            facts.forget(before_ms)

    def _note_score(self, record: Message, body: bytes) -> None:
        head = msgspec.json.decode(body, type=_ScoreHead)
        # A published score is never revised.
        if self.scores.get(head.application_id) is None:
            score = Score(head.applicant_id, to_ms(head.time), (record.partition, record.offset))
            self.scores.put(head.application_id, score, record.timestamp)
            self.scores_at_hand[score.place] = body
            if len(self.scores_at_hand) > _SCORES_AT_HAND:
                self.scores_at_hand.popitem(last=False)
            self._wake(head.application_id)

    def _note_letter(self, record: Message, body: bytes) -> None:
        head = msgspec.json.decode(body, type=_LetterHead)
        if head.topic == APPLICATIONS:
            self._errors.put((head.partition, head.offset), head.error, record.timestamp)
            self._wake(head.application_id)

    def _wake(self, application_id: str | None) -> None:
        for news in self._waiting.get(application_id or "", ()):
            news.set()
