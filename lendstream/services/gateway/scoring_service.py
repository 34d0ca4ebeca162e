"""Publishes what callers send, and finds their applications' scores."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import msgspec
from fastapi import HTTPException

from lendstream.errors import UserError
from lendstream.events import Attributes
from lendstream.events.control import REMEMBERS_FROM_HEADER
from lendstream.events.decoding import Event, event_decoder
from lendstream.events.final_decision import FinalDecision
from lendstream.events.topics import APPLICATIONS, CREDIT_SCORES, OUTCOMES
from lendstream.events.values import fingerprint, lookup
from lendstream.services.gateway.bodies import ValidMessage, check_event
from lendstream.services.gateway.index import PATCH_HEADER, ApplicationIndex
from lendstream.services.gateway.revisions import Patch, Position, Revisions, Score, Submission, with_fields
from lendstream.services.views import ViewUpdater
from lendstream.streams.follower import Follower
from lendstream.streams.publishing import Headers, Outgoing, Producer, route
from lendstream.times import now_ms

KAFKA_TIMEOUT_S = 5
_RECHECK_AFTER_S = 0.05
_UNKNOWN = "no application with that id is within the gateway's --memory"


@dataclass
class ScoringService:
    """Each method that gives a score returns its committed message, or None while it is pending."""

    partition_count: int
    producer: Producer
    updater: ViewUpdater
    index: ApplicationIndex
    # For the scores and applications that have left the index's cache.
    older_records: Follower
    memory_ms: int
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    _locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def publish(self, batch: Iterable[ValidMessage], headers: Headers = ()) -> list[Position]:
        """Returns once Kafka has acknowledged every message."""
        async with _kafka_deadline():
            sent = []
            for each in batch:
                key, partition = route(each.event.applicant_id, self.partition_count)
                sent.append(Outgoing(each.topic, each.message, key, partition, headers))
            written = await self.producer.send(sent)
        return [Position(record.partition, record.offset) for record in written]

    async def submit(self, application: ValidMessage, wait_s: float) -> bytes | None:
        """Publishes a new application. A retry is not published again, and gets the standing score."""
        event, application_id = application.event, application.event.application_id or ""
        self._refuse_erased(event.applicant_id, event.time)
        # An overlapping retry waits here until the first attempt is in the index.
        async with _kafka_deadline(), self._locks.setdefault(application_id, asyncio.Lock()):
            revisions = self.index.revisions(application_id)
            _refuse_conflict(revisions, event)
            header = REMEMBERS_FROM_HEADER, b"%d" % (now_ms() - self.memory_ms)
            submission = None if revisions.first else await self._publish_application(application, [header])
        score = await self._wait_for_score(application_id, wait_s, submission)
        # A caller of another gateway may have used the same id meanwhile.
        if (revisions := self.index.revisions(application_id)).submissions != [submission]:
            _refuse_conflict(revisions, event)
        return score

    async def patch(self, application_id: str, added: Attributes, wait_s: float) -> bytes | None:
        """Publishes the application again with these fields, unless it has them.

        Kafka cannot refuse a write that another writer got ahead of. So after each write this reads the log again,
        works out what every patch so far adds up to, and publishes that if the standing version differs from it.
        """
        async with _kafka_deadline(), self._locks.setdefault(application_id, asyncio.Lock()):
            published = None
            while True:
                # Taken first, so that an erasure which the index has not yet read covers the new version too.
                time_ms = now_ms()
                await self.updater.catch_up()
                revisions = self._known(application_id)
                if not (versions := revisions.versions()):
                    raise HTTPException(404, _UNKNOWN)
                standing, last = versions[-1], revisions.own_submissions()[-1]
                if not self.index.has_read(last.position):
                    # An open transaction holds back what precedes it in the log.
                    await asyncio.sleep(_RECHECK_AFTER_S)
                    continue
                parts = revisions.to_merge()
                if published and published not in parts and (error := revisions.refusals.get(published.position)):
                    raise _refused(error)
                attributes = with_fields(await self._merged(parts), added)
                if fingerprint(attributes) == standing.fingerprint:
                    break
                event = Event(
                    time=max(time_ms, standing.time_ms + 1),
                    event_id=f"patch-{uuid.uuid4().hex}",
                    applicant_id=standing.applicant_id,
                    attributes=attributes,
                    application_id=application_id,
                )
                header = PATCH_HEADER, msgspec.json.encode(Patch(tuple(added), last.position))
                version = check_event(APPLICATIONS, msgspec.json.encode(event))
                published = await self._publish_application(version, [header])
                # They are in the log now. Adding them again would undo a later patch of the same fields.
                added = {}
        return await self._wait_for_score(application_id, wait_s, standing)

    async def look_up(self, application_id: str, wait_s: float) -> bytes | None:
        async with _kafka_deadline():
            await self.updater.catch_up()
        score = await self._wait_for_score(application_id, wait_s)
        return score and await self._with_final_decision(application_id, score)

    async def _with_final_decision(self, application_id: str, score: bytes) -> bytes:
        if not (verdicts := self.index.revisions(application_id).verdicts):
            return score
        fields = msgspec.json.decode(score)
        if (verdict := verdicts.get(fields["applicant_id"])) is None:
            return score
        event = event_decoder(OUTCOMES)(await self._message(OUTCOMES, verdict.position))
        final = FinalDecision.of(event.outcome or "", event.time, event.attributes, fields.get("decision"))
        return msgspec.json.encode(fields | {"final_decision": final.model_dump(mode="json")})

    async def _publish_application(self, application: ValidMessage, headers: Headers = ()) -> Submission:
        [position] = await self.publish([application], headers)
        return self.index.add_submission(application.event, application.message, headers, position, now_ms())

    async def _merged(self, submissions: list[Submission]) -> Attributes:
        merged: Attributes = {}
        for at, each in enumerate(submissions):
            sent = event_decoder(APPLICATIONS)(await self._message(APPLICATIONS, each.position)).attributes or {}
            if at and each.patch:
                merged = with_fields(merged, {name: lookup(sent, name) for name in each.patch.names})
            else:
                merged = sent
        return merged

    async def _wait_for_score(
        self, application_id: str, wait_s: float, submission: Submission | None = None
    ) -> bytes | None:
        """The score of that submission if it gets its own, and otherwise the standing one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not self._score(application_id, submission):
                    await self.index.wait_for_change(application_id)
        score = self._score(application_id, submission)
        return await self._message(CREDIT_SCORES, score.position) if score else None

    def _score(self, application_id: str, submission: Submission | None) -> Score | None:
        revisions = self._known(application_id)
        if submission and submission.position in revisions.refusals:
            raise _refused(revisions.refusals[submission.position])
        return (revisions.scores.get(submission.score_id) if submission else None) or revisions.standing_score()

    def _known(self, application_id: str) -> Revisions:
        """Raises the answer for an application that is unknown, refused or erased."""
        revisions = self.index.revisions(application_id)
        if first := revisions.first:
            self._refuse_erased(first.applicant_id, first.time_ms)
            return revisions
        if revisions.refusals:
            raise _refused(next(reversed(revisions.refusals.values())))
        raise HTTPException(404, _UNKNOWN)

    async def _message(self, topic: str, position: Position) -> bytes:
        if message := self.index.cached_message(topic, position):
            return message
        async with _kafka_deadline(), self._reading:
            record = await self.older_records.record_at(topic, *position)
        if record is None or record.value is None:
            what = {CREDIT_SCORES: "score", APPLICATIONS: "application", OUTCOMES: "outcome"}[topic]
            raise HTTPException(410, f"Kafka's retention has deleted that {what}")
        return record.value

    def _refuse_erased(self, applicant_id: str, time_ms: int) -> None:
        if self.index.erasures.cover(applicant_id, time_ms):
            raise HTTPException(410, "the applicant has been erased")


def _refuse_conflict(revisions: Revisions, event: Event) -> None:
    if (first := revisions.first) and first.applicant_id != event.applicant_id:
        raise HTTPException(409, "that application_id was submitted with another applicant; use a new one")
    if (versions := revisions.versions()) and fingerprint(event.attributes) not in {v.fingerprint for v in versions}:
        raise HTTPException(
            409,
            "that application_id was submitted with other attributes; "
            "change them with PATCH /applications/{application_id}, or use a new id",
        )


def _refused(error: str) -> HTTPException:
    return HTTPException(422, f"the workers refused the application: {error}")


@asynccontextmanager
async def _kafka_deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(KAFKA_TIMEOUT_S):
            yield
    except (TimeoutError, UserError) as error:
        detail = f"Kafka did not confirm ({type(error).__name__}). Send the same request again: repeats are ignored."
        raise HTTPException(503, detail, {"Retry-After": "1"}) from None
