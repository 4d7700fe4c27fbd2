"""`pilothouse compare`."""

import sys
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, takes_recipe
from pilothouse.cli.output import print_json, reading, say
from pilothouse.cli.report import AsCsv, AsPage, check_one_format, check_page, given_run, print_rows, print_warnings
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.report.build import reports_for
from pilothouse.report.comparison import differing_settings, labels, measures, rows
from pilothouse.report.inventory import runs_at
from pilothouse.report.model import finite
from pilothouse.report.spreadsheet import csv_text

MAX_RUNS = 200


@takes_recipe(as_option=True)
def compare(
    context: typer.Context,
    request: Request,
    paths: Annotated[
        list[str], typer.Argument(help="Run folders, gs:// prefixes or logs, or a folder with runs under it.")
    ],
    html: AsPage = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Put runs side by side, with only the settings that differ. The first is the baseline.

    --recipe and --set describe the plain logs among them; a run folder keeps its own settings.
    """
    check_one_format(as_json, as_csv)
    check_page(html, paths)
    unread: list[str] = []
    with reading():
        runs_found = [run for path in paths for run in runs_at(path, unread)]
        if len(runs_found) < 2:
            raise InputError(f"compare needs two or more runs, and {paths[0]} is not several; use `pilothouse report`")
        if len(runs_found) > MAX_RUNS:
            raise InputError(
                f"found {len(runs_found):,} runs, over the limit of {MAX_RUNS}; name a folder further down"
            )
        reports = reports_for(runs_found, given_run(context, request))
    print_warnings(unread)
    names = labels(reports)
    if as_json:
        runs = [report.to_json() for report in reports]
        figures = measures(reports)
        ratios = next((measure.values for measure in figures if measure.key == "ratio_to_first"), [None] * len(runs))
        runs = [run | {"ratio_to_first": finite(ratio)} for run, ratio in zip(runs, ratios, strict=True)]
        print_json({"runs": runs, "differences": differing_settings(reports)})
    elif as_csv:
        columns = {"run": names, **{each.key: each.values for each in measures(reports)}, **differing_settings(reports)}
        sys.stdout.write(csv_text(list(columns), zip(*columns.values(), strict=True)))
    else:
        top, differing = rows(reports)
        print_rows(("", *names), [*top, ("",), *differing] if differing else top)
        if not differing and all(report.run for report in reports):
            print("\nNo setting differs.")
    print_warnings(f"{name}: {text}" for name, report in zip(names, reports, strict=True) for text in report.warnings)
    if html:
        from pilothouse.report.html import write_page
        from pilothouse.report.page import comparison_page

        write_page(html, comparison_page(reports))
        say(f"Wrote {html}.")
