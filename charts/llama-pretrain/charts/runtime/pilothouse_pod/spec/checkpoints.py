"""How often a run saves, what that and faults cost, what it keeps, and where it goes back to."""

import math
import posixpath
import re

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run, SaveCost, Span

# Published for Llama 3 (arXiv 2407.21783): 419 stops in 54 days on 2,048 nodes of H100s.
FAULTS_PER_NODE_DAY = 3.8e-3
RESTART_S = 600  # assumed, from a fault until training goes on
SET_ASIDE_KEPT = 3
LONG_RUN_S = 8 * 3600  # a longer one tests a resume
STEPS_BEFORE_RESUME_TEST = 5
_NEED_SAVING = ("keep", "keepEvery", "async", "takeOver", "reshardable")
_MOST_SKIPPED = 100_000
_LONGEST_INTERVAL_S = 4 * 3600
_WEEK_S = 7 * 86400
# The median share of the BF16 peak in NVIDIA's published runs, by the precision's first letters.
_DENSE_SHARES = {"bf1": 0.55, "fp8": 0.8, "nvf": 1.17}
_MOE_SHARES = {"bf1": 0.22, "fp8": 0.33, "nvf": 0.33}
# NVIDIA's FP8 runs of MoE models had fused experts and a graph of the whole iteration, which train mode has not.
_SAFE_MOE_SHARES = {"bf1": 0.22, "fp8": 0.26, "nvf": 0.26}


def resolve_checkpoints(draft: Draft) -> None:
    if draft.run.mode == "train" and draft.get("checkpoint.loadFrom") == "":
        draft.refuse(
            "with loading turned off, every restart would begin at step 0; remove that override, and start afresh "
            "with another training.checkpoint.folder"
        )
    if draft.run.checkpoint.folder:
        _saving(draft)
    else:
        for name in _NEED_SAVING:
            if draft.given.get(f"checkpoint.{name}"):
                draft.refuse(
                    f"training.checkpoint.{name} is set but nothing is saved; "
                    "set training.checkpoint.interval or training.mode=train"
                )
    if engine_of(draft.run).built_in:
        _going_back(draft)
        _skipping(draft)


