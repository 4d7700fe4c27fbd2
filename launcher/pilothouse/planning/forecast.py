"""A plan with its throughput estimate and suggestions, and the JSON form of it all."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pilothouse.planning.arithmetic import either
from pilothouse.planning.cost import throughput
from pilothouse.planning.cost.checkpoints import Checkpoints, checkpoints_of
from pilothouse.planning.cost.memory import Memory
from pilothouse.planning.cost.throughput import Estimate
from pilothouse.planning.plan import Plan
from pilothouse.planning.search.suggestions import Suggestion, nearby_gpu_counts, suggest
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.run import Run


@dataclass(frozen=True, kw_only=True)
class Outlook:
    plan: Plan
    tokens: int | None
    estimate: Estimate | None
    estimate_note: str  # why there is none
    suggestions: tuple[tuple[Suggestion, Estimate | None], ...] | None  # None: not asked for
    suggestions_note: str  # why there are none

    @property
    def checkpoints(self) -> Checkpoints | None:
        return checkpoints_of(self.plan.run, self.estimate.step_time_s if self.estimate else None)


def outlook_for(plan: Plan, *, tokens: int | None = None, suggestions: int = 0) -> Outlook:
    run = plan.run
    rows, note = throughput.near_rows(run)
    # One anchor serves every layout, so that the estimates fall in the order of the ranking.
    anchor = throughput.anchor_for(run, rows)
    found = suggest(run, plan.env, suggestions) if suggestions else []
    ranked = tuple((one, throughput.estimate(one.run, anchor) if anchor else None) for one in found)
    return Outlook(
        plan=plan,
        tokens=tokens,
        estimate=throughput.estimate(run, anchor) if anchor and plan.valid else None,
        estimate_note=note or ("" if plan.valid else "the plan is not valid"),
        suggestions=ranked if suggestions else None,
        suggestions_note=_why_none(plan) if suggestions and not found else "",
    )


def _why_none(plan: Plan) -> str:
    run = plan.run
    if not engine_of(run).built_in:
        return f"the {run.engine} engine's model and layout are unknown, so there is nothing to suggest"
    if run.model and run.model.unsized:
        return f"we cannot size a model of type {run.model.family}"
    counts = nearby_gpu_counts(run, plan.env)
    ways = [f"try --gpus {either(counts)}"] if counts else []
    if "globalBatchSize" in run.asked:
        ways.append(f"change the global batch size of {run.global_batch_size}, which suggestions keep")
    way = ", or ".join(ways) or "mend the problems that are not about sizes, or use many more GPUs"
    return f"no layout for workload.gpus={run.gpus} is valid and fits; {way}"


def to_json(outlook: Outlook) -> dict[str, Any]:
    plan, run, tokens = outlook.plan, outlook.plan.run, outlook.tokens
    document = {
        "valid": plan.valid,
        "problems": list(plan.problems),
        "warnings": list(plan.warnings),
        "notices": list(run.notices),
        "engine": run.engine,
        "model": run.model.name if run.model else None,
        "parameters": (run.model and run.model.total_params) or None,
        "active_parameters": (run.model and run.model.active_params) or None,
        "steps": run.steps or None,
        "data": list(plan.data),
        "task": run.task,
        "precision": run.precision or None,
        "platform": run.platform.name,
        "gpus": run.gpus,
        "nodes": run.nodes,
        **_sizes(run),
        "memory": {**_memory(plan.memory), "note": plan.memory_note or None},
        "placement": dataclasses.asdict(plan.placement),
        "checkpoints": dataclasses.asdict(outlook.checkpoints) if outlook.checkpoints else None,
        "tokens": tokens,
        "estimate": _estimate(outlook.estimate, tokens),
        "estimate_note": outlook.estimate_note or None,
    }
    if outlook.suggestions is not None:
        document["suggestions"] = [
            {
                **_sizes(one.run),
                "memory": _memory(one.memory),
                "relative_speed": round(one.rate / outlook.suggestions[0][0].rate, 4),
                "estimate": _estimate(estimate, tokens),
                "set": list(one.sets),
                "flags": [word for item in one.sets for word in ("--set", item)],
            }
            for one, estimate in outlook.suggestions
        ]
        document["suggestions_note"] = outlook.suggestions_note or None
    return document


def data_parallel_size(run: Run) -> int | None:
    """None where the layout is unknown or does not divide the GPUs."""
    layout = run.layout
    return None if not engine_of(run).built_in or run.gpus % (layout.tp * layout.pp * layout.cp) else run.dp


def microbatch_count(run: Run) -> int | None:
    dp = data_parallel_size(run)
    if not dp or run.global_batch_size % (dp * run.micro_batch_size):
        return None
    return run.global_batch_size // (dp * run.micro_batch_size)


def _sizes(run: Run) -> dict[str, Any]:
    known = engine_of(run).built_in
    layout = {name: getattr(run.layout, name) if known else None for name in ("tp", "pp", "cp", "vp", "ep", "etp")}
    return {
        "layout": {**layout, "dp": data_parallel_size(run), "stages": run.layout.stages or None},
        "batch": {
            "global": run.global_batch_size or None,
            "micro": run.micro_batch_size or None,
            "microbatches": microbatch_count(run),
            "sequence_length": run.sequence_length or None,
        },
    }


def _memory(memory: Memory | None) -> dict[str, Any]:
    return {
        "peak_bytes": memory.peak_bytes if memory else None,
        "verdict": memory.verdict if memory else None,
        "capacity_bytes": memory.capacity_bytes if memory and memory.verdict else None,
        "usable_bytes": memory.usable_bytes if memory and memory.verdict else None,
        "pipeline_rank": memory.pipeline_rank if memory else None,
        "parts_bytes": memory.parts if memory else None,
    }


def _estimate(estimate: Estimate | None, tokens: int | None) -> dict[str, Any] | None:
    if not estimate:
        return None
    return {
        "tokens_per_s_per_gpu": round(estimate.tokens_per_s_per_gpu, 1),
        "tflops_per_gpu": round(estimate.tflops_per_gpu, 1),
        "step_time_s": round(estimate.step_time_s, 3),
        "train_time_s": round(estimate.train_time_s(tokens), 1) if tokens else None,
        "gpu_hours": round(estimate.gpu_hours(tokens), 3) if tokens else None,
        "anchor": dataclasses.asdict(estimate.anchor),
    }
