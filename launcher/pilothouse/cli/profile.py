"""`pilothouse profile`."""

import dataclasses
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, say
from pilothouse.clients.request import Target
from pilothouse.logs import profiles
from pilothouse.text import printable
from pilothouse_pod.records.profile_requests import TRACING, WRITTEN, Trace


def profile(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A running release, or the folder of a local run.")],
    steps: Annotated[int, typer.Option(help="How many steps to trace.")] = profiles.DEFAULT_STEPS,
    rank: Annotated[list[int] | None, typer.Option(help="The rank to trace. May be repeated. Default: 0.")] = None,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Trace the next steps of a live run with PyTorch's profiler, and say where the trace is. The run keeps going."""
    target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
    traces = profiles.profile(name, target, steps, rank or [0], on_news=_tell)
    if as_json:
        print_json([dataclasses.asdict(trace) for trace in traces])
    else:
        for trace in traces:
            print(printable(f"Rank {trace.rank}{_outcome(trace)}"))
    if any(trace.state != WRITTEN for trace in traces):
        raise typer.Exit(1)


def _tell(trace: Trace) -> None:
    if trace.state == TRACING:
        say(f"Rank {trace.rank} is tracing steps {trace.first_step} to {trace.last_step}.")


def _outcome(trace: Trace) -> str:
    if trace.state == WRITTEN:
        return f", steps {trace.first_step} to {trace.last_step}: {trace.location}"
    if trace.is_over:
        return f" has no trace: {trace.reason}."
    return f" is still {trace.state} after {profiles.TIMEOUT_S // 60} minutes. Its pod's log will name the trace."
