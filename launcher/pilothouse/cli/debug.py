"""`pilothouse stacks` and `shell`."""

import dataclasses
import os
import subprocess
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, say
from pilothouse.cli.status import RunName
from pilothouse.clients import kube_config
from pilothouse.clients.kube import connect
from pilothouse.clients.kube_kinds import dig, label, name_of
from pilothouse.clients.programme_folder import ProgrammeFolder, open_folder
from pilothouse.clients.request import Target
from pilothouse.clients.storage import open_storage
from pilothouse.errors import InputError
from pilothouse.logs.phases import current_of, newest_begun, standings_of
from pilothouse.logs.stacks import StackGroup, grouped, live_dumps, require_exec, running_pods, spans, stored_dumps
from pilothouse.status.pods import main_container, place_of
from pilothouse.status.snapshot import INDEX, looking_up, names_a_release
from pilothouse.text import printable
from pilothouse_pod.records.formatting import counted

_FRAMES_SHOWN = 8
_NAMES_SHOWN = 6


def stacks(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A running release, or a run folder for the stacks of its last hang.")
    ],
    all_frames: Annotated[
        bool, typer.Option("--all", help=f"Show every frame, not only the innermost {_FRAMES_SHOWN}.")
    ] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Show every rank's Python stack, with ranks that are at the same place grouped, the smallest group first.

    In a hang most ranks wait in a collective, and the rank that is somewhere else is the cause. The run keeps going.
    """
    if names_a_release(run):
        target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
        with looking_up(run, target) as cluster:
            dumps = live_dumps(cluster, run, dataclasses.replace(target, namespace=cluster.namespace))
    else:
        folder = open_folder(open_storage(run))
        if isinstance(folder, ProgrammeFolder):
            phase = newest_begun(folder, current_of(standings_of(folder)))
            say(f"Phase {phase.name}.")
            folder = phase.folder
        dumps = stored_dumps(folder)
    groups = grouped(dumps)
    if as_json:
        print_json([dataclasses.asdict(group) for group in groups])
    else:
        print(f"{counted(len(dumps), 'rank')} in {counted(len(groups), 'place')}.")
        for group in groups:
            _print_group(group, all_frames, is_odd=len(groups) == 2 and 2 * len(group.ranks) < len(dumps))
    if all(group.problem for group in groups):
        raise typer.Exit(1)


def _print_group(group: StackGroup, all_frames: bool, *, is_odd: bool) -> None:
    heading = f"{counted(len(group.ranks), 'rank')}: {_first_few([str(span) for span in spans(group.ranks)])}"
    nodes = [node for node in group.nodes if node]
    if nodes:
        heading += f" on {_first_few(nodes)}"
    if is_odd:
        heading += "  <- the odd one out"
    print("\n" + printable(heading))
    lines = list(group.frames) or [group.problem]
    if not all_frames and len(lines) > _FRAMES_SHOWN:
        lines[_FRAMES_SHOWN:] = [f"and {len(lines) - _FRAMES_SHOWN} more; --all shows them"]
    for line in lines:
        print(printable(f"  {line}"))


def _first_few(names: list[str]) -> str:
    more = ", …" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def shell(
    name: RunName,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="The command to run. Default: bash.")
    ] = None,
    node: Annotated[
        str,
        typer.Option(
            "--node", "--pod", help="The pod: its index from 0, its name, or its node's name. Default: the first."
        ),
    ] = "",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Open a shell or run a command in a running pod, and exit with its status."""
    target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
    cluster = connect(target)
    pods = running_pods(cluster, name)
    chosen = [pod for pod in pods if node in ("", label(pod, INDEX), name_of(pod), dig(pod, "spec", "nodeName"))]
    if not chosen:
        known = _first_few([f"{label(pod, INDEX)} ({dig(pod, 'spec', 'nodeName')})" for pod in pods])
        raise InputError(f"--node {node!r} is not among the running pods of {name}; they are {known}")
    require_exec(cluster)
    pod = chosen[0]
    options = ["--stdin", "--tty"] if os.isatty(0) and os.isatty(1) else ["--stdin"]
    target = dataclasses.replace(target, namespace=cluster.namespace)
    command = kube_config.exec_command(target, name_of(pod), main_container(pod), arguments or ["bash"], *options)
    say(f"In pod {place_of(pod)}. It shares the run's GPUs and memory.")
    raise typer.Exit(subprocess.call(command))
