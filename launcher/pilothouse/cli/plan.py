"""`pilothouse plan`."""

import shlex
from collections.abc import Sequence
from typing import Annotated

import typer

from pilothouse.cli import output
from pilothouse.cli.options import AsJson, OnePhase, Price, takes_recipe
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError
from pilothouse.planning import formatting, programme, programme_tables
from pilothouse.planning.forecast import Forecast, forecast, to_json
from pilothouse.planning.time_left import Measurement
from pilothouse.report.measurement import read_measurement
from pilothouse.status.snapshot import location_of
from pilothouse.text import printable
from pilothouse.values.inputs import value_of
from pilothouse.values.phases import has_phases, index_of
from pilothouse.values.rendering import planning_notices
from pilothouse.values.site import price_for
from pilothouse_pod.spec.run import Run

_DEFAULT_TOP = 5


@takes_recipe()
def plan(
    request: Request,
    suggest: Annotated[bool, typer.Option("--suggest", help="List valid layouts that fit, fastest first.")] = False,
    top: Annotated[
        int | None,
        typer.Option("--top", min=1, max=100, help=f"How many layouts --suggest lists. Default: {_DEFAULT_TOP}."),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option("--tokens", help="Estimate the time to train on this many tokens, such as 15T or 500B."),
    ] = None,
    price: Price = None,
    measured: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Go by the speed of a real run of this model: its release, folder or log."),
    ] = None,
    phase: OnePhase = None,
    as_json: AsJson = False,
) -> None:
    """Check a run's layout and placement, estimate its memory, speed and cost, and suggest faster layouts.

    Exits 1 if the plan is not valid; with --suggest, if there is no layout to suggest.
    """
    if top and not suggest:
        raise InputError(f"--top {top} sets the number of suggested layouts; add --suggest")
    suggestions = (top or _DEFAULT_TOP) if suggest else 0
    if value_of(request, "platform") == "local":  # `pilothouse run` will give it an artifact folder
        request = request.over(Request(name="").with_values({"artifacts.folder": "/artifacts"}))
    if not has_phases(request):
        if phase is not None:
            index_of(phase, [])
        one = forecast(request, tokens, price_for(price), suggestions)
        succeeded = _show_run(one.given(_measurement(measured, request, one.plan.run)) if measured else one, as_json)
    else:
        whole = programme.forecast_programme(request, tokens, price_for(price), suggestions)
        if measured:
            whole = whole.given(_measurement(measured, request, whole.phases[0].run))
        if phase is None:
            succeeded = _show_programme(whole, as_json)
        else:
            succeeded = _show_run(whole.phases[index_of(phase, [each.name for each in whole.phases])].forecast, as_json)
    if not succeeded:
        raise typer.Exit(1)


def _measurement(location: str, request: Request, run: Run) -> Measurement:
    return read_measurement(location_of(location, Target(namespace=request.namespace)), run)


def _succeeded(result: Forecast) -> bool:
    return result.plan.valid if result.suggestions is None else bool(result.suggestions)


def _show_run(result: Forecast, as_json: bool) -> bool:
    output.print_notices(planning_notices(result.plan.run))
    if as_json:
        output.print_json(to_json(result))
    else:
        _print_rows(formatting.summary_rows(result))
        _print_verdict(result.plan.warnings, result.plan.problems)
        _print_suggestions(result)
    return _succeeded(result)


def _show_programme(whole: programme.Programme, as_json: bool) -> bool:
    output.print_notices(whole.notices)
    if as_json:
        output.print_json(programme.to_json(whole))
    else:
        _print_rows(programme_tables.summary_rows(whole))
        for rows in programme_tables.tables(whole):
            print()
            output.print_table(list(rows[0]), [[printable(row.get(title, "")) for title in rows[0]] for row in rows])
        print("\nMemory, speed, days, dollars and the sizes of text are estimates. --phase NAME shows a phase in full.")
        _print_verdict(whole.warnings, whole.problems)
        for each in whole.phases:
            if each.forecast.suggestions is not None:
                print(f"\nPhase {each.name}:", end="")
                _print_suggestions(each.forecast)
    return all(_succeeded(each.forecast) for each in whole.phases)


def _print_rows(rows: Sequence[tuple[str, str]]) -> None:
    for title, line in rows:
        print(printable(f"{title:<11}{line}"))


def _print_verdict(warnings: Sequence[str], problems: Sequence[str]) -> None:
    print()
    for warning in warnings:
        print(printable(f"warning: {warning}"))
    for problem in problems:
        print(printable(f"problem: {problem}"))
    print("The plan is not valid." if problems else "The plan is valid.")


def _print_suggestions(result: Forecast) -> None:
    if result.suggestions_note:
        print(f"\nNo suggestions: {result.suggestions_note}.")
    if not result.suggestions:
        return
    caption, header, rows = formatting.suggestion_table(result)
    print(f"\n{caption}")
    output.print_table(header, rows)
    print()
    # Not in the table, which would wrap them and so break a paste.
    for number, (suggestion, _) in enumerate(result.suggestions, 1):
        flags = " ".join(f"--set {shlex.quote(item)}" for item in suggestion.sets)
        print(f"{number}: {flags}")
