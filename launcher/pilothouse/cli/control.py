"""`pilothouse pause`, `resume` and `delete`."""

import sys
from typing import Annotated

import typer

from pilothouse.cli.options import Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_notices, say
from pilothouse.cli.status import RunName
from pilothouse.clients.request import Target
from pilothouse.errors import PilothouseError
from pilothouse.releases import handover, holding, previous_values
from pilothouse.releases.driver import Driver
from pilothouse.status.scoring import read_scorings
from pilothouse.status.snapshot import read_release, read_run
from pilothouse.status.watching import paused_saves
from pilothouse.text import printable
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.engines import engine_of

Wait = Annotated[bool, typer.Option("--wait", help="Wait until the pods have stopped.")]
Timeout = Annotated[
    int, typer.Option("--timeout", min=0, metavar="SECONDS", help="How long to wait for the pods to stop.")
]


def pause(
    name: RunName,
    wait: Wait = False,
    timeout: Timeout = 1800,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Pause a run and free its GPUs. `pilothouse resume` continues it from its newest checkpoint."""
    driver = Driver(Target(kubeconfig=kubeconfig, context=context, namespace=namespace), say)
    changed = driver.set_paused(name, True)
    run = read_run(driver.cluster, name)
    if changed and run and engine_of(run).built_in and not run.checkpoint.folder:
        print_notices([f"{name} saves no checkpoints, so it will start again from its first step"])
    if wait:
        driver.wait_for_pods(name, timeout)
    print(f"Paused {name}; `pilothouse resume {name}` starts it again." if changed else f"{name} is already paused.")
    if wait:
        for each, step in paused_saves(read_release(driver.cluster, name)).items():
            print(f"{each} has saved step {step}." if step else f"{each} has saved no checkpoint.")


def resume(name: RunName, namespace: Namespace = None, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Continue a paused run. It goes back into its queue, and starts when there is room."""
    driver = Driver(Target(kubeconfig=kubeconfig, context=context, namespace=namespace), say)
    changed = driver.set_paused(name, False)
    for run in driver.runs_of(name):
        handover.end_any(driver.cluster, run)
    programme, phase = driver.locate(name)
    if phase and driver.is_paused(programme):
        print_notices([f"other phases are still paused; `pilothouse resume {programme}` resumes them all"])
    print(f"Resumed {name}; it starts when there is room." if changed else f"{name} is not paused.")


def delete(
    name: RunName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before ending a running job.")] = False,
    now: Annotated[
        bool,
        typer.Option("--now", help="On A4X, do not wait for a last checkpoint. Steps since the one before are lost."),
    ] = False,
    wait: Wait = False,
    timeout: Timeout = 1800,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Remove a run from the cluster. Its artifacts and checkpoints are kept. It asks before ending a running job."""
    driver = Driver(Target(kubeconfig=kubeconfig, context=context, namespace=namespace), say)
    release = driver.find(name)
    if release.state and release.holds_nodes and not yes:
        state = release.state
        confirm(f"{name} is {state.phase} on {counted(state.gpus, 'GPU')}. End it?", f"{name} was not deleted")
    elif not yes and any(each.is_under_way for each in read_scorings(driver.cluster, driver.runs_of(name))):
        confirm(f"{name} has checkpoints that wait for a score. Delete it?", f"{name} was not deleted")
    if not now and driver.must_stop_before_removal(name):
        driver.stop(release, timeout)
    runs = driver.runs_of(name)
    first = read_run(driver.cluster, runs[0])
    driver.remove(name)
    for run in runs:
        handover.end_any(driver.cluster, run)
    previous_values.delete(driver.cluster, name)
    if first:
        holding.release_for_deleted(first)
    if wait:
        driver.wait_for_pods(name, timeout)
    artifacts = release.state.artifacts if release.state else ""
    if first and first.phase.name:
        artifacts = first.phase.url or first.phase.folder
    print(printable(f"Deleted {name}." + (f" Its artifacts stay in {artifacts}." if artifacts else "")))


def confirm(question: str, if_refused: str) -> None:
    """Raises PilothouseError unless the user answers yes."""
    print(f"{question} [y/N] ", end="", file=sys.stderr)
    sys.stderr.flush()
    try:
        answer = sys.stdin.readline(100) if sys.stdin else ""
    except (OSError, ValueError):  # closed, or not text
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        if not answer.endswith("\n"):
            print(file=sys.stderr)
        raise PilothouseError(f"{if_refused}; answer y, or pass --yes")
