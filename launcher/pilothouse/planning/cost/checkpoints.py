"""What a run's checkpoints take in storage, and what saves and faults take of its time."""

from dataclasses import dataclass

from pilothouse_pod.formats.run import Run
from pilothouse_pod.speed import saving


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    bytes: int  # of one
    held: int  # at most, with the one being written
    held_bytes: int
    background: bool
    interval: int  # steps
    interval_s: float
    stall_s: float
    background_s: float
    faults_per_month: float
    restart_s: float
    goodput: float


def checkpoints_of(run: Run, step_time_s: float | None) -> Checkpoints | None:
    wanted, cost = run.checkpoint, run.checkpoint.cost
    if run.mode != "train" or not cost.bytes:
        return None
    saves = -(-run.steps // wanted.interval)
    milestones = run.steps // wanted.keep_every if wanted.keep_every else 0
    history = saving.HISTORY_KEPT if wanted.history_every else 0
    held = min(saves, wanted.keep + 1 + milestones + history) if wanted.keep > 0 else saves
    interval_s = wanted.interval * (step_time_s or cost.step_s)
    preemptions = run.capacity.preemptions_per_node_day
    return Checkpoints(
        bytes=cost.bytes,
        held=held,
        held_bytes=held * cost.bytes,
        background=wanted.async_save,
        interval=wanted.interval,
        interval_s=round(interval_s, 1),
        stall_s=cost.stall_s,
        background_s=cost.background_s,
        faults_per_month=round(30 * 86400 / saving.seconds_between_faults(run.nodes, preemptions), 2),
        restart_s=saving.RESTART_S,
        goodput=round(saving.expected_goodput(interval_s, cost.stall_s, cost.background_s, run.nodes, preemptions), 4),
    )
