"""The HTTP server of the workers and all services: where it listens, who may call it, and its probes."""

import asyncio
import base64
import hmac
import ipaddress
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import uvicorn
from anyio.from_thread import start_blocking_portal
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from lendstream.errors import UserError

TOKEN_VARIABLE = "LENDSTREAM_TOKEN"
_SHORTEST_TOKEN = 16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class Listener:
    """Where a service listens. Any address but loopback needs a token; with a token, every caller must show it."""

    port: int
    host: str = "127.0.0.1"
    token: str = field(default_factory=lambda: os.environ.get(TOKEN_VARIABLE, "").strip(), repr=False)
    # Anyone may call, with no token. Only for probes and metrics.
    public: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UserError(f"--port is {self.port}; expected a number from 0 to 65535.")
        if self.public:
            return
        remedy = f"Set {TOKEN_VARIABLE} to the output of `openssl rand -hex 24`."
        if not self.token and not is_loopback(self.host):
            raise UserError(f"--host {self.host} can be reached from other machines, so it needs a token. {remedy}")
        if 0 < len(self.token) < _SHORTEST_TOKEN:
            raise UserError(f"the token has {len(self.token)} characters; expected {_SHORTEST_TOKEN} or more. {remedy}")

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def bind(self) -> socket.socket:
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            return socket.create_server((self.host, self.port), family=family, backlog=2048)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            raise UserError(f"cannot listen on {self.host}:{self.port}: {reason}. Change --host or --port.") from None


def probes(registry: CollectorRegistry, healthy: Callable[[], bool], ready: Callable[[], bool] | None = None) -> Router:
    """An app with `/metrics`, `/healthz` and, if `ready` is given, `/readyz`."""

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def probe(passes: Callable[[], bool], failure: str, _: Request) -> Response:
        return PlainTextResponse("ok\n") if passes() else PlainTextResponse(f"{failure}\n", 503)

    routes = [Route("/metrics", metrics), Route("/healthz", partial(probe, healthy, "not making progress"))]
    return Router([*routes, Route("/readyz", partial(probe, ready, "not recovered"))] if ready else routes)


@asynccontextmanager
async def serving(app: ASGIApp, listener: Listener, max_body_bytes: int = 2**16) -> AsyncIterator[str]:
    """Serves the app during the block, and yields its URL. Port 0 takes any free port."""
    limited = RequestBodyLimitMiddleware(app, max_body_size=max_body_bytes)
    config = uvicorn.Config(
        limited if listener.public else _Guard(limited, listener.token),
        log_config=None,
        log_level="error",
        # Paths and queries hold people's ids.
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    # Signals are for the command that runs the service.
    server.capture_signals = nullcontext  # type: ignore[method-assign, assignment]
    with listener.bind() as bound:
        url = replace(listener, port=bound.getsockname()[1]).url
        running = asyncio.create_task(server.serve([bound]))
        try:
            yield url
        finally:
            server.should_exit = True
            await running


@contextmanager
def serving_in_thread(app: ASGIApp, listener: Listener) -> Iterator[str]:
    """As `serving`, but from a thread of its own, which answers while the caller's is busy."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(serving(app, listener)) as url:
        yield url


class _Guard:
    """Refuses callers without the token or, if there is none, anything but a local program or page."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/healthz" else self._refusal(Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        # Any web page can make its visitor's browser call loopback, directly or through a rebound DNS name.
        if (origin := headers.get("origin")) is not None and origin.partition("://")[2] != host:
            return JSONResponse({"detail": "requests from pages of other sites are refused"}, 403)
        if not self._token:
            if is_loopback(host if host.endswith("]") else host.rsplit(":", 1)[0]):
                return None
            detail = f"expected a Host header of localhost or 127.0.0.1; set {TOKEN_VARIABLE} to serve other names"
            return JSONResponse({"detail": detail}, 403)
        if hmac.compare_digest(_shown_token(headers.get("authorization", "")), self._token):
            return None
        challenge = {"WWW-Authenticate": 'Basic realm="Lendstream: any user name, and the token as password"'}
        return JSONResponse({"detail": "expected the header Authorization: Bearer TOKEN"}, 401, challenge)


def _shown_token(authorization: str) -> bytes:
    """A bearer token, or the password that a browser asked its user for."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(credentials).partition(b":")
            # Segment's libraries send their write key as the user.
            return password or user
    return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""
