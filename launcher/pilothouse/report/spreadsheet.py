"""A report as CSV, with no cell that a spreadsheet would run as a formula."""

import csv
import io
from array import array
from collections.abc import Iterable, Iterator, Sequence

from pilothouse.report.goodput import kept_steps
from pilothouse.report.history import Attempt
from pilothouse.report.model import RunReport
from pilothouse.text import printable
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.spec.flat_settings import speed_settings
from pilothouse_pod.telemetry.throughput import Speed, speed

STEP_COLUMNS = (
    *("step", "attempt", "repeated_later", "ended_at", "step_time_s", "loss"),
    *("tokens_per_s_per_gpu", "tflops_per_gpu", "validation_loss", "grad_norm", "learning_rate"),
)
_Cells = dict[int, dict[str, float | None]]  # by step and column


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows([value if value is None else _cell(value) for value in row] for row in rows)
    return text.getvalue()


def step_table(report: RunReport) -> tuple[list[str], Iterator[tuple[object, ...]]]:
    """The header, and a row for every step of every attempt."""
    parts = {(phase.name,): phase.report for phase in report.phases if phase.report} if report.phases else {(): report}
    attempts = [attempt for part in parts.values() for attempt in part.history.attempts]
    metrics = list(dict.fromkeys(name for attempt in attempts for name in attempt.steps.metrics))
    figures = [_validated(attempt) for attempt in attempts] + [_scored(part) for part in parts.values()]
    named = list(dict.fromkeys(name for by_step in figures for cells in by_step.values() for name in cells))
    header = [*STEP_COLUMNS, *(["phase"] if report.phases else []), *(f"metric:{name}" for name in metrics), *named]
    return header, (row for phase, part in parts.items() for row in _step_rows(part, phase, metrics, named))


def _validated(attempt: Attempt) -> _Cells:
    found: _Cells = {}
    for each in attempt.set_losses:
        cells = {f"validation:{each.name}": each.loss, f"bits_per_byte:{each.name}": each.bits_per_byte}
        found.setdefault(each.step, {}).update(cells)
    return found


def _scored(report: RunReport) -> _Cells:
    found: _Cells = {}
    errors = report.score_errors
    for task, values in report.scores.items():
        for step, value in values.items():
            cells = {f"score:{task}": value, f"score_error:{task}": errors.get(task, {}).get(step)}
            found.setdefault(step, {}).update(cells)
    return found


def _step_rows(
    report: RunReport, phase: tuple[str, ...], metrics: list[str], named: list[str]
) -> Iterator[tuple[object, ...]]:
    scored, blank = _scored(report), [None] * len(named)
    attempts = report.history.attempts
    resized = len({str(speed_settings(attempt.run)) for attempt in attempts if attempt.run}) > 1
    for number, (attempt, kept) in enumerate(zip(attempts, kept_steps(attempts), strict=True), 1):
        steps = attempt.steps
        in_one_second = speed(attempt.run if resized else report.run, [1.0]) if steps else Speed()
        work = (in_one_second.tokens_per_s_per_gpu, in_one_second.tflops_per_gpu)
        curves = (attempt.validation_loss, steps.by_step(steps.grad_norms), steps.by_step(steps.learning_rates))
        logged, validated = (
            [steps.by_step(steps.metrics.get(name, array("d"))) for name in metrics],
            _validated(attempt),
        )
        for index, (step, seconds, at) in enumerate(zip(steps.numbers, steps.seconds, steps.ended_at, strict=True)):
            rates = (amount / seconds if amount and seconds else None for amount in work)
            ended_at = timestamp(at) if at else None
            cells = validated.get(step, {}) | (scored.get(step, {}) if index < kept else {})
            more = (
                *(curve.get(step) for curve in curves),
                *phase,
                *(curve.get(step) for curve in logged),
                *(map(cells.get, named) if cells else blank),
            )
            yield step, number, int(index >= kept), ended_at, seconds or None, steps.loss(index), *rates, *more


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}".replace("nan", "NaN")
    if isinstance(value, str):
        # A spreadsheet runs a cell that begins like a formula.
        quote = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
        return quote + printable(value)
    return value
