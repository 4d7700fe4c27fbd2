"""`pilothouse update` and `rerun`."""

import dataclasses
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from pilothouse.cli.control import Timeout, confirm
from pilothouse.cli.deploy import DeployOptions, Follow, Prepare, install
from pilothouse.cli.doctor import print_findings
from pilothouse.cli.options import AsJson, Context, DryRun, Force, Kubeconfig, SkipChecks, takes_recipe
from pilothouse.cli.output import print_json, print_notices, say
from pilothouse.cli.run import run_here
from pilothouse.cli.status import RunName
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError
from pilothouse.local.runner import local_request
from pilothouse.planning import formatting
from pilothouse.planning.forecast import outlook_for
from pilothouse.planning.plan import make_plan, user_env
from pilothouse.releases import deploy, rerun, update
from pilothouse.text import at_home, printable
from pilothouse.values.rendering import render
from pilothouse_pod.spec.recipe import VALUES_FILE


@takes_recipe(changes=True)
def update_command(
    name: RunName,
    request: Request,
    undo: Annotated[
        bool, typer.Option("--undo", help="Put back the run from before the last update or rollback.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="On a terminal, stop a running job without asking.")] = False,
    force: Force = False,
    skip_checks: SkipChecks = False,
    timeout: Timeout = 1800,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Change a release's values: show the difference, plan it, let the run save, and install it again.

    A change that its checkpoints cannot take is refused before anything stops.
    """
    given = bool(request.documents or request.sets or request.set_strings or request.set_files)
    if undo == given or (undo and dry_run):
        raise InputError("give either --undo alone, or what is to change, as in --set training.learningRate=1e-4")
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    cluster, write = connect(target), say if as_json else print
    where = shlex.join([name, *dataclasses.replace(target, namespace=cluster.namespace).flags])
    if undo:
        update.undo(cluster, name, target, timeout, say)
        write(f"{name} has its earlier values again. Next: pilothouse status {where} --watch")
        if as_json:
            print_json({"name": name, "updated": True})
        return
    change = update.prepare(cluster, name, target, request, force)
    for title, changes in (("Changes", change.changes), ("As a result", {} if change.obstacles else change.effects)):
        for line in [f"{title}:"] * bool(changes) + [
            f"  {key}: {_shown(was)} -> {_shown(now)}" for key, (was, now) in changes.items()
        ]:
            write(printable(line))
    sys.stdout.flush()
    if change.obstacles:
        raise InputError(f"{name} goes on unchanged:\n- " + "\n- ".join(map(printable, change.obstacles)))
    saved, done = None, bool(change.changes) and not dry_run
    if change.changes:
        for title, line in formatting.summary_rows(outlook_for(make_plan(change.after.run, user_env(change.after)))):
            write(printable(f"{title:<11}{line}"))
        sys.stdout.flush()
        print_notices(
            [*(text for text in change.after.run.notices if text not in change.before.notices), *change.warnings]
        )
        if not skip_checks:
            deploy.check_cluster(
                cluster, change.after, lambda found: print_findings(each for each in found if each.level == "error")
            )
    if not done:
        write(f"Dry run: {name} was not changed." if change.changes else f"{name} has those values already.")
    else:
        if change.release.holds_nodes and not yes and sys.stdin and sys.stdin.isatty():
            confirm(f"{name} will save, give up its nodes and queue again. Go on?", f"{name} was not changed")
        saved = update.carry_out(cluster, change, timeout, say)
        write(f"Updated {name}, which is queued" + f" to go on from step {saved}" * bool(saved) + ". Next:")
        write(f"  pilothouse status {where} --watch\n  pilothouse update {where} --undo")
    if as_json:
        listed = {key: {"before": was, "after": now} for key, (was, now) in change.changes.items()}
        print_json({"name": name, "updated": done, "changes": listed, "saved_step": saved, "warnings": change.warnings})


def _shown(value: str | None) -> str:
    return "unset" if value is None else value or '""'


@takes_recipe(changes=True)
def rerun_command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A release, a run folder or a gs:// prefix.")],
    request: Request,
    new_name: Annotated[str | None, typer.Option("--name", help="Default: the old name and the time.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="For a local run, the new folder. Default: beside the old one.")
    ] = None,
    wait: Follow = False,
    skip_checks: SkipChecks = False,
    force: Force = False,
    prepare: Prepare = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Start an earlier run again from its first step, in a new folder, with its values, launcher and image.

    A local run is repeated on this machine, and any other on the cluster. --set changes a value.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    run = (run.removesuffix(VALUES_FILE) or ".") if f"/{run}".endswith(f"/{VALUES_FILE}") else run
    earlier = rerun.find(run, target)
    print_notices(
        [*map(printable, rerun.cautions(earlier, dataclasses.replace(request, site="").over(earlier.values)))]
    )
    name = new_name or rerun.new_name(earlier.run)
    if earlier.run.embedded:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        folder = at_home(out or at_home(run).resolve().with_name(f"{earlier.run.name}-{stamp}"))
        if (folder / "pods").exists():
            raise InputError(f"{folder} holds a run already, which this one would continue; choose another --out")
        again = rerun.request_for(earlier, request, name, lambda each: render(local_request(each, folder.resolve())))
        run_here(again, folder, False, dry_run, as_json)
        return
    if out:
        raise InputError(f"--out is for a local run, and {run} ran on a cluster; use --name or --bucket")
    request = dataclasses.replace(request, namespace=request.namespace or earlier.run.namespace)
    how = DeployOptions(
        wait=wait, checks=not skip_checks, force=force, prepare=prepare, dry_run=dry_run, as_json=as_json
    )
    install(rerun.request_for(earlier, request, name, render), target, how)
