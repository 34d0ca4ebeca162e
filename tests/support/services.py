"""Real service processes, and the servers that they call: a webhook and a token endpoint."""

import base64
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs

from tests.support.kafka import eventually, kafka_arguments

WEBHOOK_SECRET = "whsec_" + "c2VjcmV0" * 4


class Service(NamedTuple):
    process: subprocess.Popen
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def url(self):
        return re.search(r"http://[\d.]+:\d+", self.log)[0]


@contextmanager
def running(command, settings, *arguments, environment=None):
    """Yields the service once it is ready. It must print no traceback."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "lendstream", command, "--port", "0", *arguments, *kafka_arguments(settings)],
            stdout=log,
            stderr=log,
            env=os.environ | {"LENDSTREAM_WEBHOOK_SECRET": WEBHOOK_SECRET} | (environment or {}),
        )
        service = Service(process, Path(log.name))
        try:
            eventually(lambda: "Ctrl-C" in service.log or process.poll() is not None)
            assert process.poll() is None, service.log
            yield service
        finally:
            process.kill()
            process.wait()
            print(service.log)
        assert "Traceback" not in service.log


class Call(NamedTuple):
    path: str
    headers: dict
    body: bytes
    at: float
    client_port: int


class LoopbackServer(ThreadingHTTPServer):
    """Serves from a thread during a `with` block."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self, handler, path):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}{path}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Webhook(LoopbackServer):
    """Answers 200, unless `script[id]` has a next answer: a status, (status, headers), or a function giving one."""

    def __init__(self):
        super().__init__(_Handler, "/hook")
        self.script = defaultdict(list)
        self.calls = defaultdict(list)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        message_id = json.loads(body)["id"]
        self.server.calls[message_id].append(
            Call(self.path, dict(self.headers), body, time.monotonic(), self.client_address[1])
        )
        answer = self.server.script[message_id].pop(0) if self.server.script[message_id] else 200
        answer = answer() if callable(answer) else answer
        status, headers = answer if isinstance(answer, tuple) else (answer, {})
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


def unsigned_token(subject, lifetime_s):
    parts = {"alg": "none"}, {"sub": subject, "iat": int(time.time()) - 1, "exp": time.time() + lifetime_s}
    return ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts) + "."


class TokenEndpoint(LoopbackServer):
    """An OIDC provider. Its unsigned tokens are those that a Kafka broker accepts by default."""

    def __init__(self, client_id, secret, lifetime_s=3600):
        super().__init__(_TokenHandler, "/token")
        self.client_id, self.lifetime_s, self.forms = client_id, lifetime_s, []
        self.authorization = "Basic " + base64.b64encode(f"{client_id}:{secret}".encode()).decode()


class _TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.forms.append(parse_qs(self.rfile.read(int(self.headers["content-length"])).decode()))
        is_known = self.headers["authorization"] == server.authorization
        self.send_response(302 if self.path != "/token" else 200 if is_known else 401)
        self.send_header("Location", "/token")
        self.end_headers()
        if is_known:
            token = unsigned_token(server.client_id, server.lifetime_s)
            self.wfile.write(json.dumps({"access_token": token, "expires_in": server.lifetime_s}).encode())

    def log_message(self, *_):
        pass
