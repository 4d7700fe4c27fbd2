"""How a log says that its run ended: with a trainer's or a scheduler's marker, or with an error in its last lines."""

# ruff: noqa: E501

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pilothouse.logs.lines import line_start, rest_of_line, without_time
from pilothouse_pod.records.artifact_format import FAULT, PEER_FAILED, Failure
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.failures import MAX_LINE_BYTES, failure_of


@dataclass(frozen=True)
class Marker:
    status: Literal["succeeded", "interrupted", "failed"]
    word: bytes  # the pattern is tried only on lines that contain this
    pattern: str  # its group, if it has one, is the node's name
    failure: Failure | None = None
    vague: bool = False  # it is also printed after a failure, so it may not be the cause


def _stop(cause: str, summary: str, advice: str) -> Failure:
    return Failure(cause=cause, kind=PEER_FAILED, summary=summary, advice=advice)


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
_SIGNALLED = _stop("terminated", "The trainer was told to stop, and exited after finishing its step.", _RESUME)
_LEFT_EARLY = _stop(
    "stopped_early", "The trainer stopped before its last step, as its exit interval or duration told it to.", _RESUME
)

# If a log has several, the earliest row counts. The wording is from each program's source; LSF's and Kubernetes' is from their output.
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
    # Vague markers count last, and among them the first in the log does.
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

_LAST_LINES = 4
_STACK = re.compile(r'frame #\d+: |File "[^"]*", line \d|\^\^\^|\b0x[0-9a-f]{8,}|NCCL INFO|Exception raised from')
_ERROR = re.compile(
    r"(?i:(?<![\w/.=-])(?:error|failed|failure|fatal|aborted|aborting|exception|panic|crashed|died|core dumped|denied"
    r"|segmentation fault|assertion|unable to|could not)(?![\w/=-]|\.\w))|NCCL WARN|\w(?:Error|Exception)\b[:(]"
    r"|Traceback \(most recent call last\)|File \"[^\"]*\", line \d+, in "
)
_NOT_AN_ERROR = re.compile(
    r"Warning\b|\bWARNING\b|(?<!=)\b(?:INFO|DEBUG)\b|\[NeMo [WI] |\b[WI]\d{3,4} \d"
    r"|(?i:^warn|\b(?:0|no|without) (?:error|fail)"
    r"|(?:error|failed|failure)s?['\"]? ?[:=.]+ *(?:0\b|false|none|null|\d*\.\d)|retry|falling back|ignor)|gai error"
)


@dataclass(frozen=True)
class LogEnd:
    marker: Marker
    line: int
    text: str
    node: str = ""

    @property
    def order(self) -> tuple[bool, int, int]:
        """A sort key: of several ends, the lowest counts."""
        row = len(MARKERS) if self.marker.vague else MARKERS.index(self.marker)
        return self.marker.status == "succeeded", row, self.line


def ends_in(chunk: bytes, first_line: int) -> Iterator[LogEnd]:
    """The first line of the chunk that matches each marker."""
    starts = {word: _last_lines_with(chunk, word) for word in _WORDS}
    for marker in MARKERS:
        for start in starts[marker.word]:
            text = rest_of_line(chunk, start).strip()
            match = re.search(marker.pattern, text)
            if match:
                node = next(filter(None, match.groups()), "")
                yield LogEnd(marker, first_line + chunk.count(b"\n", 0, start), text, node)
                break


def _last_lines_with(chunk: bytes, word: bytes) -> list[int]:
    """Where they start, in the order of the log."""
    starts: list[int] = []
    found = chunk.rfind(word)
    while found >= 0 and len(starts) < _MAX_LINES:
        starts.append(line_start(chunk, found))
        found = chunk.rfind(word, 0, starts[-1])
    return starts[::-1]


class LastLines:
    """Keeps a log's last few lines, with their numbers. A line of a stack is kept only if it is the very last."""

    def __init__(self) -> None:
        self._lines: list[tuple[int, str]] = []

    def add(self, lines: Sequence[bytes], last_number: int) -> None:
        new: list[tuple[int, str]] = []
        for back, line in enumerate(reversed(lines)):
            if len(new) > _LAST_LINES:
                break
            text = without_time(line[:MAX_LINE_BYTES].decode(errors="replace")).strip()
            if text and (not new or not _STACK.search(text)):
                new.insert(0, (last_number - back, text))
        if new:
            earlier = [(number, text) for number, text in self._lines if not _STACK.search(text)]
            self._lines = [*earlier, *new][-_LAST_LINES:]

    def error(self, harmless: Container[int]) -> tuple[int, str] | None:
        """The first of them that looks like an error. Anywhere else in a log, such words would prove nothing."""
        for number, text in self._lines:
            if number not in harmless and _ERROR.search(text) and not _NOT_AN_ERROR.search(text):
                return number, text
        return None
