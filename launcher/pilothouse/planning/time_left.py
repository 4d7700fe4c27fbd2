"""How long the rest of a run takes, from what has been measured of it."""

import math
from dataclasses import dataclass

from pilothouse.planning.cost import throughput
from pilothouse.planning.cost.likely import NOTHING, Likely
from pilothouse.planning.plan import why_no_memory
from pilothouse.planning.rules.size_rules import breaches
from pilothouse.planning.timing import Timing, estimated_validation_s
from pilothouse_pod.spec import checkpoints
from pilothouse_pod.spec.run import Run

_PRIOR_S = 2 * 86400  # the published rate of faults weighs no more than this much of the run's own record
_NINE_IN_TEN = 1.645  # standard deviations to each side


@dataclass(frozen=True, kw_only=True)
class Faults:
    """A run's own record. Pauses, changes and the time in a queue are no part of it."""

    trained_s: float = 0.0
    count: int = 0
    lost_s: float | None = None  # in all, to steps done again and restarts. None: not known


def estimate_of(run: Run) -> throughput.Estimate | None:
    if why_no_memory(run) or throughput.why_no_speed(run) or any(breaches(run)):
        return None
    return throughput.estimate(run, throughput.anchor_for(run))


def planned_timing(run: Run) -> Timing | None:
    """The planner's, with nothing measured."""
    estimate = None if run.embedded else estimate_of(run)
    if not estimate:
        return None
    rate = estimate.tokens_per_s_per_gpu
    return Timing(run=run, step_s=estimate.step_time_s, low=rate / estimate.high, high=rate / estimate.low)


def time_left(timing: Timing, done: int, last: int, faults: Faults = Faults()) -> Likely:
    """The seconds from the end of step `done` until the last step is saved."""
    if last <= done:
        return NOTHING
    run = timing.run
    save_every = run.checkpoint.interval if run else timing.save_every
    validate_every = run.validation.interval if run else timing.validate_every
    save_s, validation_s = timing.save_s, timing.validation_s
    if save_s is None:
        save_s = run.checkpoint.cost.stall_s if run else 0.0
    if validation_s is None:
        validation_s = estimated_validation_s(run, timing.step_s)
    work_s = (last - done) * timing.step_s
    work_s += _count(save_every, done, last) * save_s + _count(validate_every, done, last) * validation_s
    lost = _lost_to_faults(run, work_s, save_every * timing.step_s, faults)
    total_s = work_s + lost.value
    less = math.hypot(total_s * (1 - timing.low), lost.value - lost.low)
    more = math.hypot(total_s * (timing.high - 1), lost.high - lost.value)
    return Likely(total_s, total_s - less, total_s + more)


def _count(interval: int, done: int, last: int) -> int:
    """One comes at each multiple of the interval, and one at the end."""
    return -(-last // interval) - done // interval if interval else 0


def _lost_to_faults(run: Run | None, work_s: float, between_saves_s: float, faults: Faults) -> Likely:
    """Faults come at random, at a rate that is itself uncertain: a gamma prior, and the run's own count."""
    between_s = math.inf
    if run and not run.embedded:
        between_s = checkpoints.seconds_between_faults(run.nodes, run.capacity.preemptions_per_node_day)
    prior_s = min(between_s, _PRIOR_S)
    seen = prior_s / between_s + faults.count
    if not seen:
        return NOTHING
    each_s = min(between_saves_s, work_s) / 2 + checkpoints.RESTART_S
    each_s += run.checkpoint.cost.background_s if run else 0.0
    if faults.lost_s is not None:
        each_s = (each_s * prior_s / between_s + faults.lost_s) / seen
    expected = seen * work_s / (prior_s + faults.trained_s)
    spread = _NINE_IN_TEN * math.sqrt(expected + expected**2 / seen)
    return Likely(expected, max(expected - spread, 0.0), expected + spread).times(each_s)
