"""What the supervisor learns from the launcher's output."""

import re
import time
from dataclasses import dataclass

from pilothouse_pod.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.failures import FailureScanner
from pilothouse_pod.records import Records
from pilothouse_pod.steps import CheckpointEvent, Step, read_events

Note = tuple[str, int | None, int | None]  # kind, step and total, as `Watchdog.note` takes them
_TORCHRUN_FAILED = (b".errors.ChildFailedError", b'torch/distributed/run.py", line', b"torchrun: error: ")
_CLOSING = re.compile(rb"Sending process (\d+) closing signal")


@dataclass(frozen=True)
class Observation:
    notes: tuple[Note, ...]  # the newest of each kind, in order
    closing: frozenset[int]  # ranks that torchrun is closing
    left_on_signal: bool  # the trainer saved and is leaving early, with exit code 0

    def __bool__(self) -> bool:
        return bool(self.notes or self.closing or self.left_on_signal)


class Observer:
    def __init__(self, records: Records) -> None:
        self.scanner = FailureScanner()
        self.scanning = True  # until the supervisor ends the launcher, after which errors are its own doing
        self.torchrun_failed = False  # and no step has come since
        self._records = records

    def examine(self, chunk: bytes) -> Observation:
        at = time.time()
        notes: dict[tuple[str, bool], Note] = {}
        for event in read_events(chunk):
            self._records.add(event, at)
            if isinstance(event, Step):
                note: Note = ("step", event.number, event.total)
            elif isinstance(event, CheckpointEvent):
                note = (event.kind, event.step, None)
            else:
                continue
            notes.pop(key := (note[0], note[1] is None), None)
            notes[key] = note
        if any(kind == "step" for kind, _ in notes):
            self.torchrun_failed = False
            self.scanner.progressed()
        self.torchrun_failed |= any(mark in chunk for mark in _TORCHRUN_FAILED)
        if self.scanning:
            self.scanner.feed(chunk, at)
        if not notes and b"Evaluating iter" in chunk:
            notes["alive", True] = ("alive", None, None)
        return Observation(
            notes=tuple(notes.values()),
            closing=frozenset(map(int, _CLOSING.findall(chunk))),
            left_on_signal=b"exiting program after receiving SIGTERM" in chunk,
        )

    def failure(self, *, still_running: bool = False) -> Failure | None:
        """What the output says went wrong. A process that is still running may have handled a fatal-looking error."""
        for suspect in self.scanner.suspects(time.time()):
            if (
                not still_running
                or suspect.failure.kind == FAULT
                or (suspect.failure.kind == FATAL and suspect.certain)
            ):
                return suspect.failure
        return None

    def crashed(self, finished: bool) -> bool:
        """Whether training died, whatever the launcher's exit code says."""
        uncaught = any(suspect.certain for suspect in self.scanner.suspects(time.time()))
        return self.torchrun_failed or (uncaught and not finished)
