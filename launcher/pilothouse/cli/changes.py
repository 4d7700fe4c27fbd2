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
from pilothouse.releases import deploy, programme_update, rerun, update
from pilothouse.releases.driver import Driver
from pilothouse.releases.entries import Changes
from pilothouse.releases.phase_change import ProgrammeChange
from pilothouse.text import at_home, printable
from pilothouse_pod.spec.recipe import VALUES_FILE

_STALE_S = 20  # after so long a wait for an answer, the run has made steps that --decay-now has not allowed for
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
    decay_now: Annotated[
        bool, typer.Option("--decay-now", help="Let the learning rate fall from now on, and end the run with that.")
    ] = False,
    over: Annotated[
        str | None,
        typer.Option("--over", metavar="TOKENS", help="The length of that decay, such as 100B. Default: as planned."),
    ] = None,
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
    For one phase of a programme, name it as PROGRAMME-PHASE. Only the phases that a change reaches are restarted.
    """
    has_values = bool(request.documents or request.sets or request.set_strings or request.set_files)
    if undo + decay_now + has_values != 1 or (undo and dry_run):
        raise InputError(
            "give either --undo alone, --decay-now, or the values to change, as in --set training.learningRate=1e-4"
        )
    if over is not None and not decay_now:
        raise InputError("--over is the length of the decay that --decay-now starts; add that, or leave it out")
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    driver = Driver(target, say)
    write = say if as_json else print
    programme, phase = driver.locate(name)
    name = programme or name
    name_and_flags = shlex.join([name, *dataclasses.replace(target, namespace=driver.cluster.namespace).flags])
    if undo:
        if programme:
            _undo_programme(driver, name, timeout, write)
        else:
            update.undo(driver, name, timeout, discard_steps=discard_steps, checks=not skip_checks)
        write(f"{name} has its earlier values again. Next: pilothouse status {name_and_flags} --watch")
        if as_json:
            print_json({"name": name, "updated": True})
        return

    def prepare() -> update.PlannedUpdate:
        if programme and decay_now:
            return programme_update.prepare_decay(driver, name, phase, over, force=force)
        if programme:
            return programme_update.prepare(driver, name, phase, request, force=force)
        if decay_now:
            return update.prepare_decay(driver, name, over, force=force)
        return update.prepare(driver, name, request, force=force, discard_steps=discard_steps)

    planned = prepare()
    _print_update(name, planned, write)
    if planned.change:
        if not skip_checks:
            deploy.check_cluster(
                driver.cluster,
                planned.change.changed,
                lambda findings: print_findings(finding for finding in findings if finding.level == "error"),
            )
        write(f"{planned.change.outlook}.")
        sys.stdout.flush()
        nodes = planned.change.nodes
        if nodes and not (yes or dry_run) and sys.stdin and sys.stdin.isatty():
            first, asked_at = "save" if planned.before.checkpoint.folder else "stop", time.monotonic()
            confirm(f"{name} will {first}, {_THEN[nodes.keeps_nodes]}. Continue?", f"{name} was not changed")
            if decay_now and time.monotonic() - asked_at > _STALE_S:
                planned = prepare()
                _print_update(name, planned, write)

    change, saved_step, keeps_nodes = planned.change, None, None
    trains_on = isinstance(change, ProgrammeChange) and bool(change.undisturbed)
    if not change:
        write(f"{name} has those values already.")
    elif dry_run:
        keeps_nodes = change.nodes.keeps_nodes if change.nodes else trains_on
        write(f"Dry run: {name} was not changed.")
    else:
        saved_step, keeps_nodes = update.apply(driver, planned, timeout)
        doing, resumes = ("keeps its nodes", "and resumes") if keeps_nodes else ("is queued", "to resume")
        outcome = f", which {doing}{f' {resumes} from step {saved_step}' if saved_step else ''}"
        stays_ended = change.in_place and planned.release.state and planned.release.state.finished
        write(f"Updated {name}{'' if stays_ended or (programme and not change.nodes) else outcome}. Next:")
        write(f"  pilothouse status {name_and_flags} --watch\n  pilothouse update {name_and_flags} --undo")
    if as_json:
        done = {"name": name, "updated": bool(change) and not dry_run, "saved_step": saved_step}
        print_json(done | _to_json(planned, is_programme=bool(programme)) | {"keeps_nodes": keeps_nodes})


def _undo_programme(driver: Driver, name: str, timeout: int, write: Callable[[str], None]) -> None:
    planned = programme_update.prepare_undo(driver, name)
    _print_update(name, planned, write)
    if planned.change:
        write(f"{planned.change.outlook}.")
    programme_update.undo(driver, planned, name, timeout)


def _to_json(planned: update.PlannedUpdate, *, is_programme: bool) -> dict[str, object]:
    change, jump = planned.change, planned.jump
    data: dict[str, object] = {
        "changes": {key: {"before": old, "after": new} for key, (old, new) in planned.changes.items()},
        "warnings": (*planned.warnings, *([str(jump)] if jump else [])),
        "in_place": bool(change and change.in_place),
        "rate_jump": {"step": jump.step, "before": jump.before, "after": jump.after} if jump else None,
    }
    if is_programme:
        phases = change.phases if isinstance(change, ProgrammeChange) else []
        data["phases"] = [{"name": each.phase, "change": each.how, "keeps_place": each.keeps_place} for each in phases]
    return data


def _print_update(name: str, planned: update.PlannedUpdate, write: Callable[[str], None]) -> None:
    """Raises InputError if it must not be applied."""
    _print_changes("Changes", planned.changes, write)
    if planned.obstacles:
        raise InputError(f"{name} was not changed:\n- " + "\n- ".join(map(printable, planned.obstacles)))
    _print_changes("As a result", planned.effects, write)
    if not planned.change:
        return
    for part in planned.change.changed:
        if part.run.phase.name:
            write(f"Phase {part.run.phase.name}:")
        for title, line in formatting.summary_rows(forecast_for(make_plan(part.run, user_env(part)))):
            write(printable(f"{title:<11}{line}"))
    sys.stdout.flush()
    print_notices([*planned.notices, *planned.warnings])
    if planned.jump:
        say(f"warning: {planned.jump}")


def _print_changes(title: str, changes: Changes, write: Callable[[str], None]) -> None:
    if changes:
        write(f"{title}:")
    for key, (old, new) in changes.items():
        write(printable(f"  {key}: {_shown(old)} -> {_shown(new)}"))
    sys.stdout.flush()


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
