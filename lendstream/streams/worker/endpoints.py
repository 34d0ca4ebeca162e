"""/metrics, /healthz and /readyz, served from a thread so that they answer during a long step."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from lendstream._util.progress import notice
from lendstream.errors import UserError
from lendstream.streams.worker.metrics import Metrics


def _answer(metrics: Metrics, path: str) -> tuple[HTTPStatus, bytes]:
    match path:
        case "/metrics":
            return HTTPStatus.OK, generate_latest(metrics.registry)
        case "/healthz" if not metrics.is_progressing:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"no progress\n"
        case "/readyz" if not metrics.is_ready:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"not recovered\n"
        case "/healthz" | "/readyz":
            return HTTPStatus.OK, b"ok\n"
    return HTTPStatus.NOT_FOUND, b"not found\n"


@contextmanager
def serving(metrics: Metrics, host: str, port: int) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = _answer(metrics, self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: Any) -> None:
            """A probe that hangs up is no news."""

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise UserError(f"cannot listen on {host} port {port}: {error.strerror}. Check --host and --port.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.25,), daemon=True).start()
        notice(f"Serving /metrics, /healthz and /readyz on {host} port {server.server_port}")
        try:
            yield
        finally:
            server.shutdown()
