"""The plan of a run: every rule that it breaks, its memory and its placement."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TypeGuard

from pilothouse.clients.request import Request
from pilothouse.planning.cost.memory import (
    DOES_NOT_FIT,
    GIB,
    MARGIN,
    TIGHT,
    HostMemory,
    Memory,
    host_memory,
    peak_memory,
)
from pilothouse.planning.data_sample import Sample, repeat_warnings, sample_of
from pilothouse.planning.options import overrides_of
from pilothouse.planning.placement import Placement, place, placement_warnings
from pilothouse.planning.rules.feature_rules import feature_problems
from pilothouse.planning.rules.override_keys import rejected_overrides
from pilothouse.planning.rules.size_rules import breaches, explain
from pilothouse.values.rendering import Rendered, render, with_known
from pilothouse_pod.checkpoints.data_position import known_of
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

# Rules of the chart and of `resolve()` that size_rules.py checks too, with better advice.
_CHECKED_HERE = {"nodes", "replica", "batch", "dense", "expert group", "experts", "heads", "groups", "context"}
_CHECKED_HERE |= {"interleaving", "layers", "packed", "vocabulary"}
# Memory can still be worked out when only these are broken.
_HARMLESS_TO_MEMORY = {"nodes", "batch", "nvlink", "context", "sequence"}


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    run: Run
    env: Mapping[str, str]
    layout_problems: tuple[str, ...]  # those that --force cannot override
    warnings: tuple[str, ...]
    placement: Placement
    memory: Memory | None
    memory_note: str  # why there is no estimate, or no verdict
    data: tuple[str, ...] = ()  # what a sample of the user's files showed

    @property
    def host(self) -> HostMemory | None:
        return host_memory(self.run, self.memory)

    @property
    def problems(self) -> tuple[str, ...]:
        problems = list(self.layout_problems)
        if self.memory and self.memory.verdict == DOES_NOT_FIT:
            problems.append(
                f"the run does not fit in memory: {_need(self.run, self.memory)}; use more GPUs or more recomputation, "
                "or choose a layout from `pilothouse plan --suggest`"
            )
        if _overflows(self.host):
            problems.append(f"the run does not fit in the nodes' own memory: {_host_need(self.host)}")
        return tuple(problems)

    @property
    def valid(self) -> bool:
        return not self.problems


def plan_for(request: Request) -> RunPlan:
    """Raises InputError if the values are refused for a reason other than their layout."""
    rendered = render(request.with_set("checks.layout=false"))
    return make_plan(rendered.run, user_env(rendered))


def plan_with_data(request: Request) -> tuple[RunPlan, Request]:
    """The plan and the request, each with what a sample of the user's data files, and the run's origin, show."""
    plan = plan_for(request.with_set("estimating=true"))
    sample = sample_of(plan.run)
    known = replace(known_start(plan.run), sequences=sample.sequences)
    if known != Known():
        request = with_known(request, known)
        plan = plan_for(request.with_set("estimating=true"))
    return with_sample(plan, sample), request


def known_start(run: Run) -> Known:
    """What the folder in training.checkpoint.loadFrom says, if this machine can read it."""
    if run.checkpoint.load_from and not run.phase.parent:
        with contextlib.suppress(OSError, ValueError):  # the pod reports these, if it meets them too
            known = known_of(run)
            if known.origin:
                return known
    return Known()


def with_sample(plan: RunPlan, sample: Sample) -> RunPlan:
    run, checkpoint = plan.run, plan.run.checkpoint
    warnings = [*plan.warnings, *sample.warnings, *([] if run.phase.name else repeat_warnings(run, sample))]
    if checkpoint.load_from not in ("", checkpoint.folder) and not (run.origin.step or run.phase.parent):
        warnings.append(
            f"the plan counts from step 0, as this machine finds no checkpoint in {checkpoint.load_from}; "
            "to count from one, name its own folder"
        )
    problems = (*plan.layout_problems, *sample.problems)
    return replace(plan, layout_problems=problems, warnings=tuple(warnings), data=tuple(sample.lines))


def user_env(rendered: Rendered) -> dict[str, str]:
    """The variables that the user set to a literal value. The run holds only their names."""
    names = rendered.run.user_env
    if not names:
        return {}
    entries = [entry for container in rendered.pod["spec"]["containers"] for entry in container.get("env", [])]
    return {entry["name"]: entry["value"] for entry in entries if entry["name"] in names and "value" in entry}


def make_plan(run: Run, env: Mapping[str, str] | None = None) -> RunPlan:
    """Without `env`, from `user_env`, the two rules about environment variables are not checked."""
    env = env or {}
    found = list(breaches(run))
    broken = {breach.rule for breach in found}
    problems = [explain(run, breach) for breach in found]
    problems += [*feature_problems(run, env), *rejected_overrides(run)]
    # If nothing was found here, keep all of the run's own problems, so that a run that would be refused is never valid.
    repeated = _CHECKED_HERE if problems else set()
    problems += [text for text, rule in zip_longest(run.problems, run.problem_rules) if text and rule not in repeated]

    placement = place(run)
    warnings = [*placement_warnings(run, placement), *(overrides_of(run).unread if run.preset else ())]

    note = why_no_memory(run)
    if not note and broken - _HARMLESS_TO_MEMORY:
        note = "the parallel sizes must be valid first"
    memory = peak_memory(run, run.model) if run.model and not note else None
    if memory and not memory.verdict:
        note = f"platform {run.platform.name} has no GPU whose memory is known"
    elif memory and memory.verdict == TIGHT and not _is_nvidias_own(run):
        warnings.append(f"memory is tight: {_need(run, memory)}; try a few steps before a long run")
    elif run.model and not run.model.modelled and engine_of(run).built_in:
        warnings.append(f"memory is not checked: {note}")
    if memory and memory.verdict and not _is_nvidias_own(run):
        warnings += _memory_warnings(run, memory)
    return RunPlan(
        run=run,
        env=env,
        layout_problems=tuple(dict.fromkeys(problems)),
        warnings=tuple(warnings),
        placement=placement,
        memory=memory,
        memory_note=note,
    )


def _memory_warnings(run: Run, memory: Memory) -> Iterator[str]:
    if run.tuning.full_iteration_graph and run.model and run.model.experts:
        yield (
            "capturing a CUDA graph of a MoE model's whole iteration has run out of memory well below the estimate; "
            "try a few steps, or set training.cudaGraphs=transformer_engine"
        )
    host = host_memory(run, memory)
    if host and host.tight and not _overflows(host):
        yield f"the nodes' own memory is tight: {_host_need(host)}"


def _overflows(host: HostMemory | None) -> TypeGuard[HostMemory]:
    """Only offloaded activations count. The estimate for a background save is too rough to refuse a run on."""
    return host is not None and host.offloaded_bytes > (1 + MARGIN) * host.capacity_bytes


def _host_need(host: HostMemory) -> str:
    parts = {"offloaded activations": host.offloaded_bytes, "a save in the background": host.checkpoint_bytes}
    ways = ["lower training.offloadLayers"] if host.offloaded_bytes else []
    if host.checkpoint_bytes:
        ways.append("set training.checkpoint.async=false")
    return (
        f"each needs an estimated {host.needed_bytes / GIB:,.0f} of its {host.capacity_bytes / GIB:,.0f} GiB for "
        f"{' and '.join(name for name, size in parts.items() if size)}; {', '.join(ways)}, or use more GPUs"
    )


def _is_nvidias_own(run: Run) -> bool:
    """NVIDIA has run such a preset as it stands, which says more than our estimate."""
    unchanged = set(run.asked) <= {"model", "precision", "variant", "steps"} and not run.arguments
    return bool(
        run.preset and run.preset.published and run.gpus == run.preset.gpus and unchanged and run.mode != "train"
    )


def why_no_memory(run: Run) -> str:
    if not engine_of(run).built_in or not run.model:
        return f"the {run.engine} engine's model and layout are unknown"
    return "" if run.model.modelled else f"we cannot size a model of type {run.model.family}"


def _need(run: Run, memory: Memory) -> str:
    return (
        f"pipeline rank {memory.pipeline_rank} needs an estimated {memory.reserved_bytes / GIB:,.0f} GiB, and one "
        f"{run.platform.gpu_name} has {memory.usable_bytes / GIB:.0f} GiB to give"
    )
