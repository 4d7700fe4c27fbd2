"""Tells the journal of each load and save, and of those that failed."""

from collections.abc import Iterator

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.artifact_format import Exit
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.supervisor.monitors.monitor import Monitor, News
from pilothouse_pod.telemetry.steps import CheckpointEvent

UNREADABLE = "checkpoint_unreadable"


class SaveMonitor(Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        self._run = pod.run
        self._loading = self._saving = 0  # steps
        self._unpruned = False

    def hear(self, news: News) -> Iterator[JournalEntry]:
        if not (self._run.checkpoint.folder and engine_of(self._run).checkpoints):
            return
        match news:
            case ResumePoint(step):
                self._loading = step
            case CheckpointEvent("loaded", _):
                self._loading = 0
                yield JournalEntry("loaded")
            case CheckpointEvent("saving", int(step)):
                self._loading, self._saving = 0, step
                yield JournalEntry("saving", step)
            case CheckpointEvent("saved", int(step)):
                self._saving, self._unpruned = 0 if step >= self._saving else self._saving, True
                yield JournalEntry("saved", step)
            case Exit(outcome="succeeded"):
                yield JournalEntry("prune")
            case Exit(failure=failure) if failure and failure.cause == UNREADABLE and self._loading:
                yield JournalEntry("unreadable", self._loading)
            case Exit(failure=failure) if failure and self._saving and self._run.checkpoint.async_save:
                yield JournalEntry("cut_off", self._saving)

    def findings(self, now: float, connected: bool) -> Iterator[JournalEntry]:
        """Not asked once the run is stopping, so its last save pushes out no step that the user means to go back to."""
        if self._unpruned:
            self._unpruned = False
            yield JournalEntry("prune")
