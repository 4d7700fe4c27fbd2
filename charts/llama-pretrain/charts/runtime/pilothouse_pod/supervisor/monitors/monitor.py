"""The interface of a monitor, and training's progress as the pods report it. Times are monotonic seconds."""

from collections.abc import Iterable

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.records.checkpoint_records import Reading
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.steps import CheckpointEvent, Stragglers

MonitorEvent = ResumePoint | Reading | CheckpointEvent | Stragglers | Exit
# A Failure ends the attempt. A str is logged as a warning, and so is an Incident, which `report` also lists.
# A JournalEntry is applied to the checkpoint folder.
Finding = Failure | str | Incident | JournalEntry


class Monitor:
    """A monitor must not read a clock or block. One that raises is dropped with a warning, and the run goes on."""

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        """Progress that this pod or another has seen. Of several notes of a kind, it may get only the newest."""

    def on_event(self, event: MonitorEvent) -> Iterable[Finding]:
        """Called on pod 0 with the resume point, then each loss, save and straggler report, and last the exit."""
        return ()

    def findings(self, now: float, connected: bool) -> Iterable[Finding]:
        """Called about twice a second while the pod trains."""
        return ()


# Kind, step and total steps. The kind is "step", a CheckpointEvent's kind, "validated", "stopped", or "alive".
# Or it is "profiling", with the first and the last step that a rank traces.
Note = tuple[str, int | None, int | None]


class SharedProgress:
    def __init__(self, run: Run) -> None:
        self.stepped = False
        self.last_step: int | None = None
        self.finished = False
        self.saving = False  # until the save is complete, also in the background
        self.stopped = False  # the trainer has said that it is stopping early
        self._run = run

    def note(self, now: float, kind: str, step: int | None = None, total: int | None = None) -> None:
        if kind in ("saving", "scheduled", "saved"):
            self.saving = kind != "saved"
        if kind in ("saved", "stopped"):
            self.stopped |= kind == "stopped"
            self.finished |= step == self._run.steps
        elif kind == "step":
            self.stepped = True
            if step is not None:
                self.last_step, self.finished = step, step == total
