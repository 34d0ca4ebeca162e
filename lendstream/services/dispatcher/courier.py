"""Takes one intervention to its end: delivered, skipped or failed, with a receipt."""

import asyncio
import base64
import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import httpx
import msgspec
from aiokafka import AIOKafkaProducer
from prometheus_client import CollectorRegistry, Counter, Histogram

from lendstream._util.progress import notice
from lendstream.config.kafka import KafkaSettings
from lendstream.events import DeadLetter, Intervention
from lendstream.events.outputs import MAX_DEAD_LETTER_BYTES
from lendstream.events.topics import DEAD_LETTERS, INTERVENTIONS
from lendstream.services.dispatcher.second_look import SecondLook
from lendstream.services.dispatcher.webhook import Refusal, Webhook
from lendstream.services.feed import Feed
from lendstream.streams.reading import Message
from lendstream.streams.topics import DELIVERIES
from lendstream.times import SECOND_MS, format_time, now_ms, to_ms


class Receipt(msgspec.Struct, frozen=True):
    """A record of the `deliveries` topic, keyed by the intervention's id. It holds no personal data."""

    id: str
    status: Literal["delivered", "skipped", "failed"]
    reason: str | None
    attempts: int
    time: str = msgspec.field(default_factory=lambda: format_time(now_ms()))


class DeliveryMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.deliveries = Counter(
            "lendstream_deliveries", "Interventions to send, by their end.", ["status", "reason"], registry=registry
        )
        self.calls = Histogram("lendstream_webhook_call_duration_seconds", "Calls to the webhook.", registry=registry)
        for status in ("delivered", "failed"):
            self.deliveries.labels(status, "")


@dataclass
class Courier:
    settings: KafkaSettings
    webhook: Webhook
    client: httpx.AsyncClient
    producer: AIOKafkaProducer
    feed: Feed
    second_look: SecondLook
    metrics: DeliveryMetrics

    def __post_init__(self) -> None:
        self._calls = asyncio.Semaphore(self.webhook.concurrency)

    async def deliver(self, record: Message, intervention: Intervention, stopping: asyncio.Event) -> bool:
        """Whether the intervention has its receipt. Once `stopping` is set, no new call is made."""
        refusal, attempts = None, 0
        if not re.fullmatch(r"[!-~]{1,512}", intervention.id):
            return await self._fail(record, intervention, "its id cannot go in an HTTP header", attempts)
        while True:
            async with self._calls:
                await self.feed.catch_up()
                if (settled := self.second_look.has_receipt(intervention)) or stopping.is_set():
                    return settled
                if objection := self.second_look.objection(intervention, record.timestamp, now_ms()):
                    break
                attempts += 1
                with self.metrics.calls.time():
                    refusal = await self.webhook.post(self.client, intervention.id, record.value or b"")
            if refusal is None:
                return await self._settle(Receipt(intervention.id, "delivered", None, attempts))
            if reason := await self._back_off(intervention, refusal, attempts, stopping):
                return await self._fail(record, intervention, reason, attempts)
        if refusal and objection == "expired":
            return await self._fail(record, intervention, f"{refusal.text}, and then it expired", attempts)
        return await self._settle(Receipt(intervention.id, "skipped", objection, attempts))

    async def bury(self, record: Message, error: str, intervention: Intervention | None = None) -> bool:
        original = record.value or b""
        digest = hashlib.sha256(original).hexdigest()
        known = {"applicant_id", "application_id", "time", "bundle", "policy"}
        letter = DeadLetter(
            id=hashlib.sha256(f"{record.partition} {record.offset} {digest}".encode()).hexdigest()[:32],
            **intervention.model_dump(include=known) if intervention else {},
            topic=INTERVENTIONS,
            partition=record.partition,
            offset=record.offset,
            error=error,
            original=base64.b64encode(original[:MAX_DEAD_LETTER_BYTES]),
            length=len(original),
            sha256=digest,
        )
        topic = self.settings.topic(DEAD_LETTERS)
        await self.producer.send_and_wait(topic, letter.model_dump_json().encode(), record.key)
        notice(f"Dead letter {letter.id}: {error}")
        return True

    async def _back_off(
        self, intervention: Intervention, refusal: Refusal, attempts: int, stopping: asyncio.Event
    ) -> str | None:
        """Waits for the next attempt, or says why there will be none."""
        if refusal.final or attempts >= self.webhook.attempts:
            return refusal.text
        pause_s = self.webhook.pause_s(attempts, refusal)
        if now_ms() + pause_s * SECOND_MS >= to_ms(intervention.expires):
            return f"{refusal.text}, and it expires before the next attempt"
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), pause_s)
        return None

    async def _fail(self, record: Message, intervention: Intervention, reason: str, attempts: int) -> bool:
        await self.bury(record, f"not delivered (attempts: {attempts}): {reason}", intervention)
        return await self._settle(Receipt(intervention.id, "failed", reason, attempts))

    async def _settle(self, receipt: Receipt) -> bool:
        topic = self.settings.topic(DELIVERIES)
        await self.producer.send_and_wait(topic, msgspec.json.encode(receipt), receipt.id.encode())
        self.metrics.deliveries.labels(receipt.status, receipt.reason if receipt.status == "skipped" else "").inc()
        return True
