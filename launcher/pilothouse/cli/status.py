"""`pilothouse list` and `pilothouse status`."""

import dataclasses
import time
from collections.abc import Callable
from datetime import datetime
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, print_table, say
from pilothouse.clients.kube import ALL_NAMESPACES, Cluster, connect
from pilothouse.clients.request import Target
from pilothouse.status.progress import Progress
from pilothouse.status.snapshot import read_all, read_snapshot
from pilothouse.status.state import State, explain
from pilothouse.status.watching import look, watch
from pilothouse.text import printable
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.spec.run import BESIDE_TRAINING
from pilothouse_pod.telemetry.throughput import figure

RunName = Annotated[str, typer.Argument(metavar="NAME", help="A release, as `pilothouse list` shows it.")]
_WAITING = {True: "waiting will help", False: "waiting will not help"}


def list_runs(
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="List every namespace's runs.")] = False,
    owner: Annotated[str | None, typer.Option("--owner", help="Only this owner's.")] = None,
    selector: Annotated[
        str, typer.Option("--selector", "-l", metavar="KEY=VALUE", help="Only those with these labels, as in kubectl.")
    ] = "",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List the runs on the cluster, oldest first."""
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    states = [explain(snapshot) for snapshot in read_all(cluster, ALL_NAMESPACES if everywhere else None, selector)]
    states = [state for state in states if owner is None or state.owner.casefold() == owner.strip().casefold()]
    if as_json:
        print_json([state.to_json() for state in states])
    elif not states:
        which = "No runs" + " that match" * bool(selector or owner is not None)
        say(f"{which} in any namespace." if everywhere else f"{which} in namespace {cluster.namespace}.")
    else:
        header = ("NAMESPACE", "NAME", "OWNER", "PHASE", "GPUS", "QUEUE", "RESTARTS", "AGE", "STATE")
        rows = [
            (s.namespace, s.name, s.owner, s.phase, s.gpus, s.queue, s.restarts, _age(s), s.sentence) for s in states
        ]
        hidden = {"NAMESPACE": not everywhere, "OWNER": not any(state.owner for state in states)}
        columns = [index for index, title in enumerate(header) if not hidden.get(title)]
        print_table([header[i] for i in columns], [[printable(str(row[i])) for i in columns] for row in rows])


def status(
    name: RunName,
    watching: Annotated[bool, typer.Option("--watch", "-w", help="Print each change until the run ends.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Say what a run is doing, or why it waits. Exits 1 if the run has failed."""
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    if watching:
        state, progress = _follow(cluster, name, say if as_json else lambda line: print(line, flush=True))
    else:
        state, progress = look(cluster, read_snapshot(cluster, name))
    if as_json:
        print_json(state.to_json() | dataclasses.asdict(progress))
    elif not watching:
        print(printable(f"{state.name}: {state.sentence}"))
        for title, text in _details(state, progress):
            print(printable(f"  {title:<10} {text}"))
    if state.phase == "failed" or (watching and not state.succeeded):
        raise typer.Exit(1)


def follow(cluster: Cluster, name: str) -> bool:
    """Print changes to stderr until the run ends, and return whether it succeeded."""
    return _follow(cluster, name, say)[0].succeeded


def _follow(cluster: Cluster, name: str, write: Callable[[str], None]) -> tuple[State, Progress]:
    def tell(text: str) -> None:
        write(printable(f"{time.strftime('%H:%M:%S')} {text}"))

    sentence, repair, step = "", "", None
    for state, progress in watch(cluster, name, say):
        if progress.step not in (None, step):
            step = progress.step
            line = "; ".join(filter(None, (_step(progress), _speed(progress), _time_left(progress))))
        else:
            line = ""
        if line and state.finished:
            tell(line)
        if state.last_repair not in ("", repair):
            tell(repair := state.last_repair)
        if state.sentence != sentence:
            sentence = state.sentence
            tell(f"{name}: {sentence}")
            if next_step := _next(state):
                write(printable(f"{'':<8} {next_step}"))
        if line and not state.finished:
            tell(line)
    if not state.finished:
        state = dataclasses.replace(state, phase="deleting", sentence="Deleted before it ended.", waiting_helps=None)
        tell(f"{name}: {state.sentence}")
    return state, progress


def _details(state: State, progress: Progress) -> list[tuple[str, str]]:
    size = f"{counted(state.gpus, 'GPU')} on {counted(state.nodes, 'node')}"
    restarts = f"{state.restarts} ({state.restarts_counted} of the {state.max_restarts} allowed for faults)"
    rows = [
        ("Next", _next(state)),
        ("Size", size + (f", queue {state.queue}" if state.queue else "") + f", created {_age(state)} ago"),
        ("Owner", state.owner),
        ("Stages", ", ".join(state.stages) if len(state.stages) > 1 else ""),
        ("Restarts", restarts + (f", and {counted(state.preemptions, 'preemption')}" if state.preemptions else "")),
        ("Repair", state.last_repair),
        ("Progress", _step(progress) or _no_step(state, progress)),
        ("Last step", "" if progress.last_step_age_s is None else f"{duration(progress.last_step_age_s)} ago"),
        ("Speed", _speed(progress)),
        ("Time left", _time_left(progress).removesuffix(" left")),
        ("Artifacts", state.artifacts),
        ("Unknown", f"you may not read {', '.join(state.hidden)}" if state.hidden else ""),
    ]
    return [(title, text) for title, text in rows if text]


def _next(state: State) -> str:
    waits = state.waiting_helps is not None and state.phase != "paused"
    return "; ".join(filter(None, (_WAITING[bool(state.waiting_helps)] if waits else "", state.advice)))


def _step(progress: Progress) -> str:
    if progress.step is None:
        return ""
    total = f" of {progress.total_steps}" if progress.total_steps else ""
    text = f"step {progress.step}{total}" + ("" if progress.loss is None else f", loss {_loss(progress.loss)}")
    if progress.validation_loss is not None:
        text += f", validation loss {_loss(progress.validation_loss)} at step {progress.validation_step}"
    return text


def _loss(loss: float | str) -> str:
    return loss if isinstance(loss, str) else figure(loss)


def _no_step(state: State, progress: Progress) -> str:
    if progress.log_problem:
        return f"unknown, as the log cannot be read: {progress.log_problem}"
    trains = state.stage not in BESIDE_TRAINING
    return "no step in the recent log" if state.phase == "running" and trains else ""


def _speed(progress: Progress) -> str:
    rates = (
        (progress.step_time_s, "s/step"),
        (progress.tokens_per_s_per_gpu, "tokens/s/GPU"),
        (progress.tflops_per_gpu, "TFLOP/s/GPU"),
    )
    parts = [f"{figure(value)} {unit}" for value, unit in rates if value]
    return ", ".join([*parts, f"{progress.mfu:.1%} MFU"] if progress.mfu else parts)


def _time_left(progress: Progress) -> str:
    return f"about {duration(progress.time_left_s, brief=True)} left" if progress.time_left_s else ""


def _age(state: State) -> str:
    return duration(time.time() - datetime.fromisoformat(state.created_at).timestamp(), brief=True)
