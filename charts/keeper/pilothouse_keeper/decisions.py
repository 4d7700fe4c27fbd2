"""What to do about the cluster as it stands. Nothing here reads a clock or calls anything.

Each repair follows from the objects alone, so one that is cut short is taken up again. Do the first, then decide anew.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pilothouse_keeper import fit, records, repairs
from pilothouse_keeper.evidence import SLOW, VAGUE, gke_mark
from pilothouse_keeper.objects import (
    JOB_UID,
    Object,
    annotation,
    condition,
    dig,
    has_ended,
    label,
    name_of,
    not_ready_since,
    unix,
)
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import View, WatchedRun, is_admitted, unswapped_node
from pilothouse_keeper.spares import Fate, SwapForecast, outlook
from pilothouse_keeper.suspects import Ground, SuspectNode, suspects, unrecorded

OVERDUE_S = 120  # after a pod's grace period, by when a working kubelet has ended it
EXPLAINED = 4  # nodes of one run that are left in use with an Event each
PROBATION_S = 86400  # or scripts with a bug would in time use up the spares
STRANDED_S = 60  # for Kueue to admit an evicted run again, before it gets back a slow node
SWAP_S = 30  # for Kueue to replace one node, before a second is taken
MASS_OUTAGE = 0.55  # the share of nodes from which Kubernetes, too, doubts its own view and holds back evictions
# The worst that is done to a run on each ground. A run that can still train is never made to wait for a node.
WORTH = {
    Ground.CRIPPLED: Fate.WAIT,
    Ground.HARDWARE: Fate.REQUEUE,
    Ground.REPEATED: Fate.REQUEUE,
    Ground.SLOW: Fate.SWAP,
    Ground.MARKED: Fate.SWAP,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    namespaces: tuple[str, ...] = ()  # none: all
    max_quarantined: float | None = None  # None: a tenth of the nodes, and at least 2
    # From NotReady. By then a pod that was only cut off has missed its peers for 40 s, and killed its ranks.
    dead_after_s: float = 20
    by: str = records.KEEPER


def decide(view: View, settings: Settings, now: float) -> Iterator[Repair]:
    runs = [run for run in view.runs if run.namespace in (settings.namespaces or [run.namespace])]
    for run in runs:  # first, because this races with the restart
        explained = itertools.count(1)
        for suspect in suspects(view, run, now):
            found = _about(suspect, view, settings, now)
            yield from (repair for repair in found if repair.writes or next(explained) <= EXPLAINED)
    for run in runs:
        yield from _stuck_pods(view, run, settings, now)
        yield from _moves(view, run, now)
        node = view.nodes.get(unswapped_node([*run.pods, *filter(has_ended, run.gone)], run.workload))
        if run.workload and node and fit.outage(node, dig(run.sample, "spec", "tolerations", default=[])):
            yield repairs.give_up_admission(run.workload, node, run)
    yield from _paused_by_us(view, settings)
    for run in runs:
        yield from (repairs.note_failure(view.nodes[seen.node], run, seen) for seen in unrecorded(view, run, now))
    yield from _recovered(view, now)


def decide_with_spares(
    view: View, settings: Settings, now: float, pods_on: Callable[[str], list[Object]]
) -> list[Repair]:
    """Only Kueue's and our own use of a node is in the view. This asks who else is on each spare that matters."""
    asked: set[str] = set()
    while True:
        found = list(decide(view, settings, now))
        unasked = {name for repair in found for name in repair.counts_on} - asked
        asked |= unasked
        if not (visitors := [pod for name in sorted(unasked) for pod in pods_on(name)]):
            return found
        view = replace(view, visitors=[*view.visitors, *visitors])


def _about(suspect: SuspectNode, view: View, settings: Settings, now: float) -> Iterator[Repair]:
    node, run = view.nodes[suspect.node], suspect.run

    def kept(why: str = "") -> Repair:
        return Repair("NotQuarantined", f"Left node {suspect.node} in use. {suspect.account} {why}".strip(), node, run)

    for name in suspect.others:
        record = records.quarantine_of(view.nodes[name])
        if record and record.by == records.KEEPER and records.is_quarantined(view.nodes[name]):
            why = f"Its failure has come again on {suspect.node}, so it was not to blame."
            yield repairs.release(view.nodes[name], why, record, run)
    if suspect.ground not in WORTH:
        yield kept()
        return
    worst = _worst(view, suspect.node, [run], now)
    cap = settings.max_quarantined
    cap = max(2, math.ceil(len(view.nodes) / 10)) if cap is None else cap
    if _is_swapping(view, worst, now):
        return
    if worst.fate > WORTH[suspect.ground]:
        yield replace(kept(f"{worst.words} Staying loses less."), counts_on=worst.counts_on)
    elif sum(map(records.is_quarantined, view.nodes.values())) >= cap:
        yield kept(f"The cap of {cap:g} quarantined nodes is reached: release one, or raise maxQuarantined.")
    else:
        record = records.Quarantine(cause=suspect.cause, reason=suspect.account, by=settings.by, run=run.uid, at=now)
        if suspect.last:
            record = replace(record, attempt=suspect.last.attempt, index=suspect.last.index)
        words = worst.words + " Staying, it would fail for good." * (worst.fate is Fate.WAIT)
        yield replace(repairs.quarantine(node, record, run, words), counts_on=worst.counts_on)


