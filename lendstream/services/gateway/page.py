"""Serves the monitor's page on the gateway's port, by passing on the requests that the gateway has no route for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from lendstream.errors import UserError

_TIMEOUT_S = 30


@asynccontextmanager
async def passing_on_to_page(app: FastAPI, url: str) -> AsyncIterator[None]:
    """The monitor stays a process of its own, so that computing its figures never holds up a score."""
    if not url.startswith(("http://", "https://")):
        raise UserError(f"--page is {url!r}; expected the monitor's URL, such as http://127.0.0.1:8700.")
    async with httpx.AsyncClient(trust_env=False, timeout=_TIMEOUT_S) as client:

        async def answer(request: Request) -> Response:
            if request.method != "GET":
                return JSONResponse({"detail": "Not Found"}, 404)
            # Only the path comes from the caller, so no request can go to another host.
            path = request.scope["raw_path"] + b"?" + request.scope["query_string"]
            token = [(name, value) for name, value in request.headers.raw if name == b"authorization"]
            try:
                found = await client.get(httpx.URL(url).copy_with(raw_path=path), headers=token)
            except (httpx.TransportError, httpx.InvalidURL):
                return JSONResponse({"detail": "the monitor is not answering"}, 502)
            headers = {name: value for name, value in found.headers.items() if name != "date"}
            return Response(found.content, found.status_code, headers)

        async def pass_on(scope: Scope, receive: Receive, send: Send) -> None:
            await (await answer(Request(scope)))(scope, receive, send)

        app.router.default = pass_on
        yield
