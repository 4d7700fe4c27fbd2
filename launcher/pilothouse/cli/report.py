"""`pilothouse report` and `compare`."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Price, takes_recipe
from pilothouse.cli.output import print_json, print_table, reading, say
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError
from pilothouse.report import formatting, quality
from pilothouse.report.build import described_run, report_for
from pilothouse.report.comparison import columns, equal_token_rows, labels, reports_at, rows, to_json, warnings_of
from pilothouse.report.headlines import headlines
from pilothouse.report.min_ratio import accept, parse_ratio
from pilothouse.report.model import RunReport
from pilothouse.report.spreadsheet import csv_text, step_table
from pilothouse.status.snapshot import location_and_last_pause, location_of
from pilothouse.text import printable
from pilothouse.values.site import price_for
from pilothouse_pod.spec.run import Run

AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV, and nothing else, on stdout.")]
AsPage = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write an HTML page with charts. It needs no other file.")
]
_ROWS_SHOWN = 20
# The parameters that do not describe a run.
_OWN = ("path", "paths", "html", "min_ratio", "price", "as_json", "as_csv", "namespace", "kubeconfig", "kube_context")


@takes_recipe(as_option=True)
def report(
    context: typer.Context,
    request: Request,
    path: Annotated[
        str,
        typer.Argument(
            metavar="RUN",
            help="A release, its folder, a gs:// prefix, a log, or - for standard input.",
        ),
    ],
    html: AsPage = None,
    min_ratio: Annotated[
        str | None,
        typer.Option(
            metavar="0.95", help="Exit with 1 if the run's tokens/s/GPU is below this share of NVIDIA's figure."
        ),
    ] = None,
    price: Price = None,
    kubeconfig: Kubeconfig = None,
    kube_context: Context = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show a run's progress, cost, losses and scores, its speed against NVIDIA's figure, and where it lost time.

    A run folder records the run's settings. For a plain training log, give them with --recipe and --set.
    """
    check_one_format(as_json, as_csv)
    least_ratio = None if min_ratio is None else parse_ratio(min_ratio)
    check_page(html, [path])
    dollars = price_for(price)
    target = Target(kubeconfig=kubeconfig, context=kube_context, namespace=request.namespace)
    path, last_pause = location_and_last_pause(path, target)
    with reading():
        result = report_for(path, given_run(context, request), with_pods=html is not None, last_pause=last_pause)
    result = dataclasses.replace(result, price=dollars)
    if price and result.cost_usd is None:
        unknown = "the cost is unknown: it needs the time of each step and the number of GPUs; give the run's folder"
        result = dataclasses.replace(result, warnings=(*result.warnings, unknown))
    acceptance = None if least_ratio is None else accept(result, least_ratio)
    if as_json:
        data = result.to_json()
        if acceptance:
            data["acceptance"] = dataclasses.asdict(acceptance)
        print_json(data)
    elif as_csv:
        sys.stdout.write(csv_text(*step_table(result)))
    else:
        print_report(result)
    if as_json or as_csv:
        print_warnings(result.warnings)
    if html:
        from pilothouse.report.html import write_page
        from pilothouse.report.page import report_page

        write_page(html, report_page(result, acceptance))
        say(f"Wrote {html}.")
    if acceptance:
        sys.stdout.flush()
        say(acceptance.reason)
        raise typer.Exit(0 if acceptance.passed else 1)


def print_report(report: RunReport) -> None:
    for line in (formatting.verdict(report), formatting.subject(report), *formatting.alerts(report)):
        print(printable(line))
    print_rows(("Progress", "", ""), [(each.title, each.value, "; ".join(each.details)) for each in headlines(report)])
    print_rows(*quality.set_table(report))
    print_rows(*quality.score_table(report))
    header, leaks = quality.contamination_table(report)
    print_rows(header, leaks[:_ROWS_SHOWN])
    if len(leaks) > _ROWS_SHOWN:
        print(f"… and {len(leaks) - _ROWS_SHOWN:,} more, which --html and --json have")
    print_rows(formatting.PHASE_HEADER, formatting.phase_rows(report))
    print_rows(*formatting.by_phase(report, formatting.STAGE_HEADER, formatting.stage_rows))
    print_rows(("Figure", "Value"), formatting.figure_rows(report))
    print_rows(formatting.SOURCE_HEADER, formatting.source_rows(report))
    header, attempts = formatting.by_phase(
        report, formatting.ATTEMPT_HEADER, partial(formatting.attempt_rows, brief=True)
    )
    if len(attempts) > max(sum(bool(phase.own and phase.own.history.attempts) for phase in report.phases), 1):
        print_rows(header, attempts[-_ROWS_SHOWN:])
    header, events = formatting.by_phase(report, formatting.EVENT_HEADER, formatting.event_rows)
    print_rows(header, events[-_ROWS_SHOWN:])
    if report.steps:
        print_rows(("Wall time", "Spent", "Share"), formatting.goodput_rows(report))
    print_warnings(report.warnings)


def print_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print()
        print_table([*map(printable, header)], ([*map(printable, row)] for row in rows))


def print_warnings(warnings: Iterable[str]) -> None:
    sys.stdout.flush()
    for warning in warnings:
        say(f"warning: {printable(warning)}")


def check_one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise InputError("--json and --csv both print on stdout; keep one")


def check_page(html: Path | None, paths: Sequence[str]) -> None:
    if html and os.path.exists(html) and any(os.path.exists(path) and os.path.samefile(html, path) for path in paths):
        raise InputError(f"--html {html} would overwrite what is being read; name another file")


def given_run(context: typer.Context, request: Request) -> Run | None:
    """The run that --recipe and the value options describe, if any is on the command line, not just in a variable."""
    sources = (context.get_parameter_source(name) for name in context.params if name not in _OWN)
    return described_run(request) if any(source and source.name == "COMMANDLINE" for source in sources) else None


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
    price: Price = None,
    kubeconfig: Kubeconfig = None,
    kube_context: Context = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show several runs' figures side by side, and the settings that differ. The first run is the baseline.

    A programme by itself stands for its phases.
    --recipe and --set give the settings of any plain logs among them. A run folder uses its recorded settings.
    """
    check_one_format(as_json, as_csv)
    check_page(html, paths)
    dollars = price_for(price)
    unread: list[str] = []
    target = Target(kubeconfig=kubeconfig, context=kube_context, namespace=request.namespace)
    with reading():
        locations = [location_of(path, target) for path in paths]
        reports = reports_at(locations, given_run(context, request), unread, dollars)
    print_warnings(unread)
    names = labels(reports)
    if as_json:
        print_json(to_json(reports))
    elif as_csv:
        table = columns(reports)
        sys.stdout.write(csv_text(list(table), zip(*table.values(), strict=True)))
    else:
        figures, differing = rows(reports)
        print_rows(("", *names), [*figures, ("",), *differing] if differing else figures)
        if not differing and all(report.run for report in reports):
            print("\nNo setting differs.")
        print_rows(("At equal tokens", "Tokens", *names), equal_token_rows(reports))
    print_warnings(warnings_of(reports))
    if html:
        from pilothouse.report.html import write_page
        from pilothouse.report.page import comparison_page

        write_page(html, comparison_page(reports))
        say(f"Wrote {html}.")
