"""Publishes what callers send, and finds their applications' scores."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError
from aiokafka.structs import RecordMetadata
from fastapi import HTTPException

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.decoding import Event
from lendstream.events.topics import CREDIT_SCORES
from lendstream.services.feed import Feed
from lendstream.services.gateway.register import Place, Register, content_of
from lendstream.streams.publishing import route
from lendstream.streams.reading import Reader
from lendstream.times import now_ms

KAFKA_TIMEOUT_S = 5


@dataclass(frozen=True)
class Checked:
    """A valid message, and the event that it holds."""

    topic: str
    message: bytes
    event: Event


@dataclass
class Desk:
    settings: KafkaSettings
    partition_count: int
    producer: AIOKafkaProducer
    feed: Feed
    register: Register
    old_scores: Reader
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    _turns: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def publish(self, batch: Iterable[Checked]) -> list[RecordMetadata]:
        """Returns once Kafka has acknowledged every message."""
        async with _kafka_deadline():
            sent = []
            for each in batch:
                key, partition = route(each.event.applicant_id, self.partition_count)
                sent.append(await self.producer.send(self.settings.topic(each.topic), each.message, key, partition))
            return [await acknowledgement for acknowledgement in sent]

    async def apply(self, application: Checked, wait_s: float) -> bytes | None:
        """The committed score, or None while it is pending. An application that is known is not published again."""
        event, application_id = application.event, application.event.application_id or ""
        self._refuse_erased(event.applicant_id, event.time)
        # An overlapping retry waits here until the first attempt is in the register.
        async with _kafka_deadline(), self._turns.setdefault(application_id, asyncio.Lock()):
            self._refuse_conflict(event, application_id)
            if not self.register.standing(application_id) and not self.register.scores.get(application_id):
                [written] = await self.publish([application])
                self.register.submit(event, (written.partition, written.offset), now_ms())
        score = await self._outcome(application_id, wait_s)
        # A caller of another gateway may have used the same id meanwhile.
        self._refuse_conflict(event, application_id)
        return score

    async def look_up(self, application_id: str, wait_s: float) -> bytes | None:
        async with _kafka_deadline():
            await self.feed.catch_up()
        return await self._outcome(application_id, wait_s)

    async def _outcome(self, application_id: str, wait_s: float) -> bytes | None:
        register = self.register
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not register.scores.get(application_id) and register.standing(application_id):
                    await register.wait_for_news(application_id)
        if score := register.scores.get(application_id):
            self._refuse_erased(score.applicant_id, score.time_ms)
            return register.scores_at_hand.get(score.place) or await self._read_back(score.place)
        if submission := register.standing(application_id):
            self._refuse_erased(submission.applicant_id, submission.time_ms)
            return None
        if error := register.refusal(application_id):
            raise HTTPException(422, f"the workers refused the application: {error}")
        raise HTTPException(404, "no application with that id is within the gateway's --memory")

    async def _read_back(self, place: Place) -> bytes:
        async def read() -> bytes | None:
            async with self._reading:
                record = await asyncio.to_thread(self.old_scores.record_at, CREDIT_SCORES, *place)
                return record.value if record else None

        # Shielded, so that the lock is held for as long as the thread uses the reader.
        async with _kafka_deadline():
            score = await asyncio.shield(read())
        if score is None:
            raise HTTPException(410, "Kafka's retention has deleted that score")
        return score

    def _refuse_conflict(self, event: Event, application_id: str) -> None:
        submission, score = self.register.standing(application_id), self.register.scores.get(application_id)
        if (submission and submission.content != content_of(event)) or (
            score and score.applicant_id != event.applicant_id
        ):
            raise HTTPException(
                409, "that application_id was submitted with another applicant or other attributes; use a new one"
            )

    def _refuse_erased(self, applicant_id: str, time_ms: int) -> None:
        if self.register.erasures.cover(applicant_id, time_ms):
            raise HTTPException(410, "the applicant has been erased")


@asynccontextmanager
async def _kafka_deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(KAFKA_TIMEOUT_S):
            yield
    except (TimeoutError, KafkaError, UserError) as error:
        detail = f"Kafka did not confirm ({type(error).__name__}). Send the same request again: repeats are ignored."
        raise HTTPException(503, detail, {"Retry-After": "1"}) from None
