"""What a monitor is, and how far training has come by the notes that pods share. Times are monotonic seconds."""

from collections.abc import Iterable

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.records.checkpoint_records import Reading
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.steps import CheckpointEvent, Stragglers

News = ResumePoint | Reading | CheckpointEvent | Stragglers | Exit
# A failure ends the attempt. A text is a warning, and an incident one that `report` lists. An entry is for the journal.
Finding = Failure | str | Incident | JournalEntry


class Monitor:
    """It reads no clock and does not block. One that raises is dropped with a warning, and the run goes on."""

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        """Progress that this pod or another has seen. Of several notes of a kind, it may get only the newest."""

    def hear(self, news: News) -> Iterable[Finding]:
        """On pod 0: where the attempt begins, then each loss, save and straggler report, and last how it ended."""
        return ()

    def findings(self, now: float, connected: bool) -> Iterable[Finding]:
        """Asked about twice a second while the pod trains."""
        return ()


# Kind, step and total. The kind is step, a CheckpointEvent's, validated, stopped, or alive for any other work.
Note = tuple[str, int | None, int | None]


class SharedProgress:
    def __init__(self, run: Run) -> None:
        self.stepped = False
        self.last_step: int | None = None
        self.finished = False
        self.stopped = False  # the trainer has said that it leaves of its own accord
        self._run = run

    def note(self, now: float, kind: str, step: int | None = None, total: int | None = None) -> None:
        if kind in ("saved", "stopped"):
            self.stopped |= kind == "stopped"
            self.finished |= step == self._run.steps
        elif kind == "step":
            self.stepped = True
            if step is not None:
                self.last_step, self.finished = step, step == total
