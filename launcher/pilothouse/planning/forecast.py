"""A plan with its throughput estimate and suggestions, and the JSON form of it all."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.planning.arithmetic import either
from pilothouse.planning.cost import throughput
from pilothouse.planning.cost.budget import (
    Budget,
    Checkpoints,
    budget_of,
    checkpoints_of,
    own_tokens,
    reference_time_s,
    with_intervals_for,
)
from pilothouse.planning.cost.likely import Likely
from pilothouse.planning.cost.memory import Memory, host_memory, rank_memories
from pilothouse.planning.cost.throughput import Estimate
from pilothouse.planning.plan import RunPlan, plan_with_data, why_no_memory
from pilothouse.planning.rules.size_rules import breaches
from pilothouse.planning.search.suggestions import Suggestion, best_first, confirmed, nearby_gpu_counts, search
from pilothouse.planning.time_left import Measurement
from pilothouse.values.rendering import planning_notices
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

TIE = 0.03  # NVIDIA's reruns of one preset differ by about as much


@dataclass(frozen=True, kw_only=True)
class Forecast:
    plan: RunPlan
    tokens: int | None
    estimate: Estimate | None
    estimate_note: str  # why there is no estimate
    suggestions: tuple[tuple[Suggestion, Estimate | None], ...] | None  # None: not asked for
    suggestions_note: str  # why there are no suggestions
    price: float | None = None  # dollars for a GPU-hour
    measurement: Measurement | None = None  # of a real run, from which `estimate` then follows

    @property
    def checkpoints(self) -> Checkpoints | None:
        return checkpoints_of(self.plan.run, self.estimate.step_time_s if self.estimate else None)

    @property
    def ranks(self) -> list[int]:
        """Each suggestion's rank. One that is within TIE of the fastest of the current rank shares that rank."""
        rates = [suggestion.rate for suggestion, _ in self.suggestions or ()]
        ranks: list[int] = []
        rank = 1
        for number, rate in enumerate(rates, 1):
            if rate < (1 - TIE) * rates[rank - 1]:
                rank = number
            ranks.append(rank)
        return ranks

    def budget(self, run: Run, estimate: Estimate) -> Budget | None:
        budget = budget_of(run, estimate, self.tokens, self.price)
        # A benchmark has no saves of its own, and is budgeted as a long run that has.
        if not (budget and self.measurement and estimate.measured_steps and run.checkpoint.interval):
            return budget
        first, run = run.origin.step, with_intervals_for(budget.tokens, run, estimate.step_time_s)
        wall = self.measurement.time_left(run, first, first - (-budget.tokens // run.step_tokens)) or budget.wall
        wall = wall.plus(reference_time_s(run, estimate, budget.tokens))
        return dataclasses.replace(budget, wall=wall, goodput=estimate.train_time_s(budget.tokens) / wall.value)

    def given(self, measurement: Measurement) -> "Forecast":
        """With the speed, saves, validations and faults that a real run has shown, if it is of this model."""
        run, estimate = self.plan.run, self.estimate
        timing = measurement.timing_for(run)
        if not (timing and timing.steps and run.step_tokens):
            return self
        rate = run.step_tokens / run.gpus / timing.step_s
        measured = Estimate(
            tokens_per_s_per_gpu=rate,
            tflops_per_gpu=rate * throughput.flops_of(run) / 1e12 if run.model else 0.0,
            step_time_s=timing.step_s,
            gpus=run.gpus,
            anchor=estimate.anchor if estimate else None,
            measured_steps=timing.steps,
            low=rate / timing.high,
            high=rate / timing.low,
            cost=estimate.cost if estimate else None,
        )
        return dataclasses.replace(self, estimate=measured, estimate_note="", measurement=measurement)


def forecast(request: Request, tokens: str | None = None, price: float | None = None, suggestions: int = 0) -> Forecast:
    """All that `pilothouse plan` says."""
    count = None if tokens is None else throughput.parse_tokens(tokens)
    plan, request = plan_with_data(request)
    if plan.run.tokens:
        count = count or own_tokens(plan.run) or None
    return forecast_for(plan, tokens=count, suggestions=suggestions, price=price, request=request)


def forecast_for(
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
    anchor = None if note else throughput.anchor_for(run)
    # No suggestion quotes a published figure, so that their estimates fall in the order of the ranking.
    ranked = []
    for suggestion in found:
        estimate = None
        if suggestion.cost and not note:
            estimate = throughput.modelled(suggestion.run, suggestion.cost, anchor)
        ranked.append((suggestion, estimate))
    if not note and any(breaches(run)):
        note = "the parallel sizes must be valid first"
    return Forecast(
        plan=plan,
        tokens=tokens,
        price=price,
        estimate=None if note else throughput.estimate(run, anchor),
        estimate_note=note,
        suggestions=tuple(ranked) if suggestions else None,
        suggestions_note=why_none,
    )


def _suggestions(plan: RunPlan, limit: int, request: Request | None) -> tuple[list[Suggestion], str]:
    """The suggestions, and the reason if there are none."""
    refused = "this run is refused whatever its layout; fix its problems first"
    if "engine" in plan.run.problem_rules:
        return [], refused
    ranked = search(plan.run, plan.env)
    found = list(itertools.islice(ranked, limit))
    if not found:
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
    way = ", or ".join(ways) or "fix the problems that are not about sizes, or use many more GPUs"
    return f"no layout for workload.gpus={run.gpus} is valid and fits; {way}"


def to_json(forecast: Forecast) -> dict[str, Any]:
    plan, run, model = forecast.plan, forecast.plan.run, forecast.plan.run.model
    document = {
        "valid": plan.valid,
        "problems": list(plan.problems),
        "warnings": list(plan.warnings),
        "notices": list(planning_notices(run)),
        "engine": run.engine,
        "model": model.name if model else None,
        "parameters": (model.total_params or None) if model else None,
        "active_parameters": (model.active_params or None) if model else None,
        "steps": run.own_steps if run.steps else None,
        "first_step": run.origin.step + 1,
        "last_step": run.steps or None,
        "epochs": run.epochs or None,
        "learning_rate": run.learning_rate,
        "global_batch_size": run.global_batch_size or None,
        "warmup_steps": run.warmup_steps,
        "sources": run.sources,
        "data": list(plan.data),
        "task": run.task,
        "precision": run.precision or None,
        "platform": run.platform.name,
        "gpus": run.gpus,
        "nodes": run.nodes,
        **sizes_json(run),
        "memory": {**_memory(run, plan.memory), "note": plan.memory_note or None},
        "placement": dataclasses.asdict(plan.placement),
        "checkpoints": dataclasses.asdict(forecast.checkpoints) if forecast.checkpoints else None,
        "tokens": forecast.tokens,
        "price": forecast.price,
        "estimate": estimate_json(forecast, run, forecast.estimate),
        "estimate_note": forecast.estimate_note or None,
        "phases": [],
    }
    if forecast.suggestions is not None:
        document["suggestions"] = [
            {
                "rank": rank,
                **sizes_json(suggestion.run),
                "memory": _memory(suggestion.run, suggestion.memory),
                "relative_speed": round(suggestion.rate / forecast.suggestions[0][0].rate, 4),
                "estimate": estimate_json(forecast, suggestion.run, estimate),
                "set": list(suggestion.sets),
                "flags": [word for item in suggestion.sets for word in ("--set", item)],
            }
            for rank, (suggestion, estimate) in zip(forecast.ranks, forecast.suggestions, strict=True)
        ]
        document["suggestions_note"] = forecast.suggestions_note or None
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
    on_ranks = rank_memories(run, run.model) if memory and run.model else ()
    ranks = [
        {"pipeline_rank": each.pipeline_rank, "peak_bytes": each.peak_bytes, "reserved_bytes": each.reserved_bytes}
        for each in on_ranks
    ]
    host = host_memory(run, memory)
    return {
        "peak_bytes": memory.peak_bytes if memory else None,
        "reserved_bytes": memory.reserved_bytes if memory else None,
        "graph_pool_bytes": memory.graph_pool if memory else None,
        "verdict": memory.verdict if memory else None,
        "capacity_bytes": memory.capacity_bytes if memory and memory.verdict else None,
        "usable_bytes": memory.usable_bytes if memory and memory.verdict else None,
        "pipeline_rank": memory.pipeline_rank if memory else None,
        "parts_bytes": memory.parts if memory else None,
        "ranks": ranks or None,
        "host": dataclasses.asdict(host) if host else None,
    }


def estimate_json(forecast: Forecast, run: Run, estimate: Estimate | None) -> dict[str, Any] | None:
    if not estimate:
        return None
    tokens, budget = forecast.tokens, forecast.budget(run, estimate)
    return {
        "basis": "measured" if estimate.measured_steps else "published" if estimate.quoted else "model",
        "tokens_per_s_per_gpu": round(estimate.tokens_per_s_per_gpu, 1),
        "low": round(estimate.low, 1),
        "high": round(estimate.high, 1),
        "tflops_per_gpu": round(estimate.tflops_per_gpu, 1),
        "step_time_s": round(estimate.step_time_s, 3),
        "shares": {name: round(share, 4) for name, share in estimate.cost.shares.items()} if estimate.cost else None,
        "train_time_s": round(estimate.train_time_s(tokens), 1) if tokens else None,
        "gpu_hours": round(estimate.gpu_hours(tokens), 3) if tokens else None,
        "goodput": round(budget.goodput, 4) if budget else None,
        **ranges_json(budget.days if budget else None, budget.cost if budget else None),
        "spare_gpus": budget.spare_gpus if budget else None,
        "anchor": dataclasses.asdict(estimate.anchor) if estimate.anchor else None,
    }


def ranges_json(days: Likely | None, cost: Likely | None) -> dict[str, float | None]:
    fields: dict[str, float | None] = {}
    for name, figure, digits in (("days", days, 4), ("cost_usd", cost, 2)):
        for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high")):
            fields[name + suffix] = round(getattr(figure, end), digits) if figure else None
    return fields
