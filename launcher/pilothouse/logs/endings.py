"""The lines with which a trainer or a scheduler says how a run ended. `report` and `diagnose` both go by this table."""

# ruff: noqa: E501

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pilothouse_pod.records.artifact_format import ECHO, FAULT, Failure
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.failures import MAX_LINE_BYTES, failure_of


@dataclass(frozen=True)
class Marker:
    status: Literal["succeeded", "interrupted", "failed"]
    word: bytes  # that the line holds; only such lines are matched
    pattern: str  # a group, if it takes part, is the node
    failure: Failure | None = None
    vague: bool = False  # it is also printed in the wake of a failure


def _stop(cause: str, summary: str, advice: str) -> Failure:
    return Failure(cause=cause, kind=ECHO, summary=summary, advice=advice)


_RESUME = "Start it again from its last checkpoint."
_NO_MEMORY = failure_of(signatures.named("host_out_of_memory"), "")
_NODE_FAILED = Failure(
    cause="node_failed", kind=FAULT, summary="The scheduler lost a node.",
    advice=f"{_RESUME} If the same node fails again: {signatures.QUARANTINE}.",
)  # fmt: skip
_TASK_FAILED = replace(failure_of(None, ""), summary="A task failed, and the log does not say why.")
_TIME_LIMIT = _stop(
    "time_limit", "The run reached its time limit.", "Raise the limit, or start it again from its last checkpoint."
)
_PREEMPTED = _stop("preempted", "The run was preempted, evicted or put back in the queue.", _RESUME)
_CANCELLED = _stop("cancelled", "The run was cancelled.", _RESUME)
_SIGNALLED = _stop("terminated", "The trainer was told to stop, and left after its step.", _RESUME)
_LEFT_EARLY = _stop(
    "stopped_early", "The trainer stopped before its last step, as its exit interval or duration told it to.", _RESUME
)

# The most telling first. The wording is from each program's source; LSF's and Kubernetes' is from their output.
# fmt: off
MARKERS = (
    # Slurm, PBS and LSF
    Marker("failed", b"Out Of Memory", r"error: ([\w.-]+)\S*: tasks? [\d,-]+: Out Of Memory", _NO_MEMORY),
    Marker("failed", b"kill event", r"Detected \d+ oom[-_]kill event", _NO_MEMORY),
    Marker("failed", b"memory limit", r"error: (?:Exceeded (?:job|step)|.* exceeded(?: virtual)?) memory limit", _NO_MEMORY),
    Marker("failed", b"job killed", r"PBS: job killed: v?mem |TERM_MEMLIMIT", _NO_MEMORY),
    Marker("failed", b"Node failure on", r"error: Node failure on ([\w.-]+)", _NODE_FAILED),
    Marker("failed", b"*** ", r"DUE TO NODE FAILURE|UNCORRECTABLE MEMORY ERROR AT", _NODE_FAILED),
    Marker("interrupted", b"*** ", r"CANCELLED AT \S+ DUE TO TIME LIMIT", _TIME_LIMIT),
    Marker("interrupted", b"its time limit", r"Job \d+ has exceeded its time limit", _TIME_LIMIT),
    Marker("interrupted", b"job killed", r"PBS: job killed: (?:walltime|cput) |TERM_RUNLIMIT", _TIME_LIMIT),
    Marker("interrupted", b"*** ", r"CANCELLED AT \S+ DUE TO (?:PREEMPTION|JOB REQUEUE)", _PREEMPTED),
    Marker("interrupted", b"job killed", r"TERM_PREEMPT", _PREEMPTED),
    # Kubernetes, in saved events or the output of `kubectl describe`. Its other kills are signatures.
    Marker("interrupted", b"specified deadline", r"was active .{0,20}longer than (?:the )?specified deadline", _TIME_LIMIT),
    Marker("interrupted", b"DeadlineExceeded", r"(?:Reason:|Warning|\d/\d) +DeadlineExceeded", _TIME_LIMIT),
    Marker("interrupted", b"Preempted", r"Preempted (?:in order to|by |to accommodate)", _PREEMPTED),
    Marker("interrupted", b"Evicted", r"(?:Reason:|Warning|\d/\d) +Evicted\b", _PREEMPTED, vague=True),
    Marker("interrupted", b"node shutdown", r"terminated in response to imminent node shutdown", _PREEMPTED),
    # Megatron-LM, Megatron-Bridge and their forks
    Marker("interrupted", b"xiting program", r"xiting program after receiving SIGTERM", _SIGNALLED),
    Marker("interrupted", b"xiting ", r"xiting (?:the )?program (?:at iteration \d|after [\d.e-]+ minutes|due to straggler)", _LEFT_EARLY),
    Marker("interrupted", b"run_stop", r'"key": ?"run_stop".*"status": ?"aborted"', _stop("stopped_early", "The MLPerf run ended short of its target.", "")),
    # These come last, and in the order of the log.
    Marker("failed", b"Exited with exit code", r"error: ([\w.-]+)\S*: tasks? [\d,-]+: Exited with exit code (?!143|130)", _TASK_FAILED, vague=True),
    Marker("failed", b"*** ", r"DUE TO TASK FAILURE|FAILED \(non-zero exit code", _TASK_FAILED, vague=True),
    Marker("failed", b"backoff limit", r"Job has reached the specified backoff limit", _TASK_FAILED, vague=True),
    Marker("interrupted", b"*** ", r"CANCELLED AT \S+ (?:\*\*\*|DUE to SIGNAL)", _CANCELLED, vague=True),
    Marker("interrupted", b"job killed", r"TERM_(?:OWNER|ADMIN)", _CANCELLED, vague=True),
    # Megatron, GPT-NeoX, Lightning (NeMo), torchtitan and MLPerf
    Marker("succeeded", b"after training is done", r"\[after training is done\]"),
    Marker("succeeded", b"end of training", r"at the end of training for (?:val|test) data"),
    Marker("succeeded", b"fit` stopped", r"`Trainer\.fit` stopped: `max_(?:steps|epochs)="),
    # A launcher's bare "Training completed" is often printed after a crash.
    Marker("succeeded", b"Training completed", r" - INFO - Training completed$"),
    Marker("succeeded", b"run_stop", r'"key": ?"run_stop".*"status": ?"success"'),
)
# fmt: on
_WORDS = {marker.word for marker in MARKERS}
_MAX_LINES = 1000  # tried for each word, from the end


@dataclass(frozen=True)
class LogEnd:
    marker: Marker
    line: int
    text: str
    node: str = ""

    @property
    def order(self) -> tuple[int, int, int]:
        """The lowest tells most."""
        marker = self.marker
        return (marker.status == "succeeded", len(MARKERS) if marker.vague else MARKERS.index(marker), self.line)


def ends_in(chunk: bytes, first_line: int) -> Iterator[LogEnd]:
    for word in _WORDS:
        at, starts = len(chunk), list[int]()
        while len(starts) < _MAX_LINES and (at := chunk.rfind(word, 0, at)) >= 0:
            starts.append(at := chunk.rfind(b"\n", 0, at) + 1)
        for marker in (marker for marker in MARKERS if marker.word == word):
            for start in reversed(starts):
                text = chunk[start : start + MAX_LINE_BYTES].partition(b"\n")[0].decode(errors="replace").strip()
                if found := re.search(marker.pattern, text):
                    node = next(filter(None, found.groups()), "")
                    yield LogEnd(marker, first_line + chunk.count(b"\n", 0, start), text, node)
                    break
