"""Days and dollars: the steps, what saves and faults add to them, and the spare nodes that wait beside the run."""

from dataclasses import dataclass

from pilothouse.planning.cost.checkpoints import checkpoints_of
from pilothouse.planning.cost.throughput import Estimate
from pilothouse.planning.placement import place
from pilothouse_pod.formats.run import Run
from pilothouse_pod.speed import saving

_STALL_S = 60  # assumed for a save of a benchmark, which as it stands would not save at all
_NODES_FOR_A_SPARE = 32  # assumed, where there are no racks


@dataclass(frozen=True, kw_only=True)
class Budget:
    tokens: int
    goodput: float
    wall_s: float
    gpus: int
    spare_gpus: int
    price: float | None  # dollars for a GPU-hour

    @property
    def billed_gpu_hours(self) -> float:
        return (self.gpus + self.spare_gpus) * self.wall_s / 3600

    @property
    def cost_usd(self) -> float | None:
        return None if self.price is None else self.price * self.billed_gpu_hours


def budget_of(run: Run, estimate: Estimate, tokens: int | None, price: float | None) -> Budget | None:
    """With a price and no tokens, it is for the run's own steps."""
    if not tokens and price is None:
        return None
    own = run.steps * run.global_batch_size * run.sequence_length
    goodput = _goodput(run, estimate, as_planned=tokens in (None, run.tokens))
    return Budget(
        tokens=tokens or own,
        goodput=goodput,
        wall_s=estimate.train_time_s(tokens or own) / goodput,
        gpus=run.gpus,
        spare_gpus=spare_nodes(run) * run.gpus_per_node,
        price=price,
    )


def spare_nodes(run: Run) -> int:
    """The rest of the racks that the run mostly fills. Spot and flex-start nodes are replaced, and not kept idle."""
    if run.capacity.type not in ("", "reservation"):
        return 0
    placement = place(run)
    if placement.racks:
        return placement.idle_nodes if placement.idle_nodes <= run.nodes // 4 else 0
    return run.nodes // _NODES_FOR_A_SPARE


def _goodput(run: Run, estimate: Estimate, *, as_planned: bool) -> float:
    """The chart fits its interval to the run's length, so for another length the best interval is taken."""
    saves = checkpoints_of(run, estimate.step_time_s)
    if saves and (as_planned or "checkpoint.interval" in run.asked):
        return saves.goodput
    stall_s, background_s = (saves.stall_s, saves.background_s) if saves else (_STALL_S, 0)
    preemptions = run.capacity.preemptions_per_node_day
    interval_s = max(saving.best_interval_s(stall_s, run.nodes, preemptions), estimate.step_time_s)
    return saving.expected_goodput(interval_s, stall_s, background_s, run.nodes, preemptions)
