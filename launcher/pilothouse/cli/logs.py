"""`pilothouse logs`."""

import os
import re
from typing import Annotated

import typer

from pilothouse.cli.options import Context, Kubeconfig, Namespace
from pilothouse.cli.output import say
from pilothouse.clients.kube import connect
from pilothouse.clients.programme_folder import PHASES, ProgrammeFolder, check_phase, open_folder
from pilothouse.clients.request import Target
from pilothouse.clients.run_folder import PODS
from pilothouse.clients.storage import open_storage
from pilothouse.errors import InputError
from pilothouse.logs.live import release_lines
from pilothouse.logs.phases import programme_lines
from pilothouse.logs.stored import LogRequest, folder_lines
from pilothouse.status.snapshot import NoSuchRun
from pilothouse.text import printable
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.telemetry.steps import without_colour

_NODE_HELP = "The pod to show: its index from 0, its name, or its node's name. Default: the pod that prints the loss."


def logs(
    source: Annotated[str, typer.Argument(metavar="RUN", help="A release, a run folder or a gs:// prefix.")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines, across restarts, until the run ends.")
    ] = False,
    node: Annotated[str, typer.Option("--node", "--pod", help=_NODE_HELP, show_default=False)] = "",
    stage: Annotated[
        str,
        typer.Option(
            help="The stage to show, such as data, train or evaluate. Default: the current one.", show_default=False
        ),
    ] = "",
    phase: Annotated[
        str, typer.Option(help="The phase of a programme to show. Default: the current one.", show_default=False)
    ] = "",
    attempt: Annotated[
        int | None, typer.Option(min=1, help="Show this attempt, counted from 1. It is read from the run's artifacts.")
    ] = None,
    tail: Annotated[int | None, typer.Option(min=0, max=10**9, help="Show only the last N lines.", metavar="N")] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Print each line's time before it.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show one pod's output. If the pod is gone, the output is read from the run's bucket."""
    if node and not re.fullmatch("[a-z0-9][-a-z0-9.]{0,252}", node, re.IGNORECASE):
        raise InputError(f"--node {node!r} is neither an index nor a name; give one such as 0, or a node's name")
    wanted = LogRequest(node=node, stage=stage, attempt=attempt, tail=tail, follow=follow)
    if _is_folder(source):
        folder = open_folder(open_storage(source))
        if isinstance(folder, ProgrammeFolder):
            lines = programme_lines(folder, phase, wanted, _note)
        else:
            check_phase(phase, source, ())
            lines = folder_lines(folder, wanted, _note)
    else:
        cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
        try:
            lines = release_lines(cluster, source, wanted, _note, phase)
        except NoSuchRun as error:
            raise InputError(f"{error}. For a deleted run, give its folder, such as gs://BUCKET/NAME") from error
    masked = Redactor({}).stream()  # an earlier release masked less
    for time, text in lines:
        plain = printable(masked(without_colour(text.encode())).decode())
        print(f"{time} {plain}" if timestamps and time else plain, flush=follow)


def _is_folder(source: str) -> bool:
    """A release has no slash or dot in its name. A folder of the same name counts only if it holds a run."""
    return bool(re.search(r"[/.~]", source)) or any(
        os.path.isdir(os.path.join(source, each)) for each in (PODS, PHASES)
    )


def _note(text: str) -> None:
    say(printable(f"pilothouse: {text}"))
