"""What Kueue will do with a run that loses a node. It follows Kueue 0.19: pkg/controller/tas/node_controller.go, and
`findReplacementAssignment` in pkg/cache/scheduler/tas_flavor_snapshot.go.
"""

import enum
import functools
from collections import Counter
from dataclasses import dataclass

from pilothouse_keeper import fit, records
from pilothouse_keeper.evidence import gke_mark
from pilothouse_keeper.objects import HOSTNAME, Object, annotation, dig, gpus_of, label, offered_gpus, whole
from pilothouse_keeper.runs import View, WatchedRun

_TOPOLOGY = "kueue.x-k8s.io/podset-"


class Fate(enum.IntEnum):
    """What happens to the run, from the least costly to the most."""

    SWAP = 0  # it keeps its admission, and goes on at once
    REQUEUE = 1  # it is evicted, and the free nodes can hold it again
    WAIT = 2  # it is evicted, and waits for a node


@dataclass(frozen=True)
class SwapForecast:
    fate: Fate
    words: str  # a sentence
    counts_on: tuple[str, ...] = ()  # nodes that it takes to be free
    also_lost: tuple[str, ...] = ()  # other nodes of the run that Kueue cannot use


def forecast_swap(view: View, run: WatchedRun, name: str, now: float) -> SwapForecast:
    """What would happen to the run if the node of that name were quarantined."""
    if name not in run.nodes:
        return SwapForecast(Fate.SWAP, f"Run {run.name} no longer depends on it.")
    usable, free, outages = _nodes_for(view, run, now)
    if not run.assigned:  # the scheduler places its pods afresh at each restart
        if free:
            return SwapForecast(Fate.SWAP, f"Run {run.name} has a spare.", free[:1])
        return SwapForecast(Fate.WAIT, f"Run {run.name} has no spare, so it would wait for a node.")

    slice_size = max(whole(annotation(run.newest_pod, _TOPOLOGY + "slice-size")), 1)
    run_level = annotation(run.newest_pod, _TOPOLOGY + "required-topology")
    slice_level = annotation(run.newest_pod, _TOPOLOGY + "slice-required-topology")
    # The label that a spare must share with the node that it replaces.
    if slice_level and slice_size > 1:
        level = slice_level
    elif run.size > 1:
        level = run_level
    else:
        level = ""
    here = view.nodes.get(name, {})
    spares = [other for other in free if label(view.nodes[other], level) == label(here, level)]
    # Other runs that have lost a node get their spares first. Among quarantined nodes, the names set the order.
    ahead = [
        other for other in view.owed if other not in run.nodes and (other < name or not records.is_quarantined(here))
    ]
    owed = sum(label(view.nodes[other], level) == label(here, level) for other in ahead)
    has_spare = len(spares) > owed
    lost = tuple(other for other in outages if other != name)
    if has_spare and not lost:
        return SwapForecast(
            Fate.SWAP, f"Run {run.name} has a spare, and keeps its admission.", tuple(spares[: owed + 1])
        )

    if has_spare:
        why = f"Run {run.name} cannot swap two nodes at once, and {lost[0]} is {outages[lost[0]]}"
    elif level:
        why = f"Run {run.name} has no spare in that rack"
    else:
        why = f"Run {run.name} has no spare"
    gone = {name, *spares[:owed]}
    left = [view.nodes[other] for other in usable if other not in gone] if len(usable) >= run.size else []
    nodes_per_rack = Counter((label(node, run_level), label(node, slice_level)) for node in left)
    room: Counter[str] = Counter()  # nodes in whole slices, in each domain that could hold the run
    for (domain, _), count in nodes_per_rack.items():
        room[domain] += count // slice_size * slice_size
    if max(room.values(), default=0) >= run.size:
        words = f"{why}: without this node Kueue evicts it, and the free nodes can hold it again."
        return SwapForecast(Fate.REQUEUE, words, free, lost)
    return SwapForecast(Fate.WAIT, f"{why}: without this node Kueue evicts it, and it waits for a node.", (), lost)


@functools.lru_cache(maxsize=1)  # maintenance may mark every node of a run at once
def _nodes_for(view: View, run: WatchedRun, now: float) -> tuple[list[str], tuple[str, ...], dict[str, str]]:
    """The nodes that it could use, its own included; the free ones; and why Kueue cannot use some of its own."""
    tolerations = dig(run.newest_pod, "spec", "tolerations", default=[])
    unclaimed = sorted(view.nodes.keys() - (view.taken - run.nodes))
    usable = [name for name in unclaimed if _can_host(view.nodes[name], run.newest_pod, now)]
    outages = {}
    for name in sorted(run.nodes):
        why = fit.outage(view.nodes.get(name, {}), tolerations)
        if why:
            outages[name] = why
    return usable, tuple(name for name in usable if name not in run.nodes), outages


def _can_host(node: Object, pod: Object, now: float) -> bool:
    return suits(node, pod) and not (fit.outage(node, pod["spec"].get("tolerations", [])) or gke_mark(node, now))


def suits(node: Object, pod: Object) -> bool:
    """Whether the node is of the kind that the pod asks for."""
    spec = pod["spec"]
    return (
        all(label(node, key) == value for key, value in spec.get("nodeSelector", {}).items() if key != HOSTNAME)
        and offered_gpus(node) >= gpus_of(pod)
        and fit.suits_affinity(node, spec)
    )
