"""The gateway's HTTP interface and its OpenAPI description."""

from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import FastAPI, Query, Request, Response
from prometheus_client import CollectorRegistry, Counter
from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect

from lendstream.events import Activity, ApplicantUpdate, Application, CreditScore, Outcome
from lendstream.events.topics import APPLICATIONS
from lendstream.services.gateway.checking import check_batch, check_event
from lendstream.services.gateway.desk import Desk
from lendstream.services.gateway.timing import RequestMetrics
from lendstream.services.http import new_app

LONGEST_WAIT_S = 60
Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT_S, description="Seconds to wait for the score.")]


class Batch(BaseModel):
    """Events, by the topic that they go to."""

    model_config = ConfigDict(extra="forbid")

    activity: list[Activity] = []
    applications: list[Application] = []
    outcomes: list[Outcome] = []
    applicants: list[ApplicantUpdate] = []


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
        409: "The id was submitted with other content.",
        410: "The applicant was erased, or Kafka has deleted the score.",
        413: "The body is too large.",
        422: "Not valid.",
        503: "Kafka did not confirm. Send the same request again.",
    }
    return {code: {"model": Problem, "description": meanings[code]} for code in (*codes, 422, 503)}


def _body(schema: type[BaseModel]) -> dict[str, Any]:
    """The routes read raw bytes, to publish exactly what was sent, so FastAPI cannot see their bodies' schemas."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


def gateway_app(desk: Desk, wait_s: float) -> FastAPI:
    registry = CollectorRegistry()
    app = new_app("Lendstream gateway", registry, desk.feed.is_healthy)
    published = Counter("lendstream_gateway_events", "Events accepted in batches.", ["topic"], registry=registry)

    @app.post(
        "/events", status_code=202, responses=_problems(413), openapi_extra=_body(Batch), operation_id="send_events"
    )
    async def send_events(request: Request) -> Accepted:
        """Publishes every event of the batch or, if one is not valid, none."""
        batch = check_batch(await request.body())
        await desk.publish(batch)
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
        """Publishes an application and waits for its score. A retry gives the same score."""
        application = check_event(APPLICATIONS, await request.body())
        return _answer(application.event.application_id or "", await desk.apply(application, wait))

    @app.get("/applications/{application_id:path}", responses=_problems(404, 410) | _SCORED, operation_id="get_score")
    async def get_score(application_id: str, wait: Wait = 0) -> Response:
        """The score of an application, however it reached Kafka."""
        return _answer(application_id, await desk.look_up(application_id, wait))

    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))
    app.add_middleware(RequestMetrics, registry=registry)
    _, bodies = models_json_schema([(Batch, "validation")], ref_template="#/components/schemas/{model}")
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
