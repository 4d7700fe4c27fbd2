"""What one pod's log says about a failure: its suspects, its last step, and the supervisor's own lines."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from pilothouse.errors import InputError
from pilothouse.logs.cloud import POD_PREFIX
from pilothouse.logs.endings import LastLines, LogEnd, ends_in
from pilothouse.logs.lines import leading_time, line_at, line_start, rest_of_line, without_time
from pilothouse.logs.trainers import EventReader
from pilothouse.status.diagnosis.advice import GKE, OTHER, cluster_shown
from pilothouse.status.diagnosis.result import Cause
from pilothouse.status.messages import read_verdict
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.log_lines import EXITING, STARTED
from pilothouse_pod.records.termination import FAILURE_OPENING
from pilothouse_pod.telemetry.failures import MAX_EVIDENCE_CHARS, FailureScanner, Suspect, priority
from pilothouse_pod.telemetry.steps import Step

MAX_OUTLIVED = 1000
MAX_PODS = 10_000  # in one file
_SUPERVISOR = b"[pilothouse] "
_VERDICT_LINES = 8
_POD_NAME = re.compile(r"[a-z0-9][a-z0-9-]*-\d+-\d+-[a-z0-9]{5}\b")
_HOST = re.compile(r"(?: host {2,}: |\b(?=[\w.-]{1,253}:\d+:\d+ \[))([A-Za-z][\w-]{0,62})", re.ASCII)
_POD_HOST = re.compile(r"localhost|.*-\d+-\d+")  # off the host's network, a JobSet's pod has a host name of its own
_YEAR = re.compile(rb"(20\d\d)-\d\d-\d\d[T _]\d\d:")
_SAMPLE_BYTES = 2**14
_START_UP_LINES = 20_000  # a log shows what kind of cluster it ran on within these
_LINES_PER_STEP = 2  # Megatron-Bridge prints a step's time and its figures on separate lines


@dataclass(kw_only=True, eq=False)
class ScannedLog:
    source: str
    pod: str = ""
    node: str = ""
    stage: str = ""
    files: list[tuple[int, str]] = field(default_factory=list)  # each with the number of lines before it
    numbered: bool = True  # False if only its end was read
    suspects: list[Suspect] = field(default_factory=list)  # the likeliest first
    warnings: list[Suspect] = field(default_factory=list)
    outlived: list[Suspect] = field(default_factory=list)  # training went on after these
    step: Step | None = None  # the last one
    step_line: str = ""
    last_line: str = ""
    lines: int = 0
    last_output: tuple[int, str] = (0, "")  # the number and text of the last line that is not the supervisor's
    ending_line: str = ""  # where torchrun began to close its ranks
    year: int | None = None
    verdict: Failure | None = None  # the supervisor's, which may blame another pod
    exit_code: int | None = None
    claims_success: bool = False  # the launcher printed "Training completed"
    end: LogEnd | None = None  # the marker that counts, of those since the last step
    has_success_marker: bool = False
    last_error: tuple[int, str] | None = None  # the number and text of an error at its very end
    cluster: str = ""  # as advice.py names them

    @property
    def finished(self) -> bool:
        step = self.step
        return self.has_success_marker or bool(step and step.total and step.number == step.total)

    def finding(self, failure: Failure, line: int | None) -> Cause:
        """The failure, placed in this pod and at this line of its log."""
        earlier_files = [(before, file) for before, file in self.files if before < (line or 1)]
        lines_before, file = earlier_files[-1] if earlier_files else (0, "")
        return Cause(
            failure=replace(failure, pod=self.pod, node=self.node),
            source=self.source,
            file=file,
            line=line - lines_before if line and self.numbered else None,
            stage=self.stage,
        )


class LogReader:
    """Fills in a Log from chunks of whole lines."""

    def __init__(self, log: ScannedLog) -> None:
        self.log = log
        self._scanner = FailureScanner(cluster=True, time_of=leading_time)
        self._events = EventReader()
        self._last_lines = LastLines()
        self._supervised = False
        self._verdict_lines: list[str] = []
        self._host = ""
        self._steps_since_crash = 0
        self._crash: Suspect | None = None

    def begin_file(self, name: str) -> None:
        self.log.files.append((self.log.lines, name))

    def feed(self, chunk: bytes, first_line: int | None = None) -> None:
        log = self.log
        if first_line is not None:
            log.lines = first_line - 1
        steps = [(offset, event) for offset, event in self._events.locate(chunk) if isinstance(event, Step)]
        done = 0
        # A step shows that nothing before it stopped training, so only the last few steps of a chunk matter.
        for offset, step in steps[-_LINES_PER_STEP - 1 :]:
            start = line_start(chunk, offset)
            self._read(chunk[done:start])
            self._add_step(step, line_at(chunk, offset))
            done = start
        for end in ends_in(chunk[done:], log.lines + 1):
            if log.end is None or end.order <= log.end.order:
                log.end = end
            if end.marker.status == "succeeded":
                log.has_success_marker = True
        self._read(chunk[done:])

    def skip(self) -> None:
        """Call this where a part of the log is left out. The run went on, so nothing before that stopped it."""
        self._forget()
        self._crash = None

    def close(self) -> ScannedLog:
        log = self.log
        log.suspects = self._scanner.suspects(leading_time(log.last_line))
        # One rank can still print the step that it had finished when another died.
        if self._crash and self._steps_since_crash <= _LINES_PER_STEP and not log.finished:
            others = [suspect for suspect in log.suspects if suspect.exit_code <= 0]
            log.suspects = sorted([self._crash, *others], key=lambda suspect: (priority(suspect), suspect.line))
            log.outlived = [suspect for suspect in log.outlived if suspect is not self._crash]
        log.warnings = list(self._scanner.warnings.values())
        if not self._supervised:  # a supervisor would have said how the pod ended
            log.last_error = self._last_lines.error({warning.line for warning in log.warnings})
        log.verdict = read_verdict("\n".join(self._verdict_lines), fatal=log.exit_code == exit_codes.FATAL)
        if not log.node and not _POD_HOST.fullmatch(self._host):
            log.node = self._host
        return log

    def _add_step(self, step: Step, line: str) -> None:
        if step.number is not None or not self.log.step:
            self.log.step = step
        self.log.step_line = line
        crash = next((suspect for suspect in self._forget() if suspect.certain), None)
        if crash:
            self._crash, self._steps_since_crash = crash, 0
        self._steps_since_crash += 1

    def _forget(self) -> list[Suspect]:
        """Drops every sign that the run was ending, and returns the suspects that it has outlived."""
        suspects = self._scanner.suspects()
        self._scanner.progressed()
        self._verdict_lines = []
        self._last_lines = LastLines()
        log = self.log
        log.outlived += suspects[: MAX_OUTLIVED - len(log.outlived)]
        log.ending_line = ""
        log.exit_code = log.end = None
        log.claims_success = log.has_success_marker = False
        return suspects

    def _read(self, chunk: bytes) -> None:
        if not chunk:
            return
        self._scanner.feed(chunk, 0.0, self.log.lines + 1)
        self.log.lines += chunk.count(b"\n")
        self._read_end(chunk)
        self._read_origin(chunk)
        for line in _supervisor_lines(chunk):
            self._read_supervisor_line(line)

    def _read_end(self, chunk: bytes) -> None:
        log = self.log
        text = chunk.rstrip()
        if text:
            log.last_line = line_at(text, len(text))
        tail = chunk[-_SAMPLE_BYTES:].split(b"\n")[:-1]
        self._last_lines.add(tail, log.lines)
        for back, line in enumerate(reversed(tail)):
            output = without_time(line.decode(errors="replace")).strip()
            if output and _SUPERVISOR not in line:
                log.last_output = (log.lines - back, output[:MAX_EVIDENCE_CHARS])
                break
        if b"Training completed" in chunk:
            log.claims_success = True
        if not log.ending_line:
            offsets = [chunk.find(word) for word in (b"closing signal", b"failed (exitcode") if word in chunk]
            if offsets:
                log.ending_line = line_at(chunk, min(offsets))

    def _read_origin(self, chunk: bytes) -> None:
        """On what kind of cluster, in which year and on which host the log was written."""
        log = self.log
        if log.cluster != GKE:
            shown = cluster_shown(chunk if log.lines < _START_UP_LINES else chunk[-_SAMPLE_BYTES:])
            if shown and (shown != OTHER or not log.cluster):
                log.cluster = shown
        if not log.year:
            year = _YEAR.search(chunk[:_SAMPLE_BYTES] + chunk[-_SAMPLE_BYTES:])
            log.year = int(year[1]) if year else None
        if not self._host:
            self._host = _host_in(chunk)

    def _read_supervisor_line(self, line: str) -> None:
        log = self.log
        self._supervised = True
        if started := STARTED.match(line):
            log.stage = log.stage or started[1]
            log.node = log.node or started[2]
        elif exiting := EXITING.match(line):
            log.exit_code = int(exiting[1])
        elif line.startswith(FAILURE_OPENING):
            self._verdict_lines = [line]
        elif 0 < len(self._verdict_lines) < _VERDICT_LINES:
            self._verdict_lines.append(line)


def read_log(log: ScannedLog, chunks: Iterable[bytes]) -> ScannedLog:
    reader = LogReader(log)
    for chunk in chunks:
        reader.feed(chunk)
    return reader.close()


def logs_in(chunks: Iterable[bytes], path: str) -> list[ScannedLog]:
    """The logs in one file: one, or one for each pod that `kubectl logs --prefix` or an export names."""
    pod_in_path = (_POD_NAME.findall(path) or [""])[-1]
    readers: dict[str, LogReader] = {}
    line = 1
    for chunk in chunks:
        for (pod, node), lines in _by_pod(chunk):
            if pod not in readers:
                if len(readers) == MAX_PODS:
                    raise InputError(f"{path} names more pods than the limit of {MAX_PODS:,}; keep one run's lines")
                log = ScannedLog(
                    source=pod or path, pod=pod or pod_in_path, node=node, files=[(0, path)], numbered=not node
                )
                readers[pod] = LogReader(log)
            readers[pod].feed(lines, line)
            line += lines.count(b"\n")
    logs = [reader.close() for reader in readers.values()]
    return [log for log in logs if log.last_line]


def _by_pod(chunk: bytes) -> Iterator[tuple[tuple[str, str], bytes]]:
    if b"[pod/" not in chunk:
        yield ("", ""), chunk
        return
    for pod_and_node, lines in itertools.groupby(chunk.splitlines(keepends=True), _pod_and_node):
        yield pod_and_node, b"".join(lines)


def _pod_and_node(line: bytes) -> tuple[str, str]:
    match = POD_PREFIX.match(line)
    return (match[1].decode(), (match[2] or b"").decode()) if match else ("", "")


def _supervisor_lines(chunk: bytes) -> Iterator[str]:
    at = chunk.find(_SUPERVISOR)
    while at >= 0:
        at += len(_SUPERVISOR)
        yield rest_of_line(chunk, at).rstrip()
        at = chunk.find(_SUPERVISOR, at)


def _host_in(chunk: bytes) -> str:
    """The machine's name, as NCCL or torchrun's summary gives it."""
    for word in (b"] NCCL ", b"NCCL WARN", b"  host      : "):
        at = chunk.find(word)
        match = _HOST.search(line_at(chunk, at)) if at >= 0 else None
        if match:
            return match[1]
    return ""
