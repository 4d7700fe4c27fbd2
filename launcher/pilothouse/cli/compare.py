"""`pilothouse compare`."""

import sys
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, takes_recipe
from pilothouse.cli.output import print_json, reading, say
from pilothouse.cli.report import AsCsv, AsPage, check_one_format, check_page, given_run, print_rows, print_warnings
from pilothouse.clients.request import Request, Target
from pilothouse.operate.locating import location_of
from pilothouse.report.comparison import MAX_RUNS as MAX_RUNS
from pilothouse.report.comparison import differing_settings, labels, measures, reports_at, rows, to_json
from pilothouse.report.spreadsheet import csv_text


@takes_recipe(as_option=True)
def compare(
    context: typer.Context,
    request: Request,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...", help="Releases, run folders, gs:// prefixes or logs, or a folder with runs under it."
        ),
    ],
    html: AsPage = None,
    kubeconfig: Kubeconfig = None,
    kube_context: Context = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Put runs side by side, with only the settings that differ. The first is the baseline.

    --recipe and --set describe the plain logs among them; a run folder keeps its own settings.
    """
    check_one_format(as_json, as_csv)
    check_page(html, paths)
    unread: list[str] = []
    target = Target(kubeconfig=kubeconfig, context=kube_context, namespace=request.namespace)
    with reading():
        reports = reports_at([location_of(path, target) for path in paths], given_run(context, request), unread)
    print_warnings(unread)
    names = labels(reports)
    if as_json:
        print_json(to_json(reports))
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
