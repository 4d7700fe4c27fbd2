"""`pilothouse checkpoints` and `rollback`."""

import dataclasses
from typing import Annotated

import typer
from rich.filesize import decimal

from pilothouse.cli.control import Timeout
from pilothouse.cli.options import AsJson, Context, DryRun, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, print_notices, print_table, say
from pilothouse.cli.status import RunName
from pilothouse.clients.checkpoint_records import StoredRecords
from pilothouse.clients.programme_folder import check_phase
from pilothouse.clients.request import Target
from pilothouse.clients.storage import Storage
from pilothouse.errors import InputError
from pilothouse.releases import holding
from pilothouse.releases import rollback as rollbacks
from pilothouse.releases.driver import Driver
from pilothouse.status.checkpoints import ListedCheckpoint, find_folders, folder_of, list_checkpoints
from pilothouse.status.snapshot import NoSuchRun, looking_up, names_a_release, read_phase_names, read_run
from pilothouse.text import printable
from pilothouse_pod.records.holds import holds_in
from pilothouse_pod.spec.run import STREAM


def checkpoints(
    run: Annotated[str, typer.Argument(help="A run's name, its folder or its checkpoint folder (local or gs://).")],
    everything: Annotated[
        bool, typer.Option("--all", help="Also list those in set-aside/, which were rolled back or may be damaged.")
    ] = False,
    phase: Annotated[str, typer.Option(help="List only this phase of a programme.", show_default=False)] = "",
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every byte and compare it with its checksum. Exits 1 on damage.")
    ] = False,
    release: Annotated[
        str | None, typer.Option("--release", metavar="BRANCH", help="Let what is held for that run be pruned.")
    ] = None,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List a run's checkpoints, oldest first, and say which can be loaded. For a programme, those of each phase."""
    folders = _folders(run, Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    check_phase(phase, run, [name for name in folders if name])
    if phase:
        folders = {phase: folders[phase]}
    if release:
        _release(list(folders.values()), release)
    listed = {name: list_checkpoints(storage, set_aside=True, verify=verify) for name, storage in folders.items()}
    found = [each for own in listed.values() for each in own]
    shown = {name: [each for each in own if everything or not each.set_aside] for name, own in listed.items()}
    if as_json:
        print_json(
            [dataclasses.asdict(each) | ({"phase": name} if name else {}) for name in shown for each in shown[name]]
        )
    else:
        for name, storage in folders.items():
            _print_checkpoints(name, storage, shown[name])
    aside = [each.bytes for each in found if each.set_aside]
    if aside and everything:
        say(f"Those in set-aside/ take {decimal(sum(aside))}, and are kept until you delete them.")
    elif aside:
        say(
            f"set-aside/ holds {len(aside)} more ({decimal(sum(aside))}), kept until you delete them; --all lists them."
        )
    if any(each.damaged for each in found):
        say("A resume passes over a damaged checkpoint, and loads the one before it.")
        raise typer.Exit(1)


def _print_checkpoints(phase: str, storage: Storage, shown: list[ListedCheckpoint]) -> None:
    of_phase = f"Phase {phase}: " if phase else ""
    if shown:
        print(printable(of_phase + storage.location))
        rows = ((each.step, decimal(each.bytes), (each.saved_at or "")[:19], printable(_state(each))) for each in shown)
        print_table(("Step", "Size", "Saved (UTC)", "State"), rows)
    else:
        say(printable(f"{of_phase}There is no checkpoint in {storage.location}."))


def _release(folders: list[Storage], branch: str) -> None:
    """In those that hold something for it. If none does, the first says so."""
    holders = [each for each in folders if any(hold.run == branch for hold in holds_in(StoredRecords(each)))]
    for storage in holders or folders[:1]:
        for step in holding.release_by_name(storage.location, branch):
            say(printable(f"Step {step} is no longer held for {branch}."))


def _folders(run: str, target: Target) -> dict[str, Storage]:
    """By phase. That of any other run has the name ""."""
    if not names_a_release(run):
        return find_folders(run)
    with looking_up(run, target) as cluster:
        if installed := read_run(cluster, run):
            return {"": folder_of(installed)}
        phases = {name: read_run(cluster, f"{run}-{name}") for name in read_phase_names(cluster, run)}
        if not any(phases.values()):
            raise NoSuchRun(run, cluster.namespace)
    return {name: folder_of(installed) for name, installed in phases.items() if installed}


def _state(listed: ListedCheckpoint) -> str:
    held = f", held for {' and '.join(listed.held_for)} until {listed.held_until:.10}" if listed.held_until else ""
    if listed.set_aside:
        return f"set aside: {listed.note}{held}"
    if listed.damaged:
        return f"damaged: {listed.note}"
    if not listed.complete:
        return f"not complete: {listed.note}"
    words = ["complete"]
    if not listed.verified:
        words.append("not verified")
    elif listed.damaged is False:
        words.append("verified")
    if listed.loss_reproduced:
        words.append("gave back the trainer's loss")
    if listed.milestone:
        words.append("a milestone")
    if not listed.recorded:
        words.append("never pruned")
    return ", ".join(words) + held


def rollback(
    name: RunName,
    step: Annotated[
        int, typer.Option("--step", min=1, help="The step to go back to. `pilothouse checkpoints` lists them.")
    ],
    skip: Annotated[
        list[str] | None,
        typer.Option(
            "--skip",
            metavar="A-B",
            help="Do not train on these steps' batches, which `pilothouse data` shows. Adds to those skipped before.",
        ),
    ] = None,
    timeout: Timeout = 1800,
    dry_run: DryRun = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Take a run back to an earlier checkpoint, and continue it from there.

    Newer checkpoints are moved to set-aside/, not deleted.
    """
    if "/" in name:
        raise InputError(
            f"{name} is a folder, and rollback takes the name of a run on a cluster; to take a local run back, "
            f"start it again with --set training.checkpoint.step={step}"
        )
    driver = Driver(Target(kubeconfig=kubeconfig, context=context, namespace=namespace), say)
    planned = rollbacks.prepare(driver, name, step, skip or ())
    name = planned.before.name  # of a programme, the phase's
    print_notices(planned.warnings)
    if planned.why_unverified:
        say(printable(f"warning: only the pod can tell whether step {step} exists: {planned.why_unverified}"))
    goal = f"step {step}"
    if planned.after.checkpoint.skip_steps:
        goal += f", skipping steps {', '.join(map(str, planned.after.checkpoint.skip_steps))}"
    added = [span for span in planned.after.checkpoint.skip_steps if span not in planned.before.checkpoint.skip_steps]
    if added and planned.before.data.order == STREAM:
        say(f"`pilothouse data {name} --step {added[0].first}` shows the documents of the first step to be skipped.")
    say(f"{planned.change.outlook}.")
    if dry_run:
        print(f"Dry run: {name} would go back to {goal}. Nothing was changed.")
        return
    doing = "restarts" if rollbacks.apply(driver, planned, timeout) else "is queued"
    print(f"{name} {doing} to go back to {goal}. A later restart resumes from its newest checkpoint as usual.")
