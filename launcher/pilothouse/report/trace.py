"""What one log says about training, kept in arrays, as a long run has millions of steps."""

import itertools
import math
from array import array
from dataclasses import dataclass, field

from pilothouse_pod.formats.incidents import Incident
from pilothouse_pod.logs.steps import CheckpointEvent, Event, Memory, Step, ValidationLoss

_NO_LOSS = -math.inf  # not logged, as against NaN, which the trainer computed


@dataclass
class Steps:
    """Columns of equal length. A time or a duration that is not known is 0."""

    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    seconds: "array[float]" = field(default_factory=lambda: array("d"))
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    ended_at: "array[float]" = field(default_factory=lambda: array("d"))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> "Steps":
        return Steps(self.numbers[part], self.seconds[part], self.losses[part], self.ended_at[part])

    def append(self, number: int, seconds: float | None, loss: float | None, at: float) -> None:
        self.numbers.append(number)
        self.seconds.append(seconds or 0.0)
        self.losses.append(_NO_LOSS if loss is None else loss if math.isfinite(loss) else math.nan)
        self.ended_at.append(at)

    def extend(self, other: "Steps") -> None:
        self.numbers.extend(other.numbers)
        self.seconds.extend(other.seconds)
        self.losses.extend(other.losses)
        self.ended_at.extend(other.ended_at)

    def loss(self, index: int) -> float | None:
        """None if it was not logged, and NaN if it was not finite."""
        return None if self.losses[index] == _NO_LOSS else self.losses[index]

    @property
    def stride(self) -> int:
        """The trainer's log interval. A wider gap is one of skipped steps."""
        return max(1, min((b - a for a, b in itertools.pairwise(self.numbers[-4:])), default=1))


@dataclass
class Trace:
    steps: Steps = field(default_factory=Steps)
    unnumbered: Steps = field(default_factory=Steps)  # rank 0's `Step Time` lines, counted on from the loaded step
    loads: list[tuple[int, int]] = field(default_factory=list)  # how many numbered steps came before, and its step
    saves: list[tuple[float, float]] = field(default_factory=list)  # from when to when training stood still
    saved: set[int] = field(default_factory=set)
    validation_loss: dict[int, float] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    total: int | None = None
    batch: int | None = None
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    _counted: int = 0
    _saving_since: float = 0.0
    _saving: int = 0  # the step
    _waited_until: float = 0.0  # for a background save after which no step has come

    def add(self, event: Event, at: float = 0.0) -> None:
        if isinstance(event, Step):
            if self._saving_since:  # whatever the log says, a save holds training up only until the next step begins
                self.end_save(at - (event.seconds or 0))
            self._saving = self._waited_until = 0
            self._step(event, at)
        elif isinstance(event, Memory):
            self.allocated_bytes = max(self.allocated_bytes, event.allocated_bytes)
            self.reserved_bytes = max(self.reserved_bytes, event.reserved_bytes or 0)
        elif isinstance(event, ValidationLoss):
            self.validation_loss[event.step] = event.loss
        else:
            self._checkpoint(event, at)

    def end_save(self, at: float) -> None:
        if self._saving_since and at > self._saving_since:
            self.saves.append((self._saving_since, at))
        self._saving_since = 0.0

    def end(self, at: float) -> None:
        if self._waited_until and self.saves and not self._saving_since:
            self.saves[-1] = (self.saves[-1][0], self._waited_until)
        self.end_save(at)

    def _step(self, step: Step, at: float) -> None:
        number, total, seconds, loss, batch = step
        if number is None:
            self._counted += 1
            self.unnumbered.append(self._counted, seconds, None, at)
            return
        steps = self.steps
        self.total, self.batch = total or self.total, batch or self.batch
        # Two loggers, or several ranks, may print one step. After a load it is the same step done again.
        if steps.numbers and steps.numbers[-1] == number and not (self.loads and self.loads[-1][0] == len(steps)):
            seconds, loss = seconds or steps.seconds[-1], steps.loss(-1) if loss is None else loss
            for column in (steps.numbers, steps.seconds, steps.losses, steps.ended_at):
                column.pop()
        steps.append(number, seconds, loss, at)

    def _checkpoint(self, event: CheckpointEvent, at: float) -> None:
        if event.kind == "saving":
            self._saving_since, self._saving = self._saving_since or at, event.step or 0
        elif event.kind == "scheduled":
            self.end_save(at)
        elif event.kind == "saved":
            if event.step == self._saving:  # and not the one before
                self.end_save(at)
                self._waited_until = at
            self.saved.add(event.step or 0)
        else:
            self._counted = event.step or 0
            self.loads.append((len(self.steps), self._counted))
