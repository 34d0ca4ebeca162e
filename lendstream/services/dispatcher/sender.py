"""Takes one intervention to its end: delivered, skipped or failed, with a receipt."""

import asyncio
import base64
import hashlib
import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass

import httpx
import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram

from lendstream.events import DeadLetter, Intervention
from lendstream.events.deliveries import Receipt
from lendstream.events.outputs import MAX_DEAD_LETTER_BYTES
from lendstream.events.topics import DEAD_LETTERS, INTERVENTIONS
from lendstream.services.dispatcher.suppression import SuppressionCheck
from lendstream.services.dispatcher.webhook import FailedCall, Webhook
from lendstream.services.views import ViewUpdater
from lendstream.streams.connecting import KafkaUnavailableError
from lendstream.streams.follower import Message, arrived_ms
from lendstream.streams.publishing import Outgoing, Producer
from lendstream.streams.topics import DELIVERIES
from lendstream.times import SECOND_MS, now_ms, to_ms

_FRESH_FOR_S = 0.5
# Bounded, since a producer that always has a transaction open makes every refresh slow.
_MOST_REFRESHES = 4

log = logging.getLogger(__name__)


class DeliveryMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.deliveries = Counter(
            "lendstream_deliveries", "Interventions to send, by their end.", ["status", "reason"], registry=registry
        )
        self.calls = Histogram("lendstream_webhook_call_duration_seconds", "Calls to the webhook.", registry=registry)
        self.failed_calls = Counter("lendstream_webhook_failed_calls", "Calls with no 2xx answer.", registry=registry)
        for status in ("delivered", "failed"):
            self.deliveries.labels(status, "")


@dataclass
class WebhookSender:
    webhook: Webhook
    client: httpx.AsyncClient
    producer: Producer
    check: SuppressionCheck
    check_updater: ViewUpdater
    metrics: DeliveryMetrics

    def __post_init__(self) -> None:
        self._calls = asyncio.Semaphore(self.webhook.concurrency)

    async def deliver(self, record: Message, intervention: Intervention, stopping: asyncio.Event) -> bool:
        """Returns whether the intervention has its receipt. Once `stopping` is set, no new call is made."""
        failure, attempts = None, 0
        while True:
            async with self._calls:
                await self._refresh_check()
                if (has_ended := self.check.has_ended(intervention)) or stopping.is_set():
                    return has_ended
                if not re.fullmatch(r"[!-~]{1,512}", intervention.id):
                    return await self._fail(record, intervention, "its id cannot go in an HTTP header", attempts)
                if objection := self.check.objection(intervention, arrived_ms(record), now_ms()):
                    break
                attempts += 1
                with self.metrics.calls.time():
                    failure = await self.webhook.post(self.client, intervention.id, record.value or b"")
            if failure is None:
                return await self._end(Receipt(intervention.id, "delivered", None, attempts))
            self.metrics.failed_calls.inc()
            log.warning("A call to the webhook failed: %s.", failure.text)
            if reason := await self._back_off(intervention, failure, attempts, stopping):
                return await self._fail(record, intervention, reason, attempts)
        if failure and objection == "expired":
            return await self._fail(record, intervention, f"{failure.text}, and then it expired", attempts)
        return await self._end(Receipt(intervention.id, "skipped", objection, attempts))

    async def dead_letter(self, record: Message, error: str, intervention: Intervention | None = None) -> bool:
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
        await self._write(Outgoing(DEAD_LETTERS, letter.model_dump_json().encode(), record.key))
        # The error may quote the record.
        log.warning("An intervention was not delivered. Dead letter %s says why.", letter.id)
        return True

    async def _refresh_check(self) -> None:
        """Reads to the logs' ends. If that took long, an opt-out may have come meanwhile, so it reads on."""
        for _ in range(_MOST_REFRESHES):
            began = time.monotonic()
            await self.check_updater.catch_up(to_log_end=True)
            if time.monotonic() - began < _FRESH_FOR_S:
                return

    async def _back_off(
        self, intervention: Intervention, failure: FailedCall, attempts: int, stopping: asyncio.Event
    ) -> str | None:
        """Waits for the next attempt, or says why there will be none."""
        if self.webhook.attempts and attempts >= self.webhook.attempts:
            return failure.text
        left_s = (to_ms(intervention.expires) - now_ms()) / SECOND_MS
        if (pause_s := self.webhook.pause_s(attempts, failure, left_s)) >= left_s:
            return f"{failure.text}, and it expires before the next attempt"
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), pause_s)
        return None

    async def _fail(self, record: Message, intervention: Intervention, reason: str, attempts: int) -> bool:
        await self.dead_letter(record, f"not delivered (attempts: {attempts}): {reason}", intervention)
        return await self._end(Receipt(intervention.id, "failed", reason, attempts))

    async def _end(self, receipt: Receipt) -> bool:
        await self._write(Outgoing(DELIVERIES, msgspec.json.encode(receipt), receipt.id.encode()))
        self.metrics.deliveries.labels(receipt.status, receipt.reason if receipt.status == "skipped" else "").inc()
        return True

    async def _write(self, record: Outgoing) -> None:
        """Waits out an outage."""
        while True:
            try:
                await self.producer.send([record])
                return
            except KafkaUnavailableError as error:
                log.warning("Waiting for Kafka: %s", error)
                await asyncio.sleep(1)
