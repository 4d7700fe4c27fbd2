"""The lines that charts draw and comparisons follow, and where their steps lie in tokens."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from pilothouse.report.model import RunReport

ByStep = Mapping[int, float]
T = TypeVar("T")


@dataclass(frozen=True)
class Line:
    """A run, a programme's curve, or one of its side branches."""

    name: str
    parts: list[RunReport]  # the run, or the phases in turn
    tokens_before: int = 0  # its parents'
    began_at: float = 0.0  # of the programme; 0 for a run's own start
    is_side_branch: bool = False

    @cached_property
    def corners(self) -> tuple[list[int], list[int]]:
        """Steps and the tokens up to them, between which the tokens rise evenly. Empty if they are not known."""
        steps: list[int] = []
        tokens: list[int] = []
        before = self.tokens_before
        for part in self.parts:
            if part.tokens_trained is None:
                return [], []
            steps.append(part.history.step_offset + part.origin_step)
            tokens.append(before)
            last_rate = None
            for step, own in zip(part.steps.numbers, part.tokens_by_step(), strict=False):
                rate = (before + own - tokens[-1]) / max(step - steps[-1], 1)
                if rate == last_rate:
                    steps[-1], tokens[-1] = step, before + own
                else:
                    steps.append(step)
                    tokens.append(before + own)
                last_rate = rate
            before += part.tokens_trained
            if (last := part.last_step_trained or 0) > steps[-1]:  # which was not logged
                steps.append(last)
                tokens.append(before)
        return steps, tokens

    def tokens_at(self, step: int) -> int | None:
        steps, tokens = self.corners
        return round(between(steps, tokens, step)) if steps else None

    def by_step(self, read: Callable[[RunReport], ByStep]) -> dict[int, float]:
        """Where two phases meet, the value of the one that ends there."""
        found: dict[int, float] = {}
        for part in reversed(self.parts):
            found |= read(part)
        return dict(sorted(found.items()))

    def by_name(self, read: Callable[[RunReport], Mapping[str, Mapping[int, T]]]) -> dict[str, dict[int, T]]:
        tables = [*map(read, self.parts)]
        found: dict[str, dict[int, T]] = {name: {} for table in tables for name in table}
        for table in reversed(tables):
            for name, values in table.items():
                found[name] |= values
        return {name: dict(sorted(values.items())) for name, values in found.items() if values}


def between(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    """The y at x, on straight lines between the points. Beyond them it is that of the nearest."""
    after = bisect.bisect_left(xs, x)
    if after in (0, len(xs)) or xs[after] == x:
        return ys[min(after, len(xs) - 1)]
    return ys[after - 1] + (ys[after] - ys[after - 1]) * (x - xs[after - 1]) / (xs[after] - xs[after - 1])


def lines_of(reports: Sequence[RunReport], names: Sequence[str]) -> list[list[Line]]:
    """For each report its own line, and then its side branches. One that has made no step has none."""
    runs = [run for report in reports for run in ([phase.own for phase in report.phases] or [report]) if run]
    return [
        _lines(report, name, runs, "" if len(reports) == 1 else f"{name}: ")
        for report, name in zip(reports, names, strict=True)
    ]


def _lines(report: RunReport, name: str, runs: list[RunReport], prefix: str) -> list[Line]:
    start = _tokens_before(report, runs)
    if not report.phases:
        return [Line(name, [report], start)] if report.steps else []
    trained = {phase.name: phase.report for phase in report.phases if phase.report and phase.report.steps}
    began_at = min((attempt.started_at for attempt in report.history.attempts), default=0.0)
    curve = [trained[phase.name] for phase in report.phases if phase.on_curve and phase.name in trained]
    lines = [Line(name, curve, start, began_at)] if curve else []
    tokens_after: dict[str | None, int] = {}
    for phase in report.phases:
        before = tokens_after.get(phase.parent, start)
        tokens_after[phase.name] = before + (phase.tokens or 0)
        if not phase.on_curve and phase.name in trained:
            lines.append(Line(prefix + phase.name, [trained[phase.name]], before, began_at, is_side_branch=True))
    return lines


def _tokens_before(report: RunReport, runs: list[RunReport]) -> int:
    """A run begins where it left its parent, if that is among `runs` or it counts on from that one's steps."""
    parent, run = report.history.parent, report.run
    if not (parent and run):
        return 0
    for other in runs:
        saves_to = (other.run.checkpoint.url, other.run.checkpoint.folder) if other.run else ()
        if other is not report and other.steps and parent.location in saves_to:
            start = _tokens_before(other, [each for each in runs if each is not other])
            return Line("", [other], start).tokens_at(parent.step or other.last_step_trained or 0) or 0
    if not report.origin_step:
        return 0
    return parent.tokens or report.origin_step * (run.origin.batch * run.origin.length or run.step_tokens)
