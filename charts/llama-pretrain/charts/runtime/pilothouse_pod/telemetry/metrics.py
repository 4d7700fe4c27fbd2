"""Prometheus text at /metrics."""

import math
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler

from pilothouse_pod.node import sockets

HELP = {
    "step": "The newest step.",
    "planned_steps": "The step at which the run ends.",
    "loss": "The loss of the newest step.",
    "grad_norm": "Its gradient norm.",
    "step_seconds": "The median time of the last 20 steps.",
    "tokens_per_second_per_gpu": "At that step time.",
    "mfu_ratio": "Model FLOPs over the GPUs' dense peak.",
    "remaining_seconds": "The time that the remaining steps need.",
    "attempt_age_seconds": "Since pod 0 started.",
    "last_step_age_seconds": "Since the newest step, of any attempt.",
    "last_checkpoint_step": "The step of the newest final checkpoint.",
    "last_checkpoint_age_seconds": "Since the release last made one.",
    "checkpoint_interval_seconds": "The planned time between checkpoints. 0 if the run saves none.",
    "restarts_total": "Restarts of the release, counted or free.",
    "goodput_ratio": "The share of the release's wall time spent in steps that were kept.",
}


def exposition(run: str, samples: Mapping[str, float | None]) -> bytes:
    """What is not known is left out."""
    text = ""
    for key, value in samples.items():
        if value is not None:
            name, kind = f"pilothouse_{key}", "counter" if key.endswith("_total") else "gauge"
            number = "NaN" if math.isnan(value) else f"{value:.10g}"
            text += f'# HELP {name} {HELP[key]}\n# TYPE {name} {kind}\n{name}{{run="{run}"}} {number}\n'
    return text.encode()


def serve(address: str, port: int, read: Callable[[], bytes]) -> None:
    """In threads of its own. Raises OSError if it cannot listen."""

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
            return threading.active_count() < 64  # idle callers must not use up the supervisor's threads

        def handle_error(self, *_: object) -> None:
            pass  # a traceback in the pod's log would read as the run's

    listener: socket.socket = sockets.listen(address, port)
    server = Server((address, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