def _saving(draft: Draft) -> None:
    run, engine = draft.run, engine_of(draft.run)
    keep = draft.get("checkpoint.keep")
    if keep in (0, 1):
        draft.refuse(
            f"training.checkpoint.keep={keep} could delete the last good checkpoint while the next is being written; "
            "keep at least 2, or -1 for all"
        )
    # With FSDP, Bridge's background save works only through NVRx, and fails without it.
    known_to_work = engine.synthetic or (engine.has_script and not run.tuning.fsdp)
    in_background = engine.built_in and draft.given.get("checkpoint.async", known_to_work and run.mode == "train")
    step_s = _likely_step_s(draft)
    cost, interval_s = _cost_and_best_interval(run, step_s, in_background)

    # A run saves at least ten times, but a rehearsal of a few steps on a real model would write gigabytes at each.
    is_rehearsal = engine.synthetic and run.model and run.model.config
    longest = max(run.own_steps // 10, min(50, run.own_steps) if is_rehearsal else 1)
    interval = draft.get("checkpoint.interval") or max(1, min(int(interval_s / step_s + 0.5), longest))
    draft.set_in(
        "checkpoint",
        keep=keep,
        interval=interval,
        async_save=in_background,
        any_layout=engine.has_script,
        thins=engine.built_in and run.mode == "train" and "checkpoint.keep" not in draft.given,
        cost=cost,
    )
    bytes_a_week = min(run.own_steps // interval, int(_WEEK_S / step_s / interval)) * cost.bytes
    if run.checkpoint.url and keep > 0 and bytes_a_week > 1e14:
        draft.notice(
            f"a week's checkpoints come to {int(bytes_a_week / 1e12)} TB, and a bucket bills deleted ones for 7 days "
            "unless soft delete is off; `pilothouse doctor` checks that"
        )


def thinning_spans(run: Run) -> list[int]:
    """The lengths of the stretches, in steps. As powers of two, they stay when the run or its interval changes."""
    if not run.checkpoint.thins:
        return []
    first = (2 * run.checkpoint.interval - 1).bit_length()
    return [1 << power for power in range(first, max(run.steps.bit_length(), first + 1))]


def _likely_step_s(draft: Draft) -> float:
    """The chart's estimate is for deadlines, and so on the slow side. This one is for the usual case."""
    run, model = draft.run, draft.run.model
    peak_tflops = run.platform.peak_tflops.get("bf16")
    if draft.allocation.resilience.get("stepTime") or not (run.preset and model and peak_tflops) or model.unsized:
        return run.resilience.step_time_s
    shares = _DENSE_SHARES
    if model.experts:
        shares = _SAFE_MOE_SHARES if run.safe_start else _MOE_SHARES
    flops = 6 * model.active_params * run.global_batch_size * run.sequence_length
    return max(0.01, flops / run.gpus / peak_tflops / 1e12 / shares.get(run.precision[:3], shares["bf1"]))


def _cost_and_best_interval(run: Run, step_s: float, in_background: bool) -> tuple[SaveCost, float]:
    preemptions = run.capacity.preemptions_per_node_day
    if not (engine_of(run).built_in and run.model) or run.model.unsized:
        return SaveCost(), 600 if preemptions else 1800
    # bf16 weights, and fp32 copies with Adam's two moments. An adapter has about a thousandth of the parameters.
    size = run.model.total_params * 14
    size = -(-size // 1000) if run.trains_adapter else size
    writing_s = 10 + size / run.nodes / 1e9
    stall_s = 5 + size / run.gpus / 1e10 if in_background else writing_s
    background_s = writing_s if in_background else 0.0
    cost = SaveCost(bytes=size, step_s=round(step_s, 2), stall_s=round(stall_s, 1), background_s=round(background_s, 1))
    best_s = max(best_interval_s(stall_s, run.nodes, preemptions), 2 * background_s)
    return cost, min(best_s, _LONGEST_INTERVAL_S)


def _going_back(draft: Draft) -> None:
    run, checkpoint = draft.run, draft.run.checkpoint
    step = draft.get("checkpoint.step") or 0
    parent, name = posixpath.split(posixpath.normpath(checkpoint.load_from))
    named = re.fullmatch("(iter_|step=)([0-9]+)", name)
    if named and checkpoint.folder and parent == posixpath.normpath(checkpoint.folder):
        # loadFrom names one of the run's own checkpoints, which is the same as going back to it. NeMo counts from 0.
        step = step or int(named[2]) + (1 if named[1] == "step=" else 0)
        draft.set_in("checkpoint", load_from=checkpoint.folder)
    if not step:
        return
    if not (checkpoint.folder or checkpoint.load_from):
        draft.refuse(
            f"training.checkpoint.step={step} has no folder to load from; "
            "set training.mode=train or training.checkpoint.loadFrom"
        )
    elif 0 < run.steps <= step and (run.origin.step or not checkpoint.branch):
        draft.refuse(
            f"going back to step {step} leaves nothing to train; "
            f"choose an earlier one, or raise training.steps={run.steps}"
        )
    else:
        draft.set_in("checkpoint", step=step, rollback_id=draft.get("checkpoint.rollbackId") or "")


def _skipping(draft: Draft) -> None:
    spans, steps = [], draft.run.steps
    for word in re.sub(" *[-–] *", "-", " ".join(draft.get("checkpoint.skipSteps") or ())).split():
        ends = re.fullmatch("([1-9][0-9]{0,8})(?:-([1-9][0-9]{0,8}))?", word)
        span = Span(int(ends[1]), int(ends[2] or ends[1])) if ends else None
        if not span or span.first > span.last:
            draft.refuse(
                f'training.checkpoint.skipSteps has "{word}"; '
                "write steps from 1 on as FIRST-LAST or alone, such as 1200-1260 1300"
            )
            continue
        if 0 < steps <= span.last:
            draft.refuse(
                f"training.checkpoint.skipSteps={word} must end before the last step, {steps}, "
                "at which the model is saved"
            )
        spans.append(span)
    count = sum(len(span.steps) for span in spans)
    if count > _MOST_SKIPPED:
        draft.refuse(
            f"training.checkpoint.skipSteps names {count} steps, and the limit is {_MOST_SKIPPED}; "
            "take that data out of training.data.paths instead"
        )
    draft.set_in("checkpoint", skip_steps=tuple(spans))


def seconds_between_faults(nodes: int, preemptions: float = 0.0) -> float:
    """`preemptions` are those of one node in a day."""
    return 86400 / ((FAULTS_PER_NODE_DAY + preemptions) * nodes)


def best_interval_s(stall_s: float, nodes: int, preemptions: float = 0.0) -> float:
    """Young's: saves then cost as much as the steps that faults undo."""
    return math.sqrt(2 * stall_s * seconds_between_faults(nodes, preemptions))


def expected_goodput(
    interval_s: float, stall_s: float, background_s: float, nodes: int, preemptions: float = 0.0
) -> float:
    waiting_s = max(0.0, background_s - interval_s)  # for the save before
    undone = (interval_s / 2 + background_s + RESTART_S) / seconds_between_faults(nodes, preemptions)
    return interval_s / (interval_s + stall_s + waiting_s) / (1 + undone)
