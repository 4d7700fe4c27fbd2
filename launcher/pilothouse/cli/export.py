"""`pilothouse export`."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from pilothouse.cli.options import AsJson, Context, DryRun, Kubeconfig, takes_recipe
from pilothouse.cli.output import print_json, say
from pilothouse.clients import helm
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError, PilothouseError
from pilothouse.interrupts import stoppable
from pilothouse.local.runner import local_request, run_locally
from pilothouse.releases import control, deploy, stage_release
from pilothouse.status.checkpoints import folder_of, list_checkpoints
from pilothouse.status.snapshot import NoSuchRun, names_a_release, read_run
from pilothouse.text import printable
from pilothouse.values.recipes import HEADLINE
from pilothouse.values.rendering import render
from pilothouse_pod.records.checkpoint_files import steps_it_has
from pilothouse_pod.spec.run import Run


@takes_recipe(as_option=True)
def export(
    run: Annotated[str, typer.Argument(help="A release's name, or a run's folder: local or gs://.")],
    request: Request,
    step: Annotated[int | None, typer.Option(min=0, help="Default: the newest. 0 is the imported weights.")] = None,
    merge: Annotated[bool | None, typer.Option("--merge/--adapter", help="After LoRA: a whole model.")] = None,
    out: Annotated[str | None, typer.Option(help="Default: export/ or export-step-N/ in the run's folder.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="On a cluster, follow it to its end.")] = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint as a Hugging Face model or a PEFT adapter.

    A local run is exported here, and any other by a release of one pod. The run itself is not touched.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    trained, values = _installed(run, target) if names_a_release(run) else _stored(run)
    ours = Request(name="").with_values(values).with_values(stage_release.export_values(trained, step))
    if out or merge is not None:
        chosen = {"folder": out, "merge": merge}
        ours = ours.with_values({f"training.export.{key}": value for key, value in chosen.items() if value is not None})
    name = stage_release.name_for(trained, "export") if request.name == HEADLINE else request.name
    request = dataclasses.replace(request.over(ours), name=name, site="" if names_a_release(run) else request.site)
    _check_step(trained, step)
    logs = Path(trained.artifacts.folder, stage_release.EXPORT_LOGS)
    planned = render(local_request(request, logs) if trained.embedded else request).run
    folder, done = trained.artifacts.locate(planned.export.folder), False
    if dry_run:
        say(printable(f"Dry run: {name} would write {folder}. Nothing was started."))
    elif trained.embedded:
        with stoppable():
            outcome = run_locally(request, logs)
        if not (done := outcome.succeeded):
            raise PilothouseError(f"{outcome.reason}\nThe log is in {logs}.")
    else:
        from pilothouse.cli.status import follow

        cluster = deploy.install_stage(request, target)
        if done := wait:
            deploy.finish_stage(cluster, name, target, follow)
        else:
            say(printable(f"Installed {name}, which writes {folder}. Next:\n  pilothouse status {name} --watch"))
    if as_json:
        print_json({"name": name, "folder": folder, "exported": done})
    elif done:
        print(printable(f"Exported to {folder}"))


def _stored(location: str) -> tuple[Run, dict[str, Any]]:
    folder = RunFolder.open(location)
    starts = (start for start in map(folder.start, reversed(folder.starts)) if start)
    if not (start := next((each for each in starts if each.run.training_stage.trains), None)):
        raise InputError(f"{location} has no record of a run that trains; name its artifact folder, or its release")
    run, in_bucket = start.run, folder.location.startswith("gs://")
    if run.embedded == in_bucket:
        raise InputError(
            f"{location} is a copy of a run that wrote to {run.artifacts.url or run.artifacts.folder}; name that"
        )
    if run.embedded:
        run = stage_release.moved(run, os.path.realpath(os.path.expanduser(location)))
        return run, stage_release.stored_values(run, start.env)
    run = dataclasses.replace(run, artifacts=dataclasses.replace(run.artifacts, url=folder.location.rstrip("/")))
    return run, stage_release.stored_values(run, start.env) | {
        "volumes.gcsMounts": stage_release.bucket_mounts(run, run.artifacts.url)
    }


def _installed(name: str, target: Target) -> tuple[Run, dict[str, Any]]:
    cluster = connect(target)
    release = control.find_release(cluster, name, target)
    if not (run := read_run(cluster, name)):
        raise NoSuchRun(name, cluster.namespace)
    return run, helm.values_of(name, release.target)


def _check_step(run: Run, step: int | None) -> None:
    """Where this machine can list the checkpoints. The pod checks again."""
    try:
        steps = [each.step for each in list_checkpoints(folder_of(run)) if each.complete]
    except PilothouseError:
        return
    if step != 0 and (step not in steps if step else not steps):
        which = f" of step {step}" if step else ""
        raise InputError(f"{run.name} has no complete checkpoint{which}. {steps_it_has(steps)}")
