"""Runs a service's coroutines until it is stopped."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop


def run_until_stopped(service: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C and SIGTERM cancel the service, which lets it finish the work in hand and end without an error."""

    async def supervise() -> None:
        task = asyncio.create_task(service)
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervise())
