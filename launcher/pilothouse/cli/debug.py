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
from pilothouse.clients.request import Target
from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError
from pilothouse.logs import stacks as gathering
from pilothouse.status.pods import main_container, place_of
from pilothouse.status.snapshot import INDEX, looking_up, names_a_release
from pilothouse.text import printable
from pilothouse_pod.records.formatting import counted

_FRAMES, _NAMED = 8, 6


def stacks(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A release; or a run's folder, for its last hang.")],
    whole: Annotated[bool, typer.Option("--all", help=f"Every frame, and not only the innermost {_FRAMES}.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Gather every rank's Python stack, and group the ranks that are in the same place, smallest group first.

    In a hang most ranks wait in a collective, and the one that is elsewhere is to blame. The run goes on.
    """
    if names_a_release(run):
        target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
        with looking_up(run, target) as cluster:
            dumps = gathering.live(cluster, run, dataclasses.replace(target, namespace=cluster.namespace))
    else:
        dumps = gathering.stored(RunFolder.open(run))
    groups = gathering.grouped(dumps)
    if as_json:
        print_json([dataclasses.asdict(group) for group in groups])
    else:
        print(f"{counted(len(dumps), 'rank')} in {counted(len(groups), 'place')}.")
        for group in groups:
            ranks, nodes = _some([*map(str, gathering.spans(group.ranks))]), _some([*filter(None, group.nodes)])
            odd = "  <- the odd one out" * (len(groups) == 2 and 2 * len(group.ranks) < len(dumps))
            print("\n" + printable(f"{counted(len(group.ranks), 'rank')}: {ranks}{nodes and ' on '}{nodes}{odd}"))
            frames = group.frames if whole else group.frames[:_FRAMES]
            more = [f"and {len(group.frames) - len(frames)} more; --all shows them"] * (frames != group.frames)
            for line in (*frames, *more) if frames else [group.problem]:
                print(printable(f"  {line}"))
    if all(group.problem for group in groups):
        raise typer.Exit(1)


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + ", …" * (len(names) > _NAMED)


def shell(
    name: RunName,
    words: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="Default: bash.")] = None,
    node: Annotated[str, typer.Option("--node", "--pod", help="An index from 0, or the name of a node or pod.")] = "",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Open a shell, or run a command, in a running pod: by default the first. Exits with the command's status."""
    target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
    cluster = connect(target)
    pods = gathering.running_pods(cluster, name)
    chosen = [pod for pod in pods if node in ("", label(pod, INDEX), name_of(pod), dig(pod, "spec", "nodeName"))]
    if not chosen:
        known = _some([f"{label(pod, INDEX)} ({dig(pod, 'spec', 'nodeName')})" for pod in pods])
        raise InputError(f"--node {node!r} is none of the running pods of {name}; they are {known}")
    gathering.require_exec(cluster)
    pod, options = chosen[0], ["--stdin", *["--tty"] * (os.isatty(0) and os.isatty(1))]
    target = dataclasses.replace(target, namespace=cluster.namespace)
    command = kube_config.exec_command(target, name_of(pod), main_container(pod), words or ["bash"], *options)
    say(f"In pod {place_of(pod)}. It shares the run's GPUs and memory.")
    raise typer.Exit(subprocess.call(command))
