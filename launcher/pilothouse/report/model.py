"""The report, and its JSON form."""

import dataclasses
import math
import statistics
from dataclasses import dataclass
from typing import Any

from pilothouse.planning.cost.published import Published
from pilothouse.report.events import events_of, settings_with
from pilothouse.report.goodput import Goodput, gpu_hours_of, kept_steps
from pilothouse.report.history import Attempt, History
from pilothouse.report.steady import Steady
from pilothouse.report.trace import Steps
from pilothouse_pod.records.artifact_format import Failure, timestamp
from pilothouse_pod.spec.checkpoints import best_interval_s
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.throughput import Speed


@dataclass(frozen=True, kw_only=True)
class SaveFigures:
    saves: int
    stall_s: float  # their median
    interval: int  # steps
    best_interval: int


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

    @property
    def status(self) -> str:
        """succeeded, failed, interrupted or running."""
        return self.history.status

    @property
    def name(self) -> str:
        return self.run.name if self.run else self.history.location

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

    @property
    def sources(self) -> list[dict[str, Any]]:
        """The name, tokens and epochs of each source of a stream, up to the last step."""
        if not (self.history.data_order and self.steps):
            return []
        from pilothouse_pod.data.stream import Stream  # which imports NumPy

        return [each._asdict() for each in Stream(self.history.data_order).readings(self.steps.numbers[-1])]

    def gpu_hours(self, *, useful: bool = False) -> float | None:
        """None without a clock, or without the number of GPUs."""
        return gpu_hours_of(self.history, self.goodput, self.run, useful=useful) if self.goodput and self.run else None

    @property
    def cost_usd(self) -> float | None:
        hours = self.gpu_hours()
        return None if self.price is None or hours is None else hours * self.price

    def to_json(self) -> dict[str, Any]:
        history, saving = self.history, self.saving
        attempts = zip(history.attempts, kept_steps(history.attempts), strict=True)
        return {
            "location": history.location,
            "name": self.name,
            "status": self.status,
            "failure": _failure(history.failure),
            "silent_s": history.silent_s,
            "last_step": self.steps.numbers[-1] if self.steps else None,
            "total_steps": history.total_steps,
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
            "price": self.price,
            "cost_usd": self.cost_usd,
            "saving": dataclasses.asdict(saving) if saving else None,
            "stages": [{**dataclasses.asdict(stage), "failure": _failure(stage.failure)} for stage in history.stages],
            "sources": self.sources,
            "attempts": [_attempt(number, *pair) for number, pair in enumerate(attempts, 1)],
            "events": self.events,
            "probe": dataclasses.asdict(history.probe) if history.probe else None,
            "settings": self.settings,
            "versions": history.versions,
            "warnings": list(self.warnings),
            "loss": _by_step(self.loss),
            "validation_loss": _by_step(self.validation_loss),
            "preference_accuracy": _by_step(self.preference_accuracy),
            "grad_norm": _by_step(self.grad_norm),
            "learning_rate": _by_step(self.learning_rate),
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


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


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
