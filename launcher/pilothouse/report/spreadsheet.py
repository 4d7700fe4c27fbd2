"""A report as CSV, with no cell that a spreadsheet would run as a formula."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from pilothouse.report.goodput import kept_steps
from pilothouse.report.model import RunReport
from pilothouse.text import printable
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.spec.flat_settings import speed_settings
from pilothouse_pod.telemetry.throughput import Speed, speed

STEP_COLUMNS = (
    *("step", "attempt", "repeated_later", "ended_at", "step_time_s", "loss"),
    *("tokens_per_s_per_gpu", "tflops_per_gpu", "validation_loss", "grad_norm", "learning_rate"),
)


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def step_columns(report: RunReport) -> tuple[str, ...]:
    return (*STEP_COLUMNS, "phase") if report.phases else STEP_COLUMNS


def step_rows(report: RunReport) -> Iterator[tuple[object, ...]]:
    """Every step of every attempt, under `step_columns`."""
    if report.phases:
        for phase in report.phases:
            yield from ((*row, phase.name) for row in (step_rows(phase.report) if phase.report else ()))
        return
    attempts = report.history.attempts
    resized = len({str(speed_settings(attempt.run)) for attempt in attempts if attempt.run}) > 1
    for number, (attempt, kept) in enumerate(zip(attempts, kept_steps(attempts), strict=True), 1):
        steps = attempt.steps
        in_one_second = speed(attempt.run if resized else report.run, [1.0]) if steps else Speed()
        work = (in_one_second.tokens_per_s_per_gpu, in_one_second.tflops_per_gpu)
        curves = (attempt.validation_loss, steps.by_step(steps.grad_norms), steps.by_step(steps.learning_rates))
        for index, (step, seconds, at) in enumerate(zip(steps.numbers, steps.seconds, steps.ended_at, strict=True)):
            rates = (amount / seconds if amount and seconds else None for amount in work)
            ended_at = timestamp(at) if at else None
            more = (curve.get(step) for curve in curves)
            yield step, number, int(index >= kept), ended_at, seconds or None, steps.loss(index), *rates, *more


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}".replace("nan", "NaN")
    if isinstance(value, str):
        # A spreadsheet runs a cell that begins like a formula.
        quote = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
        return quote + printable(value)
    return value
