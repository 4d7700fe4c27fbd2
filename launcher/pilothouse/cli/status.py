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
from pilothouse.status.findings import Notice
from pilothouse.status.programme import DONE, PREPARING, TRAINING, WAITING, PhaseState, ProgrammeState, states_of
from pilothouse.status.progress import Progress
from pilothouse.status.scoring import Scoring, evaluated_runs, read_scorings, watch_scoring
from pilothouse.status.snapshot import NoSuchRun, read_all, read_release
from pilothouse.status.state import State
from pilothouse.status.watching import Outage, look_at_release, paused_saves, watch
from pilothouse.text import printable, short_count
from pilothouse_pod.records import backlog
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.spec.run import BEFORE_TRAINING, BESIDE_TRAINING, NO_LIMIT
from pilothouse_pod.telemetry.throughput import figure

_SCORES_SHOWN = 6
RunName = Annotated[str, typer.Argument(metavar="NAME", help="The run's name, as `pilothouse list` shows it.")]


def list_runs(
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="List runs in all namespaces.")] = False,
    owner: Annotated[str | None, typer.Option("--owner", help="List only the runs of this owner.")] = None,
    selector: Annotated[
        str,
        typer.Option("--selector", "-l", metavar="KEY=VALUE", help="List only runs with these labels, as in kubectl."),
    ] = "",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """List the runs on the cluster, oldest first."""
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    states = states_of(cluster, read_all(cluster, ALL_NAMESPACES if everywhere else None, selector))
    if owner is not None:
        states = [state for state in states if state.owner.casefold() == owner.strip().casefold()]
    if as_json:
        print_json([state.to_json() for state in states])
    elif not states:
        which = "No runs that match" if selector or owner is not None else "No runs"
        say(f"{which} in any namespace." if everywhere else f"{which} in namespace {cluster.namespace}.")
    else:
        _print_runs(states, everywhere)


def _print_runs(states: list[State], with_namespace: bool) -> None:
    rows = [
        {
            "NAMESPACE": state.namespace,
            "NAME": state.name,
            "OWNER": state.owner,
            "PHASE": state.phase,
            "GPUS": state.gpus,
            "QUEUE": state.queue,
            "RESTARTS": state.restarts,
            "AGE": _age(state),
            "STATE": " ".join([state.sentence, *_other_failures(state)]),
        }
        for state in states
    ]
    header = list(rows[0])
    if not with_namespace:
        header.remove("NAMESPACE")
    if not any(state.owner for state in states):
        header.remove("OWNER")
    print_table(header, [[printable(str(row[title])) for title in header] for row in rows])


def _other_failures(state: State) -> list[str]:
    return [f"Phase {phase.name} has failed." for phase in _other_phases(state) if phase.status == "failed"]


def _other_phases(state: State) -> list[PhaseState]:
    if not isinstance(state, ProgrammeState):
        return []
    return [phase for phase in state.phases if phase.name != state.current_phase]


