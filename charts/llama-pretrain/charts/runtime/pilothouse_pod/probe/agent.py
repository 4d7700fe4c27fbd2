"""One pod's part in the probe. It does not import torch, so it can report ranks that hang or do not start."""

import contextlib
import dataclasses
import json
import re
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from pilothouse_pod.node import processes, sockets
from pilothouse_pod.node.check import CheckContext
from pilothouse_pod.probe import hardware
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.survey import Node
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.pod_records import versions

SLACK_S = 10  # beyond a deadline that another process keeps
IMPORT_FACTOR = 5  # times probe.timeout: a new node may still be streaming the image
_SMI = ("/usr/local/nvidia/bin/nvidia-smi", "nvidia-smi")
_FABRIC = re.compile(r"^\s*(CliqueId|ClusterUUID)\s*:\s*([-\w]+)\s*$", re.MULTILINE)


def join_timeout_s(run: Run) -> float:
    """How long pods wait for each other. A spare, which most needs the probe, may have to pull the image."""
    return run.resilience.startup_timeout_s / 2


def take_part(attempt: CheckContext, figures: dict[str, float]) -> Failure | None:
    """Fills `figures` with this node's, and returns the leader's verdict. Raises OSError if there is none."""
    pod, run, env = attempt.pod, attempt.pod.run, attempt.env
    with sockets.listen("127.0.0.1" if run.embedded else "", 0) as listener, _Ranks(attempt, listener) as ranks:
        broken = None
        if engine_of(run).only_probes and run.check_hardware:  # a run that trains has done this check already
            broken = hardware.check_hardware(run, env)
        fault = f"{broken.summary} {broken.evidence}" if broken else ranks.wait_for_torch()
        node = Node(name=pod.node, pod=pod.name, rack=_rack(attempt), versions=versions(), fault=fault)
        link = _connect(env["MASTER_ADDR"], int(env["MASTER_PORT"]), join_timeout_s(run))
        with link, link.makefile("rb") as lines:
            address = {"host": link.getsockname()[0], "port": listener.getsockname()[1]}
            hello = {"token": pod.job_uid, "index": pod.index, "node": dataclasses.asdict(node), **address}
            link.sendall(sockets.line(hello))
            link.settimeout(join_timeout_s(run) + SLACK_S)
            for text in lines:
                if not text.endswith(b"\n"):
                    break
                task = json.loads(text)
                if "failure" in task:
                    return jsonform.load(Failure, task["failure"]) if task["failure"] else None
                link.settimeout(task["allowed_s"] + 4 * SLACK_S + run.probe.timeout_s)
                if task["nodes"]:
                    answer = ranks.ask(text, task["allowed_s"] + SLACK_S)
                    figures |= answer.get("figures", {})
                    link.sendall(sockets.line(answer))
    raise OSError("pod 0 closed the connection")


def _connect(host: str, port: int, timeout_s: float) -> socket.socket:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return socket.create_connection((host, port), SLACK_S)
        except OSError as error:
            if time.monotonic() > deadline:
                raise OSError(f"pod 0 did not answer on port {port} in {timeout_s:g} s: {error}") from error
            time.sleep(0.2)


def _rack(attempt: CheckContext) -> str:
    """The node's NVLink domain. On GPUs it is never guessed, as a pair from two domains would seem slow."""
    run = attempt.pod.run
    if run.platform.nodes_per_rack == 1 or run.probe.racks:
        return run.probe.racks.get(attempt.pod.node, "")
    for program in _SMI:
        with contextlib.suppress(OSError):
            try:
                result = subprocess.run([program, "-q"], env=attempt.env, capture_output=True, timeout=2 * SLACK_S)
            except subprocess.TimeoutExpired:
                return ""
            fabric = dict(_FABRIC.findall(result.stdout.decode(errors="replace")))
            known = len(fabric) == 2 and fabric["ClusterUUID"].strip("0-")
            return f"{fabric['ClusterUUID']}.{fabric['CliqueId']}" if known else ""
    return "" if hardware.has_driver() else "all"


class _Ranks:
    """The process that runs probe/ranks.py. Its output is kept with the artifacts."""

    def __init__(self, attempt: CheckContext, listener: socket.socket) -> None:
        pod, run = attempt.pod, attempt.pod.run
        shared = (pod.index * run.gpus_per_node, run.gpus) if run.embedded else (0, 0)
        words = map(str, (listener.fileno(), run.gpus_per_node, *shared))
        self._import_s, self._log = IMPORT_FACTOR * run.probe.timeout_s, pod.output / "probe.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pilothouse_pod.probe.ranks", *words],
                env=attempt.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def __enter__(self) -> "_Ranks":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SLACK_S)
        processes.kill([-self._process.pid], signal.SIGKILL)
        if not self._log.stat().st_size:
            self._log.unlink()

    def wait_for_torch(self) -> str:
        """Returns why the process did not start, or an empty text."""
        return str(self.ask(b"", self._import_s).get("fault", ""))

    def ask(self, task: bytes, allowed_s: float) -> dict[str, Any]:
        """Returns a trial, or a fault after which this node takes no more tasks."""
        tasks, answers = self._process.stdin, self._process.stdout
        assert tasks and answers
        with contextlib.suppress(OSError):
            tasks.write(task)
            tasks.flush()
        if not select.select([answers], [], [], allowed_s)[0]:
            processes.kill([-self._process.pid], signal.SIGKILL)
            return {"fault": f"The probe's process did not answer in {allowed_s:g} s"}
        try:
            return dict(json.loads(answers.readline()))
        except ValueError:
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            return {"fault": f"The probe's process ended: {last or 'it was killed'}"}
