"""Times the gateway's requests, by route and status."""

import time

from prometheus_client import CollectorRegistry, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RequestMetrics:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._durations = Histogram(
            "lendstream_gateway_request_duration_seconds",
            "From a request to its answer.",
            ["operation", "code"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def observe(message: Message) -> None:
            # The route's name, never its path, which holds an application's id.
            if "status" in message and (operation := getattr(scope.get("route"), "operation_id", None)):
                self._durations.labels(operation, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, observe)
