"""What the async services share: a web app with probes, and running until stopped."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import uvloop
from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from lendstream.http_server import probes


def new_app(title: str, registry: CollectorRegistry, healthy: Callable[[], bool] = lambda: True) -> FastAPI:
    """An app with `/metrics` and `/healthz`, for the service to add its routes to."""
    # FastAPI's documentation pages load scripts from a CDN.
    app = FastAPI(title=title, version=version("lendstream"), docs_url=None, redoc_url=None)
    app.router.routes += probes(registry, healthy).routes
    return app


def run_until_stopped(service: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C and SIGTERM cancel the service, which lets it finish the work in hand and end without an error."""

    async def supervise() -> None:
        task = asyncio.create_task(service)
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    try:
        uvloop.run(supervise())
    except ExceptionGroup as error:
        cause: Exception = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause from None
