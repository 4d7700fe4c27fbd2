"""What one log says about training, kept in arrays, as a long run has millions of steps."""

import itertools
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pilothouse.logs.sizes import LoggedSizes
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.records.set_loss import SetLoss
from pilothouse_pod.telemetry.steps import (
    CheckpointEvent,
    Detail,
    Located,
    MemoryPeaks,
    PreferenceAccuracy,
    Step,
    ValidationLoss,
)

MAX_METRICS = 100  # of one log
Clock = Callable[[int], float]  # the Unix time of the line at an offset
_NOT_LOGGED = -math.inf  # NaN is for a value that was logged, and was not finite


@dataclass
class Steps:
    """Columns of equal length. A time or a duration that is not known is 0."""

    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    seconds: "array[float]" = field(default_factory=lambda: array("d"))
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    ended_at: "array[float]" = field(default_factory=lambda: array("d"))
    grad_norms: "array[float]" = field(default_factory=lambda: array("d"))
    learning_rates: "array[float]" = field(default_factory=lambda: array("d"))
    # The other figures of the steps' lines, by name. A column ends with the last step that logged it.
    metrics: "dict[str, array[float]]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        for column in (self.grad_norms, self.learning_rates):
            _fill(column, len(self.numbers))

    @property
    def columns(self) -> "tuple[array[Any], ...]":
        return self.numbers, self.seconds, self.losses, self.ended_at, self.grad_norms, self.learning_rates

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> "Steps":
        taken = Steps()
        for mine, theirs in zip(self.columns, taken.columns, strict=True):
            theirs.extend(mine[part])
        taken.metrics = {name: _fill(column[:], len(self))[part] for name, column in self.metrics.items()}
        return taken

    def append(self, number: int, seconds: float | None, loss: float | None, at: float) -> None:
        self.numbers.append(number)
        self.seconds.append(seconds or 0.0)
        self.losses.append(_stored(loss))
        self.ended_at.append(at)
        self.grad_norms.append(_NOT_LOGGED)
        self.learning_rates.append(_NOT_LOGGED)

    def extend(self, other: "Steps") -> None:
        for name, column in other.metrics.items():
            _fill(self.metrics.setdefault(name, array("d")), len(self)).extend(column)
        for mine, theirs in zip(self.columns, other.columns, strict=True):
            mine.extend(theirs)

    def by_step(self, column: "array[float]") -> dict[int, float]:
        """The values of a column that were logged; NaN where one was not finite."""
        return {number: value for number, value in zip(self.numbers, column, strict=False) if value != _NOT_LOGGED}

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
    preference_accuracy: dict[int, float] = field(default_factory=dict)
    set_losses: list[SetLoss] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    profiled: list[tuple[int, int]] = field(default_factory=list)  # the first and last step of each profile
    total: int | None = None
    sizes: LoggedSizes = field(default_factory=LoggedSizes)
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    _metrics: "dict[bytes, array[float]]" = field(default_factory=dict)  # the steps' own, by their names as logged
    _last_unnumbered: int = 0
    _repeated_loss: float | None = None  # the validation loss that Lightning is repeating on every line
    _has_validation_lines: bool = False
    _saving_since: float = 0.0
    _saving_step: int = 0
    _saved_at: float = 0.0  # when a save was completed, if no step has come since

    def read(self, chunk: bytes, events: Located, clock: Clock | None = None) -> int:
        """Adds a chunk's events. Returns the offset of its last step, or -1."""
        if not (self.steps or self.unnumbered):
            first_step = next((offset for offset, event in events if isinstance(event, Step)), len(chunk))
            self.sizes.read_header(chunk[:first_step])
        last_step = -1
        for offset, event in events:
            if isinstance(event, Step):
                self._add_step(event, clock(offset) if clock else 0.0)
                last_step = offset
            elif isinstance(event, Detail):
                self._add_detail(event)
            elif isinstance(event, MemoryPeaks):
                self.allocated_bytes = max(self.allocated_bytes, event.allocated_bytes)
                self.reserved_bytes = max(self.reserved_bytes, event.reserved_bytes or 0)
            elif isinstance(event, ValidationLoss):
                self.validation_loss[event.step] = event.loss
                self._has_validation_lines = True
            elif isinstance(event, SetLoss):
                self.set_losses.append(event)
            elif isinstance(event, PreferenceAccuracy):
                self.preference_accuracy[event.step] = event.share
            else:
                self._add_checkpoint(event, clock(offset) if clock else 0.0)
        return last_step

    def _end_save(self, at: float) -> None:
        if self._saving_since and at > self._saving_since:
            self.saves.append((self._saving_since, at))
        self._saving_since = 0.0

    def end(self, at: float) -> None:
        """The attempt ended at this time. If its last save went on in the background, it had to wait for it."""
        if self._saved_at and self.saves and not self._saving_since:
            self.saves[-1] = (self.saves[-1][0], self._saved_at)
        self._end_save(at)

    def _add_step(self, step: Step, at: float) -> None:
        number, total, seconds, loss, batch = step
        if self._saving_since:  # whatever the log says, a save holds training up only until the next step begins
            self._end_save(at - (seconds or 0))
        self._saving_step = 0
        self._saved_at = 0.0
        if number is None:
            self._last_unnumbered += 1
            self.unnumbered.append(self._last_unnumbered, seconds, None, at)
            return
        if total:
            self.total = total
        if batch:
            self.sizes.add_batch(number, batch)
        steps = self.steps
        # Two loggers, or several ranks, may print one step. But after a load, the step was really done again.
        if steps.numbers and steps.numbers[-1] == number and not (self.loads and self.loads[-1][0] == len(steps)):
            steps.ended_at[-1] = at
            if seconds:
                steps.seconds[-1] = seconds
            if loss is not None:
                steps.losses[-1] = _stored(loss)
        else:
            steps.append(number, seconds, loss, at)

    def _add_detail(self, detail: Detail) -> None:
        steps = self.steps
        if detail.grad_norm is not None:
            steps.grad_norms[-1] = _stored(detail.grad_norm)
        if detail.learning_rate is not None:
            steps.learning_rates[-1] = _stored(detail.learning_rate)
        last = len(steps.numbers) - 1
        for name, number in detail.others:
            column, value = self._metrics.get(name), float(number)
            if column is None:
                if len(self._metrics) >= MAX_METRICS:  # as when each line has another number in a name
                    continue
                text = name.decode(errors="replace").strip()
                column = self._metrics[name] = steps.metrics.setdefault(text, array("d"))
            if len(column) != last:  # some steps lacked it, or this one was printed twice
                del _fill(column, last)[last:]
            column.append(value if math.isfinite(value) else math.nan)
        if detail.samples:
            self.sizes.add_consumed_samples(steps.numbers[-1], detail.samples)
        loss = detail.validation_loss
        if loss is not None and math.isfinite(loss) and loss != self._repeated_loss and not self._has_validation_lines:
            self.validation_loss[steps.numbers[-1] - 1] = self._repeated_loss = loss

    def _add_checkpoint(self, event: CheckpointEvent, at: float) -> None:
        step = event.step or 0
        if event.kind == "saving":
            self._saving_since = self._saving_since or at
            self._saving_step = step
        elif event.kind == "scheduled":
            self._end_save(at)
        elif event.kind == "saved":
            if step == self._saving_step:  # and not an earlier save that went on in the background
                self._end_save(at)
                self._saved_at = at
            self.saved.add(step)
        else:
            self._last_unnumbered = step
            self.loads.append((len(self.steps), step))


def _fill(column: "array[float]", length: int) -> "array[float]":
    column.extend(array("d", [_NOT_LOGGED]) * (length - len(column)))
    return column


def _stored(value: float | None) -> float:
    if value is None:
        return _NOT_LOGGED
    return value if math.isfinite(value) else math.nan
