"""Tokens for SASL/OAUTHBEARER: from an OIDC provider by the client credentials grant, or from MSK's IAM signer."""

import asyncio
import base64
import http.client
import logging
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote_plus, urlencode

import aiokafka.abc
import aiokafka.errors
import kafka.errors
import msgspec
from kafka.net.sasl.oauth import AbstractTokenProvider

from lendstream.errors import UserError

if TYPE_CHECKING:
    from lendstream.config.kafka import KafkaSettings

_TIMEOUT_S = 10
_LONGEST_ANSWER_BYTES = 2**20

log = logging.getLogger(__name__)


class Token(NamedTuple):
    value: str
    lifetime_s: float


class TokenCache:
    """Fetches a new token once half of the old one's life is over. While that fails, the old one serves to its end."""

    def __init__(self, fetch: Callable[[], Token]) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._token, self._fetched_at = Token("", 0), 0.0

    def get(self) -> str:
        with self._lock:
            now = time.monotonic()
            if (age_s := now - self._fetched_at) >= self._token.lifetime_s / 2:
                try:
                    self._token, self._fetched_at = self._fetch(), now
                except UserError as error:
                    if age_s >= self._token.lifetime_s:
                        raise
                    log.warning("Could not renew the token, so the old one goes on: %s", error)
            return self._token.value


@cache
def tokens_for(settings: "KafkaSettings") -> TokenCache:
    """All clients of a process share their tokens."""
    return TokenCache(
        partial(_msk_token, settings.msk_region) if settings.msk_region else partial(_oidc_token, settings)
    )


@dataclass
class KafkaPythonProvider(AbstractTokenProvider):  # type: ignore[misc]
    settings: "KafkaSettings"

    def token(self) -> str:
        try:
            return tokens_for(self.settings).get()
        except UserError as error:
            # The client then connects again later. Any other error would end it.
            raise kafka.errors.KafkaConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return self.settings.sasl_extensions()


@dataclass
class AiokafkaProvider(aiokafka.abc.AbstractTokenProvider):  # type: ignore[misc]
    settings: "KafkaSettings"

    async def token(self) -> str:
        try:
            return await asyncio.to_thread(tokens_for(self.settings).get)
        except UserError as error:
            raise aiokafka.errors.KafkaConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return self.settings.sasl_extensions()


class _Answer(msgspec.Struct):
    access_token: str
    expires_in: float = 60


def _oidc_token(settings: "KafkaSettings") -> Token:
    assert settings.oauth_token_url and settings.sasl_username and settings.sasl_password
    # RFC 6749, section 2.3.1.
    client = f"{quote_plus(settings.sasl_username)}:{quote_plus(settings.sasl_password.get_secret_value())}"
    form = {"grant_type": "client_credentials"} | ({"scope": settings.oauth_scope} if settings.oauth_scope else {})
    headers = {"Authorization": f"Basic {base64.b64encode(client.encode()).decode()}", "Accept": "application/json"}
    request = urllib.request.Request(settings.oauth_token_url, urlencode(form).encode(), headers)
    try:
        with _opener(settings, request).open(request, timeout=_TIMEOUT_S) as response:
            if response.status != http.HTTPStatus.OK:
                raise ValueError(f"HTTP {response.status}")
            answer = msgspec.json.decode(response.read(_LONGEST_ANSWER_BYTES), type=_Answer, strict=False)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"cannot get a token from {request.host} ({error}). Check LENDSTREAM_OAUTH_TOKEN_URL, and the client's id "
            "and secret in LENDSTREAM_SASL_USERNAME and LENDSTREAM_SASL_PASSWORD."
        ) from None
    return Token(answer.access_token, answer.expires_in)


def _opener(settings: "KafkaSettings", request: urllib.request.Request) -> urllib.request.OpenerDirector:
    """It follows no redirect, and sends nothing unencrypted through a proxy, as either would pass the secret on."""
    context, opener = ssl.create_default_context(), urllib.request.OpenerDirector()
    if settings.tls_ca_file:
        context.load_verify_locations(settings.tls_ca_file)
    opener.add_handler(urllib.request.HTTPSHandler(context=context))
    opener.add_handler(urllib.request.ProxyHandler() if request.type == "https" else urllib.request.HTTPHandler())
    return opener


def _msk_token(region: str) -> Token:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ModuleNotFoundError:
        raise UserError(
            'LENDSTREAM_MSK_REGION needs AWS\'s signer. In the checkout, run: pip install ".[msk]"'
        ) from None
    try:
        value, expires_ms = MSKAuthTokenProvider.generate_auth_token(region)
    except Exception as error:
        # It raises anything from botocore's errors to an AttributeError when there are no credentials.
        raise UserError(f"cannot sign a token for MSK ({error}). Check this process's AWS credentials.") from None
    return Token(value, expires_ms / 1000 - time.time())
