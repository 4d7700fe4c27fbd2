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
from pilothouse.values.rendering import planning_notices
from pilothouse.values.site import price_for

_DEFAULT_TOP = 5


@takes_recipe()
def plan(
    request: Request,
    suggest: Annotated[bool, typer.Option("--suggest", help="List valid layouts that fit, best first.")] = False,
    top: Annotated[
        int | None, typer.Option("--top", min=1, max=100, help=f"How many to list. Default: {_DEFAULT_TOP}.")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option("--tokens", help="Add the time to train on this many, such as 15T or 500B.")
    ] = None,
    price: Price = None,
    as_json: AsJson = False,
) -> None:
    """Check a run's layout and placement, estimate its memory, speed and cost, and suggest faster layouts.

    Exits 1 if the plan is not valid; with --suggest, if there is no layout to suggest.
    """
    if top and not suggest:
        raise InputError(f"--top {top} counts suggestions; add --suggest")
    outlook = forecast(request, tokens, price_for(price), (top or _DEFAULT_TOP) * suggest)
    output.print_notices(planning_notices(outlook.plan.run))
    if as_json:
        output.print_json(to_json(outlook))
    else:
        _print_plan(outlook)
        _print_suggestions(outlook)
    if not (outlook.suggestions if suggest else outlook.plan.valid):
        raise typer.Exit(1)


def _print_plan(outlook: Forecast) -> None:
    for title, line in formatting.summary_rows(outlook):
        print(printable(f"{title:<11}{line}"))
    print()
    for warning in outlook.plan.warnings:
        print(printable(f"warning: {warning}"))
    for problem in outlook.plan.problems:
        print(printable(f"problem: {problem}"))
    print("The plan is valid." if outlook.plan.valid else "The plan is not valid.")


def _print_suggestions(outlook: Forecast) -> None:
    if outlook.suggestions_note:
        print(f"\nNo suggestions: {outlook.suggestions_note}.")
    if not outlook.suggestions:
        return
    caption, header, rows = formatting.suggestion_table(outlook)
    print(f"\n{caption}")
    output.print_table(header, rows)
    print()
    # Not in the table, which would fold them and so spoil a paste.
    for number, (suggestion, _) in enumerate(outlook.suggestions, 1):
        print(f"{number}: {' '.join(f'--set {shlex.quote(item)}' for item in suggestion.sets)}")
