"""When a run or a programme will end, and what it will have cost, beside what was planned."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pilothouse.clients.request import Request
from pilothouse.clients.storage import open_storage
from pilothouse.errors import PilothouseError
from pilothouse.planning.cost.budget import budget_of, own_tokens, spare_gpus
from pilothouse.planning.cost.likely import NOTHING, Likely, until_the_last
from pilothouse.planning.estimated_phases import estimated_phases
from pilothouse.planning.time_left import Faults, Measurement, estimate_of, time_left
from pilothouse.planning.timing import StepLines, Timing, measure
from pilothouse.report.goodput import kept_steps
from pilothouse.report.history import FAILED, LOST, RUNNING, SUCCEEDED, Attempt, by_settings
from pilothouse.text import MAX_FILE_BYTES, decoded
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.records.log_lines import CHANGE, RESUME_TEST
from pilothouse_pod.spec.checkpoints import RESTART_S
from pilothouse_pod.spec.recipe import VALUES_FILE
from pilothouse_pod.spec.run import Run

if TYPE_CHECKING:
    from pilothouse.report.model import RunReport

DAY_S = 86400


@dataclass(frozen=True, kw_only=True)
class RunForecast:
    """A figure is None where something that it needs is unknown. Dollars include idle spares, as `plan`'s do."""

    basis: str  # "measured"; "plan" until a step has been timed; "ended" once nothing is left to train
    finish_at: Likely | None = None  # Unix time. None unless it is running, and has not gone silent
    days_left: Likely | None = None  # of training, once it goes on
    days: Likely | None = None  # in all, with its pauses so far
    cost_left_usd: Likely | None = None
    cost_usd: Likely | None = None  # in all
    planned_tokens: int | None = None
    planned_days: Likely | None = None  # the planner's, with nothing measured
    planned_cost_usd: Likely | None = None
    uncounted: tuple[str, ...] = ()  # the phases that these figures leave out

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        if self.finish_at:
            data["finish_at"] = {name: timestamp(at) for name, at in data["finish_at"].items()}
        return data | {"uncounted": list(self.uncounted)}


@dataclass(frozen=True, kw_only=True)
class _Part:
    """A run, or one phase. Its times are in seconds."""

    left: Likely | None
    gpus: int  # that are paid for, with the spares
    tokens: int | None
    planned: Likely | None = None
    planned_gpus: int = 0


def forecast_of(report: "RunReport") -> RunForecast | None:
    measurement = measurement_of(report)
    found = _phases(report, measurement) if report.phases else {"": _begun(report, measurement)}
    parts = {name: part for name, part in found.items() if part}
    if not parts:
        return None
    parents = {phase.name: phase.parent for phase in report.phases} or {"": None}
    left = {name: part.left for name, part in parts.items() if part.left}
    planned = {name: part.planned for name, part in parts.items() if part.planned}
    if not planned.keys() >= left.keys():  # the whole would seem to be over a plan for only some of its phases
        planned = {}
    has_ended = len(left) == len(found) and all(each == NOTHING for each in left.values())
    is_timed = has_ended or any(each != NOTHING for each in left.values())

    def dollars(times: dict[str, Likely], gpus: dict[str, int]) -> Likely | None:
        if report.price is None or not (times and all(gpus[name] for name in times)):
            return None
        return sum((each.times(gpus[name] * report.price / 3600) for name, each in times.items()), NOTHING)

    wall = until_the_last(left, parents) if is_timed else None
    cost = dollars(left, {name: part.gpus for name, part in parts.items()}) if is_timed else None
    spent_s, alive_at = _time_so_far(report)
    spent_usd, is_going = report.spent_usd, report.status == RUNNING and not (has_ended or report.history.silent_s)
    if spent_usd is None and report.price is not None and report.run:
        spent_usd = spent_s * _paid_gpus(report.run) * report.price / 3600
    return RunForecast(
        basis="ended" if has_ended else "measured" if measurement.timings else "plan",
        finish_at=wall.plus(alive_at) if wall and alive_at and is_going else None,
        days_left=wall.times(1 / DAY_S) if wall else None,
        days=wall.plus(spent_s).times(1 / DAY_S) if wall else None,
        cost_left_usd=cost,
        cost_usd=cost.plus(spent_usd or 0) if cost else None,
        planned_tokens=sum(part.tokens or 0 for part in parts.values()) or None,
        planned_days=until_the_last(planned, parents).times(1 / DAY_S) if planned else None,
        planned_cost_usd=dollars(planned, {name: part.planned_gpus for name, part in parts.items()}),
        uncounted=tuple(name for name in found if name and name not in left),
    )


