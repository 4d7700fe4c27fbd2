"""How far a run has come, from the end of the log of the pod that prints its steps."""

import math
import time
from dataclasses import dataclass

from pilothouse.clients.kube import ApiError, Cluster, Unreachable
from pilothouse.clients.kube_kinds import dig, name_of
from pilothouse.logs.lines import leading_time, line_at, line_time
from pilothouse.planning.cost.likely import Likely
from pilothouse.planning.time_left import Faults, time_left
from pilothouse.planning.timing import StepLines, measure
from pilothouse.status.pods import main_container
from pilothouse.status.snapshot import Snapshot
from pilothouse_pod.spec.run import BESIDE_TRAINING, Run
from pilothouse_pod.telemetry import throughput
from pilothouse_pod.telemetry.steps import Step, ValidationLoss, locate_events, without_colour

TAIL_LINES = 4000  # at up to three lines a step, this reaches back over the longest default validation interval
RECENT_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Each figure is None where something that it needs is unknown."""

    step: int | None = None
    total_steps: int | None = None
    origin_step: int | None = None  # the other run's step from which it went on
    loss: float | str | None = None  # text for nan and inf, which JSON does not have
    validation_loss: float | str | None = None  # the newest in the end of the log
    validation_step: int | None = None
    step_time_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None
    time_left_s: float | None = None  # of the steps alone
    time_to_end_s: Likely | None = None  # with saves, validations and faults, and a programme's later phases
    last_step_age_s: float | None = None  # only while the run runs; it compares the node's clock with this machine's
    log_problem: str = ""  # why the log could not be read


def progress_in(log: bytes, run: Run | None, running: bool = True, faults: int = 0) -> Progress:
    log = without_colour(log)
    steps: list[Step] = []
    validated: ValidationLoss | None = None
    last_offset = 0
    ended_at: dict[int, float] = {}
    for offset, event in locate_events(log, validation=True):
        if isinstance(event, ValidationLoss):
            validated = event
        elif isinstance(event, Step) and event.number is not None:
            steps.append(event)
            last_offset, ended_at[event.number] = offset, line_time(log, offset)
    total = run.steps if run and run.steps else None
    origin = (run.origin.step or None) if run else None
    if run and run.phase.parent and run.checkpoint.load_from and not origin:  # its parent's length is not known
        total = None
    if not steps:
        return Progress(total_steps=total, origin_step=origin)
    number = steps[-1].number or 0
    at = leading_time(line_at(log, last_offset))
    # NeMo prints a step on several lines, each with some of its fields.
    logged_total = next((step.total for step in reversed(steps) if step.total), None)
    # Only a pod knows the batch that the run began with, and so how many steps its tokens or epochs take.
    may_differ = run and (run.tokens or run.epochs or run.checkpoint.branch)
    total = (logged_total or total) if may_differ else (total or logged_total)
    loss = next((step.loss for step in reversed(steps) if step.loss is not None), None)
    batch = next((step.batch for step in reversed(steps) if step.batch), None)
    timed = {step.number: step.seconds for step in steps if step.seconds}
    times = list(timed.values())
    steady_times = times[throughput.warm_up(len(times)) :]
    speed = throughput.speed(run, steady_times[-RECENT_STEPS:], batch)
    seconds = [timed.get(each, 0.0) for each in ended_at]
    timing = measure([StepLines(numbers=list(ended_at), seconds=seconds, ended_at=list(ended_at.values()))], run)
    to_end = None
    if running and total and timing:
        record = Faults(trained_s=(number - (origin or 0)) * timing.step_s, count=faults)
        to_end = time_left(timing, number, total, record)
    return Progress(
        step=number,
        total_steps=total,
        origin_step=origin,
        loss=_for_json(loss),
        validation_loss=_for_json(validated.loss) if validated else None,
        validation_step=validated.step if validated else None,
        step_time_s=speed.step_time_s,
        tokens_per_s_per_gpu=speed.tokens_per_s_per_gpu,
        tflops_per_gpu=speed.tflops_per_gpu,
        mfu=speed.mfu,
        time_left_s=max(total - number, 0) * speed.step_time_s if running and total and speed.step_time_s else None,
        time_to_end_s=to_end,
        last_step_age_s=max(0.0, round(time.time() - at, 1)) if running and at else None,
    )


def _for_json(loss: float | None) -> float | str | None:
    return loss if loss is None or math.isfinite(loss) else str(loss)


def read_progress(cluster: Cluster, snapshot: Snapshot, running: bool, faults: int = 0) -> Progress:
    """Makes one request at most. A log that cannot be read does not raise, as the state is still worth showing."""
    pod = snapshot.printer
    if not pod or snapshot.stage.name in BESIDE_TRAINING or dig(pod, "status", "phase") == "Pending":
        return progress_in(b"", snapshot.run)
    try:
        lines = list(cluster.log(name_of(pod), main_container(pod), tail=TAIL_LINES))
    except (ApiError, Unreachable) as error:
        return Progress(log_problem=str(error))
    return progress_in(b"\n".join([*lines, b""]), snapshot.run, running, faults)
