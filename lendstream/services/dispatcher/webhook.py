"""One signed call to the lender's webhook, and what its answer means."""

import asyncio
import base64
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx
from standardwebhooks import Webhook as Signer

from lendstream.errors import UserError
from lendstream.services.http import is_loopback

SECRET_VARIABLE = "LENDSTREAM_WEBHOOK_SECRET"
_SHORTEST_SECRET_BYTES = 16
_LONGEST_BACKOFF_S = 300
_WORTH_RETRYING = {408, 425, 429, *range(500, 600)}


@dataclass(frozen=True)
class Refusal:
    """Why a call did not deliver. It never quotes the URL, which may hold a secret."""

    text: str
    final: bool = False
    retry_after_s: float = 0


@dataclass(frozen=True, kw_only=True)
class Webhook:
    url: str = field(repr=False)
    secret: str = field(repr=False)
    allow_http: bool = False
    timeout_s: float = 10
    attempts: int = 10
    backoff_s: float = 1
    concurrency: int = 64

    def __post_init__(self) -> None:
        self._check_url()
        self._key()

    def new_client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=self.concurrency)
        return httpx.AsyncClient(follow_redirects=False, timeout=None, limits=limits)

    async def post(self, client: httpx.AsyncClient, message_id: str, body: bytes) -> Refusal | None:
        sent = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "idempotency-key": message_id,
            "webhook-id": message_id,
            "webhook-timestamp": str(int(sent.timestamp())),
            "webhook-signature": Signer(self._key()).sign(message_id, sent, body.decode()),
        }
        try:
            # One deadline for the whole call, and the answer's body is not read: a trickle cannot hold it open.
            async with (
                asyncio.timeout(self.timeout_s),
                client.stream("POST", self.url, content=body, headers=headers) as answer,
            ):
                return _judge(answer)
        except TimeoutError:
            return Refusal(f"no answer in {self.timeout_s:g} s")
        except httpx.HTTPError as error:
            return Refusal(f"{type(error).__name__}: {error}")

    def pause_s(self, attempt: int, refusal: Refusal) -> float:
        """Doubles with each attempt, with jitter so that retries after an outage do not come at once."""
        backoff_s = min(self.backoff_s * 2.0 ** min(attempt - 1, 30), _LONGEST_BACKOFF_S)
        return max(refusal.retry_after_s, backoff_s * random.uniform(0.75, 1.25))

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

    def _key(self) -> bytes:
        try:
            key = base64.b64decode(self.secret.strip().removeprefix("whsec_"), validate=True)
        except ValueError:
            key = b""
        if len(key) < _SHORTEST_SECRET_BYTES:
            raise UserError(
                f"{SECRET_VARIABLE} is {'not usable' if self.secret else 'not set'}; expected whsec_ and at least "
                f"{_SHORTEST_SECRET_BYTES} bytes in Base64. Make one with `echo whsec_$(openssl rand -base64 32)`, and "
                "give the same to the webhook."
            )
        return key


def _judge(answer: httpx.Response) -> Refusal | None:
    if answer.is_success:
        return None
    text = f"HTTP {answer.status_code}{', and redirects are not followed' if answer.is_redirect else ''}"
    return Refusal(
        text, answer.status_code not in _WORTH_RETRYING, retry_after_s(answer.headers.get("retry-after", ""))
    )


def retry_after_s(header: str) -> float:
    """The header is a number of seconds or a date. Anything else asks for no wait."""
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        moment = parsedate_to_datetime(header)
        return max(0, (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
    except (ValueError, OverflowError):
        return 0
