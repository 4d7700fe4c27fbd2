"""Reading one pod's log: its suspects, its progress, and what the supervisor said."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from pilothouse.logs.endings import LogEnd, ends_in
from pilothouse.logs.times import leading_time, without_time
from pilothouse.logs.trainers import EventReader
from pilothouse.status.diagnosis.advice import GKE, OTHER, cluster_shown
from pilothouse.status.diagnosis.last_words import LastWords
from pilothouse.status.diagnosis.messages import read_verdict
from pilothouse.status.diagnosis.result import Cause
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.telemetry.failures import MAX_EVIDENCE_CHARS, MAX_LINE_BYTES, FailureScanner, Suspect, standing
from pilothouse_pod.telemetry.steps import Step

MAX_OUTLIVED = 1000
_OWN = b"[pilothouse] "
_HELLO = re.compile(r"pod \d+ of \d+ in stage (\w+), on node (\S+)")
_GOODBYE = re.compile(r"exiting with code (\d{1,3})$")
_HOST = re.compile(rb"(?: host {2,}: |\b(?=[\w.-]{1,253}:\d+:\d+ \[))([A-Za-z][\w-]{0,62})")
_POD_HOST = re.compile(r"localhost|.*-\d+-\d+")  # off the host's network, a JobSet's pod has a name of its own
_YEAR = re.compile(rb"(20\d\d)-\d\d-\d\d[T _]\d\d:")
_SAMPLE_BYTES = 2**14
_LINES_OF_START_UP = 20_000  # in which a log shows what it ran on
_STRAGGLERS = 2  # the lines that Megatron-Bridge prints for one step


@dataclass(kw_only=True, eq=False)
class Log:
    source: str
    pod: str = ""
    node: str = ""
    stage: str = ""
    files: list[tuple[int, str]] = field(default_factory=list)  # each with the number of lines before it
    numbered: bool = True  # False if only its end was read
    suspects: list[Suspect] = field(default_factory=list)  # the most telling first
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
    claims_success: bool = False
    end: LogEnd | None = None  # the most telling marker since the last step
    said_done: bool = False
    complaint: tuple[int, str] | None = None  # the number and text of an error at its very end
    cluster: str = ""  # as advice.py names them

    @property
    def finished(self) -> bool:
        step = self.step
        return self.said_done or bool(step and step.total and step.number == step.total)

    def finding(self, failure: Failure, line: int | None) -> Cause:
        before, file = next(((n, file) for n, file in reversed(self.files) if n < (line or 1)), (0, ""))
        return Cause(
            failure=replace(failure, pod=self.pod, node=self.node),
            source=self.source,
            file=file,
            line=line - before if line and self.numbered else None,
            stage=self.stage,
        )


@dataclass(frozen=True)
class MainSuspect:
    """A log's most telling suspect."""

    log: Log
    suspect: Suspect
    at: float  # 0: not known

    @property
    def failure(self) -> Failure:
        return self.suspect.failure

    @property
    def finding(self) -> Cause:
        return self.log.finding(replace(self.failure, at=self.at), self.suspect.line)


