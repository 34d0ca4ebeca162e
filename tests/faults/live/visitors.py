"""The live traffic: people who apply, fall silent or opt out, each through the gateway, and some with a wrong clock.

Within a topic, each event of a device has its own power of two as `bit`. A sum of them names the very events it holds.
"""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import httpx

from lendstream.events.topics import ACTIVITY, APPLICANTS, APPLICATIONS
from lendstream.times import HOUR_MS, MINUTE_MS, SECOND_MS, now_ms

SILENCE_S = 3
HOUSEHOLD_EVERY_S = 2.5
CLOCK_ERRORS_MS = (0, 0, 0, 0, -HOUR_MS, -20 * SECOND_MS, 2 * MINUTE_MS)


@dataclass
class Sent:
    """An event, with the wall times of its first attempt and of the gateway's acknowledgement."""

    topic: str
    body: dict
    sent_at: float
    acknowledged_at: float = math.inf
    # The score, if the gateway answered with one.
    answer: dict | None = None


class Visitors:
    def __init__(self, gateway_url, random):
        self.sent = []
        # By applicant, the refusal or erasure that they sent.
        self.opt_outs = {}
        # Those who consented, fell silent, and never opted out.
        self.silent = set()
        self.counts = Counter()
        self._client = httpx.AsyncClient(base_url=gateway_url, timeout=10, trust_env=False)
        self._random = random

    async def visit(self, closing):
        """Returns once `closing` is set and every event has been acknowledged."""
        async with self._client, asyncio.TaskGroup() as people:
            for number in count():
                if closing.is_set():
                    return
                device, bits = f"device-{number}", {topic: count() for topic in (ACTIVITY, APPLICATIONS)}
                for member in range(3):
                    people.create_task(self._apply(f"applicant-{number}-{member}", device, bits))
                people.create_task(self._fall_silent(f"silent-{number}"))
                for member in range(2):
                    people.create_task(self._opt_out(f"leaver-{number}-{member}"))
                await asyncio.sleep(HOUSEHOLD_EVERY_S)

    def oldest_unacknowledged(self):
        return min((each.sent_at for each in self.sent if each.acknowledged_at == math.inf), default=math.inf)

    async def _apply(self, applicant, device, bits):
        error_ms = self._clock_error_ms()
        for application in range(self._random.randint(1, 2)):
            for topic in (*[ACTIVITY] * self._random.randint(1, 2), APPLICATIONS):
                await asyncio.sleep(self._random.choice([0.002, 0.002, self._random.uniform(0, 3)]))
                own = {"action": "login"} if topic == ACTIVITY else {"application_id": f"{applicant}-{application}"}
                attributes = {"device_id": device, "bit": 2 ** next(bits[topic])}
                await self._send(topic, applicant, now_ms() + error_ms, attributes=attributes, **own)

    async def _fall_silent(self, applicant):
        self.silent.add(applicant)
        await self._begin_journey(applicant, 0, 0)

    async def _opt_out(self, applicant):
        """About when the nudge is due."""
        await self._begin_journey(applicant, self._clock_error_ms(), self._clock_error_ms())
        await asyncio.sleep(self._random.uniform(0, SILENCE_S + 2))
        time_ms = self._random.choice([now_ms() + self._clock_error_ms()] * 4 + [now_ms() // SECOND_MS])
        request = self._random.choice([{"consent": {"email": False}}] * 3 + [{"erase": True}])
        self.opt_outs[applicant] = await self._send(APPLICANTS, applicant, time_ms, **request)

    async def _begin_journey(self, applicant, consent_error_ms, action_error_ms):
        await self._send(APPLICANTS, applicant, now_ms() + consent_error_ms, consent={"email": True})
        await self._send(ACTIVITY, applicant, now_ms() + action_error_ms, action="login", application_id=applicant)

    def _clock_error_ms(self):
        return self._random.choice(CLOCK_ERRORS_MS)

    async def _send(self, topic, applicant, time_ms, **fields):
        """Sends the same request until it is acknowledged, as the gateway's documentation asks."""
        body = {"event_id": f"event-{len(self.sent)}", "applicant_id": applicant, "time": time_ms, **fields}
        self.sent.append(sent := Sent(topic, body, time.time()))
        self.counts.update({"events": 1, "events with a wrong time": abs(time_ms - now_ms()) > 10 * SECOND_MS})
        path, request = ("/applications", body) if topic == APPLICATIONS else ("/events", {topic: [body]})
        # A caller that waits for the score learns late that Kafka has the application, which weakens the checks.
        options = self._random.choice([{}, {"wait": 0}])
        while True:
            with suppress(httpx.TransportError):
                response = await self._client.post(path, json=request, params=options)
                if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    assert response.is_success, f"{response.text} for {body}"
                    sent.acknowledged_at = time.time()
                    sent.answer = response.json() if response.status_code == httpx.codes.OK else None
                    return sent
            self.counts["requests sent again"] += 1
            await asyncio.sleep(self._random.uniform(1, 3))
