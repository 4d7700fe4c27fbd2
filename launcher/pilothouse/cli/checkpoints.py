"""`pilothouse checkpoints` and `rollback`."""

import dataclasses
from typing import Annotated

import typer
from rich.filesize import decimal

from pilothouse.cli.control import Timeout
from pilothouse.cli.options import AsJson, Context, DryRun, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, print_table, say
from pilothouse.cli.status import RunName
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Target
from pilothouse.clients.storage import Storage
from pilothouse.errors import InputError
from pilothouse.releases import rollback as going_back
from pilothouse.status.checkpoints import ListedCheckpoint, find_folder, folder_of, list_checkpoints
from pilothouse.status.snapshot import NoSuchRun, looking_up, names_a_release, read_run
from pilothouse.text import printable


def checkpoints(
    run: Annotated[str, typer.Argument(help="A release's name, or a run's or checkpoint folder: local or gs://.")],
    everything: Annotated[bool, typer.Option("--all", help="Also those that were set aside.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List a run's checkpoints, oldest first, and say which can be loaded."""
    storage = _folder(run, Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    found = list_checkpoints(storage, set_aside=True)
    shown = [each for each in found if everything or not each.set_aside]
    if as_json:
        print_json([dataclasses.asdict(each) for each in shown])
    elif shown:
        print(printable(storage.location))
        rows = ((each.step, decimal(each.bytes), (each.saved_at or "")[:19], printable(_state(each))) for each in shown)
        print_table(("Step", "Size", "Saved (UTC)", "State"), rows)
    else:
        say(printable(f"There is no checkpoint in {storage.location}."))
    if aside := [each.bytes for each in found if each.set_aside]:
        say(f"set-aside/ holds {len(aside)} more, of {decimal(sum(aside))}, until you delete them; --all lists them.")


def _folder(run: str, target: Target) -> Storage:
    if not names_a_release(run):
        return find_folder(run)
    with looking_up(run, target) as cluster:
        if not (release := read_run(cluster, run)):
            raise NoSuchRun(run, cluster.namespace)
    return folder_of(release)


def _state(listed: ListedCheckpoint) -> str:
    if listed.set_aside:
        return f"set aside: {listed.note}"
    if not listed.complete:
        return f"not complete: {listed.note}"
    return "complete" + ", a milestone" * listed.milestone + ", never pruned" * (not listed.recorded)


def rollback(
    name: RunName,
    step: Annotated[int, typer.Option("--step", min=1, help="One that `pilothouse checkpoints` lists.")],
    skip: Annotated[
        list[str] | None, typer.Option("--skip", metavar="A-B", help="Steps to pass over, beside those set before.")
    ] = None,
    timeout: Timeout = 1800,
    dry_run: DryRun = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Stop a run, and install it again to go on from an earlier checkpoint. Newer ones are set aside, not deleted."""
    target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
    cluster = connect(target)
    change = going_back.prepare(cluster, name, target, step, skip or ())
    if change.unverified:
        say(printable(f"warning: only the pod can tell whether step {step} exists: {change.unverified}"))
    spans = change.run.checkpoint.skip_steps
    if late := [span for span in spans if span.last <= step and span not in change.before.checkpoint.skip_steps]:
        raise InputError(f"--skip {late[0]} lies before step {step + 1}, where the run would go on; go further back")
    what = f"step {step}" + f", skipping steps {', '.join(map(str, spans))}" * bool(spans)
    if dry_run:
        print(f"Dry run: {name} would go back to {what}. Nothing was changed.")
        return
    going_back.carry_out(cluster, change, timeout, say)
    print(f"{name} is queued to go back to {what}. Later restarts go forward.")
