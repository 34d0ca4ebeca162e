"""The gateway's HTTP interface and its OpenAPI description, and the function that runs it."""

import asyncio
import gc
import logging
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import FastAPI, Query, Request, Response
from prometheus_client import CollectorRegistry, Counter, Histogram
from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lendstream.config.kafka import KafkaSettings
from lendstream.events import Activity, ApplicantUpdate, Application, Attributes, CreditScore, Outcome
from lendstream.events.final_decision import FinalDecision
from lendstream.events.topics import APPLICATIONS, CREDIT_SCORES, OUTCOMES
from lendstream.http_server import Listener, serving
from lendstream.services.gateway.bodies import MAX_BODY_BYTES, check_batch, check_event, check_patch
from lendstream.services.gateway.index import WATCHED_TOPICS, ApplicationIndex
from lendstream.services.gateway.page import passing_on_to_page
from lendstream.services.gateway.scoring_service import KAFKA_TIMEOUT_S, ScoringService
from lendstream.services.runtime import new_app
from lendstream.services.views import keep_updated
from lendstream.streams.follower import Follower
from lendstream.streams.publishing import Producer
from lendstream.streams.topics import check_topics

log = logging.getLogger(__name__)

LONGEST_WAIT_S = 60
Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT_S, description="Seconds to wait for the score.")]


class Batch(BaseModel):
    """Events, by the topic that they go to."""

    model_config = ConfigDict(extra="forbid")

    activity: list[Activity] = []
    applications: list[Application] = []
    outcomes: list[Outcome] = []
    applicants: list[ApplicantUpdate] = []


class AddedFields(BaseModel):
    """Fields to add to an application, or to change. Names match in any letter case, and null removes a field."""

    attributes: Attributes


class DecidedScore(CreditScore):
    """The standing score and, once an outcome has approved or rejected the application, the final decision."""

    final_decision: FinalDecision | None = None


class Accepted(BaseModel):
    accepted: int


class Pending(BaseModel):
    """Kafka holds the application, and it will be scored. Ask again."""

    status: Literal["pending"]
    application_id: str


class Problem(BaseModel):
    detail: str


Responses = dict[int | str, dict[str, Any]]
_SCORED: Responses = {200: {"model": CreditScore, "description": "The committed score."}, 202: {"model": Pending}}


def _problems(*codes: int) -> Responses:
    meanings = {
        404: "No such application within the gateway's memory.",
        409: "The id was submitted with another applicant or other fields. PATCH changes fields.",
        410: "The applicant was erased, or Kafka has deleted the record.",
        413: "The body is too large.",
        422: "Not valid.",
        503: "Kafka did not confirm. Send the same request again.",
    }
    return {code: {"model": Problem, "description": meanings[code]} for code in (*codes, 422, 503)}


