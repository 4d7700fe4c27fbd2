"""What the supervisor learns from the launcher's output."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from pilothouse_pod.records.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.records.checkpoint_records import Reading
from pilothouse_pod.records.log_lines import SCORING_PAIRS, SKIPPING, TESTING_A_RESUME, VALIDATING, profiled_in
from pilothouse_pod.supervisor.monitors.monitor import Note
from pilothouse_pod.telemetry.failures import FailureScanner, raised_by_all
from pilothouse_pod.telemetry.pod_records import Records
from pilothouse_pod.telemetry.steps import (
    CheckpointEvent,
    Detail,
    Step,
    Stragglers,
    ValidationLoss,
    locate_events,
    stragglers_in,
    without_colour,
)

_SIGNS_OF_LIFE = ("Evaluating iter", SKIPPING, SCORING_PAIRS, VALIDATING)
_TORCHRUN_FAILED = (b".errors.ChildFailedError", b'torch/distributed/run.py", line', b"torchrun: error: ")
_CLOSING = re.compile(rb"Sending process (\d+) closing signal")
_RANK_ENDED = b"failed (exitcode: "
# torch's own mark on an exception that nobody caught has a space after it, and a prefix from `torchrun --tee` has none.
_UNCAUGHT = re.compile(rb"\[rank\d+\]: (?:Traceback \(most recent|[\w.]*(?:Error|Exception)\b)")
_UNCAUGHT_EARLY = b"[pilothouse] nothing caught that error"  # from startup/sitecustomize.py
_LEAVING_EARLY = (b"exiting program after receiving SIGTERM", TESTING_A_RESUME.encode())
_EARLY_STOP = re.compile(rb"xiting program (?:at iteration (\d{1,12})|after [\d.e-]+ minutes|due to straggler)")


@dataclass(frozen=True)
class Observation:
    notes: tuple[Note, ...] = ()  # the newest of each kind, in order
    closing: frozenset[int] = frozenset()  # ranks that torchrun is closing
    wants_restart: bool = False  # the trainer saved and is leaving early, with exit code 0
    rank_crashed: bool = False  # a rank printed an uncaught error. It may still fail to exit
    recovered: bool = False  # after any such error, torchrun has seen the rank exit, or a step was made
    news: tuple[Reading | CheckpointEvent | Stragglers, ...] = ()  # every one, and not only the newest

    def __bool__(self) -> bool:
        return self != Observation()


@dataclass(frozen=True, kw_only=True)
class OutputErrors:
    """What the output says went wrong."""

    failure: Failure | None = None  # the cause, if the launcher exited by itself
    while_running: Failure | None = None  # the cause if it did not, in which case it may have handled some errors
    crashed: bool = False  # whatever its exit code says
    unanimous: bool = False  # several ranks raised `failure`, and none raised anything else


class Observer:
    def __init__(self, records: Records) -> None:
        self.scanner = FailureScanner()
        self.scanning = True  # until the supervisor ends the launcher, which causes errors of its own
        self.torchrun_failed = False  # and no step has come since
        self._records = records

    def examine(self, chunk: bytes) -> Observation:
        at = time.time()
        notes: dict[tuple[str, bool], Note] = {}
        news: list[Reading | CheckpointEvent] = []
        chunk = without_colour(chunk)
        step, last_step_offset = Step(None), -1
        for offset, event in locate_events(chunk, validation=True, details=True):
            self._records.add(event, at)
            if isinstance(event, Step):
                note: Note = ("step", event.number, event.total)
                step, last_step_offset = event, offset
            elif isinstance(event, Detail):
                news += _reading(step, event.grad_norm)
                continue
            elif isinstance(event, CheckpointEvent):
                note = (event.kind, event.step, None)
                news.append(event)
            elif isinstance(event, ValidationLoss):
                note = ("validated", event.step, None)
            else:
                continue
            key = (note[0], note[1] is None)
            notes.pop(key, None)  # so that the newest goes to the end
            notes[key] = note
        if any(kind == "step" for kind, _ in notes):
            self.torchrun_failed = False
            self.scanner.progressed()
        self.torchrun_failed |= any(mark in chunk for mark in _TORCHRUN_FAILED)
        if self.scanning:
            self.scanner.feed(chunk, at)
        if not notes and any(mark.encode() in chunk for mark in _SIGNS_OF_LIFE):
            notes["alive", True] = ("alive", None, None)
        for first, last in profiled_in(chunk):
            notes["profiling", False] = ("profiling", first, last)
        if stop := _EARLY_STOP.search(chunk):
            notes["stopped", True] = ("stopped", int(stop[1]) if stop[1] else None, None)
        crash = max([chunk.rfind(_UNCAUGHT_EARLY), *(match.start() for match in _UNCAUGHT.finditer(chunk))])
        return Observation(
            notes=tuple(notes.values()),
            closing=frozenset(map(int, _CLOSING.findall(chunk))),
            wants_restart=any(line in chunk for line in _LEAVING_EARLY),
            rank_crashed=crash >= 0,
            recovered=max(chunk.rfind(_RANK_ENDED), last_step_offset) > crash,
            news=(*news, *stragglers_in(chunk)),
        )

    def output_errors(self, finished: bool) -> OutputErrors:
        return OutputErrors(
            failure=self.failure(),
            while_running=self.failure(still_running=True),
            crashed=self.crashed(finished),
            unanimous=bool(raised_by_all(self.scanner.suspects(time.time()), 2)),
        )

    def failure(self, *, still_running: bool = False) -> Failure | None:
        for suspect in self.scanner.suspects(time.time()):
            kind = suspect.failure.kind
            if not still_running or kind == FAULT or (kind == FATAL and suspect.certain):
                return suspect.failure
        return None

    def crashed(self, finished: bool) -> bool:
        uncaught = any(suspect.certain for suspect in self.scanner.suspects(time.time()))
        return self.torchrun_failed or (uncaught and not finished)


def _reading(step: Step, grad_norm: float | None) -> Iterator[Reading]:
    norm = grad_norm if grad_norm is not None and math.isfinite(grad_norm) else None
    if step.number is not None and step.loss is not None:
        if math.isfinite(step.loss):
            yield Reading(step.number, step.loss, norm or 0.0, step.seconds or 0.0)
        else:
            yield Reading(step.number)
