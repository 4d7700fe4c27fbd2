"""When training stood still between two steps, by the clock of the log and not by the trainer's own timer."""

import bisect
import itertools
import statistics
from typing import NamedTuple

from pilothouse.report.history import Attempt
from pilothouse_pod.engines.record import has_silent_work
from pilothouse_pod.speed.pace import STALL_FACTOR, STALL_S, WARM_UP

_UNTIMED_SHARE = 0.1  # of a gap, beyond which what the trainer's timer left out is no bookkeeping


class Stall(NamedTuple):
    step: int  # that ended it
    start: float
    end: float
    usual_s: float


def stalls_of(attempt: Attempt) -> list[Stall]:
    """A gap far longer than its neighbours, or than the trainer timed. Saves and validations are no stalls."""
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
            start = max(start, save_ends[saved - 1]) if saved else start
            gap_s, timed_s, expected_s = end - start, steps.seconds[index] * stride, max(usual_s, before_s)
            long = index > WARM_UP and gap_s > max(STALL_FACTOR * expected_s, expected_s + STALL_S)
            untimed = timed_s and gap_s - max(timed_s, usual_s) > max(STALL_S, _UNTIMED_SHARE * gap_s)
            busy = bisect.bisect_left(validated, last) != bisect.bisect_left(validated, step)
            if (long or untimed) and not (busy or (attempt.run and has_silent_work(attempt.run, last, step))):
                found.append(Stall(step, start, end - (usual_s if long else max(timed_s, usual_s)), usual_s))
        before_s = end - start
    return found
