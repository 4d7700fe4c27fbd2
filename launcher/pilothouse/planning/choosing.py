"""Choosing a layout when the user gave none, and the run has no preset or its preset does not fit in memory."""

import dataclasses
import shlex
from collections.abc import Mapping

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning.cost.memory import MARGIN
from pilothouse.planning.plan import plan_for, why_no_memory
from pilothouse.planning.search.suggestions import Suggestion, suggest
from pilothouse.values.inputs import value_of
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.sizes import resized

_MOST_GPUS = 4096
_PLACEHOLDER = "parallelism.tp"  # given a value, so that the chart accepts the run


def layout_for(request: Request) -> tuple[str, str]:
    """The --set argument for the best layout that fits, and a notice.

    Unless the user set workload.gpus, the GPU count is doubled until a layout fits.
    """
    plan = plan_for(request.with_set(f"training.{_PLACEHOLDER}=1", "estimating=true"))
    run = plan.run
    if why := why_no_memory(run):
        raise InputError(
            f"no layout can be chosen, as {why}; set training.parallelism.tp and .pp, with .ep for experts"
        )
    run = _pinned(run)
    given, gpus = value_of(request, "workload.gpus"), run.gpus
    found = best_layout(resized(run, gpus=gpus), plan.env)
    while not found and gpus < _MOST_GPUS:
        gpus *= 2
        found = best_layout(resized(run, gpus=gpus), plan.env)
    if not found or (given and gpus != run.gpus):
        way_out = f"use --gpus {gpus}" if found else "shorten training.sequenceLength, or leave the batch sizes unset"
        others = "".join(f"\n- {problem}" for problem in plan.layout_problems)
        raise InputError(f"no layout for workload.gpus={run.gpus} is valid and fits; {way_out}{others}")
    return _set_and_notice(found[0])


def layout_that_fits(request: Request) -> tuple[str, str] | None:
    """Like `layout_for`, for train mode at a size that no preset has. None if the preset's layout will do."""
    try:
        plan = plan_for(request)
    except InputError:  # which the command goes on to report
        return None
    run, preset = plan.run, plan.run.preset
    if not (preset and plan.memory and plan.memory.verdict) or any(key.startswith("parallelism.") for key in run.asked):
        return None
    as_in_the_table = (run.gpus, run.sequence_length, run.micro_batch_size) == (preset.gpus, preset.seq, preset.mbs)
    if as_in_the_table or plan.memory.share <= 1:
        return None
    found = best_layout(_pinned(run), plan.env)
    return _set_and_notice(found[0]) if found else None


def _set_and_notice(chosen: Suggestion) -> tuple[str, str]:
    sets, run = ",".join(chosen.sets), chosen.run
    return sets, f"chose {run.layout.label()} on {run.gpus} GPUs; with Helm, add --set {shlex.quote(sets)}"


def best_layout(run: Run, env: Mapping[str, str]) -> list[Suggestion]:
    """Nobody has run this layout, so prefer one that fits even if the memory estimate is too low by its margin."""
    return suggest(run, env, 1, 1 - MARGIN, cautious=True) or suggest(run, env, 1, cautious=True)


def _pinned(run: Run) -> Run:
    """Mark the user's own values as overridden, so that the search leaves them alone."""
    # Recomputation may need these three off, so they are pinned only if they are on.
    on = {"cudaGraphs": run.tuning.graphs, "cudaGraphScope": run.tuning.graphs, "moe.overlap": run.tuning.a2a_overlap}
    kept = {key: key for key in run.asked if key != _PLACEHOLDER and on.get(key, True)}
    return dataclasses.replace(run, overridden={**run.overridden, **kept})
