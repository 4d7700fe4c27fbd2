"""Choosing a layout when the user gave none, and the run has no preset or its preset does not fit in memory."""

import dataclasses
import shlex
from collections.abc import Collection, Iterator, Mapping

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning.cost.memory import MARGIN
from pilothouse.planning.estimated_phases import estimated_phases
from pilothouse.planning.plan import RunPlan, make_plan, plan_for, user_env, why_no_memory
from pilothouse.planning.search.sizes import pinned
from pilothouse.planning.search.suggestions import Suggestion, suggest, suggestion_of
from pilothouse.values.inputs import value_of
from pilothouse.values.phases import in_entry
from pilothouse.values.rendering import Rendered
from pilothouse_pod.spec.origin import known_after
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.sizes import SIZE_SETTINGS, resized, size_of

_MOST_GPUS = 4096
_PLACEHOLDER = "parallelism.tp"  # given a value, so that the chart accepts the run
_SPLITS = ("tp", "pp", "cp", "ep")  # the chart takes any one of them for a layout


def layout_for(request: Request) -> tuple[str, str]:
    """The --set argument for the best layout that fits, and a notice."""
    plan = plan_for(request.with_set(f"training.{_PLACEHOLDER}=1", "estimating=true"))
    return _set_and_notice(_best_or_refusal(plan, may_grow=not value_of(request, "workload.gpus")))


def _best_or_refusal(plan: RunPlan, *, may_grow: bool) -> Suggestion:
    """If the run `may_grow`, its GPU count is doubled until a layout fits."""
    if why := why_no_memory(plan.run):
        raise InputError(
            f"no layout can be chosen, as {why}; set training.parallelism.tp and .pp, with .ep for experts"
        )
    run = _pinned(plan.run)
    gpus = run.gpus
    found = best_layout(resized(run, gpus=gpus), plan.env)
    while not found and gpus < _MOST_GPUS:
        gpus *= 2
        found = best_layout(resized(run, gpus=gpus), plan.env)
    if not found or (gpus != run.gpus and not may_grow):
        more = f"give it workload.gpus={gpus}" if run.phase.name else f"use --gpus {gpus}"
        way_out = more if found else "shorten training.sequenceLength, or leave the batch sizes unset"
        others = "".join(f"\n- {problem}" for problem in plan.layout_problems)
        raise InputError(f"no layout for workload.gpus={run.gpus} is valid and fits; {way_out}{others}")
    return found[0]


def layout_that_fits(request: Request) -> tuple[str, str] | None:
    """Like `layout_for`, for train mode at a size that no preset has. None if the preset's layout will do."""
    try:
        plan = plan_for(request)
    except InputError:  # which the command goes on to report
        return None
    if not (_follows_preset(plan.run) and _outgrows_preset(plan)):
        return None
    found = best_layout(_pinned(plan.run), plan.env)
    return _set_and_notice(found[0]) if found else None


def _follows_preset(run: Run) -> bool:
    return bool(run.preset) and not any(key.startswith("parallelism.") for key in run.asked)


def _outgrows_preset(plan: RunPlan) -> bool:
    run, preset = plan.run, plan.run.preset
    if not (preset and plan.memory and plan.memory.verdict):
        return False
    as_in_the_table = (run.gpus, run.sequence_length, run.micro_batch_size) == (preset.gpus, preset.seq, preset.mbs)
    return not as_in_the_table and plan.memory.share > 1


def phase_layouts(request: Request, *, refit: bool, keep: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """A --set argument and a notice for each phase that needs a layout. With `refit`, also if its preset's fails it."""
    runs: dict[str, Run] = {}
    for index, phase in enumerate(estimated_phases(request, may_be_refused=True).rendered):
        name, parent = phase.run.phase.name, runs.get(phase.run.phase.parent)
        if parent and phase.run.checkpoint.load_from:  # its batch follows the one that the parent's layout gave
            phase = Rendered(phase.text, known_after(parent, parent.steps))
        try:
            chosen = None if name in keep else _for_phase(phase, parent, refit=refit)
        except InputError as error:
            raise InputError(f"phase {name}: {error}") from None
        runs[name] = chosen.run if chosen else phase.run
        if chosen:
            # What stays as it is goes on following the top level and the parent, when those are changed.
            same = ["workload.gpus"] if chosen.run.gpus == phase.run.gpus else []
            same += ["training.globalBatchSize"] if phase.run.batch_is_fixed else []
            sets = tuple(in_entry(index, item) for item in chosen.sets if item.partition("=")[0] not in same)
            argument, notice = _set_and_notice(dataclasses.replace(chosen, sets=sets))
            yield argument, f"phase {name}: {notice}"


def _for_phase(phase: Rendered, parent: Run | None, *, refit: bool) -> Suggestion | None:
    run = phase.run
    if not run.preset or run.platform.name == "local":
        return None
    plan = make_plan(run, user_env(phase))
    has_none = bool(run.preset.borrowed_from) and not any(f"parallelism.{size}" in run.asked for size in _SPLITS)
    if not (has_none or (refit and _follows_preset(run) and (plan.layout_problems or _outgrows_preset(plan)))):
        return None
    if run.origin.batch and run.batch_is_fixed and "globalBatchSize" not in run.asked:
        # Its batch was rounded for the layout that it will not have.
        batch = max(round(run.origin.batch * run.origin.length / run.sequence_length), 1)
        plan = dataclasses.replace(plan, run=dataclasses.replace(run, global_batch_size=batch))
    run = _pinned(plan.run)
    if parent and run.origin.batch and (same := _like(parent, run, plan.env)):
        return same
    if has_none:
        return _best_or_refusal(plan, may_grow=not phase.values.get("workload", {}).get("gpus"))
    return next(iter(best_layout(run, plan.env)), None)


def _like(parent: Run, run: Run, env: Mapping[str, str]) -> Suggestion | None:
    """The parent's sizes, with which the phase computes what the parent would have."""
    if (run.gpus, run.sequence_length) != (parent.gpus, parent.sequence_length):
        return None
    keys = {name: SIZE_SETTINGS[name] for name in (*_SPLITS, "vp", "mbs") if not pinned(run, SIZE_SETTINGS[name])}
    sized = resized(run, **{name: size_of(parent, name) for name in keys})
    held = dataclasses.replace(sized, overridden=run.overridden | {key: key for key in keys.values()})
    return next((suggestion_of(run, each.run) for each in best_layout(held, env)), None)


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
