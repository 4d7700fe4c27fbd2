"""The charts of one run, or of several laid over each other."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup

from pilothouse.report import html
from pilothouse.report.model import RunReport
from pilothouse.report.plots import Boundary, Curve, Mark, Plot, Ruler
from pilothouse_pod.telemetry.throughput import figure

_NANS_MARKED = 20
_Line = tuple[float, str] | None


class _Drawn(NamedTuple):
    """One line in each chart: a run, a programme's curve, or one of its side branches."""

    name: str
    parts: list[RunReport]  # the run, or the phases in turn
    tokens_before: int = 0
    began_at: float = 0.0  # of the programme; 0 for a run's own start


def _lines(report: RunReport, name: str, *, alone: bool) -> list[_Drawn]:
    if not report.phases:
        return [_Drawn(name, [report])] if report.steps else []
    trained = {phase.name: phase.report for phase in report.phases if phase.report and phase.report.steps}
    began_at = min((attempt.started_at for attempt in report.history.attempts), default=0.0)
    curve = [trained[phase.name] for phase in report.phases if phase.on_curve and phase.name in trained]
    lines = [_Drawn(name, curve, 0, began_at)] if curve else []
    tokens_after: dict[str | None, int] = {}
    for phase in report.phases:
        before = tokens_after.get(phase.parent, 0)
        tokens_after[phase.name] = before + (phase.tokens or 0)
        if not phase.on_curve and phase.name in trained:
            lines.append(
                _Drawn(phase.name if alone else f"{name}: {phase.name}", [trained[phase.name]], before, began_at)
            )
    return lines


def training_plots(reports: Sequence[RunReport], names: Sequence[str]) -> Markup:
    alone = len(reports) == 1
    drawn = [line for report, name in zip(reports, names, strict=True) for line in _lines(report, name, alone=alone)]
    if not drawn:
        return Markup()

    def plot(
        title: str, read: Callable[[RunReport], Mapping[int, float]], line: _Line = None, from_zero: bool = False
    ) -> Plot:
        curves = []
        for run, each in enumerate(drawn):
            steps: list[int] = []
            values: list[float] = []
            for by_step in map(read, each.parts):
                steps += by_step
                values += by_step.values()
            if steps:
                curves.append(Curve(each.name, steps, values, run))
        return Plot(title, curves, line, from_zero)

    time_line, rate_line = _references(reports[0]) if alone and not reports[0].phases else (None, None)
    plots = [
        plot("Loss", lambda report: report.loss),
        plot("Validation loss", lambda report: report.validation_loss),
        plot("Preference accuracy", lambda report: report.preference_accuracy),
        plot("Gradient norm", lambda report: report.grad_norm),
        plot("Learning rate", lambda report: report.learning_rate),
        plot("Step time (s)", _step_times, time_line, from_zero=True),
        plot("Tokens/s/GPU", _rates, rate_line, from_zero=True),
    ]
    marks, boundaries = [], []
    for run, each in enumerate(drawn):
        prefix = f"{each.name}: " if len(drawn) > 1 else ""
        for part in each.parts:
            marks += [Mark(step, prefix + text, run) for step, text in _marks(part)]
            if each.began_at and part.run:
                boundaries.append(Boundary(part.history.step_offset + part.origin_step, part.run.phase.name, run))
    return html.plots(plots, [*map(_ruler, drawn)], marks, boundaries)


def _step_times(report: RunReport) -> dict[int, float]:
    return {step: seconds for step, seconds in zip(report.steps.numbers, report.steps.seconds, strict=True) if seconds}


def _rates(report: RunReport) -> dict[int, float]:
    """Earlier attempts may have had other settings, to which the measured step's token count does not apply."""
    tokens = (report.speed.tokens_per_s_per_gpu or 0) * (report.speed.step_time_s or 0)
    times = _step_times(report) if tokens else {}
    return {step: tokens / seconds for step, seconds in times.items() if step >= report.measured_from}


def _references(report: RunReport) -> tuple[_Line, _Line]:
    median_s, rate = report.speed.step_time_s, report.speed.tokens_per_s_per_gpu
    if median_s and rate and report.published and report.ratio:
        target = report.published.row.tokens_per_s_per_gpu
        seconds = rate * median_s / target
        return (seconds, f"at the published rate, {figure(seconds)} s"), (target, f"published, {figure(target)}")
    time_line = (median_s, f"median, {figure(median_s)} s") if median_s else None
    rate_line = (rate, f"median, {figure(rate)}") if rate else None
    return time_line, rate_line


def _marks(report: RunReport) -> Iterator[tuple[int, str]]:
    for number, attempt in enumerate(report.history.attempts[1:], 2):
        if attempt.steps:
            yield attempt.steps.numbers[0], f"attempt {number} began"
    for event in report.events:
        yield event["step"], f"{event['kind']}: {event['text']}"
    nans = (step for step, loss in zip(report.steps.numbers, report.steps.losses, strict=True) if math.isnan(loss))
    yield from ((step, "the loss is NaN") for step in itertools.islice(nans, _NANS_MARKED))


def _ruler(line: _Drawn) -> Ruler:
    """The tokens and the wall time up to each step. A plain log has no clock, so its step times are added up."""
    numbers: list[int] = []
    tokens: list[int] = []
    seconds: list[float] = []
    before = line.tokens_before
    for part in line.parts:
        steps, origin = part.steps, line.began_at or part.history.attempts[0].started_at
        numbers += steps.numbers
        tokens += [before + count for count in part.tokens_by_step()]
        before += part.tokens_trained or 0
        if origin:
            seconds += [at - origin for at in steps.ended_at]
        else:
            usual_s, stride = part.speed.step_time_s or 0, steps.stride
            seconds += itertools.accumulate((each or usual_s) * stride for each in steps.seconds)
    seconds = list(itertools.accumulate(seconds, max))
    return Ruler(numbers, tokens if len(tokens) == len(numbers) else (), seconds if seconds[-1] else ())