def _begun(report: "RunReport", measurement: Measurement) -> _Part | None:
    """None if its length is not known. Its plan is that of the settings with which it began, for its length now."""
    history, total = report.history, report.history.total_steps
    attempts = () if history.plain else history.attempts
    run = next((each.run for each in reversed(attempts) if each.run), report.run)
    first = next((each.run for each in attempts if each.run and each.steps), run)
    done = report.last_step_trained or report.origin_step or (run.origin.step if run else 0)
    if report.status == SUCCEEDED:
        total = total or done
    if not total:
        return None
    left = None
    if done >= total or report.status == SUCCEEDED:
        left = NOTHING
    elif run:
        left = measurement.time_left(run, _goes_on_from(attempts, done), total)
    elif measurement.timings:
        left = time_left(measurement.timings[-1], done, total, measurement.faults)
    tokens = report.tokens_trained
    if tokens is not None:
        step_tokens = report.tokens_per_step(history.attempts[-1]) if report.steps else run.step_tokens if run else 0
        tokens += max(total - done, 0) * step_tokens
    planned = _planned(first, tokens) if first else None
    return _Part(left=left, gpus=_paid_gpus(run), tokens=tokens, planned=planned, planned_gpus=_paid_gpus(first))


def _goes_on_from(attempts: Sequence[Attempt], done: int) -> int:
    """After a fault or a rollback, the steps since the checkpoint are still to be done again."""
    for attempt in reversed(attempts):
        if attempt.steps:
            if attempt.ending.outcome not in (FAILED, LOST) or not attempt.run:
                return done
            interval = attempt.run.checkpoint.interval
            unannounced = done // interval * interval if interval and not attempt.saved else 0
            return max(attempt.resumed_from, unannounced, *attempt.saved)
        if attempt.resumed_from:
            return attempt.resumed_from
    return done


def _paid_gpus(run: Run | None) -> int:
    return run.gpus + spare_gpus(run) if run else 0


def _planned(run: Run, tokens: int | None) -> Likely | None:
    """As `plan` says it. Whole steps may come to a little more than training.tokens."""
    if tokens and abs(tokens - own_tokens(run)) <= run.step_tokens:
        tokens = own_tokens(run)
    estimate = estimate_of(run) if tokens else None
    budget = budget_of(run, estimate, tokens, None) if estimate else None
    return budget.wall if budget else None


def _phases(report: "RunReport", measurement: Measurement) -> dict[str, _Part | None]:
    trained = {each.name: each.own for each in report.phases if each.own and each.own.history.attempts}
    later = _stored_runs(report) if len(trained) < len(report.phases) else {}
    parts: dict[str, _Part | None] = {}
    for phase in report.phases:
        run = later.get(phase.name) or (phase.own.run if phase.own else None)
        if phase.name in trained:
            parts[phase.name] = _begun(trained[phase.name], measurement)
        elif run and run.own_steps:
            left, tokens = measurement.time_left(run, run.origin.step, run.steps), run.own_steps * run.step_tokens
            if left:
                left = NOTHING if phase.status == SUCCEEDED else left.plus(report.time_to_first_step_s or 0)
            planned, gpus = _planned(run, tokens), _paid_gpus(run)
            parts[phase.name] = _Part(left=left, gpus=gpus, tokens=tokens, planned=planned, planned_gpus=gpus)
        else:
            parts[phase.name] = None
    return parts


def _stored_runs(report: "RunReport") -> dict[str, Run]:
    """A phase that has not begun has no records, so it is rendered from the programme's values, if that can be done."""
    with contextlib.suppress(PilothouseError):
        data = open_storage(report.history.location).read(VALUES_FILE, 0, MAX_FILE_BYTES + 1)
        return _rendered(report.name, decoded(data, VALUES_FILE))
    return {}


@functools.lru_cache(8)
def _rendered(name: str, values: str) -> dict[str, Run]:
    phases = estimated_phases(Request(name=name, documents=(values,)), may_be_refused=True)
    return {each.run.phase.name: each.run for each in phases.rendered}


