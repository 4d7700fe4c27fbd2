"""A W&B server on loopback for the real client, and TensorBoard's own reader."""

import gzip
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler

from support import ROOT
from support.serving import LoopbackServer

KEY = "0123456789abcdef" * 2 + "01234567"
LIBRARIES = os.pathsep.join(str(ROOT / ".tools" / name) for name in ("wandb", "bridge"))


class Wandb(LoopbackServer):
    """`fault` is an HTTP status, or "hang"."""

    def __init__(self):
        super().__init__(_Handler)
        self.runs, self.fault, self.received, self.turned_away = {}, None, b"", 0
        self.artifacts = []
        self.closing, self.url = threading.Event(), f"http://127.0.0.1:{self.server_port}"

    def __exit__(self, *arguments):
        self.closing.set()
        super().__exit__(*arguments)

    def handle_error(self, *_):
        """A client that was killed."""

    def env(self, home):
        """With nothing that would go elsewhere: error reports, or a look for a cloud's metadata server."""
        folders = {f"WANDB_{name}_DIR": str(home / name.lower()) for name in ("CACHE", "CONFIG", "DATA")}
        quiet = {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
        quiet["WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"] = "0.2"
        return {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false", **quiet, **folders}

    def series(self, name):
        """Of its only run, in the order of arrival."""
        (run,) = self.runs.values()
        return [(row["step"], row[name]) for row in run["history"] if name in row]

    def query(self, name, given):
        project = {"name": given.get("project"), "entity": {"name": "team"}}
        if name == "UpsertBucket":
            new = {"history": [], "summary": {}, "clients": {}, "exits": [], "output": [], "config": "{}"}
            run = self.runs.setdefault(given.get("name") or given["id"], new | {"id": given.get("name")})
            run |= {key: given[key] for key in ("config", "displayName") if given.get(key)}
            bucket = {"id": run["id"], "name": run["id"], "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"config": run["config"]}, "inserted": True}}
        if name == "RunResumeStatus":
            run = self.runs.get(given["name"])
            bucket = run and {
                "id": run["id"],
                "name": run["id"],
                "config": run["config"],
                "wandbConfig": '{"t": {}}',
                "summaryMetrics": json.dumps(run["summary"]),
                "historyLineCount": len(run["history"]),
                "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
            }
            return {"model": project | {"bucket": bucket}}
        if name == "CreateRunFiles":
            files = [{"name": each, "uploadUrl": f"{self.url}/upload"} for each in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if name == "CreateArtifact":
            self.artifacts.append(given["input"])
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        if name == "ArtifactType":
            return {"project": None}
        viewer = {"id": "me", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def stream(self, name, client, given):
        """Writers in the shared mode each count their own lines. Any other overwrites what is at its offset."""
        run = self.runs[name]
        lines = given.get("files", {}).get("wandb-history.jsonl", {})
        for place, row in enumerate(map(json.loads, lines.get("content", ())), lines.get("offset", 0)):
            index = run["clients"].setdefault((client, place), len(run["history"])) if client else place
            run["history"][index : index + 1] = [row]
        for summary in given.get("files", {}).get("wandb-summary.json", {}).get("content", ()):
            run["summary"] = json.loads(summary)
        run["output"] += given.get("files", {}).get("output.log", {}).get("content", ())
        if given.get("complete"):
            run["exits"].append(given["exitcode"])
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        fault, answer = server.fault, {}
        server.turned_away += bool(fault)
        server.received += body
        if fault == "hang":
            server.closing.wait()
            return
        if not fault and self.path == "/graphql":
            given = json.loads(body)
            name = re.search(r"(?:query|mutation) (\w*)", given["query"])[1]
            answer = {"data": server.query(name, given.get("variables") or {})}
        elif not fault and self.path.endswith("/file_stream"):
            client = self.headers.get("X-WANDB-ASYNC-CLIENT-ID")
            answer = server.stream(self.path.split("/")[-2], client, json.loads(body))
        content = json.dumps(answer).encode()
        self.send_response(fault or 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *_):
        pass


_READ = """
import json, sys
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.util.tensor_util import make_ndarray

board = EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory(sys.argv[1]).Reload()
print(json.dumps({
    run: {tag: [(each.step, make_ndarray(each.tensor_proto).item()) for each in board.Tensors(run, tag)]
          for tag in tags["tensors"]}
    for run, tags in board.Runs().items()
}))
"""


def tensorboard(folder):
    """What TensorBoard shows: by its run and tag, a list of [step, value]."""
    env = os.environ | {"PYTHONPATH": LIBRARIES}
    return json.loads(subprocess.check_output([sys.executable, "-c", _READ, folder], env=env))