def status(
    name: RunName,
    watching: Annotated[bool, typer.Option("--watch", "-w", help="Print each change until the run ends.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Show what a run or a programme is doing, or why it waits. Exits with 1 if it has failed."""
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
    saves: dict[str, int] = {}
    if watching:
        state, progress = _follow(cluster, name, say if as_json else lambda line: print(line, flush=True))
        evaluated = _evaluated_runs(cluster, name) if as_json else []
    else:
        release = read_release(cluster, name)
        (state, progress), saves = look_at_release(cluster, release), paused_saves(release)
        evaluated = evaluated_runs(release)
    scorings = read_scorings(cluster, evaluated)
    if as_json:
        evaluation = [dataclasses.asdict(each) for each in scorings]
        print_json(state.to_json() | dataclasses.asdict(progress) | {"saved_steps": saves, "evaluation": evaluation})
    elif not watching:
        print(printable(f"{state.name}: {state.sentence}"))
        for title, text in _details(state, progress, saves, scorings):
            print(printable(f"  {title:<10} {text}"))
        if isinstance(state, ProgrammeState):
            print()
            print_table(("Phase", "From", "GPUs", "Steps", "Tokens", "State"), map(_phase_row, state.phases))
    if state.phase == "failed" or (watching and not state.succeeded):
        raise typer.Exit(1)


def follow(cluster: Cluster, name: str) -> bool:
    """Print changes to stderr until the run has ended and been scored. Return whether it succeeded, scored or not."""
    if not _follow(cluster, name, say)[0].succeeded:
        return False
    shown: list[tuple[str, str]] = []
    for scorings in watch_scoring(cluster, _evaluated_runs(cluster, name), Outage(say)):
        rows = _scoring_rows(name, scorings)
        for title, text in (row for row in rows if row not in shown):
            say(printable(f"{time.strftime('%H:%M:%S')} {title}: {text}"))
        shown = rows
    return True


def _evaluated_runs(cluster: Cluster, name: str) -> list[str]:
    try:
        return evaluated_runs(Outage(say).retry(lambda: read_release(cluster, name)))
    except NoSuchRun:
        return []


def _scoring_rows(name: str, scorings: list[Scoring]) -> list[tuple[str, str]]:
    """Of a programme, the last phase that has scores, and each that is under way or has failed."""

    def row(title: str, scoring: Scoring, text: str) -> tuple[str, str]:
        return title, text if scoring.run == name else f"{scoring.run.removeprefix(name + '-')}: {text}"

    rows = []
    for last in [each for each in scorings if each.scores][-1:]:
        shown = [f"{task} {value:.4g}" for task, value in last.scores.items()]
        more = f" and {len(shown) - _SCORES_SHOWN} more" if len(shown) > _SCORES_SHOWN else ""
        rows.append(row("Scores", last, f"{', '.join(shown[:_SCORES_SHOWN])}{more} at step {last.step}"))
    under_way = [each for each in scorings if each.state not in (backlog.DEFERRED, backlog.DONE)]
    for each in under_way:
        rows.append(row("Backlog", each, each.sentence))
        rows += [row("Warning", each, f"{each.problem}.")] if each.problem else []
    if scorings and not under_way:
        rows.append(("Backlog", scorings[-1].sentence))
    return rows


def _follow(cluster: Cluster, name: str, write: Callable[[str], None]) -> tuple[State, Progress]:
    def write_with_time(text: str) -> None:
        write(printable(f"{time.strftime('%H:%M:%S')} {text}"))

    sentence, repair, step = "", "", None
    warned: set[str] = set()
    statuses: dict[str, str] = {}
    for state, progress in watch(cluster, name, say):
        for phase in _other_phases(state):
            if phase.status != statuses.get(phase.name, WAITING):
                write_with_time(f"{phase.run}: {phase.sentence}")
        if isinstance(state, ProgrammeState):
            statuses = {phase.name: phase.status for phase in state.phases}
        line = ""
        if progress.step not in (None, step):
            step, line = progress.step, _progress_line(progress)
        if line and state.finished:  # the last step comes before the end
            write_with_time(line)
        if state.last_repair not in ("", repair):
            repair = state.last_repair
            write_with_time(repair)
        if state.sentence != sentence:
            sentence = state.sentence
            write_with_time(f"{name}: {sentence}")
            next_step = _next(state)
            if next_step:
                write(printable(f"{'':<8} {next_step}"))
        for notice in state.warnings:
            if notice.cause not in warned:
                write_with_time(f"warning: {_warning(notice)}")
        warned = {notice.cause for notice in state.warnings}
        if line and not state.finished:
            write_with_time(line)
    if not state.finished:
        state = dataclasses.replace(state, phase="deleting", sentence="Deleted before it ended.", waiting_helps=None)
        write_with_time(f"{name}: {state.sentence}")
    return state, progress


def _phase_row(phase: PhaseState) -> list[str]:
    steps = "" if phase.first_step is None else f"{phase.first_step:,} to {_or_unknown(phase.last_step)}"
    tokens = short_count(phase.total_tokens) if phase.total_tokens else ""
    cells = (phase.name, phase.parent or "", str(phase.gpus or ""), steps, tokens, _phase_in_words(phase))
    return [printable(cell) for cell in cells]


def _or_unknown(step: int | None) -> str:
    return "?" if step is None else f"{step:,}"


def _phase_in_words(phase: PhaseState) -> str:
    parts = [phase.status]
    if phase.status == WAITING:
        parts = [f"waiting for {phase.waits_for}" + ("'s data" if phase.stage in BESIDE_TRAINING else "")]
    elif phase.status == PREPARING:
        parts = ["preparing data" if phase.stage == "data" else "importing weights"]
    elif phase.status not in (DONE, TRAINING):
        return f"{phase.status}: {phase.sentence}"
    if phase.status == TRAINING and phase.total_tokens and phase.tokens_trained is not None:
        parts.append(_share(phase.tokens_trained, phase.total_tokens))
    if phase.loss is not None:
        parts.append(f"loss {_loss(phase.loss)}")
    if phase.time_to_end_s and phase.time_to_end_s.value:
        parts.append(f"about {duration(phase.time_to_end_s.value, brief=True)} left")
    return ", ".join(parts)


def _share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{100 * part // whole}%"


def _tokens(state: State) -> str:
    if not isinstance(state, ProgrammeState):
        return ""
    known = [phase for phase in state.phases if phase.total_tokens]
    total = sum(phase.total_tokens or 0 for phase in known)
    if not total:
        return ""
    text = f"{short_count(state.tokens_trained)} of {short_count(total)} ({_share(state.tokens_trained, total)})"
    if any(_may_have_trained(phase) and phase.tokens_trained is None for phase in state.phases):
        text = f"at least {text}"
    unknown = [phase.name for phase in state.phases if phase not in known]
    return f"{text}, without {', '.join(unknown)}, of unknown length" if unknown else text


def _may_have_trained(phase: PhaseState) -> bool:
    return not phase.waits_for and phase.stage not in BEFORE_TRAINING


def _saved(state: State, saves: dict[str, int]) -> str:
    texts = {name: f"step {step}" if step else "no checkpoint" for name, step in saves.items()}
    return "; ".join(text if name == state.name else f"{text} of {name}" for name, text in texts.items())


def _details(state: State, progress: Progress, saves: dict[str, int], scorings: list[Scoring]) -> list[tuple[str, str]]:
    size = f"{counted(state.gpus, 'GPU')} on {counted(state.nodes, 'node')}"
    if state.queue:
        size += f", queue {state.queue}"
    limit = f"of the {state.max_restarts} allowed " if state.max_restarts < NO_LIMIT else ""
    where = ""
    if len(state.jobsets) > 1:
        where = " in training" if state.training_succeeded else " in this stage"
    restarts = f"{state.restarts} ({state.restarts_counted} {limit}for faults{where})"
    if state.preemptions:
        restarts += f", and {counted(state.preemptions, 'preemption')}"
    rows = [
        ("Next", _next(state)),
        *(("Warning", _warning(notice)) for notice in state.warnings),
        ("Size", f"{size}, created {_age(state)} ago"),
        ("Owner", state.owner),
        ("Programme", "" if state.programme == state.name else state.programme),
        ("Stages", ", ".join(state.stages) if len(state.stages) > 1 else ""),
        ("Restarts", restarts),
        ("Repair", state.last_repair),
        ("Progress", _step(progress) or _no_step(state, progress)),
        ("Saved", _saved(state, saves)),
        ("Tokens", _tokens(state)),
        ("Last step", "" if progress.last_step_age_s is None else f"{duration(progress.last_step_age_s)} ago"),
        ("Speed", _speed(progress)),
        ("Time left", _time_left(progress, with_range=True)),
        *_scoring_rows(state.name, scorings),
        ("Artifacts", state.artifacts),
        ("Unknown", f"you may not read {', '.join(state.hidden)}" if state.hidden else ""),
    ]
    return [(title, text) for title, text in rows if text]


def _warning(notice: Notice) -> str:
    return f"{notice.summary} {notice.advice[:1].upper()}{notice.advice[1:]}."


def _next(state: State) -> str:
    if state.waiting_helps is None or state.phase == "paused":
        return state.advice
    waiting = "waiting will help" if state.waiting_helps else "waiting will not help"
    return f"{waiting}; {state.advice}" if state.advice else waiting


def _progress_line(progress: Progress) -> str:
    time_left = f"{_time_left(progress)} left" if _time_left(progress) else ""
    return "; ".join(filter(None, (_step(progress), _speed(progress), time_left)))


def _step(progress: Progress) -> str:
    if progress.step is None:
        return ""
    text = f"step {progress.step}"
    if progress.total_steps:
        text += f" of {progress.total_steps}"
    if progress.origin_step:
        text += f" ({progress.step - progress.origin_step} since step {progress.origin_step})"
    if progress.loss is not None:
        text += f", loss {_loss(progress.loss)}"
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
    if progress.mfu:
        parts.append(f"{progress.mfu:.1%} MFU")
    return ", ".join(parts)


def _time_left(progress: Progress, *, with_range: bool = False) -> str:
    left = progress.time_to_end_s
    if not (left and left.value):
        return ""
    about, least, most = (duration(seconds, brief=True) for seconds in (left.value, left.low, left.high))
    return f"about {about}, likely {least} to {most}" if with_range and least != most else f"about {about}"


def _age(state: State) -> str:
    return duration(time.time() - datetime.fromisoformat(state.created_at).timestamp(), brief=True)
