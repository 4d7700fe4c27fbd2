"""`pilothouse compare`."""

import sys
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, takes_recipe
from pilothouse.cli.output import print_json
from pilothouse.cli.report import AsCsv, check_one_format, given_run, print_rows, print_warnings
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.report.build import reports_for
from pilothouse.report.comparison import UNSET, differing_settings, labels, measures
from pilothouse.report.model import finite
from pilothouse.report.spreadsheet import csv_text


@takes_recipe(as_option=True)
def compare(
    context: typer.Context,
    request: Request,
    paths: Annotated[list[str], typer.Argument(help="Two or more run folders, gs:// prefixes or logs.")],
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Put runs side by side, with only the settings that differ. The first is the baseline.

    --recipe and --set describe the plain logs among them; a run folder keeps its own settings.
    """
    check_one_format(as_json, as_csv)
    if len(paths) < 2:
        raise InputError("compare needs two or more runs; for one, use `pilothouse report`")
    reports = reports_for(paths, given_run(context, request))
    names, figures, settings = labels(reports), measures(reports), differing_settings(reports)
    if as_json:
        runs = [report.to_json() for report in reports]
        ratios = next((measure.values for measure in figures if measure.key == "ratio_to_first"), [None] * len(runs))
        runs = [run | {"ratio_to_first": finite(ratio)} for run, ratio in zip(runs, ratios, strict=True)]
        print_json({"runs": runs, "differences": settings})
    elif as_csv:
        columns = {"run": names, **{measure.key: measure.values for measure in figures}, **settings}
        sys.stdout.write(csv_text(list(columns), zip(*columns.values(), strict=True)))
    else:
        rows = [(each.title, *(UNSET if v is None else each.text(v) for v in each.values)) for each in figures]
        differing = [(name, *(value or UNSET for value in values)) for name, values in settings.items()]
        print_rows(("", *names), [*rows, ("",), *differing] if differing else rows)
        if not differing and all(report.run for report in reports):
            print("\nNo setting differs.")
    print_warnings(f"{name}: {text}" for name, report in zip(names, reports, strict=True) for text in report.warnings)
