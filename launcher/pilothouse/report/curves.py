"""The charts of one run, or of several laid over each other."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pilothouse.report import html
from pilothouse.report.lines import ByStep, Line
from pilothouse.report.model import RunReport
from pilothouse.report.plots import Boundary, Curve, Mark, Menu, Numbers, Plot, Ruler
from pilothouse_pod.telemetry.throughput import figure

MOST_SCORE_CHARTS = 12  # with more tasks, one chart has a menu of them
OUTLINE_POINTS = 4000  # of a curve that is kept only as its highs and lows
MENU_POINTS = 100_000  # of all the plots in a menu
_MOST_SCORE_CURVES = 200  # more would make the page slow to open
_NANS_MARKED = 20
_Level = tuple[float, str] | None


def charts_for(lines: Sequence[Line], across: str) -> html.Charts:
    marks, boundaries = [], []
    for run, line in enumerate(lines):
        prefix = f"{line.name}: " if len(lines) > 1 else ""
        for part in line.parts:
            marks += [Mark(step, prefix + text, run) for step, text in _marks(part)]
            if line.began_at and part.run:
                boundaries.append(Boundary(part.history.step_offset + part.origin_step, part.run.phase.name, run))
    rulers = [Ruler(line.corners, _clock(line)) for line in lines]
    return html.Charts([line.name for line in lines], rulers, marks, boundaries, across=across)


def loss_plots(lines: Sequence[Line]) -> list[Plot | Menu]:
    whole = _sparse("Validation loss", lines, lambda report: report.validation_loss, falls_at_first=True)
    sets = _by_name(lines, lambda report: report.validation_sets, falls_at_first=True)
    bits = _by_name(lines, lambda report: report.bits_per_byte, falls_at_first=True)
    return [
        _dense("Loss", lines, lambda report: report.steps.losses, falls_at_first=True),
        _menu("Validation loss", [replace(whole, title="(overall)"), *sets]) if sets else whole,
        _menu("Bits per byte", bits),
        _sparse("Preference accuracy", lines, lambda report: report.preference_accuracy),
    ]


def score_plots(lines: Sequence[Line], *, with_reference: bool) -> Sequence[Plot | Menu]:
    errors = [line.by_name(lambda report: report.score_errors) for line in lines]
    reference = lines[0].by_name(lambda report: report.reference_scores) if with_reference and lines else {}

    def with_errors(curve: Curve, known: ByStep) -> Curve:
        return replace(curve, errors=[known.get(int(step), 0.0) for step in curve.steps])

    plots = []
    for plot in _by_name(lines, lambda report: report.scores):
        task = plot.title
        curves = [with_errors(curve, errors[curve.run].get(task, {})) for curve in plot.curves]
        if theirs := reference.get(task):
            values, spreads = ([each[key] for each in theirs.values()] for key in ("value", "error"))
            curves.insert(0, Curve("the reference", [*theirs], values, errors=spreads, is_reference=True))
        plots.append(replace(plot, curves=curves))
    are_few = len(plots) <= MOST_SCORE_CHARTS and len(plots) * len(lines) <= _MOST_SCORE_CURVES
    return plots if are_few else [_menu("Score", plots)]


def trainer_plots(lines: Sequence[Line]) -> list[Plot | Menu]:
    def logged(name: str) -> Plot:
        return _dense(name, lines, lambda report: report.steps.metrics.get(name, ()), falls_at_first=True)

    def place_in_menu(plot: Plot) -> tuple[bool, bool]:
        """Losses come first, and figures that never change last."""
        is_constant = all((np.asarray(curve.values) == curve.values[0]).all() for curve in plot.curves)
        return is_constant, not plot.title.endswith("loss")

    names = dict.fromkeys(name for line in lines for part in line.parts for name in part.steps.metrics)
    return [
        _dense("Gradient norm", lines, lambda report: report.steps.grad_norms, falls_at_first=True),
        _dense("Learning rate", lines, lambda report: report.steps.learning_rates, points=OUTLINE_POINTS * len(lines)),
        _menu("Logged", sorted(map(logged, names), key=place_in_menu), each_at_most=OUTLINE_POINTS * len(lines)),
    ]


def speed_plots(lines: Sequence[Line], alone: RunReport | None = None) -> list[Plot | Menu]:
    """A run that is `alone` is drawn against NVIDIA's figure, or its own median."""
    time_level, rate_level = _levels(alone) if alone and not alone.phases else (None, None)
    points = OUTLINE_POINTS * len(lines)
    return [
        _dense("Step time (s)", lines, _step_times, reference=time_level, from_zero=True),
        _dense("Tokens/s/GPU", lines, _rates, reference=rate_level, from_zero=True, points=points),
    ]


