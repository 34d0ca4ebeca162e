import asyncio
import socket

import httpx
import pytest
from fastapi import Request
from prometheus_client import CollectorRegistry

from lendstream.errors import UserError
from lendstream.http_server import Listener, serving
from lendstream.services.runtime import new_app

TOKEN = "0123456789abcdef"
BEARER = {"authorization": f"Bearer {TOKEN}"}


def status_of(path, token="", healthy=True, **request):
    app = new_app("Test", CollectorRegistry(), lambda: healthy)

    @app.post("/echo")
    async def echo(request: Request) -> int:
        return len(await request.body())

    async def call():
        async with (
            serving(app, Listener(port=0, token=token), max_body_bytes=100) as url,
            httpx.AsyncClient() as client,
        ):
            assert url.startswith("http://127.0.0.1:")
            return (await client.request("POST" if path == "/echo" else "GET", url + path, **request)).status_code

    return asyncio.run(call())


@pytest.mark.parametrize(
    ("token", "headers", "expected"),
    [
        ("", {}, 200),
        ("", {"host": "localhost:8080", "origin": "http://localhost:8080"}, 200),
        ("", {"host": "[::1]"}, 200),
        ("", {"host": "rebound.example"}, 403),
        ("", {"origin": "https://other.example"}, 403),
        (TOKEN, {}, 401),
        (TOKEN, {"authorization": "Bearer wrong"}, 401),
        (TOKEN, {"authorization": b"Basic \xe9"}, 401),
        (TOKEN, BEARER | {"host": "gateway.example"}, 200),
        (TOKEN, BEARER | {"origin": "null"}, 403),
    ],
)
def test_who_may_call(token, headers, expected):
    assert status_of("/metrics", token, headers=headers) == expected


def test_a_browser_may_give_the_token_as_its_password():
    assert status_of("/metrics", TOKEN, auth=("anyone", TOKEN)) == 200


def test_health_needs_no_token():
    assert [status_of("/healthz", TOKEN, healthy) for healthy in (True, False)] == [200, 503]


def test_bodies_are_limited_with_or_without_a_stated_length():
    async def chunks():
        for _ in range(3):
            yield b"x" * 50

    assert [status_of("/echo", content=body) for body in (b"x" * 100, b"x" * 101, chunks())] == [200, 413, 413]


@pytest.mark.parametrize(("host", "token"), [("0.0.0.0", ""), ("::", ""), ("", ""), ("127.0.0.1", "short")])
def test_other_addresses_need_a_real_token(host, token):
    with pytest.raises(UserError, match="LENDSTREAM_TOKEN"):
        Listener(host=host, port=0, token=token)


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="already in use"):
        Listener(port=taken.getsockname()[1]).bind()
