"""Records each load and save in the journal, including those that failed."""

from collections.abc import Iterator

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.artifact_format import Exit
from pilothouse_pod.records.checkpoint_files import SHARD
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.supervisor.monitors.monitor import Monitor, MonitorEvent
from pilothouse_pod.telemetry.steps import CheckpointEvent

UNREADABLE = "checkpoint_unreadable"


class SaveMonitor(Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        self._run = pod.run
        self._loading = self._saving = 0  # the step being loaded or saved; 0 if none is
        self._prune_due = False

    def on_event(self, event: MonitorEvent) -> Iterator[JournalEntry]:
        if not (self._run.checkpoint.folder and engine_of(self._run).checkpoints):
            return
        match event:
            case ResumePoint(step):
                self._loading = step
            case CheckpointEvent("loaded", _):
                self._loading = 0
                yield JournalEntry("loaded")
            case CheckpointEvent("saving", int(step)):
                self._loading, self._saving = 0, step
                yield JournalEntry("saving", step)
            case CheckpointEvent("saved", int(step)):
                if step >= self._saving:
                    self._saving = 0
                self._prune_due = True
                yield JournalEntry("saved", step)
            case Exit(outcome="succeeded"):
                yield JournalEntry("prune")
            case Exit(failure=failure) if failure and failure.cause == UNREADABLE and self._loading:
                # A checksum's error names its file, which may be of an adapter's base.
                if SHARD not in failure.evidence or f" {self._run.checkpoint.folder}/" in failure.evidence:
                    yield JournalEntry("unreadable", self._loading)
            case Exit(failure=failure) if failure and self._saving and self._run.checkpoint.async_save:
                yield JournalEntry("cut_off", self._saving)

    def findings(self, now: float, connected: bool) -> Iterator[JournalEntry]:
        """Not called once the run is stopping, so its last save never prunes a step that a rollback is about to use."""
        if self._prune_due:
            self._prune_due = False
            yield JournalEntry("prune")
