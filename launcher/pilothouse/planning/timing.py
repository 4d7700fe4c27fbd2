"""What a run's steps, saves and validations take, measured from the times of its step lines."""

import bisect
import heapq
import itertools
import math
import operator
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import steps_of_a_validation
from pilothouse_pod.telemetry.throughput import warm_up

_MOST_GAPS = 20_000  # the newest; more would only slow a report down
# The range of the later steps over the first ones, from replays of public logs. Experts speed up as routing settles.
_LOW, _LOW_MOE, _HIGH = 0.95, 0.85, 1.06
_ROUTING_SETTLES = 1000  # steps
_ONE_OFFS = 2  # so many long gaps may be accidents. More are the run's habit


@dataclass(frozen=True, kw_only=True)
class StepLines:
    """Those of one attempt. A duration or a time that is not known is 0."""

    numbers: Sequence[int]
    seconds: Sequence[float]  # for each step, as the trainer timed it
    ended_at: Sequence[float]
    saved: Collection[int] = ()  # the steps after which it is known to have saved
    validated: Collection[int] = ()
    profiled: Collection[int] = ()  # the steps that a profile slowed


@dataclass(frozen=True, kw_only=True)
class Timing:
    run: Run | None  # the settings that it holds for
    step_s: float
    low: float  # over `step_s`: the range of the mean step from here on
    high: float
    steps: int = 0  # how many were measured. 0: it is the planner's estimate
    save_s: float | None = None  # None: not measured
    validation_s: float | None = None
    save_every: int = 0  # these two as the log shows them
    validate_every: int = 0


def measure(attempts: Sequence[StepLines], run: Run | None) -> Timing | None:
    """The attempts must have had the same speed settings. None if they have no timed step after their warm-up.

    It goes by the clock where there is one, since trainers leave saves, validations and logging out of a step's time.
    """
    saves = [_places(each, each.saved, run.checkpoint.interval if run else 0) for each in attempts]
    validations = [_places(each, each.validated, run.validation.interval if run else 0) for each in attempts]
    gaps: list[tuple[int, float]] = []
    wanted = min(max(sum(len(each.numbers) for each in attempts) // 2, 1), _MOST_GAPS)
    for lines, saved, validated in reversed(list(zip(attempts, saves, validations, strict=True))):
        has_clock = _has_clock(lines)
        busy = saved | validated | _places(lines, [step - 1 for step in lines.profiled]) if has_clock else set()
        plain = [index for index in _warm(lines)[::-1][: wanted + len(busy)] if index not in busy]
        gaps += filter(None, (_gap(lines, index, has_clock) for index in plain[: wanted - len(gaps)]))
    if not gaps:
        return None
    each_s = [seconds / steps for steps, seconds in gaps]
    longest = heapq.nlargest(_ONE_OFFS + 1, each_s)[-1] if len(gaps) > 2 * _ONE_OFFS else statistics.median(each_s)
    steps = sum(count for count, _ in gaps)
    step_s = math.fsum(min(seconds, count * longest) for count, seconds in gaps) / steps
    if step_s <= 0:
        return None
    save_s, validation_s, both_s = (
        _added_s(attempts, map(combine, saves, validations), step_s)
        for combine in (operator.sub, lambda saved, validated: validated - saved, operator.and_)
    )
    if both_s is not None:  # one of the two may never come by itself
        if validation_s is None:
            validation_s = estimated_validation_s(run, step_s) if save_s is None else max(both_s - save_s, 0)
            validation_s = min(validation_s, both_s)
        if save_s is None:
            save_s = max(both_s - validation_s, 0)
    last = max(each.numbers[-1] for each in attempts if each.numbers)
    return replace(
        measured_at(run, step_s, steps),
        save_s=save_s,
        validation_s=validation_s,
        save_every=_interval([step for each in attempts for step in each.saved], last),
        validate_every=_interval([step for each in attempts for step in each.validated], last),
    )


def measured_at(run: Run | None, step_s: float, steps: int = 1) -> Timing:
    """Where only the time of a step is known."""
    low = _LOW_MOE if run and run.model and run.model.experts and steps < _ROUTING_SETTLES else _LOW
    return Timing(run=run, step_s=step_s, low=low, high=_HIGH, steps=steps)


def estimated_validation_s(run: Run | None, step_s: float) -> float:
    return steps_of_a_validation(run) * step_s if run else 0.0


def _has_clock(lines: StepLines) -> bool:
    """Not if the lines came in a burst, far faster than the trainer timed their steps."""
    if not (lines.ended_at and all(lines.ended_at)):
        return False
    timed_s = statistics.median(lines.seconds[-9:]) * (len(lines.numbers) - 1)
    return lines.ended_at[-1] - lines.ended_at[0] > timed_s / 2


def _warm(lines: StepLines) -> range:
    return range(warm_up(len(lines.numbers)), len(lines.numbers))


def _gap(lines: StepLines, index: int, has_clock: bool) -> tuple[int, float] | None:
    """The steps and the seconds from the line before to this one."""
    numbers = lines.numbers
    steps = numbers[index] - numbers[index - 1]
    if index > 1:  # a gap that is wider than the one before it holds skipped steps, which take no time
        steps = min(steps, numbers[index - 1] - numbers[index - 2])
    if steps <= 0:
        return None
    if has_clock:
        seconds = lines.ended_at[index] - lines.ended_at[index - 1]
        return (steps, seconds) if seconds >= 0 else None  # the clock was put back
    return (steps, steps * lines.seconds[index]) if lines.seconds[index] else None


def _places(lines: StepLines, logged: Collection[int], interval: int = 0) -> set[int]:
    """The indices of the lines that follow those steps, or else the multiples of the interval."""
    numbers = lines.numbers
    if not logged and interval and numbers:
        logged = range(-(-numbers[0] // interval) * interval, numbers[-1], interval)
    return {bisect.bisect_right(numbers, step) for step in logged} - {0, len(numbers)}


def _added_s(attempts: Sequence[StepLines], places: Iterable[set[int]], step_s: float) -> float | None:
    """What the pause at one of those places adds to its gap."""
    added = []
    for lines, own in zip(attempts, places, strict=True):
        for index in sorted(own) if _has_clock(lines) else ():
            gap = _gap(lines, index, has_clock=True)
            if gap and index in _warm(lines):
                added.append(gap[1] - gap[0] * step_s)
    # The first one also compiles kernels or plans the files.
    return max(statistics.median(added[1:] or added), 0.0) if added else None


def _interval(steps: Collection[int], last: int) -> int:
    """One that came out of turn, as at a stop, must not pass for the rule."""
    edges = [0, *sorted(set(steps) - {0})]
    recent = [later - earlier for earlier, later in itertools.pairwise(edges[-10:])]
    return max(statistics.median_high(recent), last - edges[-1]) if recent else 0
