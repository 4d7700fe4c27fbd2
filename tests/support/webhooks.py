"""A chat's webhook on loopback."""

import json
from http.server import BaseHTTPRequestHandler

from support.serving import LoopbackServer

SECRET = "T000/B000/s3cr3tPath"


class Hook(LoopbackServer):
    """`answer(message)` gives the status. `taken` has the messages that got 200. Each answer has `headers`."""

    daemon_threads = True

    def __init__(self, answer=lambda message: 200):
        super().__init__(_Handler)
        self.answer, self.taken, self.headers = answer, [], {}
        self.url = f"http://127.0.0.1:{self.server_port}/services/{SECRET}"

    @property
    def kinds(self):
        return [message["kind"] for message in self.taken]

    @property
    def values(self):
        return {"workload.envs": [{"name": "PILOTHOUSE_WEBHOOK_URL", "value": self.url}]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (status := self.server.answer(message)) == 200:
            self.server.taken.append(message)
        self.send_response(status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        """The page to which Slack redirects a post to a webhook that it does not know."""
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
