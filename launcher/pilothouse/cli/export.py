"""`pilothouse export`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, Context, DryRun, Kubeconfig, takes_recipe
from pilothouse.cli.output import print_json, say
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.interrupts import stoppable
from pilothouse.local.runner import local_request, run_locally
from pilothouse.releases import export_release, holding
from pilothouse.releases.driver import Driver
from pilothouse.releases.export_average import average_of, kept_step
from pilothouse.releases.export_source import find_source
from pilothouse.status.snapshot import names_a_release
from pilothouse.text import printable
from pilothouse.values.recipes import HEADLINE
from pilothouse.values.rendering import given_values, render


@takes_recipe(as_option=True)
def export(
    run: Annotated[str, typer.Argument(help="The name or folder (local or gs://) of a run, phase or programme.")],
    request: Request,
    step: Annotated[
        int | None, typer.Option(min=0, help="The checkpoint's step. Default: the newest. 0 is the imported weights.")
    ] = None,
    average: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,…",
            help="Export the mean of these checkpoints. Each is a step, RUN, RUN@STEP or a checkpoint's path.",
        ),
    ] = None,
    merge: Annotated[
        bool | None, typer.Option("--merge/--adapter", help="For a LoRA run: write a whole model, or only the adapter.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="The folder to write. Default: export/ in the run's folder, with a suffix.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="On a cluster, wait until the export ends, and then remove its release.")
    ] = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint, or the average of several, as a Hugging Face model or a PEFT adapter.

    A local run is exported on this machine. Any other is exported on the cluster, by a new release with one pod.
    The run itself is not changed, and may still be training.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    is_release = names_a_release(run)
    source = find_source(run, target, _tell)
    trained = source.run
    if average is not None and step is not None:
        raise InputError("--step and --average both say what to export; give one of them")
    base = source.values.with_values(export_release.export_values(trained, step))
    mean = None if average is None else average_of(trained, average, lambda name: find_source(name, target, _tell).run)
    if mean:
        folder = export_release.folder_of(trained, mean.suffix)
        base = base.with_values({"training.export": {"average": mean.entries, "folder": folder}})
    else:
        kept_step(trained, step)
    if out:
        base = base.with_values({"training.export.folder": out})
    if merge is not None:
        base = base.with_values({"training.export.merge": merge})
    name = export_release.name_for(trained, average=bool(mean)) if request.name == HEADLINE else request.name
    request = dataclasses.replace(request.over(base), name=name, site="" if is_release else request.site)
    if mean and mean.mounts:
        mounts = (given_values(request).get("volumes") or {}).get("gcsMounts") or []
        request = request.with_values({"volumes.gcsMounts": [*mounts, *mean.mounts]})
    logs = Path(trained.artifacts.folder, export_release.EXPORT_LOGS)
    planned = render(local_request(request, logs) if trained.embedded else request).run
    folder = export_release.located(trained, planned.export.folder)
    if planned.export.average and planned.export.folder == export_release.folder_of(trained):
        raise InputError(f"{folder} is for the run's own export; give the average another --out")
    exported = False
    if dry_run:
        say(printable(f"Dry run: {name} would write {folder}. Nothing was started."))
    elif trained.embedded:
        with stoppable():
            outcome = run_locally(request, logs)
        if not outcome.succeeded:
            raise PilothouseError(f"{outcome.reason}\nThe log is in {logs}.")
        exported = True
    else:
        from pilothouse.cli.status import follow

        driver = Driver(target, say)
        export_release.require_not_exporting(driver, trained, planned.export.folder)
        with holding.held(planned, {}):
            export_release.start(driver, request)
        if wait:
            export_release.finish(driver, name, follow)
            exported = True
        else:
            say(printable(f"Installed {name}, which writes {folder}. Next:\n  pilothouse status {name} --watch"))
    if as_json:
        print_json({"name": name, "folder": folder, "exported": exported})
    elif exported:
        print(printable(f"Exported to {folder}"))


def _tell(text: str) -> None:
    say(printable(text))
