"""The charts of one run, or of several laid over each other."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from markupsafe import Markup

from pilothouse.report import html
from pilothouse.report.goodput import kept_steps
from pilothouse.report.history import Attempt
from pilothouse.report.model import RunReport
from pilothouse.report.plots import Curve, Mark, Plot, Ruler
from pilothouse_pod.telemetry.throughput import figure

_NANS_MARKED = 20
_Line = tuple[float, str] | None


def training_plots(reports: Sequence[RunReport], names: Sequence[str]) -> Markup:
    drawn = [(report, name) for report, name in zip(reports, names, strict=True) if report.steps]
    if not drawn:
        return Markup()

    def plot(
        title: str, read: Callable[[RunReport], Mapping[int, float]], line: _Line = None, from_zero: bool = False
    ) -> Plot:
        curves = []
        for run, (report, name) in enumerate(drawn):
            by_step = read(report)
            if by_step:
                curves.append(Curve(name, list(by_step), list(by_step.values()), run))
        return Plot(title, curves, line, from_zero)

    time_line, rate_line = _references(reports[0]) if len(reports) == 1 else (None, None)
    plots = [
        plot("Loss", lambda report: report.loss),
        plot("Validation loss", lambda report: report.validation_loss),
        plot("Preference accuracy", lambda report: report.preference_accuracy),
        plot("Gradient norm", lambda report: report.grad_norm),
        plot("Learning rate", lambda report: report.learning_rate),
        plot("Step time (s)", _step_times, time_line, from_zero=True),
        plot("Tokens/s/GPU", _rates, rate_line, from_zero=True),
    ]
    marks = []
    for run, (report, name) in enumerate(drawn):
        prefix = f"{name}: " if len(reports) > 1 else ""
        marks += [Mark(step, prefix + text, run) for step, text in _marks(report)]
    return html.plots(plots, [_ruler(report) for report, _ in drawn], marks)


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


def _ruler(report: RunReport) -> Ruler:
    """The tokens and the wall time up to each step. A plain log has no clock, so its step times are added up."""
    attempts, steps = report.history.attempts, report.steps
    tokens: list[float] = []
    tokens_before, last_step = 0.0, 0
    for attempt, kept in zip(attempts, kept_steps(attempts), strict=True):
        per_step = _tokens_per_step(report, attempt)
        if kept and per_step:
            numbers = attempt.steps.numbers[:kept]
            tokens += [tokens_before + (step - last_step) * per_step for step in numbers]
            tokens_before, last_step = tokens[-1], numbers[-1]
    origin = attempts[0].started_at
    if origin:
        seconds = list(itertools.accumulate((at - origin for at in steps.ended_at), max))
    else:
        stride, usual_s = steps.stride, report.speed.step_time_s or 0
        seconds = list(itertools.accumulate((each or usual_s) * stride for each in steps.seconds))
    return Ruler(steps.numbers, tokens if len(tokens) == len(steps) else (), seconds if seconds[-1] else ())


def _tokens_per_step(report: RunReport, attempt: Attempt) -> int:
    """0 if it is not known."""
    run = attempt.run if attempt.run and not report.history.plain else report.run
    tokens = (attempt.batch or run.global_batch_size) * run.sequence_length if run else 0
    return tokens or (attempt.batch or 0) * (report.history.sequence_length or 0)
