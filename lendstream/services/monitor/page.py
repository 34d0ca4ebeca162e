"""The live page's web app: static files, and the two JSON routes that they read."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import FastAPI, Query, Request, Response
from fastapi.staticfiles import StaticFiles

from lendstream.events.inputs import MAX_ID_LENGTH
from lendstream.services.monitor.core import Monitor
from lendstream.services.monitor.following import Follower
from lendstream.services.monitor.metrics import new_registry
from lendstream.services.monitor.store import export_person
from lendstream.services.runtime import new_app

_HEADERS = {
    # The browser itself then refuses other hosts, inline scripts, and any text turned into markup.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def page_app(monitor: Monitor, follower: Follower | None) -> FastAPI:
    """With no follower, the page shows a finished replay."""
    app = new_app("Lendstream monitor", new_registry(monitor, follower), lambda: not follower or follower.is_healthy())

    @app.middleware("http")
    async def add_headers(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await respond(request)
        response.headers.update(_HEADERS)
        return response

    @app.get("/api/overview")
    async def overview() -> Response:
        stream = follower and {
            "trouble": follower.trouble,
            "lags": follower.lags,
            "lag_points": list(follower.lag_points),
            "unread": follower.unread,
        }
        return _json({"assessment": monitor.latest, "stream": stream})

    @app.get("/api/applicant")
    def applicant(id: Annotated[str, Query(min_length=1, max_length=MAX_ID_LENGTH)]) -> Response:
        return _json(export_person(monitor.store.folder, id))

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _json(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
