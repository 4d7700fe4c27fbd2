"""How long the rest of a run takes, from what has been measured of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pilothouse.planning.cost import throughput
from pilothouse.planning.cost.likely import NOTHING, Likely
from pilothouse.planning.options import options_of
from pilothouse.planning.plan import why_no_memory
from pilothouse.planning.rules.size_rules import breaches
from pilothouse.planning.timing import Timing, estimated_validation_s
from pilothouse_pod.spec import checkpoints
from pilothouse_pod.spec.flat_settings import speed_settings
from pilothouse_pod.spec.run import Run

# How far off a speed may be that was measured with other settings; docs/train/forecast.md has the measurements.
_CARRIED_DENSE, _CARRIED_MOE, _CARRIED_UNMODELLED = 1.1, 1.3, 2.0
_UNSEEN_PAUSES = Likely(0.01, 0.0, 0.1)  # of a run's time, for saves or for validations
_ESTIMATED_PAUSES = Likely(1.0, 0.5, 3.0)  # assumed: what a save or a validation takes, over the planner's estimate
_PRIOR_S = 2 * 86400  # the published rate of faults weighs no more than this much of the run's own record
_NINE_IN_TEN = 1.645  # standard deviations to each side


@dataclass(frozen=True, kw_only=True)
class Faults:
    """A run's own record. Pauses, changes and the time in a queue are no part of it."""

    trained_s: float = 0.0
    count: int = 0
    lost_s: float | None = None  # in all, to steps done again and restarts. None: not known


@dataclass(frozen=True)
class Measurement:
    """What a run has shown so far."""

    timings: Sequence[Timing] = ()  # one for each group of speed settings that it has had, the newest last
    faults: Faults = Faults()

    def timing_for(self, run: Run) -> Timing | None:
        """As measured with these settings, or carried over from the newest of its model, or else the planner's."""
        wanted = speed_settings(run)
        alike = [(each, each.run) for each in reversed(self.timings) if each.run and _is_alike(each.run, run)]
        for timing, theirs in alike:
            if speed_settings(theirs) == wanted and _routes_unevenly(theirs) == _routes_unevenly(run):
                return _with_pauses_for(run, timing, theirs)
        return _carried_over(run, *alike[0]) if alike else planned_timing(run)

    def time_left(self, run: Run, done: int, last: int) -> Likely | None:
        timing = self.timing_for(run)
        return time_left(timing, done, last, self.faults) if timing else None


def estimate_of(run: Run) -> throughput.Estimate | None:
    """None too for pods on one machine, whatever GPUs their settings name."""
    if run.embedded or why_no_memory(run) or throughput.why_no_speed(run) or any(breaches(run)):
        return None
    return throughput.estimate(run, throughput.anchor_for(run))


def _is_alike(one: Run, other: Run) -> bool:
    first, second = ((each.model and each.model.name, each.platform.name, each.embedded) for each in (one, other))
    return first == second


def _routes_unevenly(run: Run) -> bool:
    """A benchmark gives each expert the same number of tokens, so its speed is not that of the same run in earnest."""
    return bool(run.model and run.model.experts and options_of(run, run.model).real_routing)


def planned_timing(run: Run) -> Timing | None:
    estimate = estimate_of(run)
    if not estimate:
        return None
    rate = estimate.tokens_per_s_per_gpu
    return Timing(run=run, step_s=estimate.step_time_s, low=rate / estimate.high, high=rate / estimate.low)


def _with_pauses_for(run: Run, timing: Timing, theirs: Run) -> Timing:
    """A measured save or validation holds only for another of its kind."""
    saves_alike = (run.checkpoint.async_save, run.gpus) == (theirs.checkpoint.async_save, theirs.gpus)
    validates_alike = run.validation == theirs.validation and speed_settings(run) == speed_settings(theirs)
    return replace(
        timing,
        run=run,
        save_s=timing.save_s if saves_alike else None,
        validation_s=timing.validation_s if validates_alike else None,
        save_every=timing.save_every if run.checkpoint.interval == theirs.checkpoint.interval else 0,
        validate_every=timing.validate_every if validates_alike else 0,
    )


def _carried_over(run: Run, timing: Timing, theirs: Run) -> Timing | None:
    """The planner's model says by how much the other settings are slower. Without it, their tokens for a GPU do."""
    ours, known = estimate_of(run), estimate_of(theirs)
    if ours and ours.cost and known and known.cost:
        slower = ours.cost.total_s / known.cost.total_s
        doubt = _CARRIED_MOE if run.model and run.model.experts else _CARRIED_DENSE
    elif run.step_tokens and theirs.step_tokens:
        slower, doubt = run.step_tokens / run.gpus / (theirs.step_tokens / theirs.gpus), _CARRIED_UNMODELLED
    else:
        return None
    timing = replace(timing, step_s=timing.step_s * slower, low=timing.low / doubt, high=timing.high * doubt)
    return _with_pauses_for(run, timing, theirs)


def time_left(timing: Timing, done: int, last: int, faults: Faults) -> Likely:
    """The seconds from the end of step `done` until the last step is saved."""
    if last <= done:
        return NOTHING
    run = timing.run
    save_every = (run.checkpoint.interval if run else 0) or timing.save_every
    validate_every = (run.validation.interval if run else 0) or timing.validate_every
    saves = _pause(timing.save_s, run.checkpoint.cost.stall_s if run else 0.0).times(_count(save_every, done, last))
    validation = _pause(timing.validation_s, estimated_validation_s(run, timing.step_s))
    pauses = saves + validation.times(_count(validate_every, done, last))
    work_s = (last - done) * timing.step_s + pauses.value
    lost = _lost_to_faults(run, work_s, save_every * timing.step_s, faults)
    if not run:  # so nothing says whether it will save or validate, until it has
        lost += _UNSEEN_PAUSES.times(work_s * [timing.save_s, timing.validation_s].count(None))
    total_s = work_s + lost.value
    less = math.hypot(total_s * (1 - timing.low), pauses.value - pauses.low, lost.value - lost.low)
    more = math.hypot(total_s * (timing.high - 1), pauses.high - pauses.value, lost.high - lost.value)
    return Likely(total_s, total_s - less, total_s + more)


def _pause(measured_s: float | None, estimated_s: float) -> Likely:
    return _ESTIMATED_PAUSES.times(estimated_s) if measured_s is None else Likely.exactly(measured_s)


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
