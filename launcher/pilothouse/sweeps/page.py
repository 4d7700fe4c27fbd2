"""The results of a matrix as one HTML page, built from the same parts as a run's report."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from pilothouse.report import html
from pilothouse.report.plots import Curve, Plot
from pilothouse.sweeps import results
from pilothouse.sweeps.phases import RESHARD, RESUME
from pilothouse.sweeps.records import FAILED
from pilothouse.sweeps.verdicts import ERROR, LOSS, PASSED, PENDING, CaseResult, rank_by
from pilothouse_pod.telemetry.throughput import Speed, describe, speed_rows

MAX_PLOTS = 24


def page_html(matrix: str, final: Sequence[CaseResult], by: str | None = None) -> str:
    by = rank_by(final, by)
    ranked = results.ranked(final, by)
    ordered = [result for _, result in ranked]
    best = next((result for rank, result in ranked if rank == 1), None)
    statuses = {result.status for result in final}
    tone = "bad"
    if results.succeeded(final):
        tone = "good"
    elif PENDING in statuses and not statuses & {FAILED, ERROR}:
        tone = "warn"
    reasons = [(result.name, result.status, result.reason) for result in ordered if result.reason]
    checks = [
        (result.name, check.check, PASSED if check.passed else FAILED, check.detail)
        for result in ordered
        for check in result.check_results
    ]
    runs = [(result.name, run.phase, run.state, run.artifacts) for result in ordered for run in result.runs]
    failures_first = sorted(ordered, key=lambda result: result.status == PASSED)
    drawn = [result for result in failures_first if result.figures.loss][:MAX_PLOTS]
    losses = Plot("Loss", [_curve(result.name, result.figures.losses, run) for run, result in enumerate(drawn)])
    restart_plots = (plot for run, result in enumerate(drawn) for plot in _restart_plots(result, run))
    charts = html.Charts([result.name for result in drawn])
    superlative = "lowest in loss" if by == LOSS else "fastest"
    return html.page(
        title=f"{matrix}: {results.status_counts(final)}",
        verdict=f"{matrix}: {results.status_counts(final)}",
        tone=tone,
        subtitle=f"The {superlative} is {best.name}: {describe(best.prepared.run)}." if best else "",
        tiles=speed_rows(_speed(best)) if best else (),
        sections=[
            (f"Cases, {superlative} first", html.table(*results.table(final, by))),
            ("Reasons", html.table(("Case", "Result", "Reason"), reasons)),
            ("Checks", html.table(("Case", "Check", "Result", "Detail"), checks)),
            ("Losses", charts.grid([losses, *itertools.islice(restart_plots, MAX_PLOTS)])),
            ("Runs", html.table(("Case", "Run", "State", "Artifacts"), runs)),
        ],
        charts=charts,
    )


def _speed(result: CaseResult) -> Speed:
    return Speed(**{item.name: getattr(result.figures, item.name) for item in dataclasses.fields(Speed)})


def _curve(name: str, values: dict[int, float], run: int) -> Curve:
    return Curve(name, sorted(values), [values[step] for step in sorted(values)], run)


def _restart_plots(result: CaseResult, run: int) -> Iterator[Plot]:
    """The difference between each restarted run's loss and the full run's. Two curves on one scale would hide it."""
    full = result.figures.losses
    for restart in result.runs:
        if restart.phase in (RESUME, RESHARD) and restart.measurement:
            gaps = {step: loss - full[step] for step, loss in restart.measurement.losses.items() if step in full}
            title = f"{result.name}: change in loss after the {restart.phase}"
            yield Plot(title, [_curve(result.name, gaps, run)], from_zero=True)