class LogReader:
    """Fills in a Log from chunks of whole lines."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._scanner = FailureScanner(cluster=True, time_of=leading_time)
        self._events = EventReader()
        self._last_words = LastWords()
        self._supervised = False
        self._said: list[str] = []
        self._host = ""
        self._steps_since_crash = 0
        self._crash: Suspect | None = None

    def begin_file(self, name: str) -> None:
        self.log.files.append((self.log.lines, name))

    def feed(self, chunk: bytes, first_line: int | None = None) -> None:
        log = self.log
        log.lines = log.lines if first_line is None else first_line - 1
        steps = [(offset, event) for offset, event in self._events.locate(chunk) if isinstance(event, Step)]
        done = 0
        # Only the last few steps of a chunk can matter; each of them makes what came before it history.
        for offset, step in steps[-_STRAGGLERS - 1 :]:
            start = chunk.rfind(b"\n", 0, offset) + 1
            self._read(chunk[done:start])
            self._stepped(step, _line_at(chunk, offset))
            done = start
        for end in ends_in(chunk[done:], log.lines + 1):
            log.end = min(end, log.end or end, key=lambda each: each.order)
            log.said_done |= end.marker.status == "succeeded"
        self._read(chunk[done:])

    def skip(self) -> None:
        """The middle of a long log is left out, so the run outlived its beginning."""
        self._forget()
        self._crash = None

    def close(self) -> Log:
        log = self.log
        log.suspects = self._scanner.suspects(leading_time(log.last_line))
        # One rank can still print the step that it had finished when another died.
        if self._crash and self._steps_since_crash <= _STRAGGLERS and not log.finished:
            others = [suspect for suspect in log.suspects if not suspect.exit_code or suspect.exit_code < 0]
            log.suspects = sorted([self._crash, *others], key=lambda suspect: (standing(suspect), suspect.line))
            log.outlived = [suspect for suspect in log.outlived if suspect is not self._crash]
        log.warnings = list(self._scanner.warnings.values())
        if not self._supervised:  # a supervisor says how it ended
            log.complaint = self._last_words.complaint({warning.line for warning in log.warnings})
        log.verdict = read_verdict("\n".join(self._said), fatal=log.exit_code == exit_codes.FATAL)
        if not log.node and not _POD_HOST.fullmatch(self._host):
            log.node = self._host
        return log

    def _stepped(self, step: Step, line: str) -> None:
        if step.number is not None or not self.log.step:
            self.log.step = step
        self.log.step_line = line
        crash = next((suspect for suspect in self._forget() if suspect.certain), None)
        if crash:
            self._crash, self._steps_since_crash = crash, 0
        self._steps_since_crash += 1

    def _forget(self) -> list[Suspect]:
        suspects = self._scanner.suspects()
        self._scanner.progressed()
        log = self.log
        log.outlived += suspects[: MAX_OUTLIVED - len(log.outlived)]
        log.ending_line, log.claims_success, log.exit_code, self._said = "", False, None, []
        log.end, log.said_done, self._last_words = None, False, LastWords()
        return suspects

    def _read(self, chunk: bytes) -> None:
        log = self.log
        if not chunk:
            return
        self._scanner.feed(chunk, 0.0, log.lines + 1)
        log.lines += chunk.count(b"\n")
        text = chunk.rstrip()
        log.last_line = _line_at(text, len(text)) if text else log.last_line
        tail = chunk[-_SAMPLE_BYTES:].split(b"\n")[:-1]
        self._last_words.add(tail, log.lines)
        if log.cluster != GKE:
            sample = chunk if log.lines < _LINES_OF_START_UP else chunk[-_SAMPLE_BYTES:]
            shown = cluster_shown(sample)
            log.cluster = shown if shown and (shown != OTHER or not log.cluster) else log.cluster
        for back, line in enumerate(reversed(tail)):
            if _OWN not in line and (output := without_time(line.decode(errors="replace")).strip()):
                log.last_output = (log.lines - back, output[:MAX_EVIDENCE_CHARS])
                break
        log.claims_success = log.claims_success or b"Training completed" in chunk
        if not log.ending_line:
            found = [at for word in (b"closing signal", b"failed (exitcode") if (at := chunk.find(word)) >= 0]
            log.ending_line = _line_at(chunk, min(found)) if found else ""
        if not log.year and (year := _YEAR.search(chunk[:_SAMPLE_BYTES] + chunk[-_SAMPLE_BYTES:])):
            log.year = int(year[1])
        if not self._host:
            self._host = _host_in(chunk)
        for said in _own_lines(chunk):
            self._hear(said)

    def _hear(self, said: str) -> None:
        log, self._supervised = self.log, True
        if hello := _HELLO.match(said):
            log.stage, log.node = log.stage or hello[1], log.node or hello[2]
        elif goodbye := _GOODBYE.match(said):
            log.exit_code = int(goodbye[1])
        elif said.startswith("Failed ("):
            self._said = [said]
        elif 0 < len(self._said) < 8:
            self._said.append(said)


def read_log(log: Log, chunks: Iterable[bytes]) -> Log:
    reader = LogReader(log)
    for chunk in chunks:
        reader.feed(chunk)
    return reader.close()


def _line_at(chunk: bytes, offset: int) -> str:
    start = chunk.rfind(b"\n", 0, offset) + 1
    return chunk[start : start + MAX_LINE_BYTES].partition(b"\n")[0].decode(errors="replace")


def _own_lines(chunk: bytes) -> Iterator[str]:
    at = chunk.find(_OWN)
    while at >= 0:
        at += len(_OWN)
        yield chunk[at : at + MAX_LINE_BYTES].partition(b"\n")[0].decode(errors="replace").rstrip()
        at = chunk.find(_OWN, at)


def _host_in(chunk: bytes) -> str:
    """The machine's name, as NCCL or torchrun's summary gives it."""
    for word in (b"] NCCL ", b"NCCL WARN", b"  host      : "):
        if (at := chunk.find(word)) >= 0 and (match := _HOST.search(_line_at(chunk, at).encode())):
            return match[1].decode()
    return ""
