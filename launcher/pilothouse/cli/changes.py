"""`pilothouse update` and `rerun`."""

import dataclasses
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from pilothouse.cli.control import Timeout, confirm
from pilothouse.cli.deploy import DeployOptions, Prepare, WaitForEnd, install
from pilothouse.cli.doctor import print_findings
from pilothouse.cli.options import AsJson, Context, DryRun, Force, Kubeconfig, SkipChecks, takes_recipe
from pilothouse.cli.output import print_json, print_notices, say
from pilothouse.cli.run import run_here
from pilothouse.cli.status import RunName
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError
from pilothouse.local.runner import local_request
from pilothouse.planning import formatting
from pilothouse.planning.forecast import forecast_for
from pilothouse.planning.plan import make_plan, user_env
from pilothouse.releases import deploy, rerun, update
from pilothouse.releases.driver import Driver
from pilothouse.text import at_home, printable
from pilothouse_pod.spec.recipe import VALUES_FILE

_THEN = {  # by whether it keeps its nodes
    True: "and restart with its nodes kept",
    None: "and may lose its nodes",
    False: "give up its nodes and queue again",
}


@takes_recipe(changes=True)
def update_command(
    name: RunName,
    request: Request,
    undo: Annotated[
        bool, typer.Option("--undo", help="Go back to the values from before the last update or rollback.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before stopping a running job.")] = False,
    discard_steps: Annotated[
        bool,
        typer.Option(
            "--discard-steps",
            help="Update a run that saves no checkpoints. It loses its steps and starts from step 1.",
        ),
    ] = False,
    force: Force = False,
    skip_checks: SkipChecks = False,
    timeout: Timeout = 1800,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Change the values of a run on the cluster, and continue it from its last checkpoint.

    It shows what would change and checks the new plan. Then the run saves, and restarts with the new values.
    It says beforehand whether the run will keep its nodes.
    If the checkpoints could not be loaded with the new values, it refuses and the run keeps going.
    """
    has_values = bool(request.documents or request.sets or request.set_strings or request.set_files)
    if undo == has_values or (undo and dry_run):
        raise InputError("give either --undo alone, or the values to change, as in --set training.learningRate=1e-4")
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    driver = Driver(target, say)
    write = say if as_json else print
    name_and_flags = shlex.join([name, *dataclasses.replace(target, namespace=driver.cluster.namespace).flags])
    if undo:
        update.undo(driver, name, timeout, discard_steps=discard_steps, checks=not skip_checks)
        write(f"{name} has its earlier values again. Next: pilothouse status {name_and_flags} --watch")
        if as_json:
            print_json({"name": name, "updated": True})
        return

    planned = update.prepare(driver, name, request, force=force, discard_steps=discard_steps)
    _print_changes("Changes", planned.changes, write)
    if planned.obstacles:
        raise InputError(f"{name} was not changed:\n- " + "\n- ".join(map(printable, planned.obstacles)))
    _print_changes("As a result", planned.effects, write)
    change = planned.change
    if change:
        _print_plan(planned, write)
        if not skip_checks:
            deploy.check_cluster(
                driver.cluster,
                [change.rendered],
                lambda findings: print_findings(finding for finding in findings if finding.level == "error"),
            )
        write(f"{change.outlook}.")
        sys.stdout.flush()

    saved_step, keeps_nodes = None, None
    if not change:
        write(f"{name} has those values already.")
    elif dry_run:
        keeps_nodes = change.nodes.keeps_nodes if change.nodes else False
        write(f"Dry run: {name} was not changed.")
    else:
        if change.nodes and not yes and sys.stdin and sys.stdin.isatty():
            first = "save" if planned.before.checkpoint.folder else "stop"
            confirm(f"{name} will {first}, {_THEN[change.nodes.keeps_nodes]}. Continue?", f"{name} was not changed")
        saved_step, keeps_nodes = update.apply(driver, planned, timeout)
        doing, resumes = ("keeps its nodes", "and resumes") if keeps_nodes else ("is queued", "to resume")
        write(f"Updated {name}, which {doing}{f' {resumes} from step {saved_step}' if saved_step else ''}. Next:")
        write(f"  pilothouse status {name_and_flags} --watch\n  pilothouse update {name_and_flags} --undo")
    if as_json:
        print_json(
            {
                "name": name,
                "updated": bool(change) and not dry_run,
                "changes": {key: {"before": old, "after": new} for key, (old, new) in planned.changes.items()},
                "saved_step": saved_step,
                "warnings": planned.warnings,
                "in_place": bool(change and change.in_place),
                "keeps_nodes": keeps_nodes,
            }
        )


def _print_changes(title: str, changes: update.Changes, write: Callable[[str], None]) -> None:
    if changes:
        write(f"{title}:")
    for key, (old, new) in changes.items():
        write(printable(f"  {key}: {_shown(old)} -> {_shown(new)}"))
    sys.stdout.flush()


def _print_plan(planned: update.PlannedUpdate, write: Callable[[str], None]) -> None:
    plan = make_plan(planned.after.run, user_env(planned.after))
    for title, line in formatting.summary_rows(forecast_for(plan)):
        write(printable(f"{title:<11}{line}"))
    sys.stdout.flush()
    new_notices = [notice for notice in planned.after.run.notices if notice not in planned.before.notices]
    print_notices([*new_notices, *planned.warnings])


def _shown(value: str | None) -> str:
    if value is None:
        return "unset"
    return value or '""'


@takes_recipe(changes=True)
def rerun_command(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="The earlier run: its name, or its folder (local or gs://).")
    ],
    request: Request,
    new_name: Annotated[
        str | None, typer.Option("--name", help="The new run's name. Default: the old name with the time added.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="For a local run, the new folder. Default: beside the old one.")
    ] = None,
    wait: WaitForEnd = False,
    skip_checks: SkipChecks = False,
    force: Force = False,
    prepare: Prepare = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Repeat an earlier run from its first step, in a new folder.

    It uses the same values, launcher and image; --set changes a value.
    A local run is repeated on this machine, and any other on the cluster.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    if run == VALUES_FILE or run.endswith(f"/{VALUES_FILE}"):
        run = run.removesuffix(VALUES_FILE) or "."
    earlier = rerun.find_whole(run, target)
    merged = dataclasses.replace(request, site="").over(earlier.values)
    print_notices(map(printable, rerun.warnings(earlier, merged)))
    name = new_name or rerun.new_name(earlier.run)
    if earlier.run.embedded:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        folder = at_home(out or at_home(run).resolve().with_name(f"{earlier.run.name}-{stamp}"))
        if rerun.holds_a_run(str(folder)):
            raise InputError(f"{folder} holds a run already, which this one would continue; choose another --out")
        again = rerun.request_for(earlier, request, name, lambda each: local_request(each, folder.resolve()))
        run_here(again, folder, verbose=False, dry_run=dry_run, as_json=as_json)
        return
    if out:
        raise InputError(f"--out is for a local run, and {run} ran on a cluster; use --name or --bucket")
    request = dataclasses.replace(request, namespace=request.namespace or earlier.run.namespace)
    options = DeployOptions(
        wait=wait, checks=not skip_checks, force=force, prepare=prepare, dry_run=dry_run, as_json=as_json
    )
    install(rerun.request_for(earlier, request, name, lambda each: each), target, options)