def _dense(title: str, lines: Sequence[Line], column: Callable[[RunReport], Numbers], **style: Any) -> Plot:
    """Of a column of the steps, which may end early, and is minus infinity where nothing was logged."""
    curves = []
    for run, line in enumerate(lines):
        columns = [np.asarray(column(part), float) for part in line.parts]
        numbers = (np.asarray(part.steps.numbers)[: len(each)] for part, each in zip(line.parts, columns, strict=True))
        steps, values = np.concatenate([*numbers]), np.concatenate(columns)
        logged = values != -math.inf
        if logged.any():
            curves.append(Curve(line.name, steps[logged], values[logged], run))
    return Plot(title, curves, **style)


def _sparse(title: str, lines: Sequence[Line], read: Callable[[RunReport], ByStep], **style: Any) -> Plot:
    return _of_tables(title, lines, [line.by_step(read) for line in lines], style)


def _by_name(lines: Sequence[Line], read: Callable[[RunReport], Mapping[str, ByStep]], **style: Any) -> list[Plot]:
    found = [line.by_name(read) for line in lines]
    names = dict.fromkeys(itertools.chain(*found))
    return [_of_tables(name, lines, [each.get(name, {}) for each in found], style) for name in names]


def _of_tables(title: str, lines: Sequence[Line], tables: Sequence[ByStep], style: dict[str, Any]) -> Plot:
    curves = [Curve(lines[run].name, [*table], [*table.values()], run) for run, table in enumerate(tables) if table]
    return Plot(title, curves, has_marks=False, **style)


def _menu(title: str, plots: Sequence[Plot], each_at_most: int = MENU_POINTS) -> Menu:
    return Menu(title, [replace(plot, points=min(MENU_POINTS // len(plots), each_at_most)) for plot in plots])


def _step_times(report: RunReport) -> NDArray[Any]:
    seconds = np.asarray(report.steps.seconds)
    return np.where(seconds > 0, seconds, -math.inf)


def _rates(report: RunReport) -> NDArray[Any]:
    """Earlier attempts may have had other settings, to which the measured step's token count does not apply."""
    tokens, seconds = (report.speed.tokens_per_s_per_gpu or 0) * (report.speed.step_time_s or 0), _step_times(report)
    applies = (seconds > 0) & (np.asarray(report.steps.numbers) >= report.measured_from) & (tokens > 0)
    return np.where(applies, tokens / seconds, -math.inf)


def _levels(report: RunReport) -> tuple[_Level, _Level]:
    median_s, rate = report.speed.step_time_s, report.speed.tokens_per_s_per_gpu
    if median_s and rate and report.published and report.ratio:
        target = report.published.row.tokens_per_s_per_gpu
        seconds = rate * median_s / target
        return (seconds, f"at the published rate, {figure(seconds)} s"), (target, f"published, {figure(target)}")
    time_level = (median_s, f"median, {figure(median_s)} s") if median_s else None
    rate_level = (rate, f"median, {figure(rate)}") if rate else None
    return time_level, rate_level


def _marks(report: RunReport) -> Iterator[tuple[int, str]]:
    for number, attempt in enumerate(report.history.attempts[1:], 2):
        if attempt.steps:
            yield attempt.steps.numbers[0], f"attempt {number} began"
    for event in report.events:
        yield event["step"], f"{event['kind']}: {event['text']}"
    for index in np.flatnonzero(np.isnan(report.steps.losses))[:_NANS_MARKED]:
        yield report.steps.numbers[index], "the loss is NaN"


def _clock(line: Line) -> tuple[Numbers, Numbers]:
    """The steps, and the wall time up to each. A plain log has no clock, so its step times are added up."""
    numbers, seconds = array("q"), []
    for part in line.parts:
        steps, origin = part.steps, line.began_at or part.history.attempts[0].started_at
        numbers += steps.numbers
        if origin:
            seconds.append(np.asarray(steps.ended_at) - origin)
        else:
            own = np.asarray(steps.seconds)
            seconds.append(np.cumsum(np.where(own > 0, own, part.speed.step_time_s or 0) * steps.stride))
    rising = np.maximum.accumulate(np.concatenate(seconds))
    return (numbers, rising) if rising[-1] else ((), ())