def _time_so_far(report: "RunReport") -> tuple[float, float]:
    """The seconds since training began, and the time of its last sign of life, or 0."""
    attempts, steps = report.history.attempts, report.steps
    if report.goodput:
        alive_at = max(each.ended_at for each in attempts)
        return alive_at - min(each.started_at for each in attempts), alive_at
    if not steps:
        return 0.0, 0.0
    # A plain log may begin in the middle of its run.
    before_s = steps.numbers[0] * (report.speed.step_time_s or 0)
    if steps.ended_at[0] and steps.ended_at[-1] > steps.ended_at[0]:
        return before_s + steps.ended_at[-1] - steps.ended_at[0], steps.ended_at[-1]
    strides = (later - earlier for earlier, later in itertools.pairwise(steps.numbers))
    return before_s + math.fsum(map(operator.mul, strides, steps.seconds[1:])), 0.0


def measurement_of(report: "RunReport") -> Measurement:
    """Of a programme, that of all its phases."""
    reports = [each.own for each in report.phases if each.own] or [report]
    faults = [_faults(each) for each in reports]
    return Measurement(
        [timing for each in reports for timing in _timings(each)],
        Faults(
            trained_s=math.fsum(each.trained_s for each in faults),
            count=sum(each.count for each in faults),
            lost_s=math.fsum(each.lost_s or 0 for each in faults),
        ),
    )


def _timings(report: "RunReport") -> list[Timing]:
    found = []
    for indices in filter(None, by_settings(report.history.attempts)):
        attempts = [report.history.attempts[index] for index in indices]
        run = report.run if report.history.plain else attempts[-1].run or report.run
        since = max(each.batch_since for each in attempts)
        found.append(measure([_lines(each, since) for each in attempts if each.steps], run))
    return list(filter(None, found))


def _lines(attempt: Attempt, since: int) -> StepLines:
    """From the step at which the batch last changed."""
    steps = attempt.steps
    first = bisect.bisect_left(steps.numbers, since)
    return StepLines(
        numbers=steps.numbers[first:],
        seconds=steps.seconds[first:],
        ended_at=steps.ended_at[first:],
        saved=attempt.saved,
        validated=attempt.validation_loss,
        profiled=attempt.profiled,
    )


def _faults(report: "RunReport") -> Faults:
    attempts, goodput = report.history.attempts, report.goodput
    if not goodput:  # a plain log does not say why it stopped, but only a fault makes it do steps again
        step_s = report.speed.step_time_s or 0
        kept = zip(attempts, kept_steps(attempts), strict=True)
        redone = [(len(each.steps) - count) * each.steps.stride for each, count in kept if count < len(each.steps)]
        trained_s = len(report.steps) * report.steps.stride * step_s
        return Faults(trained_s=trained_s, count=len(redone), lost_s=sum(redone) * step_s + len(redone) * RESTART_S)
    # A start that fails after a fault belongs to that fault. One that fails before any step is a mistake in the values.
    broken: set[int] = set()
    for number, attempt in enumerate(attempts[:-1], 1):
        if _was_a_fault(attempt) and (attempt.steps or number - 1 in broken):
            broken.add(number)
    lost_s = 0.0
    for span in goodput.spans:
        attempt = attempts[span.attempt - 1]
        # Once its GPUs are given up, or it has failed for good, a run waits for the queue or for its user.
        waited = not attempt.held_gpus or bool(attempt.ending.failure and not attempt.ending.will_restart)
        end = min(span.end, max(attempt.ended_at, span.start)) if waited else span.end
        is_after_fault = span.part == "startup" and span.attempt - 1 in broken
        if is_after_fault or (span.part in ("repeated", "downtime") and span.attempt in broken):
            lost_s += end - span.start
    count = sum(bool(attempts[number - 1].steps) for number in broken)
    return Faults(trained_s=goodput.seconds("useful"), count=count, lost_s=lost_s)


def _was_a_fault(attempt: Attempt) -> bool:
    """A preemption is one. A stop that a user asked for is not, nor is the restart that tests a resume."""
    kinds = {each.kind for each in attempt.incidents}
    if attempt.ending.outcome == SUCCEEDED or attempt.stopped_for or RESUME_TEST in kinds:
        return False
    return bool(attempt.ending.failure) or CHANGE not in kinds
