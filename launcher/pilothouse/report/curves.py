"""The charts of one run, or of several laid over each other."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from markupsafe import Markup

from pilothouse.report import html
from pilothouse.report.goodput import kept_steps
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
        title: str, read: Callable[[RunReport], Mapping[int, float]], line: _Line = None, zero: bool = False
    ) -> Plot:
        tables = (read(report) for report, _ in drawn)
        curves = [Curve(drawn[run][1], [*table], [*table.values()], run) for run, table in enumerate(tables) if table]
        return Plot(title, curves, line, zero)

    time_line, rate_line = _references(reports[0]) if len(reports) == 1 else (None, None)
    plots = [
        plot("Loss", lambda report: report.loss),
        plot("Validation loss", lambda report: report.validation_loss),
        plot("Gradient norm", lambda report: report.grad_norm),
        plot("Learning rate", lambda report: report.learning_rate),
        plot("Step time (s)", _step_times, time_line, True),
        plot("Tokens/s/GPU", _rates, rate_line, True),
    ]
    marks = [
        Mark(step, f"{name}: {text}" if len(reports) > 1 else text, run)
        for run, (report, name) in enumerate(drawn)
        for step, text in _marks(report)
    ]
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
    return time_line, (rate, f"median, {figure(rate)}") if rate else None


def _marks(report: RunReport) -> Iterator[tuple[int, str]]:
    for number, attempt in enumerate(report.history.attempts[1:], 2):
        if attempt.steps:
            yield attempt.steps.numbers[0], f"attempt {number} began"
    for event in report.events:
        yield event["step"], f"{event['kind']}: {event['text']}"
    nans = (step for step, loss in zip(report.steps.numbers, report.steps.losses, strict=True) if math.isnan(loss))
    yield from ((step, "the loss is NaN") for step in itertools.islice(nans, _NANS_MARKED))


def _ruler(report: RunReport) -> Ruler:
    """Time is the wall clock's since the first attempt began. A plain log has none, so its step times are added up."""
    attempts, steps = report.history.attempts, report.steps
    tokens: list[float] = []
    done, last = 0.0, 0
    for attempt, kept in zip(attempts, kept_steps(attempts), strict=True):
        run = report.run if report.history.plain else attempt.run or report.run
        each = (attempt.batch or run.global_batch_size) * run.sequence_length if run else 0
        each = each or (attempt.batch or 0) * (report.history.sequence_length or 0)
        tokens += [done + (step - last) * each for step in attempt.steps.numbers[:kept]] if each else []
        done, last = (tokens[-1], attempt.steps.numbers[kept - 1]) if kept and each else (done, last)
    if origin := attempts[0].started_at:
        seconds = list(itertools.accumulate((at - origin for at in steps.ended_at), max))
    else:
        stride, usual_s = steps.stride, report.speed.step_time_s or 0
        seconds = list(itertools.accumulate((each or usual_s) * stride for each in steps.seconds))
    return Ruler(steps.numbers, tokens if len(tokens) == len(steps) else (), seconds if seconds[-1] else ())
