"""How far training has come, from the notes that the pods share. Times are monotonic seconds."""

from pilothouse_pod.formats.run import Run

# Kind, step and total. The kind is step, a CheckpointEvent's, validated, stopped, or alive for any other work.
Note = tuple[str, int | None, int | None]


class Progress:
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
