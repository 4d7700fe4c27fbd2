"""Tells the journal of each load and save, and of those that failed."""

from collections.abc import Iterator

from pilothouse_pod.checkpoints.beginning import Beginning
from pilothouse_pod.checkpoints.journal import Entry
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.artifact_format import Exit
from pilothouse_pod.logs.steps import CheckpointEvent
from pilothouse_pod.monitors.monitor import Monitor, News
from pilothouse_pod.node.pod import Pod

UNREADABLE = "checkpoint_unreadable"


class SaveMonitor(Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        self._run = pod.run
        self._loading = self._saving = 0  # steps
        self._unpruned = False

    def hear(self, news: News) -> Iterator[Entry]:
        if not (self._run.checkpoint.folder and engine_of(self._run).checkpoints):
            return
        match news:
            case Beginning(step):
                self._loading = step
            case CheckpointEvent("loaded", _):
                self._loading = 0
                yield Entry("loaded")
            case CheckpointEvent("saving", int(step)):
                self._loading, self._saving = 0, step
                yield Entry("saving", step)
            case CheckpointEvent("saved", int(step)):
                self._saving, self._unpruned = 0 if step >= self._saving else self._saving, True
                yield Entry("saved", step)
            case Exit(outcome="succeeded"):
                yield Entry("prune")
            case Exit(failure=failure) if failure and failure.cause == UNREADABLE and self._loading:
                yield Entry("unreadable", self._loading)
            case Exit(failure=failure) if failure and self._saving and self._run.checkpoint.async_save:
                yield Entry("cut_off", self._saving)

    def findings(self, now: float, connected: bool) -> Iterator[Entry]:
        """Not asked once the run is stopping, so its last save pushes out no step that the user means to go back to."""
        if self._unpruned:
            self._unpruned = False
            yield Entry("prune")
