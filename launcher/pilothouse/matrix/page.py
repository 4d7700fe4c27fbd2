"""The results of a matrix as one page, from the parts of a run's report."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from pilothouse.matrix import results
from pilothouse.matrix.judging import ERROR, PASSED, PENDING, Result
from pilothouse.matrix.phases import RESHARD, RESUME
from pilothouse.matrix.records import FAILED
from pilothouse.report import html
from pilothouse_pod.speed.figures import Speed, describe, speed_rows

MAX_PLOTS = 24


def page_html(matrix: str, final: Sequence[Result]) -> str:
    ranked = results.ranked(final)
    ordered = [result for _, result in ranked]
    fastest = next((result for rank, result in ranked if rank == 1), None)
    unfinished = {result.status for result in final} & {FAILED, ERROR, PENDING} == {PENDING}
    reasons = [(result.name, result.status, result.reason) for result in ordered if result.reason]
    verdicts = [
        (result.name, verdict.check, PASSED if verdict.passed else FAILED, verdict.detail)
        for result in ordered
        for verdict in result.verdicts
    ]
    runs = [(result.name, run.phase, run.state, run.artifacts) for result in ordered for run in result.runs]
    # What went wrong is what a reader wants to see drawn.
    plots = (plot for result in sorted(ordered, key=lambda result: result.status == PASSED) for plot in _plots(result))
    return html.page(
        title=f"{matrix}: {results.tally(final)}",
        verdict=f"{matrix}: {results.tally(final)}",
        tone="good" if results.succeeded(final) else "warn" if unfinished else "bad",
        subtitle=f"The fastest is {fastest.name}: {describe(fastest.prepared.run)}." if fastest else "",
        tiles=speed_rows(_speed(fastest)) if fastest else (),
        sections=[
            ("Cases, fastest first", html.table(*results.table(final))),
            ("Reasons", html.table(("Case", "Result", "Reason"), reasons)),
            ("Checks", html.table(("Case", "Check", "Result", "Detail"), verdicts)),
            ("Losses", html.side_by_side(*itertools.islice(filter(None, plots), MAX_PLOTS))),
            ("Runs", html.table(("Case", "Run", "State", "Artifacts"), runs)),
        ],
    )


def _speed(result: Result) -> Speed:
    return Speed(**{item.name: getattr(result.figures, item.name) for item in dataclasses.fields(Speed)})


def _plots(result: Result) -> Iterator[Markup]:
    """The loss, and how far each restart strayed from it, which two curves on one scale would hide."""
    full = result.figures.losses
    yield html.plot(f"{result.name}: loss", sorted(full.items()))
    for run in result.runs:
        if run.phase in (RESUME, RESHARD) and run.measurement:
            gaps = [(step, loss - full[step]) for step, loss in sorted(run.measurement.losses.items()) if step in full]
            yield html.plot(f"{result.name}: change in loss after the {run.phase}", gaps, from_zero=True)
