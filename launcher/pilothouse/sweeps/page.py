"""The results of a matrix as one page, from the parts of a run's report."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from pilothouse.report import html
from pilothouse.report.plots import Curve, Plot
from pilothouse.sweeps import results
from pilothouse.sweeps.phases import RESHARD, RESUME
from pilothouse.sweeps.records import FAILED
from pilothouse.sweeps.verdicts import ERROR, LOSS, PASSED, PENDING, CaseResult, measure_of
from pilothouse_pod.telemetry.throughput import Speed, describe, speed_rows

MAX_PLOTS = 24


def page_html(matrix: str, final: Sequence[CaseResult], by: str | None = None) -> str:
    by = measure_of(final, by)
    ranked = results.ranked(final, by)
    ordered = [result for _, result in ranked]
    best = next((result for rank, result in ranked if rank == 1), None)
    unfinished = {result.status for result in final} & {FAILED, ERROR, PENDING} == {PENDING}
    reasons = [(result.name, result.status, result.reason) for result in ordered if result.reason]
    verdicts = [
        (result.name, verdict.check, PASSED if verdict.passed else FAILED, verdict.detail)
        for result in ordered
        for verdict in result.verdicts
    ]
    runs = [(result.name, run.phase, run.state, run.artifacts) for result in ordered for run in result.runs]
    # What went wrong is what a reader wants to see drawn.
    drawn = [r for r in sorted(ordered, key=lambda result: result.status == PASSED) if r.figures.loss][:MAX_PLOTS]
    losses = Plot("Loss", [_curve(result.name, result.figures.losses, run) for run, result in enumerate(drawn)])
    strays = (plot for run, result in enumerate(drawn) for plot in _strays(result, run))
    superlative = "lowest in loss" if by == LOSS else "fastest"
    return html.page(
        title=f"{matrix}: {results.tally(final)}",
        verdict=f"{matrix}: {results.tally(final)}",
        tone="good" if results.succeeded(final) else "warn" if unfinished else "bad",
        subtitle=f"The {superlative} is {best.name}: {describe(best.prepared.run)}." if best else "",
        tiles=speed_rows(_speed(best)) if best else (),
        sections=[
            (f"Cases, {superlative} first", html.table(*results.table(final, by))),
            ("Reasons", html.table(("Case", "Result", "Reason"), reasons)),
            ("Checks", html.table(("Case", "Check", "Result", "Detail"), verdicts)),
            ("Losses", html.plots([losses, *itertools.islice(strays, MAX_PLOTS)])),
            ("Runs", html.table(("Case", "Run", "State", "Artifacts"), runs)),
        ],
    )


def _speed(result: CaseResult) -> Speed:
    return Speed(**{item.name: getattr(result.figures, item.name) for item in dataclasses.fields(Speed)})


def _curve(name: str, values: dict[int, float], run: int) -> Curve:
    return Curve(name, sorted(values), [values[step] for step in sorted(values)], run)


def _strays(result: CaseResult, run: int) -> Iterator[Plot]:
    """How far each restart strayed from the loss, which two curves on one scale would hide."""
    full = result.figures.losses
    for restart in result.runs:
        if restart.phase in (RESUME, RESHARD) and restart.measurement:
            gaps = {step: loss - full[step] for step, loss in restart.measurement.losses.items() if step in full}
            title = f"{result.name}: change in loss after the {restart.phase}"
            yield Plot(title, [_curve(result.name, gaps, run)], from_zero=True)
