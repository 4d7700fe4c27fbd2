"""Queueing a run again when Kueue does not swap its bad node for a spare, or has overlooked it."""

from collections.abc import Iterator
from dataclasses import replace

from pilothouse_keeper import fit, repairs
from pilothouse_keeper.decisions.settings import Settings
from pilothouse_keeper.objects import Object, annotation, dig, has_ended, node_of
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import (
    STALL_S,
    View,
    WatchedRun,
    is_active,
    is_admitted,
    is_overlooked,
    late_claim_mark,
    run_of,
    stall_of,
    unswapped_node,
)
from pilothouse_keeper.spares import Fate, forecast_swap


def queue_again(view: View, run: WatchedRun, now: float) -> Iterator[Repair]:
    workload = run.workload
    if not workload or not is_active(workload) or workload["metadata"].get("deletionTimestamp"):
        return
    kept = unswapped_node([*run.pods, *filter(has_ended, run.gone)], workload)
    if kept in view.nodes and fit.outage(view.nodes[kept], dig(run.newest_pod, "spec", "tolerations", default=[])):
        why = f"Kueue does not swap node {kept} out, most likely because another pod of the namespace is on it."
        yield repairs.give_up_admission(workload, view.nodes[kept], run, why)
        return
    stall = stall_of(run.pods, workload, view.nodes)
    if not stall or now - stall.since < STALL_S:
        return
    node, why = _node(view, stall.node or node_of(stall.pod)), f"{stall.words}."
    if stall.jammed and (stall.node or stall.evicted):
        yield repairs.renew_workload(workload, node, run, why)
    elif stall.evicted or not stall.node:  # nothing says that a new admission would go better
        yield Repair("NotRequeued", f"Run {run.name} is stuck. {why} Check that Kueue is running.", node, run)
    else:
        expected = forecast_swap(view, run, stall.node, now)
        if expected.fate is Fate.WAIT:
            keeps = "It keeps its admission, as the free nodes could not hold it."
            yield Repair("NotRequeued", f"Run {run.name} waits for a node. {why} {keeps}", node, run)
        else:
            yield replace(repairs.give_up_admission(workload, node, run, why), counts_on=expected.counts_on)


def resume_paused(view: View, settings: Settings) -> Iterator[Repair]:
    """Resumes the runs that we paused to queue them again, and pauses any that Kueue has overlooked.

    They may have no pods, so this goes by Workloads.
    """
    for workload in view.workloads:
        name = annotation(workload, repairs.REQUEUING)
        if not settings.covers(workload["metadata"]["namespace"]):
            continue
        if dig(workload, "spec", "ours") and is_overlooked(workload):
            yield repairs.remind_kueue(workload, run_of(workload))
        elif name and not is_admitted(workload) and not late_claim_mark(workload):
            yield repairs.requeue(workload, _node(view, "" if name == repairs.NO_NODE else name), run_of(workload))


def _node(view: View, name: str) -> Object:
    """It may have been deleted."""
    return view.nodes.get(name, {"metadata": {"name": name}})
