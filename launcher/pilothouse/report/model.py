"""The report, and its JSON form."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pilothouse.planning.cost.published import Published
from pilothouse.report.events import events_of, settings_with
from pilothouse.report.forecast import RunForecast, forecast_of
from pilothouse.report.goodput import Goodput, gpu_hours_of, kept_steps, spare_gpu_hours_of
from pilothouse.report.history import SUCCEEDED, Attempt, History
from pilothouse.report.steady import Steady
from pilothouse.report.trace import Steps
from pilothouse_pod.records.artifact_format import Failure, timestamp
from pilothouse_pod.records.scores import Score
from pilothouse_pod.records.set_loss import SetLoss
from pilothouse_pod.spec.checkpoints import best_interval_s
from pilothouse_pod.spec.run import Run, Span
from pilothouse_pod.telemetry.throughput import Speed


@dataclass(frozen=True, kw_only=True)
class SaveFigures:
    saves: int
    stall_s: float  # their median
    interval: int  # steps
    best_interval: int


@dataclass(frozen=True, kw_only=True)
class PhaseReport:
    """Its steps are on the programme's curve."""

    name: str
    parent: str | None
    status: str  # a run's, or "not started", or "waiting" once its data is ready
    on_curve: bool  # the last phase descends from it
    is_current: bool
    own: "RunReport | None"  # as its folder gives it
    report: "RunReport | None" = None  # the same, with `step_offset` added to its steps
    step_offset: int = 0
    first_step: int | None = None  # these two of the steps that it has trained
    last_step: int | None = None
    planned_last_step: int | None = None

    @property
    def tokens(self) -> int | None:
        return self.own.tokens_trained if self.own else 0

    def to_json(self, price: float | None) -> dict[str, Any]:
        report = self.report
        hours = report.gpu_hours() if report else None
        data = {key: value for key, value in vars(self).items() if key not in ("own", "report", "is_current")}
        data |= {
            "tokens": self.tokens,
            "location": report.history.location if report else None,
            "failure": _failure(report.history.failure) if report else None,
            "task": report.run.task if report and report.run else None,
            "gpus": report.run.gpus if report and report.run else None,
            **dataclasses.asdict(report.speed if report else Speed()),
            "final_loss": finite(report.final_loss) if report else None,
            "final_validation_loss": finite(report.final_validation_loss) if report else None,
            "goodput": report.goodput.to_json() if report and report.goodput else None,
            "gpu_hours": hours,
            "cost_usd": None if hours is None or price is None else hours * price,
        }
        return data | report.curves_json() if report and not self.on_curve else data


