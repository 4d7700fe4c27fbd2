"""`pilothouse artifacts`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, print_table, progress_bar, say
from pilothouse.clients.fetching import fetch
from pilothouse.clients.request import Target
from pilothouse.clients.storage import Storage, StoredFile, open_storage
from pilothouse.errors import InputError
from pilothouse.report import inventory
from pilothouse.status.snapshot import location_of
from pilothouse.text import printable

_ONLY_HELP = "Only files whose path or name matches, such as '*.nsys-rep'. May be repeated."


def artifacts(
    prefix: Annotated[
        str, typer.Argument(help="A release, a run folder, or a folder or gs:// prefix with runs under it.")
    ] = "runs",
    target: Annotated[Path | None, typer.Option("--fetch", metavar="DIR", help="Copy the files to DIR.")] = None,
    files: Annotated[bool, typer.Option("--files", help="List files instead of runs.")] = False,
    only: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_ONLY_HELP)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Include checkpoints and all other files.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List the runs under a prefix, or list or fetch their logs, summaries, scores and profiles."""
    cluster = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
    storage = open_storage(prefix if prefix == "runs" else location_of(prefix, cluster))
    warnings: list[str] = []
    runs = [] if everything else inventory.find_runs(storage, warnings)
    try:
        if not (target or files or only or everything):
            _print_runs(storage, inventory.list_runs(storage, runs, warnings), as_json)
            return
        entries = inventory.files_of(storage, runs, everything=everything, only=only or ())
        if not entries:
            what = f"file that matches {' or '.join(only)}" if only and (runs or everything) else "run"
            hint = "" if everything else "; --all also includes checkpoints and files outside runs"
            raise InputError(f"there is no {what} under {storage.location}{hint}")
        if target:
            _fetch(storage, entries, Path(os.path.expanduser(target)), as_json)
        elif as_json:
            print_json([{"path": entry.path, "bytes": entry.size} for entry in entries])
        else:
            for entry in entries:
                print(f"{decimal(entry.size):>10}  {printable(entry.path)}")
    finally:
        for warning in warnings:
            say(f"warning: {printable(warning)}")


def _print_runs(storage: Storage, runs: Sequence[inventory.ListedRun], as_json: bool) -> None:
    if as_json:
        print_json([dataclasses.asdict(run) for run in runs])
    elif runs:
        rows = (
            (run.location, run.status, run.started_at[:19], str(run.attempts), decimal(run.bytes), run.description)
            for run in runs
        )
        header = ("Run", "Status", "Last start (UTC)", "Attempts", "Records", "What")
        print_table(header, ([*map(printable, row)] for row in rows))
    else:
        say(f"There is no run in {storage.location}, or within {inventory.MAX_DEPTH} folders below it.")


def _fetch(storage: Storage, entries: Sequence[StoredFile], target: Path, as_json: bool) -> None:
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with progress_bar(*columns) as bar:
        task = bar.add_task("", total=sum(entry.size for entry in entries))
        result = fetch(storage, entries, target, lambda size: bar.advance(task, size))
    if as_json:
        print_json({"folder": str(target), **dataclasses.asdict(result)})
    else:
        print(f"Fetched {result.copied} file(s), {decimal(result.bytes)}, to {target}; {result.up_to_date} up to date.")
    for failure in result.failures:
        say(f"error: {printable(failure)}")
    if result.failures:
        raise typer.Exit(1)
