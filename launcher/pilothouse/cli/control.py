"""`pilothouse pause`, `resume` and `delete`."""

import sys
from typing import Annotated

import typer

from pilothouse.cli.options import Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_notices, say
from pilothouse.cli.status import RunName
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Target
from pilothouse.errors import PilothouseError
from pilothouse.releases import control, replacing
from pilothouse.status.snapshot import read_run
from pilothouse.text import printable
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.engines import engine_of

Wait = Annotated[bool, typer.Option("--wait", help="Return only once the pods have stopped.")]
Timeout = Annotated[
    int, typer.Option("--timeout", min=0, metavar="SECONDS", help="The longest wait for the pods to stop.")
]


def pause(
    name: RunName,
    wait: Wait = False,
    timeout: Timeout = 1800,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Stop a run's pods and give its GPUs back, keeping the release. It resumes from its newest checkpoint."""
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    changed = control.set_paused(cluster, name, True)
    run = read_run(cluster, name)
    if changed and run and engine_of(run).built_in and not run.checkpoint.folder:
        print_notices([f"{name} saves no checkpoints, so it will start again from its first step"])
    if wait:
        control.wait_until_stopped(cluster, name, timeout)
    print(f"Paused {name}; `pilothouse resume {name}` starts it again." if changed else f"{name} is already paused.")


def resume(name: RunName, namespace: Namespace = None, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Queue a paused run again."""
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    changed = control.set_paused(cluster, name, False)
    print(f"Resumed {name}; it starts when there is room." if changed else f"{name} is not paused.")


def delete(
    name: RunName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="End a running job without asking.")] = False,
    now: Annotated[bool, typer.Option("--now", help="On A4X, do not let the pods save first.")] = False,
    wait: Wait = False,
    timeout: Timeout = 1800,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Remove a release. Its artifacts and checkpoints stay. Asks before ending a running job."""
    target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
    cluster = connect(target)
    release = control.find_release(cluster, name, target)
    if release.state and release.holds_nodes and not yes:
        state = release.state
        confirm(f"{name} is {state.phase} on {counted(state.gpus, 'GPU')}. End it?", f"{name} was not deleted")
    if not now and control.loses_nvlink_on_removal(cluster, release):
        control.stop(cluster, release, timeout, say)
    control.remove(release)
    replacing.forget(cluster, name)
    if wait:
        control.wait_until_stopped(cluster, name, timeout)
    artifacts = release.state.artifacts if release.state else ""
    print(printable(f"Deleted {name}." + (f" Its artifacts stay in {artifacts}." if artifacts else "")))


def confirm(question: str, otherwise: str) -> None:
    print(f"{question} [y/N] ", end="", file=sys.stderr)
    sys.stderr.flush()
    try:
        answer = sys.stdin.readline(100) if sys.stdin else ""
    except (OSError, ValueError):  # closed, or not text
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        if not answer.endswith("\n"):
            print(file=sys.stderr)
        raise PilothouseError(f"{otherwise}; answer y, or pass --yes")
