"""`pilothouse data` and `prepared`."""

import dataclasses
import time
from typing import Annotated

import typer
from rich.filesize import decimal

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, print_table, reading, say
from pilothouse.clients.request import Target
from pilothouse.data_review import prepared_folders
from pilothouse.data_review.documents import documents_of
from pilothouse.status.snapshot import location_of
from pilothouse.text import printable
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.records.formatting import counted

_CHARACTERS = 200


def data(
    run: Annotated[str, typer.Argument(help="A run's name, or its folder (local or gs://).")],
    step: Annotated[
        int,
        typer.Option("--step", min=1, help="The step, which may also lie ahead. In a programme, that of its curve."),
    ],
    whole: Annotated[bool, typer.Option("--whole", help="Print each text whole, as --json does.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Show the documents that a step trained on, each with its file and record."""
    location = location_of(run, Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    with reading():
        found = documents_of(location, step, lambda text: say(printable(f"warning: {text}")))
    if as_json:
        print_json([dataclasses.asdict(each) for each in found])
        return
    for each in found:
        print(printable(f"{each.file}, record {each.record} ({counted(each.tokens, 'token')} in this step)"))
        start = each.text[:_CHARACTERS] + ("…" if len(each.text) > _CHARACTERS else "")
        for line in each.text.splitlines() if whole else [start]:
            print(f"    {printable(line)}")
    say(f"Step {step} reads from {counted(len(found), 'document')}.")


def prepared(
    folder: Annotated[str, typer.Argument(help="A training.finetune.folder, or a run's folder (local or gs://).")],
    remove: Annotated[bool, typer.Option("--remove", help="Delete the data that no run uses.")] = False,
    as_json: AsJson = False,
) -> None:
    """List tokenised data, and the runs that use it. A run does for as long as its artifact folder exists."""
    storage = prepared_folders.open_data(folder, to_remove=remove)
    with reading():
        found = prepared_folders.list_prepared(storage, time.time())
    unused = [each for each in found if not each.used_by]
    if as_json:
        print_json([dataclasses.asdict(each) | {"modified_at": timestamp(each.modified_at)} for each in found])
    else:
        print(printable(storage.location))
        rows = [
            (each.folder, decimal(each.bytes), timestamp(each.modified_at)[:19], ", ".join(each.used_by) or "no run")
            for each in found
        ]
        print_table(("Folder", "Size", "Written (UTC)", "Used by"), (tuple(map(printable, row)) for row in rows))
    amount = f"{counted(len(unused), 'folder')} of {decimal(sum(each.bytes for each in unused))}"
    if remove:
        prepared_folders.remove(storage, unused)
        say(f"Removed {amount}.")
    elif unused:
        say(f"--remove deletes the {amount} that no run uses.")
