"""Stopping a run, with a save, just before a node goes down for maintenance that the run could not move away from.

GKE's graceful termination is off by default, and without it the machine stops with no signal. A run that started again
on that node would lose what it trained until then, so the node is quarantined too, and the run waits for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pilothouse_keeper import fit, records, repairs
from pilothouse_keeper.decisions.settings import Settings
from pilothouse_keeper.evidence import MAINTENANCE, MAINTENANCE_LEAD_S, is_asked_for, is_going_down, maintenance_due
from pilothouse_keeper.objects import (
    Object,
    condition,
    created_at,
    dig,
    gpus_of,
    has_ended,
    is_live,
    name_of,
    node_of,
    stamp,
)
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import View, WatchedRun
from pilothouse_keeper.spares import suits

MARGIN_S = 300  # beside the pods' grace period, which covers the last steps and the save


@dataclass(frozen=True)
class Stop:
    """One eviction stops the whole run, so only `first` is urgent. `rest` may be hundreds of repairs.

    A restart that comes before the last of them may land on a node that is due. Its eviction is then `first` again, so
    it is stopped before it has trained.
    """

    first: list[Repair] = field(default_factory=list)
    rest: list[Repair] = field(default_factory=list)


def save_in_time(view: View, run: WatchedRun, settings: Settings, now: float) -> Stop:
    # Also the pods that have just stopped, since the first eviction stops them all.
    pods = [pod for pod in (*run.pods, *run.gone) if node_of(pod) in view.nodes and gpus_of(pod)]
    if not pods or condition(run.workload, "Finished"):
        return Stop()
    lead_s = _lead_s(pods[0])

    def is_imminent(node: Object) -> bool:
        return bool(
            (_has_begun(node, now) or 0 < maintenance_due(node, now) < now + lead_s) and condition(node, "Ready")
        )

    def take_out(node: Object) -> Iterator[Repair]:
        if not records.is_quarantined(node) and _may_take_out(node, settings):
            record = records.Quarantine(cause=MAINTENANCE, reason=_when(node, now), by=settings.by, at=now)
            yield repairs.quarantine(node, record, run)

    threatened = [pod for pod in pods if is_imminent(view.nodes[node_of(pod)])]
    if not threatened:
        return Stop()
    stop = Stop()
    ending = {name_of(pod) for pod in run.pods if not is_live(pod) and not has_ended(pod)}
    is_saving = any(name_of(pod) in ending for pod in threatened)
    for pod in threatened:
        node = view.nodes[node_of(pod)]
        # A pod that would come back is evicted only once: its successor is younger than that moment.
        once = created_at(pod) < maintenance_due(node, now) - lead_s < now
        tainted = records.is_quarantined(node) or _may_take_out(node, settings)
        stays_away = tainted and not fit.tolerates(pod["spec"].get("tolerations", []), records.TAINT)
        evicts = (once or stays_away) and is_live(pod) and dig(pod, "spec", "nodeName")
        steps = stop.first if evicts and not (is_saving or stop.first) else stop.rest
        steps.extend(take_out(node))
        if evicts and (once or records.is_quarantined(node)):
            steps.append(repairs.evict(pod, node, run, _when(node, now), now))
    # Kueue does not read GKE's labels, and would move the run to a free node that goes down with the others.
    for name, node in view.nodes.items():
        if name not in view.taken and is_imminent(node) and suits(node, pods[0]):
            stop.rest.extend(take_out(node))
    return stop


def will_stop(node: Object, run: WatchedRun, now: float) -> bool:
    """Whether `save_in_time` has yet to stop the run for this node, and is going to."""
    return not _has_begun(node, now) and maintenance_due(node, now) >= now + _lead_s(run.newest_pod)


def _lead_s(pod: Object) -> int:
    return int(min(dig(pod, "spec", "terminationGracePeriodSeconds", default=30) + MARGIN_S, MAINTENANCE_LEAD_S))


def _has_begun(node: Object, now: float) -> bool:
    return is_going_down(node) or bool(is_asked_for(node) and maintenance_due(node, now))


def _may_take_out(node: Object, settings: Settings) -> bool:
    before = records.quarantine_of(node)
    overruled = before and before.cause == MAINTENANCE  # someone has released it despite the mark
    return not overruled and settings.max_quarantined != 0


def _when(node: Object, now: float) -> str:
    when = "has begun" if _has_begun(node, now) else f"begins at {stamp(maintenance_due(node, now))}"
    return f"The maintenance of {name_of(node)} {when}."