@dataclass(frozen=True, kw_only=True)
class RunReport:
    history: History
    run: Run | None  # the settings that the figures were computed for
    steps: Steps  # each step once: if a step was done again, the last time
    steady: Steady | None
    measured_from: int  # the first step under those settings
    speed: Speed
    published: Published | None
    goodput: Goodput | None
    warnings: tuple[str, ...]
    price: float | None = None  # dollars for a GPU-hour
    phases: tuple[PhaseReport, ...] = ()  # of a programme

    @property
    def status(self) -> str:
        """succeeded, failed, interrupted or running."""
        return self.history.status

    @property
    def name(self) -> str:
        return self.run.name if self.run else self.history.location

    @property
    def is_training(self) -> bool:
        """Whether it is run for its model, and not as a benchmark."""
        return bool(self.phases or (self.run and self.run.mode == "train"))

    @property
    def origin_step(self) -> int:
        return self.history.origin_step

    @property
    def last_step_trained(self) -> int | None:
        """A trainer that logs every tenth step may not have logged its last."""
        if not self.steps:
            return None
        last, total = self.steps.numbers[-1], self.history.total_steps or 0
        has_ended = self.history.attempts[-1].ending.outcome == SUCCEEDED
        return total if has_ended and 0 < total - last < self.steps.stride else last

    def tokens_by_step(self) -> Iterator[int]:
        """The run's own tokens up to each of `steps`, from its origin and without skipped steps. Empty if not known."""
        attempts, offset = self.history.attempts, self.history.step_offset
        kept = [(each, count) for each, count in zip(attempts, kept_steps(attempts), strict=True) if count]
        if not all(self.tokens_per_step(attempt) for attempt, _ in kept):
            return
        tokens, last = 0, offset + self.origin_step
        for attempt, count in kept:
            per_step = self.tokens_per_step(attempt)
            skips = sorted(attempt.run.checkpoint.skip_steps) if attempt.run else []
            for step in attempt.steps.numbers[:count]:
                steps = step - last
                if skips and steps > 1:
                    steps -= _skipped(skips, last - offset, step - offset)
                tokens, last = tokens + max(steps, 0) * per_step, step
                yield tokens

    def tokens_per_step(self, attempt: Attempt) -> int:
        """0 if it is not known."""
        run = attempt.run if attempt.run and not self.history.plain else self.run
        tokens = (attempt.batch or run.global_batch_size) * run.sequence_length if run else 0
        return tokens or (attempt.batch or 0) * (self.history.sequence_length or 0)

    @cached_property
    def _tokens_logged(self) -> int | None:
        return max(self.tokens_by_step(), default=None)

    @property
    def tokens_trained(self) -> int | None:
        """Each step counts once, and those of a parent do not. None if the size of a step is not known."""
        if not self.steps or self._tokens_logged is None:
            return None if self.steps else 0
        unlogged = (self.last_step_trained or 0) - self.steps.numbers[-1]
        return self._tokens_logged + unlogged * self.tokens_per_step(self.history.attempts[-1])

    @property
    def ratio(self) -> float | None:
        """Tokens/s/GPU over NVIDIA's."""
        rate = self.speed.tokens_per_s_per_gpu
        if not (rate and self.published and self.published.same_model):
            return None
        return rate / self.published.row.tokens_per_s_per_gpu

    @property
    def sustained_ratio(self) -> float | None:
        """The same at the mean step time, which counts the slow steps that a median hides."""
        return self.ratio * self.steady.median_s / self.steady.mean_s if self.ratio and self.steady else None

    @property
    def loss(self) -> dict[int, float]:
        """By step; NaN where it was not finite."""
        return self.steps.by_step(self.steps.losses)

    @property
    def grad_norm(self) -> dict[int, float]:
        return self.steps.by_step(self.steps.grad_norms)

    @property
    def learning_rate(self) -> dict[int, float]:
        return self.steps.by_step(self.steps.learning_rates)

    @property
    def metrics(self) -> dict[str, dict[int, float]]:
        """Every other figure of the steps' lines, by its name as logged and then by step."""
        found = {name: self.steps.by_step(column) for name, column in self.steps.metrics.items()}
        return {name: values for name, values in found.items() if values}

    @property
    def validation_loss(self) -> dict[int, float]:
        """By step, without those at steps that a later attempt did again."""
        losses: dict[int, float] = {}
        for attempt in self.history.attempts:
            losses = {step: loss for step, loss in losses.items() if step < attempt.redoes_from}
            losses |= attempt.validation_loss
        return dict(sorted(losses.items()))

    @property
    def preference_accuracy(self) -> dict[int, float]:
        found = {step: share for each in self.history.attempts for step, share in each.preference_accuracy.items()}
        return {step: found[step] for step in self.validation_loss if step in found}

    @cached_property
    def set_losses(self) -> list[SetLoss]:
        """Oldest first, without those at steps that a later attempt did again."""
        kept: list[SetLoss] = []
        for attempt in self.history.attempts:
            redone = attempt.redoes_from
            kept = [each for each in kept if each.step < redone] + list(attempt.set_losses)
        return kept

    @property
    def validation_sets(self) -> dict[str, dict[int, float]]:
        """The loss of each named set and each source, by step."""
        return _by_name((each.name, each.step, each.loss) for each in self.set_losses)

    @property
    def bits_per_byte(self) -> dict[str, dict[int, float]]:
        return _by_name((each.name, each.step, each.bits_per_byte) for each in self.set_losses)

    @property
    def scores(self) -> dict[str, dict[int, float]]:
        """Each benchmark's first metric, by task and step."""
        return self._scored(lambda score: score.value)

    @property
    def score_errors(self) -> dict[str, dict[int, float]]:
        """Their standard errors, where lm-eval gives one."""
        return self._scored(lambda score: score.error)

    @property
    def score_metrics(self) -> dict[str, dict[str, Any]]:
        """By task: the `metric` that its score is, and `higher_is_better`."""
        records = (record for history in self._on_curve for record in history.evaluations.records)
        found = (score for record in records for score in record.scores)
        return {each.task: {"metric": each.metric, "higher_is_better": each.higher_is_better} for each in found}

    @property
    def reference_scores(self) -> dict[str, dict[int, dict[str, Any]]]:
        """By task and step, those of training.evaluation.reference at equal tokens: `value`, `error` and `behind`."""
        found: dict[str, dict[int, dict[str, Any]]] = {}
        for history in self._on_curve:
            for each in history.evaluations.standing.comparisons:
                row = {"value": each.expected, "error": each.expected_error, "behind": each.behind}
                found.setdefault(each.task, {}).setdefault(each.step + history.step_offset, row)
        return found

    @property
    def reference(self) -> str | None:
        """The folder of the run that its scores are compared with."""
        return next(filter(None, (each.evaluations.standing.reference for each in reversed(self._on_curve))), None)

    @property
    def _on_curve(self) -> list[History]:
        phases = [each.report.history for each in self.phases if each.report and each.on_curve]
        return phases if self.phases else [self.history]

    def _scored(self, read: Callable[[Score], float | None]) -> dict[str, dict[int, float]]:
        found: dict[str, dict[int, float]] = {}
        for history in self._on_curve:
            for task, values in history.evaluations.by_task(read, history.step_offset).items():
                found[task] = dict(sorted((values | found.get(task, {})).items()))
        return found

    @property
    def final_loss(self) -> float | None:
        losses = map(self.steps.loss, reversed(range(len(self.steps))))
        return next((loss for loss in losses if loss is not None), None)

    @property
    def final_validation_loss(self) -> float | None:
        return next(reversed(self.validation_loss.values()), None)

    @property
    def time_to_first_step_s(self) -> float | None:
        """From the start of the pods to the end of the first step, in the first attempt that had one."""
        first = next((attempt for attempt in self.history.attempts if attempt.steps and attempt.started_at), None)
        return max(0.0, first.steps.ended_at[0] - first.started_at) if first else None

    @property
    def settings(self) -> dict[str, str]:
        return settings_with(self.run, self.history.env) if self.run else {}

    @property
    def events(self) -> list[dict[str, Any]]:
        """Each with its kind, its step or the last before it, a text, and its attempt."""
        return events_of(self.history, self.goodput)

    @property
    def saving(self) -> SaveFigures | None:
        """What saving costs, with the settings of the newest attempt that saved. None without a clock."""
        run = next((each.run for each in reversed(self.history.attempts) if each.saves and each.run), None)
        if not (run and self.speed.step_time_s):
            return None
        stalls = []
        for attempt in self.history.attempts:
            if attempt.run and attempt.run.checkpoint.async_save == run.checkpoint.async_save:
                stalls += [end - start for start, end in attempt.saves]
        stall_s = statistics.median(stalls)
        best_s = best_interval_s(stall_s, run.nodes, run.capacity.preemptions_per_node_day)
        best = max(1, round(best_s / self.speed.step_time_s))
        return SaveFigures(saves=len(stalls), stall_s=stall_s, interval=run.checkpoint.interval, best_interval=best)

    @cached_property
    def sources(self) -> list[dict[str, Any]]:
        """The name, tokens and epochs of each source of a stream, from the run's origin to its last step."""
        if not (self.history.data_order and self.steps):
            return []
        from pilothouse_pod.data.stream import Stream  # which imports NumPy

        stream = Stream(self.history.data_order)
        before = {each.name: each for each in stream.readings(self.origin_step)} if self.origin_step else {}
        found = []
        for name, tokens, epochs in stream.readings(self.last_step_trained or 0):
            own = tokens - before[name].tokens if name in before else tokens
            if own or name not in before:
                found.append({"name": name, "tokens": own, "epochs": epochs * (own / tokens) if own else 0.0})
        return found

    @property
    def contamination(self) -> list[dict[str, Any]]:
        """For each task and source: whether the source contains the task's examples, how many, and where."""
        return [vars(each) | {"places": list(map(vars, each.places))} for each in self.history.contamination]

    def gpu_hours(self, *, useful: bool = False) -> float | None:
        """None without a clock, or without the number of GPUs."""
        return gpu_hours_of(self.history, self.goodput, self.run, useful=useful) if self.goodput and self.run else None

    @cached_property
    def spare_gpu_hours(self) -> float | None:
        """Those of the idle spare nodes that `plan` assumes. They are no part of `gpu_hours` or `cost_usd`."""
        if self.gpu_hours() is None:
            return None
        runs = [phase.own for phase in self.phases if phase.own] or [self]
        return sum(spare_gpu_hours_of(own.history, own.goodput, own.run) for own in runs if own.goodput and own.run)

    @property
    def spent_usd(self) -> float | None:
        """With the spares, so that it can be set against a plan."""
        cost = self.cost_usd
        return None if cost is None else cost + (self.spare_gpu_hours or 0) * (self.price or 0)

    @property
    def cost_usd(self) -> float | None:
        hours = self.gpu_hours()
        return None if self.price is None or hours is None else hours * self.price

    @cached_property
    def forecast(self) -> RunForecast | None:
        """None if the run's length is not known."""
        return forecast_of(self)

    def to_json(self) -> dict[str, Any]:
        history, saving = self.history, self.saving
        return {
            "location": history.location,
            "name": self.name,
            "status": self.status,
            "failure": _failure(history.failure),
            "silent_s": history.silent_s,
            "last_step": self.steps.numbers[-1] if self.steps else None,
            "total_steps": history.total_steps,
            "tokens_trained": self.tokens_trained,
            "parent": dataclasses.asdict(history.parent) if history.parent else None,
            "phases": [phase.to_json(self.price) for phase in self.phases],
            **dataclasses.asdict(self.speed),
            "steady": self._steady(),
            "published": self._published(),
            "peak_memory_bytes": history.allocated_bytes or None,
            "peak_reserved_bytes": history.reserved_bytes or None,
            "time_to_first_step_s": self.time_to_first_step_s,
            "final_loss": finite(self.final_loss),
            "final_validation_loss": finite(self.final_validation_loss),
            "goodput": self.goodput.to_json() if self.goodput else None,
            "stalled_s": self.goodput.seconds("stalled") if self.goodput else None,
            "planned_stops_s": self.goodput.seconds("planned") if self.goodput else None,
            "gpu_hours": self.gpu_hours(),
            "useful_gpu_hours": self.gpu_hours(useful=True),
            "spare_gpu_hours": self.spare_gpu_hours,
            "price": self.price,
            "cost_usd": self.cost_usd,
            "forecast": self.forecast.to_json() if self.forecast else None,
            "saving": dataclasses.asdict(saving) if saving else None,
            "stages": self.stages_json(),
            "sources": self.sources,
            "contamination": self.contamination,
            "reference": self.reference,
            "attempts": self.attempts_json(),
            "events": self.events,
            "probe": dataclasses.asdict(history.probe) if history.probe else None,
            "settings": self.settings,
            "versions": history.versions,
            "warnings": list(self.warnings),
            **self.curves_json(),
        }

    def stages_json(self) -> list[dict[str, Any]]:
        return [{**dataclasses.asdict(stage), "failure": _failure(stage.failure)} for stage in self.history.stages]

    def attempts_json(self) -> list[dict[str, Any]]:
        attempts = zip(self.history.attempts, kept_steps(self.history.attempts), strict=True)
        return [_attempt(number, *pair) for number, pair in enumerate(attempts, 1)]

    def curves_json(self) -> dict[str, Any]:
        return {
            "loss": _by_step(self.loss),
            "validation_loss": _by_step(self.validation_loss),
            "validation_sets": {name: _by_step(each) for name, each in self.validation_sets.items()},
            "bits_per_byte": {name: _by_step(each) for name, each in self.bits_per_byte.items()},
            "preference_accuracy": _by_step(self.preference_accuracy),
            "scores": {task: _by_step(values) for task, values in self.scores.items()},
            "score_errors": {task: _by_step(errors) for task, errors in self.score_errors.items()},
            "score_metrics": self.score_metrics,
            "reference_scores": {
                task: {str(step): row for step, row in rows.items()} for task, rows in self.reference_scores.items()
            },
            "grad_norm": _by_step(self.grad_norm),
            "learning_rate": _by_step(self.learning_rate),
            "metrics": {name: _by_step(values) for name, values in self.metrics.items()},
        }

    def _steady(self) -> dict[str, Any] | None:
        if self.steady is None:
            return None
        return vars(self.steady) | {"outliers": {str(step): time for step, time in self.steady.outliers.items()}}

    def _published(self) -> dict[str, Any] | None:
        if self.published is None:
            return None
        return {
            "ratio": self.ratio,
            "sustained_ratio": self.sustained_ratio,
            "same_container": self.published.same_container,
            "differences": [dataclasses.asdict(difference) for difference in self.published.differences],
            **dataclasses.asdict(self.published.row),
        }


