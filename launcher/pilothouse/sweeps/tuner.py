"""Finding a run's fastest layout by trials. Each is a case of a matrix that grows by one after every result.

The choice of a trial depends only on the results before it. So a second command makes the same choices, finds their
recorded results, and continues where the first one stopped.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pilothouse.clients.request import Request
from pilothouse.errors import InputError, PilothouseError
from pilothouse.local.runner import local_request
from pilothouse.planning.cost.budget import own_tokens
from pilothouse.planning.cost.throughput import why_no_speed
from pilothouse.planning.forecast import Forecast, forecast_for
from pilothouse.planning.plan import plan_for, why_no_memory
from pilothouse.planning.search import trials
from pilothouse.planning.search.suggestions import (
    MAX_SHARE,
    Suggestion,
    confirmed,
    effect_of,
    kind_of,
    search,
    suggestion_of,
)
from pilothouse.planning.time_left import Measurement
from pilothouse.planning.timing import measured_at
from pilothouse.report.build import report_for
from pilothouse.sweeps.backends import Backend
from pilothouse.sweeps.preparation import PreparedCase, prepare_request
from pilothouse.sweeps.records import RecordFolder
from pilothouse.sweeps.references import References
from pilothouse.sweeps.scheduler import Scheduler, SchedulerOptions
from pilothouse.sweeps.trial_values import changed, trial_values
from pilothouse.sweeps.verdicts import ERROR, CaseResult, next_phase
from pilothouse.values.rendering import given_values
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.throughput import warm_up

_CANDIDATES = 30
_CAUTIOUS_CANDIDATES = 10  # these still work if CUDA graphs or a token dispatcher fail on these GPUs
_STARTUP_S = 600  # assumed for the first trial


@dataclass(frozen=True, kw_only=True)
class TrialOutcome:
    name: str
    trial: trials.LayoutTrial
    expected: float | None  # tokens/s/GPU, from the cost model as corrected by the earlier trials
    reason: str  # why it failed
    artifacts: str
    gpu_hours: float
    reused: bool  # an earlier command ran it


class Tuner:
    def __init__(self, request: Request, out: Path, *, steps: int, local: bool) -> None:
        """Raises InputError for a run that cannot be tuned, before anything starts."""
        self.name = f"tune-{request.name}"
        self.outcomes: list[TrialOutcome] = []
        self.stop_reason = ""
        self._out, self._steps, self._local = out, steps, local
        self._request = local_request(request, out / "prepared") if local else request
        self._plan = plan = plan_for(self._request)
        run = plan.run
        why = why_no_memory(run)
        if why:
            raise InputError(f"this run cannot be tuned, as {why}; compare layouts with `pilothouse matrix`")
        if plan.layout_problems:
            problems = "".join(f"\n- {problem}" for problem in plan.layout_problems)
            raise InputError(f"tuning starts from the run's own layout, which is not valid:{problems}")
        if not local and not (run.artifacts.url or run.embedded):
            raise InputError("tune reads each trial's speed from a bucket; add --bucket")
        self.given = given_values(request)
        # The batch decides what the model learns, so the search may not round it.
        self._run = dataclasses.replace(run, asked=(*run.asked, "globalBatchSize"))
        self._trial_values = trial_values(self.given, run, steps)
        self._candidates: dict[float, list[Suggestion]] = {}
        self.start = suggestion_of(self._run, self._run)
        self._start_is_valid = plan.valid
        self._prepare(self.start)  # so that a refusal of the trial's values comes now

    @property
    def best(self) -> TrialOutcome | None:
        return max((each for each in self.outcomes if each.trial.rate), key=lambda each: each.trial.rate, default=None)

    @property
    def gpu_hours(self) -> float:
        return math.fsum(each.gpu_hours for each in self.outcomes)

    def forecast(self, price: float | None) -> Forecast | None:
        """The whole run with the fastest layout, at the speed that its trial measured."""
        if not self.best:
            return None
        run = self.best.trial.layout.run
        step_s = run.step_tokens / run.gpus / self.best.trial.rate
        plan = forecast_for(dataclasses.replace(self._plan, run=run), tokens=own_tokens(run) or None, price=price)
        return plan.given(Measurement([measured_at(run, step_s, self._steps - warm_up(self._steps))]))

    def run(
        self,
        folder: RecordFolder,
        backend: Backend,
        max_trials: int,
        budget: float | None,
        on_change: Callable[[CaseResult], None],
    ) -> Iterator[TrialOutcome]:
        """`budget` is in GPU-hours. No trial starts that is likely to exceed it, and none is cut short."""
        self.stop_reason = f"the budget of {counted(max_trials, 'trial')} is spent"
        while len(self.outcomes) < max_trials:
            layout = self._next()
            if not layout:
                self.stop_reason = "no other layout is valid and fits"
                return
            case, expected = self._prepare(layout), self._expected(layout)
            record = folder.records.get(case.name)
            known = bool(record and record.fingerprint == case.fingerprint and record.runs)
            hours = self._likely_hours(layout)
            if budget is not None and not known and self.gpu_hours + hours > budget:
                self.stop_reason = (
                    f"another trial would take about {hours:.3g} GPU-hours, and so exceed the budget of {budget:g}"
                )
                return
            finished = bool(known and record and not next_phase(case, record))
            scheduler = Scheduler([case], folder, backend, References(self._out, False), SchedulerOptions())
            scheduler.load_earlier_runs(folder.records if finished else [case.name])
            scheduler.run(on_change)
            self.outcomes.append(self._outcome(layout, scheduler.results[case.name], expected, reused=finished))
            yield self.outcomes[-1]

    def _next(self) -> Suggestion | None:
        done = [each.trial for each in self.outcomes]
        if not done and self._start_is_valid:
            return self.start
        limit = trials.memory_limit(done, MAX_SHARE)
        if limit not in self._candidates:
            self._candidates[limit] = []
            for cautious, count in ((False, _CANDIDATES), (True, _CAUTIOUS_CANDIDATES)):
                found = search(self._run, self._plan.env, limit, cautious=cautious, kind=_variety)
                self._candidates[limit] += confirmed(self._request, itertools.islice(found, count), count)
        tried = [effect_of(each.layout.run) for each in done]
        untried = [one for one in self._candidates[limit] if effect_of(one.run) not in tried]
        return trials.next_trial(untried, done) if untried else None

    def _prepare(self, layout: Suggestion) -> PreparedCase:
        run = layout.run
        digest = hashlib.sha256(repr(effect_of(run)).encode()).hexdigest()[:4]
        name = f"{run.layout.label().lower().replace(' ', '-')}-mbs{run.micro_batch_size}-{digest}"
        request = Request(name=name, namespace=self._request.namespace).with_values(
            changed(self._trial_values, layout.values)
        )
        return prepare_request(self.name, name, request, self._local)

    def _expected(self, layout: Suggestion) -> float | None:
        done = [each.trial for each in self.outcomes]
        if (self._local or why_no_speed(layout.run)) and not self.best:
            return None
        return math.exp(trials.corrected([layout], done)[0][0])

    def _likely_hours(self, layout: Suggestion) -> float:
        spent = [each.gpu_hours for each in self.outcomes if each.trial.rate]
        if spent:
            return max(spent)
        step_s = layout.cost.total_s if layout.cost else 0
        startup_s = 0 if self._local else _STARTUP_S
        return layout.run.gpus * (self._steps * step_s + startup_s) / 3600

    def _outcome(self, layout: Suggestion, result: CaseResult, expected: float | None, *, reused: bool) -> TrialOutcome:
        record = result.runs[0] if result.runs else None
        if result.status == ERROR or (record and result.completed and record.unread):
            raise PilothouseError(
                f"trial {result.name} gave no result: {result.reason}. Repeat the command to continue"
            )
        rate = (result.figures.tokens_per_s_per_gpu or 0.0) if result.completed else 0.0
        hours, cause = 0.0, ""
        if record:
            hours = layout.run.gpus * (record.finished_at - record.started_at) / 3600  # with its time in the queue
            with contextlib.suppress(PilothouseError):
                report = report_for(record.artifacts)
                hours = report.gpu_hours() or hours
                cause = report.history.failure.cause if report.history.failure else ""
        return TrialOutcome(
            name=result.name,
            trial=trials.LayoutTrial(layout=layout, rate=rate, out_of_memory=not rate and cause == "gpu_out_of_memory"),
            expected=expected,
            reason="" if rate else (result.reason or "it logged no step after its warm-up"),
            artifacts=record.artifacts if record else "",
            gpu_hours=hours,
            reused=reused,
        )


def _variety(run: Run) -> Hashable:
    return kind_of(run), run.micro_batch_size
