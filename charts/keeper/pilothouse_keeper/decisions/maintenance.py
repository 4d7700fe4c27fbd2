"""Stopping a run, with a save, just before a node goes down for maintenance that the run could not move away from.

GKE's graceful termination is off by default, and without it the machine stops with no signal. A run that started again
on that node would lose what it trained until then, so the node is quarantined too, and the run waits for it.
"""

from collections.abc import Iterator

from pilothouse_keeper import fit, records, repairs
from pilothouse_keeper.decisions.settings import Settings
from pilothouse_keeper.evidence import MAINTENANCE, MAINTENANCE_LEAD_S, is_going_down, maintenance_due
from pilothouse_keeper.objects import Object, condition, created_at, dig, gpus_of, is_live, name_of, node_of, stamp
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import View, WatchedRun
from pilothouse_keeper.spares import suits

MARGIN_S = 300  # beside the pods' grace period, which covers the last steps and the save


def save_in_time(view: View, run: WatchedRun, settings: Settings, now: float) -> Iterator[Repair]:
    # Also the pods that have just stopped, since the first eviction stops them all.
    pods = [pod for pod in (*run.pods, *run.gone) if node_of(pod) in view.nodes and gpus_of(pod)]
    if not pods or condition(run.workload, "Finished"):
        return
    lead_s = min(dig(pods[0], "spec", "terminationGracePeriodSeconds", default=30) + MARGIN_S, MAINTENANCE_LEAD_S)

    def is_imminent(node: Object) -> bool:
        due = maintenance_due(node, now)
        return bool((is_going_down(node) or 0 < due < now + lead_s) and condition(node, "Ready"))

    def take_out(node: Object) -> Iterator[Repair]:
        before = records.quarantine_of(node)
        overruled = before and before.cause == MAINTENANCE  # someone has released it despite the mark
        if not (records.is_quarantined(node) or overruled or settings.max_quarantined == 0):
            record = records.Quarantine(cause=MAINTENANCE, reason=_when(node, now), by=settings.by, at=now)
            yield repairs.quarantine(node, record, run)

    threatened = [pod for pod in pods if is_imminent(view.nodes[node_of(pod)])]
    if not threatened:
        return
    # Kueue does not read GKE's labels, and would move the run to a free node that goes down with the others.
    for name, node in view.nodes.items():
        if name not in view.taken and is_imminent(node) and suits(node, pods[0]):
            yield from take_out(node)
    for pod in threatened:  # node by node, so that a large run's save does not wait for every quarantine
        node, tolerations = view.nodes[node_of(pod)], pod["spec"].get("tolerations", [])
        yield from take_out(node)
        stays_away = records.is_quarantined(node) and not fit.tolerates(tolerations, records.TAINT)
        # A pod that would come back is evicted only once: its successor is younger than that moment.
        is_due = stays_away or created_at(pod) < maintenance_due(node, now) - lead_s
        if is_due and is_live(pod) and dig(pod, "spec", "nodeName"):
            yield repairs.evict(pod, node, run, _when(node, now), now)


def _when(node: Object, now: float) -> str:
    when = "has begun" if is_going_down(node) else f"begins at {stamp(maintenance_due(node, now))}"
    return f"The maintenance of {name_of(node)} {when}."
