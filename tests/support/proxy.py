"""A proxy in front of the test API server."""

import contextlib
import http.client
import json
import ssl
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from support.serving import LoopbackServer


class Proxy(LoopbackServer):
    """Passes requests on to the API server and records them. It answers for the kubelet from `logs`.

    `intercept(path, query)` may return a status and a body to answer with instead.
    """

    daemon_threads = True

    def __init__(self, api):
        super().__init__(_Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(api.folder / "tls.crt", api.folder / "tls.key")
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.api, self.requests, self.logs = api, [], {}
        self.intercept = lambda path, query: None
        self.kubeconfig = api.kubeconfig_for("admin", f"https://127.0.0.1:{self.server_port}")

    def write(self, pod, *lines, container="workload", second=0):
        log = self.logs.setdefault((pod, container), [])
        log += [f"2026-01-01T00:00:{second:02}.{len(log) + i:09}Z {line}" for i, line in enumerate(lines)]

    def answer(self, path, query):
        if answer := self.intercept(path, query):
            return answer
        if not path.endswith("/log") or (key := (path.split("/")[-2], query["container"])) not in self.logs:
            return None
        lines = [line for line in self.logs[key] if line[:19] >= query.get("sinceTime", "")[:19]]
        lines = lines[max(0, len(lines) - int(query.get("tailLines", len(lines)))) :]
        return 200, "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url, proxy = urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(self.path)
        answer = proxy.answer(url.path, dict(parse_qsl(url.query)))
        if not answer and "allowWatchBookmarks" in url.query:
            return self.stream()
        status, data = answer or self.forward(body)
        data = data if isinstance(data, bytes) else json.dumps(data).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = handle_request

    @contextlib.contextmanager
    def ask(self, body):
        api = self.server.api
        with contextlib.closing(http.client.HTTPSConnection(urlsplit(api.url).netloc, context=api.tls)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            yield upstream.getresponse()

    def forward(self, body):
        with self.ask(body) as response:
            return response.status, response.read()

    def stream(self):
        """The keeper's watches, event by event."""
        self.close_connection = True
        with contextlib.suppress(OSError, http.client.HTTPException), self.ask(None) as response:
            self.send_response(response.status)
            self.end_headers()
            for line in response:
                self.wfile.write(line)

    def log_message(self, *_):
        pass