def _skipped(spans: list[Span], after: int, last: int) -> int:
    """How many of those steps are in these sorted spans, which may overlap."""
    count = 0
    for span in spans:
        end = min(span.last, last)
        count += max(end - max(span.first - 1, after), 0)
        after = max(after, end)
    return count


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _by_name(points: Iterable[tuple[str, int, float | None]]) -> dict[str, dict[int, float]]:
    """Of two points at one step, the later counts."""
    found: dict[str, dict[int, float]] = {}
    for name, step, value in points:
        if value is not None:
            found.setdefault(name, {})[step] = value
    return {name: dict(sorted(values.items())) for name, values in found.items()}


def _by_step(values: dict[int, float]) -> dict[str, float | None]:
    return {str(step): finite(value) for step, value in values.items()}


def _failure(failure: Failure | None) -> dict[str, Any] | None:
    return dataclasses.asdict(failure) if failure else None


def _attempt(number: int, attempt: Attempt, kept: int) -> dict[str, Any]:
    numbers = attempt.steps.numbers
    return {
        "number": number,
        "outcome": attempt.ending.outcome,
        "stopped_for": attempt.stopped_for or None,
        "failure": _failure(attempt.ending.failure),
        "started_at": timestamp(attempt.started_at) if attempt.started_at else None,
        "seconds": attempt.ended_at - attempt.started_at if attempt.started_at else None,
        "resumed_from": attempt.resumed_from or None,
        "first_step": numbers[0] if numbers else None,
        "last_step": numbers[-1] if numbers else None,
        "repeated_steps": (len(numbers) - kept) * attempt.steps.stride,
        "checkpoints": sorted(attempt.saved),
    }
