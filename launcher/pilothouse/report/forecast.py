"""When a run or a programme will end, and what it will have cost, beside what was planned."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pilothouse.planning.cost.budget import own_tokens
from pilothouse.planning.cost.likely import NOTHING, Likely
from pilothouse.planning.time_left import Faults, planned_timing, time_left
from pilothouse.planning.timing import StepLines, Timing, measure
from pilothouse.report.history import RUNNING, SUCCEEDED
from pilothouse_pod.records.artifact_format import timestamp

if TYPE_CHECKING:
    from pilothouse.report.model import RunReport

DAY_S = 86400


@dataclass(frozen=True, kw_only=True)
class RunForecast:
    """A figure is None where something that it needs is unknown. Dollars are for the run's own GPUs, as `cost_usd`."""

    basis: str  # "measured"; "plan" until a step has been timed; "ended" once nothing is left to train
    finish_at: Likely | None = None  # Unix time. None unless it is running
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


def forecast_of(report: "RunReport") -> RunForecast | None:
    history, run = report.history, report.run
    if report.phases or not history.total_steps:
        return None
    done = report.last_step_trained or report.origin_step
    planned = planned_timing(run) if run else None
    timing = timing_of(report) or planned
    has_ended = report.status == SUCCEEDED or done >= history.total_steps
    left = NOTHING if has_ended else None
    if timing and not has_ended:
        left = time_left(timing, done, history.total_steps, faults_of(report))
    plan = time_left(planned, report.origin_step, history.total_steps) if planned else None
    per_s = run.gpus * report.price / 3600 if run and report.price is not None else None
    alive_at = max((each.ended_at for each in history.attempts), default=0.0)
    return RunForecast(
        basis="ended" if has_ended else "measured" if timing and timing.steps else "plan",
        finish_at=left.plus(alive_at) if left and alive_at and report.status == RUNNING else None,
        days_left=left.times(1 / DAY_S) if left else None,
        days=left.plus(report.goodput.wall_s).times(1 / DAY_S) if left and report.goodput else None,
        cost_left_usd=left.times(per_s) if left and per_s is not None else None,
        cost_usd=left.times(per_s).plus(report.cost_usd or 0) if left and per_s is not None else None,
        planned_tokens=own_tokens(run) or None if run else None,
        planned_days=plan.times(1 / DAY_S) if plan else None,
        planned_cost_usd=plan.times(per_s) if plan and per_s is not None else None,
    )


def timing_of(report: "RunReport") -> Timing | None:
    lines = [
        StepLines(
            numbers=each.steps.numbers,
            seconds=each.steps.seconds,
            ended_at=each.steps.ended_at,
            saved=each.saved,
            validated=each.validation_loss,
        )
        for each in report.history.attempts
    ]
    return measure(lines, report.run)


def faults_of(report: "RunReport") -> Faults:
    attempts, goodput = report.history.attempts, report.goodput
    if not goodput:
        return Faults()
    broken = {number for number, each in enumerate(attempts[:-1], 1) if each.ending.failure and not each.request}
    lost: Sequence[float] = [
        span.end - span.start
        for span in goodput.spans
        if (span.attempt in broken and span.part in ("repeated", "downtime"))
        or (span.attempt - 1 in broken and span.part == "startup")
    ]
    return Faults(trained_s=goodput.seconds("useful"), count=len(broken), lost_s=math.fsum(lost))
