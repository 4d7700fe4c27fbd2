"""Where the wall time went: spans that neither overlap nor leave gaps, the stalls in them, and their cost."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pilothouse.planning.cost.budget import spare_gpus
from pilothouse.report.history import INTERRUPTED, SUCCEEDED, Attempt, History
from pilothouse_pod.spec.engines import has_silent_work
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.pace import STALL_FACTOR, STALL_S, WARM_UP

PARTS = {
    "useful": "Useful steps",
    "startup": "Start-up",
    "saving": "Saving",
    "stalled": "Stalls",
    "repeated": "Repeated steps",
    "downtime": "Downtime",
    "planned": "Planned stops",
}
_UNTIMED_SHARE = 0.1  # the trainer's timer may leave out this much of the time between two steps


class Stall(NamedTuple):
    step: int  # the first step after it
    start: float
    end: float
    usual_s: float


@dataclass(frozen=True)
class TimeSpan:
    attempt: int  # from 1; the wait for the next attempt belongs to the one before
    part: str
    start: float
    end: float


@dataclass(frozen=True)
class Goodput:
    spans: tuple[TimeSpan, ...]
    stalls: tuple[tuple[int, Stall], ...] = ()  # each after the number of its attempt

    @property
    def wall_s(self) -> float:
        return math.fsum(span.end - span.start for span in self.spans)

    @property
    def fraction(self) -> float:
        return self.seconds("useful") / self.wall_s

    def seconds(self, part: str) -> float:
        return math.fsum(span.end - span.start for span in self.spans if span.part == part)

    def to_json(self) -> dict[str, float]:
        """Scripts add these five parts up to the wall time, so stalls and planned stops are counted in downtime."""
        parts = {f"{part}_s": self.seconds(part) for part in PARTS}
        parts["downtime_s"] += parts.pop("stalled_s") + parts.pop("planned_s")
        return {"fraction": self.fraction, "wall_s": self.wall_s, **parts}


def kept_steps(attempts: Sequence[Attempt]) -> list[int]:
    """How many of each attempt's first steps count. A later attempt did the others again."""
    kept, redone_from = [], math.inf
    for attempt in reversed(attempts):
        kept.append(bisect.bisect_left(attempt.steps.numbers, redone_from))
        redone_from = min(redone_from, attempt.redoes_from)
    return kept[::-1]


def goodput_of(attempts: Sequence[Attempt]) -> Goodput | None:
    """None without a clock."""
    if not attempts or not attempts[0].started_at:
        return None
    untils = [*(attempt.started_at for attempt in attempts[1:]), attempts[-1].ended_at]
    spans: list[TimeSpan] = []
    stalls: list[tuple[int, Stall]] = []
    for number, (attempt, kept, until) in enumerate(zip(attempts, kept_steps(attempts), untils, strict=True), 1):
        own = stalls_of(attempt)
        stalls += [(number, stall) for stall in own]
        spans += _spans(number, attempt, kept, until, own)
    return Goodput(tuple(spans), tuple(stalls)) if spans else None


def _spans(number: int, attempt: Attempt, kept: int, until: float, stalls: Sequence[Stall]) -> list[TimeSpan]:
    steps = attempt.steps
    if steps:
        began = steps.ended_at[0] - steps.seconds[0] * steps.stride
        ends = [
            ("startup", began),
            ("useful", steps.ended_at[kept - 1] if kept else 0),
            ("repeated", steps.ended_at[-1]),
        ]
    else:
        ends = [("startup", attempt.ended_at)]
    if attempt.request and attempt.ending.outcome in (INTERRUPTED, SUCCEEDED):
        ends += [("downtime", attempt.ended_at), ("planned", until)]
    else:
        ends.append(("downtime", until))
    pauses = [TimeSpan(number, "saving", start, end) for start, end in attempt.saves]
    pauses += [TimeSpan(number, "stalled", stall.start, stall.end) for stall in stalls]
    pauses.sort(key=lambda pause: (pause.start, pause.end))
    starts = [pause.start for pause in pauses]
    # Pods' clocks differ a little, so every edge is held inside the attempt.
    edges = {attempt.started_at, *(at for _, at in ends), *starts, *(pause.end for pause in pauses)}
    spans: list[TimeSpan] = []
    for start, end in itertools.pairwise(sorted(edge for edge in edges if attempt.started_at <= edge <= until)):
        pause = bisect.bisect_right(starts, start) - 1
        if pause >= 0 and start < pauses[pause].end:
            part = pauses[pause].part
        else:
            part = next(name for name, part_end in ends if start < part_end)
        spans.append(TimeSpan(number, part, start, end))
    return spans


def stalls_of(attempt: Attempt) -> list[Stall]:
    """Gaps between steps that are far longer than usual, or than the trainer timed, and not a save or a validation."""
    steps, stride = attempt.steps, attempt.steps.stride
    ends = steps.ended_at
    if len(steps) < 3 or not attempt.started_at:
        return []
    usual_s = statistics.median(b - a for a, b in itertools.pairwise(ends))
    if 2 * usual_s < statistics.median(steps.seconds) * stride:
        return []  # the launcher buffers its output, so lines come in bursts
    save_ends = sorted(end for _, end in attempt.saves)
    validated = sorted(attempt.validation_loss)
    found, before_s = [], usual_s
    for index in range(1, len(steps)):
        start, end = ends[index - 1], ends[index]
        if end - start > STALL_S:
            last, step = steps.numbers[index - 1], steps.numbers[index]
            saved = bisect.bisect_right(save_ends, end)
            if saved:
                start = max(start, save_ends[saved - 1])
            gap_s = end - start
            timed_s = steps.seconds[index] * stride
            expected_s = max(usual_s, before_s)
            long = index > WARM_UP and gap_s > max(STALL_FACTOR * expected_s, expected_s + STALL_S)
            untimed = timed_s and gap_s - max(timed_s, usual_s) > max(STALL_S, _UNTIMED_SHARE * gap_s)
            if (long or untimed) and step not in attempt.profiled:
                validating = bisect.bisect_left(validated, last) != bisect.bisect_left(validated, step)
                if not (validating or (attempt.run and has_silent_work(attempt.run, last, step))):
                    found.append(Stall(step, start, end - (usual_s if long else max(timed_s, usual_s)), usual_s))
        before_s = end - start
    return found


def gpu_hours_of(history: History, goodput: Goodput, run: Run, *, useful: bool = False) -> float:
    """Including restarts and the stages around training. With `useful`, only those of the useful steps."""
    held = zip(history.attempts, _held_s(history, goodput, useful), strict=True)
    gpu_s = math.fsum(seconds * (attempt.run or run).gpus for attempt, seconds in held)
    return (gpu_s if useful else gpu_s + history.stage_gpu_s) / 3600


def spare_gpu_hours_of(history: History, goodput: Goodput, run: Run) -> float:
    """Spare nodes leave no record, so these are the ones that `plan` assumes, for as long as the run held its own."""
    held = zip(history.attempts, _held_s(history, goodput, False), strict=True)
    return math.fsum(seconds * spare_gpus(attempt.run or run) for attempt, seconds in held) / 3600


def _held_s(history: History, goodput: Goodput, only_useful: bool) -> list[float]:
    """For how long each attempt held its GPUs."""
    seconds = [0.0] * len(history.attempts)
    for span in goodput.spans:
        if span.part == "useful" or not only_useful:
            attempt = history.attempts[span.attempt - 1]
            end = span.end if attempt.held_gpus else min(span.end, max(attempt.ended_at, span.start))
            seconds[span.attempt - 1] += end - span.start
    return seconds
