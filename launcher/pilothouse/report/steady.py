"""The step times of a run once it is past its warm-up: their median, their spread and their outliers."""

import bisect
import itertools
import statistics
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.report.trace import Steps
from pilothouse_pod.telemetry.throughput import warm_up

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
        seconds = steps.seconds[skip:count]
        # A step that was not timed has 0 seconds.
        numbers.extend(itertools.compress(steps.numbers[skip:count], seconds))
        times.extend(filter(None, seconds))
    if not times:
        return None
    ordered = sorted(times)
    median, p5, p95 = statistics.median(ordered), _percentile(ordered, 0.05), _percentile(ordered, 0.95)
    del ordered  # it is large, and the next line builds another list as long
    margin = max(OUTLIER_MARGIN * median, _OUTLIER_DEVIATIONS * statistics.median(abs(time - median) for time in times))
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
        outliers={number: time for number, time in zip(numbers, times, strict=True) if abs(time - median) > margin},
    )


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[round(share * (len(ordered) - 1))]