def _body(schema: type[BaseModel]) -> dict[str, Any]:
    """The routes read raw bytes, to publish exactly what was sent, so FastAPI cannot see their bodies' schemas."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


def gateway_app(service: ScoringService, wait_s: float) -> FastAPI:
    registry = CollectorRegistry()
    app = new_app("Lendstream gateway", registry, service.updater.is_healthy)
    published = Counter("lendstream_gateway_events", "Events accepted in batches.", ["topic"], registry=registry)

    @app.post(
        "/events", status_code=202, responses=_problems(413), openapi_extra=_body(Batch), operation_id="send_events"
    )
    async def send_events(request: Request) -> Accepted:
        """Publishes every event of the batch or, if one is not valid, none."""
        batch = check_batch(await request.body())
        await service.publish(batch)
        for each in batch:
            published.labels(each.topic).inc()
        return Accepted(accepted=len(batch))

    @app.post(
        "/applications",
        responses=_problems(409, 410, 413) | _SCORED,
        openapi_extra=_body(Application),
        operation_id="score_application",
    )
    async def score_application(request: Request, wait: Wait = wait_s) -> Response:
        """Publishes an application and waits for its score. A retry gives the standing score."""
        application = check_event(APPLICATIONS, await request.body())
        return _answer(application.event.application_id or "", await service.submit(application, wait))

    @app.patch(
        "/applications/{application_id:path}",
        responses=_problems(404, 410, 413) | _SCORED,
        openapi_extra=_body(AddedFields),
        operation_id="revise_application",
    )
    async def revise_application(application_id: str, request: Request, wait: Wait = wait_s) -> Response:
        """Adds fields to an application and waits for the new revision's score. A retry changes nothing."""
        return _answer(application_id, await service.patch(application_id, check_patch(await request.body()), wait))

    @app.get(
        "/applications/{application_id:path}",
        responses=_problems(404, 410) | _SCORED | {200: {"model": DecidedScore}},
        operation_id="get_score",
    )
    async def get_score(application_id: str, wait: Wait = 0) -> Response:
        """The standing score of an application, however it reached Kafka. Pending while a newer revision waits."""
        return _answer(application_id, await service.look_up(application_id, wait))

    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))
    app.add_middleware(RequestMetrics, registry=registry)
    _, bodies = models_json_schema(
        [(Batch, "validation"), (AddedFields, "validation")], ref_template="#/components/schemas/{model}"
    )
    components = app.openapi()["components"]
    components["schemas"] |= bodies["$defs"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    app.openapi()["security"] = [{"token": []}, {}]
    return app


def _answer(application_id: str, score: bytes | None) -> Response:
    if score is not None:
        return Response(score, media_type="application/json")
    pending = Pending(status="pending", application_id=application_id).model_dump_json()
    return Response(pending, 202, {"Location": f"/applications/{quote(application_id, safe='')}"}, "application/json")


class RequestMetrics:
    """Middleware that times requests, by route and status."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._durations = Histogram(
            "lendstream_gateway_request_duration_seconds",
            "From a request to its answer.",
            ["operation", "code"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def observe(message: Message) -> None:
            # The route's name, never its path, which holds an application's id.
            if "status" in message and (operation := getattr(scope.get("route"), "operation_id", None)):
                self._durations.labels(operation, message["status"]).observe(time.perf_counter() - began)
            await send(message)

        await self._app(scope, receive, observe)


async def serve_gateway(
    settings: KafkaSettings,
    listener: Listener,
    wait_s: float,
    memory_ms: int,
    page_url: str | None = None,
    mapping: Path | None = None,
) -> None:
    """Runs until cancelled. It listens only once it knows the last `memory_ms` of applications."""
    layout = await asyncio.to_thread(check_topics, settings)
    index = ApplicationIndex()
    async with (
        Follower(
            settings, [CREDIT_SCORES, APPLICATIONS, OUTCOMES], max_partition_fetch_bytes=1, fetch_max_wait_ms=10
        ) as older,
        keep_updated(settings, index, [CREDIT_SCORES], memory_ms, unhurried=WATCHED_TOPICS) as updater,
        # It gives up before the request does, so that it starts afresh after a write that failed.
        Producer(settings, timeout_s=KAFKA_TIMEOUT_S - 1) as producer,
    ):
        service = ScoringService(layout.partition_count, producer, updater, index, older, memory_ms)
        app = gateway_app(service, wait_s)
        if mapping:
            # Only a gateway with a mapping pays for loading Polars.
            from lendstream.services.gateway.segment import add_segment_routes

            await add_segment_routes(app, mapping, settings, producer)
        page = passing_on_to_page(app, page_url) if page_url else nullcontext()
        async with page, serving(app, listener, MAX_BODY_BYTES) as url:
            # A full collection would otherwise walk every loaded module while callers wait.
            gc.freeze()
            log.info("The gateway is at %s, described by %s/openapi.json. Ctrl-C stops it.", url, url)
            await asyncio.Event().wait()
