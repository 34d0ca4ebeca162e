"""One signed call to the lender's webhook, and what its answer means."""

import asyncio
import base64
import random
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx
from standardwebhooks import Webhook as Signer

from lendstream.errors import UserError
from lendstream.http_server import is_loopback

SECRET_VARIABLE = "LENDSTREAM_WEBHOOK_SECRET"
_SHORTEST_SECRET_BYTES = 16
_LONGEST_BACKOFF_S = 300
_LONGEST_ANSWER_BYTES = 2**16


class WebhookGoneError(Exception):
    """The webhook answered 410, by which it asks for no more calls."""


@dataclass(frozen=True)
class FailedCall:
    """Why a call did not deliver. It never quotes the URL, which may hold a secret."""

    text: str
    retry_after_s: float = 0


@dataclass(frozen=True, kw_only=True)
class Webhook:
    url: str = field(repr=False)
    # Several, with spaces between, while one replaces another. Each call is signed with them all.
    secret: str = field(repr=False)
    allow_http: bool = False
    timeout_s: float = 10
    # None goes on until the intervention expires.
    attempts: int | None = None
    backoff_s: float = 1
    concurrency: int = 64

    def __post_init__(self) -> None:
        self._check_url()
        self._keys()

    def new_client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=self.concurrency, keepalive_expiry=30)
        return httpx.AsyncClient(follow_redirects=False, timeout=None, limits=limits)

    async def post(self, client: httpx.AsyncClient, message_id: str, body: bytes) -> FailedCall | None:
        """Returns None for a 2xx answer. Raises `WebhookGoneError` for 410."""
        sent = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "idempotency-key": message_id,
            "webhook-id": message_id,
            "webhook-timestamp": str(int(sent.timestamp())),
            "webhook-signature": " ".join(Signer(key).sign(message_id, sent, body.decode()) for key in self._keys()),
        }
        request = client.build_request("POST", self.url, content=body, headers=headers)
        try:
            async with asyncio.timeout(self.timeout_s):
                answer = await client.send(request, stream=True)
        except TimeoutError:
            return FailedCall(f"no answer in {self.timeout_s:g} s")
        except httpx.HTTPError as error:
            return FailedCall(f"{type(error).__name__}: {error}")
        await _discard_body(answer)
        return _judge(answer)

    def pause_s(self, attempt: int, failure: FailedCall, left_s: float) -> float:
        """Doubles with each attempt, with jitter so that retries after an outage do not come at once.

        It shrinks again as the time left runs out, unless the webhook asked for a wait.
        """
        backoff_s = min(self.backoff_s * 2.0 ** min(attempt - 1, 30), _LONGEST_BACKOFF_S, max(left_s / 2, 1))
        return max(failure.retry_after_s, backoff_s * random.uniform(0.75, 1.25))

    def _check_url(self) -> None:
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
            raise UserError("--url is not a web address; expected one such as https://crm.example.com/lendstream.")
        if url.scheme == "http" and not is_loopback(url.host) and not self.allow_http:
            raise UserError(
                f"--url would send personal data to {url.host} unencrypted. Use https, or pass --allow-http on a "
                "network that you trust."
            )

    def _keys(self) -> list[bytes]:
        try:
            keys = [base64.b64decode(each.removeprefix("whsec_"), validate=True) for each in self.secret.split()]
        except ValueError:
            keys = []
        if min(map(len, keys), default=0) < _SHORTEST_SECRET_BYTES:
            raise UserError(
                f"{SECRET_VARIABLE} is {'not usable' if self.secret else 'not set'}; expected whsec_ and at least "
                f"{_SHORTEST_SECRET_BYTES} bytes in Base64. Make one with `echo whsec_$(openssl rand -base64 32)`, and "
                "give the same to the webhook."
            )
        return keys


async def _discard_body(answer: httpx.Response) -> None:
    """A connection is used again only if its answer was read. A long or slow answer costs the connection instead."""
    try:
        with suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(1):
                async for _ in answer.aiter_raw():
                    if answer.num_bytes_downloaded > _LONGEST_ANSWER_BYTES:
                        break
    finally:
        await answer.aclose()


def _judge(answer: httpx.Response) -> FailedCall | None:
    if answer.is_success:
        return None
    if answer.status_code == httpx.codes.GONE:
        raise WebhookGoneError
    text = f"HTTP {answer.status_code}{', and redirects are not followed' if answer.is_redirect else ''}"
    return FailedCall(text, retry_after_s(answer.headers.get("retry-after", "")))


def retry_after_s(header: str) -> float:
    """The header is a number of seconds or a date. Anything else asks for no wait."""
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        moment = parsedate_to_datetime(header)
        return max(0, (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
    except (ValueError, OverflowError):
        return 0
