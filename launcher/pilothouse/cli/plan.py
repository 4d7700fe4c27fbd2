"""`pilothouse plan`."""

import shlex
from typing import Annotated

import typer

from pilothouse.cli import output
from pilothouse.cli.options import AsJson, Price, takes_recipe
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning import formatting
from pilothouse.planning.forecast import Forecast, forecast, to_json
from pilothouse.text import printable
from pilothouse.values.inputs import value_of
from pilothouse.values.rendering import planning_notices
from pilothouse.values.site import price_for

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
    result = forecast(request, tokens, price_for(price), suggestions)
    output.print_notices(planning_notices(result.plan.run))
    if as_json:
        output.print_json(to_json(result))
    else:
        _print_plan(result)
        _print_suggestions(result)
    succeeded = bool(result.suggestions) if suggest else result.plan.valid
    if not succeeded:
        raise typer.Exit(1)


def _print_plan(result: Forecast) -> None:
    for title, line in formatting.summary_rows(result):
        print(printable(f"{title:<11}{line}"))
    print()
    for warning in result.plan.warnings:
        print(printable(f"warning: {warning}"))
    for problem in result.plan.problems:
        print(printable(f"problem: {problem}"))
    print("The plan is valid." if result.plan.valid else "The plan is not valid.")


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
