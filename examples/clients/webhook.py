"""Receives `lendstream dispatch`'s calls on loopback, and prints each contact once. Usage: webhook.py PORT"""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

verifier = Webhook(os.environ["LENDSTREAM_WEBHOOK_SECRET"])
# In production, a unique column in the database that queues the contact.
handled = set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        try:
            intervention = verifier.verify(body, dict(self.headers))
        except WebhookVerificationError:
            self.send_error(401)
            return
        if intervention["id"] not in handled:
            handled.add(intervention["id"])
            print(f"{intervention['channel']} to {intervention['applicant_id']}: {intervention['reason']}", flush=True)
        self.send_response(204)
        self.end_headers()


server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print(f"Listening at http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
