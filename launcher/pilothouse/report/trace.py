"""What one log says about training, kept in arrays, as a long run has millions of steps."""

import itertools
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pilothouse.logs.sizes import Sizes
from pilothouse_pod.formats.incidents import Incident
from pilothouse_pod.logs.steps import CheckpointEvent, Detail, Event, Memory, Step, ValidationLoss

Clock = Callable[[int], float]  # the Unix time of the line at an offset
_NOT_LOGGED = -math.inf  # as against NaN, which the trainer computed


@dataclass
class Steps:
    """Columns of equal length. A time or a duration that is not known is 0."""

    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    seconds: "array[float]" = field(default_factory=lambda: array("d"))
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    ended_at: "array[float]" = field(default_factory=lambda: array("d"))
    grad_norms: "array[float]" = field(default_factory=lambda: array("d"))
    learning_rates: "array[float]" = field(default_factory=lambda: array("d"))

    def __post_init__(self) -> None:
        for column in (self.grad_norms, self.learning_rates):
            column.extend(array("d", [_NOT_LOGGED]) * (len(self.numbers) - len(column)))

    @property
    def columns(self) -> "tuple[array[Any], ...]":
        return self.numbers, self.seconds, self.losses, self.ended_at, self.grad_norms, self.learning_rates

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> "Steps":
        return Steps(*(column[part] for column in self.columns))

    def append(self, number: int, seconds: float | None, loss: float | None, at: float) -> None:
        self.numbers.append(number)
        self.seconds.append(seconds or 0.0)
        self.losses.append(_stored(loss))
        self.ended_at.append(at)
        self.grad_norms.append(_NOT_LOGGED)
        self.learning_rates.append(_NOT_LOGGED)

    def extend(self, other: "Steps") -> None:
        for mine, theirs in zip(self.columns, other.columns, strict=True):
            mine.extend(theirs)

    def by_step(self, column: "array[float]") -> dict[int, float]:
        """The losses, gradient norms or learning rates that were logged; NaN where one was not finite."""
        return {number: value for number, value in zip(self.numbers, column, strict=True) if value != _NOT_LOGGED}

    def loss(self, index: int) -> float | None:
        """None if it was not logged, and NaN if it was not finite."""
        return None if self.losses[index] == _NOT_LOGGED else self.losses[index]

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
    sizes: Sizes = field(default_factory=Sizes)
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    _counted: int = 0
    _repeated_loss: float | None = None  # Lightning's newest validation loss
    _validates: bool = False  # in lines of their own
    _saving_since: float = 0.0
    _saving: int = 0  # the step
    _waited_until: float = 0.0  # for a background save after which no step has come

    def read(self, chunk: bytes, events: list[tuple[int, Event]], clock: Clock | None = None) -> int:
        """Add a chunk's events. Returns the offset of its last step, or -1."""
        steps = [offset for offset, event in events if type(event) is Step]
        if not (self.steps or self.unnumbered):
            self.sizes.read_header(chunk[: steps[0]] if steps else chunk)
        at = 0.0
        for offset, event in events:
            at = clock(offset) if clock and type(event) is not Detail else at
            self.add(event, at)
        self.batch = self.sizes.batch
        return steps[-1] if steps else -1

    def add(self, event: Event, at: float = 0.0) -> None:
        if isinstance(event, Step):
            if self._saving_since:  # whatever the log says, a save holds training up only until the next step begins
                self.end_save(at - (event.seconds or 0))
            self._saving = self._waited_until = 0
            self._step(event, at)
        elif isinstance(event, Detail):
            self._detail(event)
        elif isinstance(event, Memory):
            self.allocated_bytes = max(self.allocated_bytes, event.allocated_bytes)
            self.reserved_bytes = max(self.reserved_bytes, event.reserved_bytes or 0)
        elif isinstance(event, ValidationLoss):
            self.validation_loss[event.step], self._validates = event.loss, True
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
        if batch:
            self.sizes.told(number, batch)
        # Two loggers, or several ranks, may print one step. After a load it is the same step done again.
        if steps.numbers and steps.numbers[-1] == number and not (self.loads and self.loads[-1][0] == len(steps)):
            steps.seconds[-1], steps.ended_at[-1] = seconds or steps.seconds[-1], at
            steps.losses[-1] = steps.losses[-1] if loss is None else _stored(loss)
        else:
            steps.append(number, seconds, loss, at)

    def _detail(self, detail: Detail) -> None:
        steps = self.steps
        if detail.grad_norm is not None:
            steps.grad_norms[-1] = _stored(detail.grad_norm)
        if detail.learning_rate is not None:
            steps.learning_rates[-1] = _stored(detail.learning_rate)
        if detail.samples:
            self.sizes.consumed(steps.numbers[-1], detail.samples)
        loss = detail.validation_loss
        if loss is not None and math.isfinite(loss) and loss != self._repeated_loss and not self._validates:
            self.validation_loss[steps.numbers[-1] - 1] = self._repeated_loss = loss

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


def _stored(value: float | None) -> float:
    return _NOT_LOGGED if value is None else value if math.isfinite(value) else math.nan
