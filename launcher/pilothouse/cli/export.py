"""`pilothouse export`."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from pilothouse.cli.options import AsJson, Context, DryRun, Kubeconfig, takes_recipe
from pilothouse.cli.output import print_json, say
from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError, PilothouseError
from pilothouse.interrupts import stoppable
from pilothouse.local.runner import local_request, run_locally
from pilothouse.releases import export_release
from pilothouse.releases.driver import Driver
from pilothouse.status.checkpoints import folder_of, list_checkpoints
from pilothouse.status.snapshot import NoSuchRun, names_a_release, read_run
from pilothouse.text import printable
from pilothouse.values.recipes import HEADLINE
from pilothouse.values.rendering import render
from pilothouse_pod.records.checkpoint_files import steps_it_has
from pilothouse_pod.spec.run import Run


@takes_recipe(as_option=True)
def export(
    run: Annotated[str, typer.Argument(help="A run's name, or its folder (local or gs://).")],
    request: Request,
    step: Annotated[
        int | None, typer.Option(min=0, help="The checkpoint's step. Default: the newest. 0 is the imported weights.")
    ] = None,
    merge: Annotated[
        bool | None, typer.Option("--merge/--adapter", help="For a LoRA run: write a whole model, or only the adapter.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="The folder to write. Default: export/ or export-step-N/ in the run's folder.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="On a cluster, wait until the export ends, and then remove its release.")
    ] = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint as a Hugging Face model or a PEFT adapter.

    A local run is exported on this machine. Any other is exported on the cluster, by a new release with one pod.
    The run itself is not changed, and may still be training.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    is_release = names_a_release(run)
    trained, values = _from_release(run, target) if is_release else _from_folder(run)
    base = Request(name="").with_values(values).with_values(export_release.export_values(trained, step))
    if out:
        base = base.with_values({"training.export.folder": out})
    if merge is not None:
        base = base.with_values({"training.export.merge": merge})
    name = export_release.name_for(trained) if request.name == HEADLINE else request.name
    request = dataclasses.replace(request.over(base), name=name, site="" if is_release else request.site)
    _check_step(trained, step)
    logs = Path(trained.artifacts.folder, export_release.EXPORT_LOGS)
    planned = render(local_request(request, logs) if trained.embedded else request).run
    folder = trained.artifacts.locate(planned.export.folder)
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


def _from_folder(location: str) -> tuple[Run, dict[str, Any]]:
    """The run that trained there, and its values."""
    folder = RunFolder.open(location)
    starts = map(folder.start, reversed(folder.starts))
    start = next((each for each in starts if each and each.run.training_stage.trains and not each.run.refusals), None)
    if not start:
        raise InputError(f"{location} has no record of a training run; give the run's artifact folder, or its name")
    run = start.run
    if run.embedded == folder.location.startswith("gs://"):  # a local run in a bucket, or the reverse
        original = run.artifacts.url or run.artifacts.folder
        raise InputError(f"{location} is a copy of a run that wrote to {original}; export from that folder")
    if run.embedded:
        run = export_release.with_artifacts_at(run, os.path.realpath(os.path.expanduser(location)))
        return run, export_release.stored_values(run, start.env)
    run = dataclasses.replace(run, artifacts=dataclasses.replace(run.artifacts, url=folder.location.rstrip("/")))
    mounts = export_release.bucket_mounts(run, run.artifacts.url)
    return run, export_release.stored_values(run, start.env) | {"volumes.gcsMounts": mounts}


def _from_release(name: str, target: Target) -> tuple[Run, dict[str, Any]]:
    driver = Driver(target, say)
    driver.find(name)
    run = read_run(driver.cluster, name)
    if not run:
        raise NoSuchRun(name, driver.cluster.namespace)
    return run, driver.values(name)


def _check_step(run: Run, step: int | None) -> None:
    """Checks only if this machine can list the checkpoints. The pod checks again."""
    if step == 0:  # the imported weights
        return
    try:
        steps = [each.step for each in list_checkpoints(folder_of(run)) if each.complete]
    except PilothouseError:
        return
    if step is None and not steps:
        raise InputError(f"{run.name} has no complete checkpoint. {steps_it_has(steps)}")
    if step is not None and step not in steps:
        raise InputError(f"{run.name} has no complete checkpoint of step {step}. {steps_it_has(steps)}")
