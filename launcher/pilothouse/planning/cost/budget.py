"""What a run costs in days, dollars and storage, with the time lost to saves and faults, and the idle spare nodes."""

from dataclasses import dataclass, replace

from pilothouse.planning.cost.likely import Likely
from pilothouse.planning.cost.throughput import Estimate
from pilothouse.planning.placement import place
from pilothouse_pod.spec import checkpoints
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import steps_of_a_validation, usual_batches, usual_interval

_STALL_S = 60  # assumed for one save, where a benchmark that never saves is budgeted as a long run
_NODES_PER_SPARE = 32  # assumed, where there are no racks


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """Its fields are those of `checkpoints` in `pilothouse plan --json`."""

    bytes: int  # of one checkpoint
    held: int  # the most that are stored at once, with the one being written
    held_bytes: int
    held_for_scores: int = 0  # the most that are stored beside those, if nothing is scored before the end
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
    if run.mode != "train" or not (cost.bytes and run.own_steps):
        return None
    saves = -(-run.own_steps // wanted.interval)
    milestones = run.own_steps // wanted.keep_every if wanted.keep_every else 0
    older = len(checkpoints.thinning_spans(run)) + 1 if wanted.thins else 0
    held = min(saves, wanted.keep + 1 + milestones + older) if wanted.keep > 0 else saves
    to_score = run.own_steps // run.evaluation.every if run.evaluation.every else 0
    interval_s = wanted.interval * (step_time_s or cost.step_s)
    preemptions = run.capacity.preemptions_per_node_day
    return Checkpoints(
        bytes=cost.bytes,
        held=held,
        held_bytes=held * cost.bytes,
        held_for_scores=min(to_score, saves - held),
        background=wanted.async_save,
        interval=wanted.interval,
        interval_s=round(interval_s, 1),
        stall_s=cost.stall_s,
        background_s=cost.background_s,
        faults_per_month=round(30 * 86400 / checkpoints.seconds_between_faults(run.nodes, preemptions), 2),
        restart_s=checkpoints.RESTART_S,
        goodput=round(
            checkpoints.expected_goodput(interval_s, cost.stall_s, cost.background_s, run.nodes, preemptions), 4
        ),
    )


@dataclass(frozen=True, kw_only=True)
class Budget:
    tokens: int
    goodput: float
    wall: Likely  # seconds
    gpus: int
    spare_gpus: int
    price: float | None  # dollars for a GPU-hour

    @property
    def wall_s(self) -> float:
        return self.wall.value

    @property
    def days(self) -> Likely:
        return self.wall.times(1 / 86400)

    @property
    def billed_gpu_hours(self) -> float:
        return (self.gpus + self.spare_gpus) * self.wall_s / 3600

    @property
    def cost_usd(self) -> float | None:
        return self.cost.value if self.cost else None

    @property
    def cost(self) -> Likely | None:
        return None if self.price is None else self.wall.times(self.price * (self.gpus + self.spare_gpus) / 3600)


def own_tokens(run: Run) -> int:
    """Those that it trains on itself. Unless it is a branch, training.tokens counts its origin's too."""
    counts_others = run.origin.step and not run.checkpoint.branch
    return run.tokens if run.tokens and not counts_others else run.own_steps * run.step_tokens


def budget_of(run: Run, estimate: Estimate, tokens: int | None, price: float | None) -> Budget | None:
    """None unless tokens or a price are given. With only a price, it is for the run's own steps."""
    if not tokens and (price is None or not run.own_steps):
        return None
    tokens = tokens or own_tokens(run)
    run = with_intervals_for(tokens, run, estimate.step_time_s)
    goodput, steps_s = _goodput(run, estimate), estimate.train_time_s(tokens)
    validating_s = steps_s * steps_of_a_validation(run) / run.validation.interval if run.validation.interval else 0
    wall_s = (steps_s + reference_time_s(run, estimate, tokens)) / goodput + validating_s
    rate = estimate.tokens_per_s_per_gpu
    return Budget(
        tokens=tokens,
        goodput=goodput,
        wall=Likely(wall_s, wall_s * rate / estimate.high, wall_s * rate / estimate.low),
        gpus=run.gpus,
        spare_gpus=spare_gpus(run),
        price=price,
    )


def with_intervals_for(tokens: int, run: Run, step_s: float) -> Run:
    """The default intervals of saves and validations follow from a run's length, so they do not hold for another."""
    if tokens == own_tokens(run) or not run.step_tokens:
        return run
    checkpoint, validation = run.checkpoint, run.validation
    if checkpoint.interval and "checkpoint.interval" not in run.asked:
        best_s = checkpoints.best_interval_s(checkpoint.cost.stall_s, run.nodes, run.capacity.preemptions_per_node_day)
        checkpoint = replace(checkpoint, interval=max(round(best_s / step_s), 1))
    if validation.interval and "validation.interval" not in run.asked:
        validation = replace(validation, interval=usual_interval(tokens // run.step_tokens))
        if "validation.batches" not in run.asked:
            validation = replace(validation, batches=usual_batches(run, validation.interval))
    return replace(run, checkpoint=checkpoint, validation=validation)


def reference_time_s(run: Run, estimate: Estimate, tokens: int) -> float:
    """Before DPO's first step, the reference model reads each pair once. It needs no memory of its own."""
    if run.task != "dpo" or not estimate.cost:
        return 0.0
    return estimate.train_time_s(tokens) / max(run.epochs, 1) * estimate.cost.forward_s / estimate.cost.total_s


def spare_gpus(run: Run) -> int:
    return spare_nodes(run) * run.gpus_per_node


def spare_nodes(run: Run) -> int:
    """The rest of the racks that the run mostly fills. Spot and flex-start nodes are replaced, and not kept idle."""
    if run.capacity.type not in ("", "reservation"):
        return 0
    placement = place(run)
    if placement.racks:
        return placement.idle_nodes if placement.idle_nodes <= run.nodes // 4 else 0
    return run.nodes // _NODES_PER_SPARE


def _goodput(run: Run, estimate: Estimate) -> float:
    if saves := checkpoints_of(run, estimate.step_time_s):
        return saves.goodput
    preemptions = run.capacity.preemptions_per_node_day
    interval_s = max(checkpoints.best_interval_s(_STALL_S, run.nodes, preemptions), estimate.step_time_s)
    return checkpoints.expected_goodput(interval_s, _STALL_S, 0, run.nodes, preemptions)
