"""What one log says about training, kept in arrays, as a long run has millions of steps."""

import bisect
import itertools
import math
import statistics
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pilothouse.logs.sizes import LoggedSizes
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.telemetry.steps import CheckpointEvent, Detail, Event, MemoryPeaks, Step, ValidationLoss
from pilothouse_pod.telemetry.throughput import warm_up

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
    sizes: LoggedSizes = field(default_factory=LoggedSizes)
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
        elif isinstance(event, MemoryPeaks):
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


OUTLIER_MARGIN = 0.1  # an outlier lies this far from the median, and also far outside the usual scatter
_OUTLIER_DEVIATIONS = 7.5  # median absolute deviations: five standard deviations of a normal distribution


@dataclass(frozen=True, kw_only=True)
class Steady:
    first: int
    last: int
    steps: int
    warm_up_steps: int  # left out, over all attempts
    median_s: float
    mean_s: float
    min_s: float
    p5_s: float
    p95_s: float
    max_s: float
    outliers: dict[int, float]  # step -> seconds


def steady_state(
    attempts: Sequence[Steps], kept: Sequence[int], *, since: int = 0, warm: bool = False
) -> Steady | None:
    """Over the first `kept` steps of each attempt, without its warm-up. None if that leaves no timed step.

    Steps before `since` are left out too. `warm` says that the attempts have no warm-up.
    """
    numbers, times, left_out = array("q"), array("d"), 0
    for steps, count in zip(attempts, kept, strict=True):
        skip = 0 if warm else min(warm_up(len(steps)), count)
        left_out += skip
        skip = max(skip, bisect.bisect_left(steps.numbers, since))
        timed = [index for index in range(skip, count) if steps.seconds[index]] if 0 in steps.seconds else None
        numbers.extend(steps.numbers[skip:count] if timed is None else (steps.numbers[index] for index in timed))
        times.extend(steps.seconds[skip:count] if timed is None else (steps.seconds[index] for index in timed))
    if not times:
        return None
    ordered = sorted(times)
    median, p5, p95 = statistics.median(ordered), _percentile(ordered, 0.05), _percentile(ordered, 0.95)
    del ordered
    reach = max(OUTLIER_MARGIN * median, _OUTLIER_DEVIATIONS * statistics.median(abs(time - median) for time in times))
    return Steady(
        first=min(numbers),
        last=max(numbers),
        steps=len(times),
        warm_up_steps=left_out,
        median_s=median,
        mean_s=statistics.fmean(times),
        min_s=min(times),
        p5_s=p5,
        p95_s=p95,
        max_s=max(times),
        outliers={number: time for number, time in zip(numbers, times, strict=True) if abs(time - median) > reach},
    )


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[round(share * (len(ordered) - 1))]
