"""What Kueue will do with a run that loses a node. It follows Kueue 0.19: pkg/controller/tas/node_controller.go, and
`findReplacementAssignment` in pkg/cache/scheduler/tas_flavor_snapshot.go.
"""

import enum
import functools
from collections import Counter
from dataclasses import dataclass

from pilothouse_keeper import fit, records
from pilothouse_keeper.evidence import gke_mark
from pilothouse_keeper.objects import GPU, HOSTNAME, Object, annotation, dig, gpus_of, label, whole
from pilothouse_keeper.runs import View, WatchedRun

_TOPOLOGY = "kueue.x-k8s.io/podset-"


class Fate(enum.IntEnum):
    """From the cheapest to the dearest."""

    SWAP = 0  # it keeps its admission, and goes on at once
    REQUEUE = 1  # it is evicted, and the free nodes can hold it again
    WAIT = 2  # it is evicted, and waits for a node


@dataclass(frozen=True)
class SwapForecast:
    fate: Fate
    words: str
    counts_on: tuple[str, ...] = ()  # free nodes
    also_lost: tuple[str, ...] = ()  # other nodes of the run that Kueue cannot use


def outlook(view: View, run: WatchedRun, name: str, now: float) -> SwapForecast:
    if name not in run.nodes:
        return SwapForecast(Fate.SWAP, f"Run {run.name} no longer depends on it.")
    usable, free, outages = _survey(view, run, now)
    if not run.assigned:  # the scheduler places its pods afresh at each restart
        if free:
            return SwapForecast(Fate.SWAP, f"Run {run.name} has a spare.", free[:1])
        return SwapForecast(Fate.WAIT, f"Run {run.name} has no spare, so it would wait for a node.")

    size = max(whole(annotation(run.sample, _TOPOLOGY + "slice-size")), 1)
    whole_run = annotation(run.sample, _TOPOLOGY + "required-topology")
    rack = annotation(run.sample, _TOPOLOGY + "slice-required-topology")
    level = rack if rack and size > 1 else whole_run if run.size > 1 else ""
    here = view.nodes.get(name, {})
    spares = [other for other in free if label(view.nodes[other], level) == label(here, level)]
    # Other runs' nodes that are out are owed a spare first. Among quarantined ones, the names give an order.
    ahead = [
        other for other in view.owed if other not in run.nodes and (other < name or not records.is_quarantined(here))
    ]
    owed = sum(label(view.nodes[other], level) == label(here, level) for other in ahead)
    spare = len(spares) > owed
    lost = tuple(other for other in outages if other != name)
    if spare and not lost:
        return SwapForecast(
            Fate.SWAP, f"Run {run.name} has a spare, and keeps its admission.", tuple(spares[: owed + 1])
        )

    why = f"Run {run.name} has no spare" + " in that rack" * bool(level)
    if spare:
        why = f"Run {run.name} cannot swap two nodes at once, and {lost[0]} is {outages[lost[0]]}"
    gone = {name, *spares[:owed]}
    left = [view.nodes[other] for other in usable if other not in gone] if len(usable) >= run.size else []
    room: Counter[str] = Counter()
    for (domain, _), count in Counter((label(node, whole_run), label(node, rack)) for node in left).items():
        room[domain] += count // size * size
    if max(room.values(), default=0) >= run.size:
        words = f"{why}: without this node Kueue evicts it, and the free nodes can hold it again."
        return SwapForecast(Fate.REQUEUE, words, free, lost)
    return SwapForecast(Fate.WAIT, f"{why}: without this node Kueue evicts it, and it waits for a node.", (), lost)


@functools.lru_cache(maxsize=1)  # maintenance may mark every node of a run at once
def _survey(view: View, run: WatchedRun, now: float) -> tuple[list[str], tuple[str, ...], dict[str, str]]:
    """The nodes that it could use, its own included; the free ones; and why Kueue cannot use some of its own."""
    tolerations = dig(run.sample, "spec", "tolerations", default=[])
    unclaimed = sorted(view.nodes.keys() - (view.taken - run.nodes))
    usable = [name for name in unclaimed if _takes(view.nodes[name], run.sample, now)]
    outages = {name: why for name in sorted(run.nodes) if (why := fit.outage(view.nodes.get(name, {}), tolerations))}
    return usable, tuple(name for name in usable if name not in run.nodes), outages


def _takes(node: Object, pod: Object, now: float) -> bool:
    spec = pod["spec"]
    return (
        all(label(node, key) == value for key, value in spec.get("nodeSelector", {}).items() if key != HOSTNAME)
        and whole(dig(node, "status", "allocatable", GPU)) >= gpus_of(pod)
        and fit.suits_affinity(node, spec)
        and not (fit.outage(node, spec.get("tolerations", [])) or gke_mark(node, now))
    )