def _worst(view: View, name: str, runs: list[WatchedRun], now: float) -> SwapForecast:
    """For those runs and any other on the node."""
    sharing = [run for run in view.runs if name in run.assigned]
    return max((outlook(view, run, name, now) for run in runs + sharing), key=lambda each: each.fate)


def _is_swapping(view: View, expected: SwapForecast, now: float) -> bool:
    """Two swaps in turn keep the admission, where two at once would lose it."""
    lost = [view.nodes[name] for name in expected.also_lost if name in view.nodes]
    taken = [records.quarantine_of(node) for node in lost if records.is_quarantined(node)]
    return any(record and now - record.at < SWAP_S for record in taken)


def _stuck_pods(view: View, run: WatchedRun, settings: Settings, now: float) -> Iterator[Repair]:
    doubted = []
    for pod in run.pods:
        metadata, node = pod["metadata"], view.nodes.get(dig(pod, "spec", "nodeName", default=""))
        deleted_at = unix(metadata.get("deletionTimestamp"))  # the end of its grace period
        half_freed = dig(pod, "status", "reason") == repairs.FREED and not deleted_at
        if not node or (has_ended(pod) and not (half_freed or metadata.get("deletionGracePeriodSeconds"))):
            continue
        name, down_at = name_of(node), not_ready_since(node)
        dead = down_at and now - down_at >= settings.dead_after_s
        if dead and not (half_freed or deleted_at) and view.down > max(2, MASS_OUTAGE * len(view.nodes)):
            doubted.append(node)
        elif dead or half_freed:
            yield repairs.free(pod, node, run, f"Node {name} is not ready.", now)
        elif 0 < deleted_at < now - OVERDUE_S:
            yield repairs.free(pod, node, run, f"Node {name} has not ended it, and its grace period is over.", now)
    for node in doubted[:1]:
        words = "Most nodes are not ready, which points to the control plane or its network."
        yield Repair("NotFreed", f"Left the pods of run {run.name} alone. {words}", node, run)


def _moves(view: View, run: WatchedRun, now: float) -> Iterator[Repair]:
    """A taint ends no pod. One is there if the node was marked under it, or if the restart won the race."""
    for pod in run.pods:
        node = view.nodes.get(dig(pod, "spec", "nodeName", default=""))
        if not node or has_ended(pod) or pod["metadata"].get("deletionTimestamp"):
            continue
        if not (records.is_quarantined(node) and condition(node, "Ready")):
            continue
        name, record = name_of(node), records.quarantine_of(node)
        expected, stays = outlook(view, run, name, now), f"Left run {run.name} on the quarantined node {name}."
        if fit.tolerates(pod["spec"].get("tolerations", []), records.TAINT):
            yield Repair("NotMoved", f"{stays} It tolerates the taint, and so would come back.", node, run)
        elif expected.fate > (Fate.SWAP if record and (record.lapses or record.cause == SLOW) else Fate.REQUEUE):
            yield Repair("NotMoved", f"{stays} {expected.words} Staying loses less.", node, run, (), expected.counts_on)
        else:
            yield replace(repairs.evict(pod, node, run, expected.words), counts_on=expected.counts_on)


def _paused_by_us(view: View, settings: Settings) -> Iterator[Repair]:
    """Such a run may have no pod left to know it by."""
    for workload in view.workloads:
        metadata, name = workload["metadata"], annotation(workload, repairs.REQUEUING)
        home = metadata["namespace"]
        if name and home in (settings.namespaces or [home]) and not is_admitted(workload):
            owner = (metadata.get("ownerReferences") or [metadata])[0]
            run = WatchedRun(namespace=home, name=owner["name"], uid=label(workload, JOB_UID))
            yield repairs.requeue(workload, view.nodes.get(name, {"metadata": {"name": name}}), run)


def _recovered(view: View, now: float) -> Iterator[Repair]:
    for node in view.nodes.values():
        if not (record := records.quarantine_of(node)) or not condition(node, "Ready"):
            continue
        unproven = record.cause in VAGUE and record.by == records.KEEPER and records.is_quarantined(node)
        if record.lapses and not gke_mark(node, now):
            yield repairs.release(node, f"GKE no longer marks it ({record.cause}).", None)
        elif unproven and now - record.at > PROBATION_S:
            yield repairs.release(node, f"A day has passed, and {record.cause} may have been the run's doing.", None)
        elif record.cause == SLOW and records.is_quarantined(node) and _is_stranded(view, record.run, now):
            why = "Its run waits for a node, and a slow one is better than none."
            yield repairs.release(node, why, replace(record, at=now))


def _is_stranded(view: View, uid: str, now: float) -> bool:
    """Whether that run has lost its admission for want of a node."""
    for workload in (each for each in view.workloads if uid and label(each, JOB_UID) == uid):
        evicted, waits = condition(workload, "Evicted") or {}, condition(workload, "QuotaReserved", "False")
        if waits and evicted.get("reason") == "NodeFailures" and dig(workload, "spec", "active", default=True):
            return now - unix(waits.get("lastTransitionTime")) > STRANDED_S
    return False
