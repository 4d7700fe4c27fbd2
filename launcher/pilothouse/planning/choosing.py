"""Choosing a layout for a run that has no preset, and was given none."""

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning.plan import plan_for, why_no_memory
from pilothouse.planning.resizing import resized
from pilothouse.planning.search.suggestions import suggest
from pilothouse.values.inputs import value_of

_MOST_GPUS = 4096


def asks_for_layout(error: InputError) -> bool:
    """By the words of the chart's refusal, in templates/resolve/_borrowing.tpl."""
    return "this run needs a layout" in str(error)


def layout_for(request: Request) -> tuple[str, str]:
    """The --set of the best that fits, and a notice. The GPUs double until one does, unless the user gave their number."""
    plan = plan_for(request.with_set("training.parallelism.tp=1"))
    run = plan.run
    if why := why_no_memory(run):
        raise InputError(
            f"no layout can be chosen, as {why}; set training.parallelism.tp and .pp, with .ep for experts"
        )
    given, gpus = value_of(request, "workload.gpus"), run.gpus
    while not (found := suggest(resized(run, gpus=gpus), plan.env, 1)) and gpus < _MOST_GPUS:
        gpus *= 2
    if not found or (given and gpus != run.gpus):
        way_out = f"use --gpus {gpus}" if found else "shorten training.sequenceLength, or change the batch"
        others = "".join(f"\n- {problem}" for problem in plan.layout_problems)
        raise InputError(f"no layout for workload.gpus={run.gpus} is valid and fits; {way_out}{others}")
    sets = ",".join(found[0].sets)
    return sets, f"chose {found[0].run.layout.label()} on {gpus} GPUs; with Helm, add --set {sets}"
