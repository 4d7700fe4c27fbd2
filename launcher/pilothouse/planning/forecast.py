"""A plan with its throughput estimate and suggestions, and the JSON form of it all."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.planning.arithmetic import either
from pilothouse.planning.cost import throughput
from pilothouse.planning.cost.budget import Budget, Checkpoints, budget_of, checkpoints_of
from pilothouse.planning.cost.memory import Memory, host_memory, rank_memories
from pilothouse.planning.cost.throughput import Estimate
from pilothouse.planning.plan import RunPlan, plan_for, why_no_memory, with_data
from pilothouse.planning.rules.size_rules import breaches
from pilothouse.planning.search.suggestions import Suggestion, best_first, confirmed, nearby_gpu_counts, search
from pilothouse.values.rendering import planning_notices
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

TIE = 0.03  # NVIDIA's reruns of one preset differ by about as much


@dataclass(frozen=True, kw_only=True)
class Forecast:
    plan: RunPlan
    tokens: int | None
    estimate: Estimate | None
    estimate_note: str  # why there is none
    suggestions: tuple[tuple[Suggestion, Estimate | None], ...] | None  # None: not asked for
    suggestions_note: str  # why there are none
    price: float | None = None  # dollars for a GPU-hour

    @property
    def checkpoints(self) -> Checkpoints | None:
        return checkpoints_of(self.plan.run, self.estimate.step_time_s if self.estimate else None)

    @property
    def ranks(self) -> list[int]:
        """Of the suggestions. Those that the model cannot tell from the one that leads them share its rank."""
        rates = [one.rate for one, _ in self.suggestions or ()]
        ranks: list[int] = []
        for number, rate in enumerate(rates, 1):
            ranks.append(ranks[-1] if ranks and rate >= (1 - TIE) * rates[ranks[-1] - 1] else number)
        return ranks

    def budget(self, run: Run, estimate: Estimate) -> Budget | None:
        return budget_of(run, estimate, self.tokens, self.price)


def forecast(request: Request, tokens: str | None = None, price: float | None = None, suggestions: int = 0) -> Forecast:
    """All that `pilothouse plan` says."""
    count = None if tokens is None else throughput.parse_tokens(tokens)
    plan = with_data(plan_for(request.with_set("estimating=true")))
    count = count or plan.run.tokens or None
    return outlook_for(plan, tokens=count, suggestions=suggestions, price=price, request=request)


def outlook_for(
    plan: RunPlan,
    *,
    tokens: int | None = None,
    suggestions: int = 0,
    price: float | None = None,
    request: Request | None = None,
) -> Forecast:
    """With the `request` that the plan was made from, the chart confirms each suggestion."""
    run = plan.run
    found, why_none = _suggestions(plan, suggestions, request) if suggestions else ([], "")
    note = why_no_memory(run) or throughput.why_no_speed(run)
    anchor = None if note else throughput.anchor_for(run, throughput.near_rows(run)[0])
    # No suggestion quotes a published figure, so that their estimates fall in the order of the ranking.
    ranked = tuple(
        (one, throughput.modelled(one.run, one.cost, anchor) if one.cost and not note else None) for one in found
    )
    note = note or ("the sizes must divide first" if any(breaches(run)) else "")
    return Forecast(
        plan=plan,
        tokens=tokens,
        price=price,
        estimate=None if note else throughput.estimate(run, anchor),
        estimate_note=note,
        suggestions=ranked if suggestions else None,
        suggestions_note=why_none,
    )


def _suggestions(plan: RunPlan, limit: int, request: Request | None) -> tuple[list[Suggestion], str]:
    """Or why there are none."""
    refused = "the chart refuses this run whatever its layout; mend its problems first"
    if "engine" in plan.run.problem_rules:
        return [], refused
    ranked = search(plan.run, plan.env)
    if not (found := list(itertools.islice(ranked, limit))):
        return [], _why_none(plan)
    found = confirmed(request, itertools.chain(found, ranked), limit) if request else best_first(found)
    return found, "" if found else refused


def _why_none(plan: RunPlan) -> str:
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


def to_json(outlook: Forecast) -> dict[str, Any]:
    plan, run = outlook.plan, outlook.plan.run
    document = {
        "valid": plan.valid,
        "problems": list(plan.problems),
        "warnings": list(plan.warnings),
        "notices": list(planning_notices(run)),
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
        **sizes_json(run),
        "memory": {**_memory(run, plan.memory), "note": plan.memory_note or None},
        "placement": dataclasses.asdict(plan.placement),
        "checkpoints": dataclasses.asdict(outlook.checkpoints) if outlook.checkpoints else None,
        "tokens": outlook.tokens,
        "price": outlook.price,
        "estimate": _estimate(outlook, run, outlook.estimate),
        "estimate_note": outlook.estimate_note or None,
    }
    if outlook.suggestions is not None:
        document["suggestions"] = [
            {
                "rank": rank,
                **sizes_json(one.run),
                "memory": _memory(one.run, one.memory),
                "relative_speed": round(one.rate / outlook.suggestions[0][0].rate, 4),
                "estimate": _estimate(outlook, one.run, estimate),
                "set": list(one.sets),
                "flags": [word for item in one.sets for word in ("--set", item)],
            }
            for rank, (one, estimate) in zip(outlook.ranks, outlook.suggestions, strict=True)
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


def sizes_json(run: Run) -> dict[str, Any]:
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


def _memory(run: Run, memory: Memory | None) -> dict[str, Any]:
    ranks, host = rank_memories(run, run.model) if memory and run.model else (), host_memory(run, memory)
    return {
        "peak_bytes": memory.peak_bytes if memory else None,
        "reserved_bytes": memory.reserved_bytes if memory else None,
        "graph_pool_bytes": memory.graph_pool if memory else None,
        "verdict": memory.verdict if memory else None,
        "capacity_bytes": memory.capacity_bytes if memory and memory.verdict else None,
        "usable_bytes": memory.usable_bytes if memory and memory.verdict else None,
        "pipeline_rank": memory.pipeline_rank if memory else None,
        "parts_bytes": memory.parts if memory else None,
        "ranks": [
            {"pipeline_rank": each.pipeline_rank, "peak_bytes": each.peak_bytes, "reserved_bytes": each.reserved_bytes}
            for each in ranks
        ]
        or None,
        "host": dataclasses.asdict(host) if host else None,
    }


def _estimate(outlook: Forecast, run: Run, estimate: Estimate | None) -> dict[str, Any] | None:
    if not estimate:
        return None
    tokens, budget = outlook.tokens, outlook.budget(run, estimate)
    return {
        "basis": "published" if estimate.quoted else "model",
        "tokens_per_s_per_gpu": round(estimate.tokens_per_s_per_gpu, 1),
        "low": round(estimate.low, 1),
        "high": round(estimate.high, 1),
        "tflops_per_gpu": round(estimate.tflops_per_gpu, 1),
        "step_time_s": round(estimate.step_time_s, 3),
        "shares": {name: round(share, 4) for name, share in estimate.cost.shares.items()} if estimate.cost else None,
        "train_time_s": round(estimate.train_time_s(tokens), 1) if tokens else None,
        "gpu_hours": round(estimate.gpu_hours(tokens), 3) if tokens else None,
        "goodput": round(budget.goodput, 4) if budget else None,
        "days": round(budget.wall_s / 86400, 4) if budget else None,
        "spare_gpus": budget.spare_gpus if budget else None,
        "cost_usd": round(budget.cost_usd, 2) if budget and budget.cost_usd is not None else None,
        "anchor": dataclasses.asdict(estimate.anchor) if estimate.anchor else None,
    }
