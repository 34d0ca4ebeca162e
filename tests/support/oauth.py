"""An OIDC token endpoint on loopback. Its unsigned tokens are those that a Kafka broker accepts by default."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs


def unsigned_token(subject, lifetime_s):
    parts = {"alg": "none"}, {"sub": subject, "iat": int(time.time()) - 1, "exp": time.time() + lifetime_s}
    return ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts) + "."


class TokenEndpoint(ThreadingHTTPServer):
    def __init__(self, client_id, secret, lifetime_s=3600):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        self.client_id, self.lifetime_s, self.forms = client_id, lifetime_s, []
        self.authorization = "Basic " + base64.b64encode(f"{client_id}:{secret}".encode()).decode()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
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
