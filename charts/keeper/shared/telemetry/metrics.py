"""Serving Prometheus text at /metrics. The keeper's chart carries this module too."""

import math
import socketserver
import threading
from collections.abc import Callable, Iterable, Mapping
from http.server import BaseHTTPRequestHandler

from pilothouse_pod.node import sockets

_MAX_THREADS = 64  # in the whole process, so that idle connections cannot use them up

Sample = tuple[Mapping[str, str], float]  # labels and value


def family(name: str, help_text: str, samples: Iterable[Sample]) -> str:
    """The lines of one metric. It is a counter if its name ends in _total, and otherwise a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {help_text}", f"# TYPE {name} {kind}"]
    for labels, value in samples:
        pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
        series = f"{name}{{{pairs}}}" if pairs else name
        number = "NaN" if math.isnan(value) else f"{value:.10g}"
        lines.append(f"{series} {number}")
    return "\n".join(lines) + "\n"


def serve(address: str, port: int, read: Callable[[], bytes]) -> None:
    """Starts a server in background threads. With no address, it listens on all. Raises OSError if it cannot listen."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            found = self.path.partition("?")[0] == "/metrics"
            body = read() if found else b"see /metrics\n"
            self.send_response(200 if found else 404)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

        def verify_request(self, *_: object) -> bool:
            return threading.active_count() < _MAX_THREADS

        def handle_error(self, *_: object) -> None:
            pass  # a traceback in a pod's log would be taken for the trainer's

    listener = sockets.listen(address, port)
    server = Server((address, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
