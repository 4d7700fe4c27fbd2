"""What to do about the cluster as it stands. Nothing here reads a clock or calls anything.

Each repair follows from the objects alone, so one that is cut short is taken up again. Do the first, then decide anew.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from pilothouse_keeper import fit, records, repairs
from pilothouse_keeper.decisions import maintenance, recovery, swaps
from pilothouse_keeper.decisions.settings import Settings as Settings
from pilothouse_keeper.evidence import MAINTENANCE, SLOW
from pilothouse_keeper.objects import Object, condition, dig, has_ended, is_live, name_of, not_ready_since, unix
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import View, WatchedRun
from pilothouse_keeper.spares import Fate, SwapForecast, forecast_swap
from pilothouse_keeper.suspects import Blame, SuspectNode, other_namespace_on, suspects, unrecorded

OVERDUE_S = 120  # after a pod's grace period, by when a working kubelet has ended it
MAX_EXPLAINED = 4  # of one run's suspect nodes that are left in use, how many get an Event that says why
SWAP_S = 30  # for Kueue to replace one node, before a second is taken
MASS_OUTAGE = 0.55  # the share of nodes from which Kubernetes, too, doubts its own view and holds back evictions
# The most that a quarantine may cost a run. A run that can still train is never made to wait for a node.
ACCEPTABLE_FATE = {
    Blame.UNUSABLE: Fate.WAIT,
    Blame.HARDWARE: Fate.REQUEUE,
    Blame.REPEATED: Fate.REQUEUE,
    Blame.SLOW: Fate.SWAP,
    Blame.MARKED: Fate.SWAP,
}


def decide(view: View, settings: Settings, now: float) -> Iterator[Repair]:
    runs = [run for run in view.runs if settings.covers(run.namespace)]
    stops = [maintenance.save_in_time(view, run, settings, now) for run in runs]
    going = {name_of(repair.node) for stop in stops for repair in stop.first + stop.rest}
    for stop in stops:
        yield from stop.first
    for run in runs:  # early, because this races with the restart
        explained = 0
        for suspect in suspects(view, run, now):
            if suspect.cause == MAINTENANCE and suspect.node in going:
                continue
            for repair in _repairs_for(suspect, view, settings, now):
                if not repair.writes:
                    explained += 1
                if repair.writes or explained <= MAX_EXPLAINED:
                    yield repair
    yield from recovery.bring_back(view, settings, now)  # before a pod is moved off a node that it has cleared
    for run in runs:
        yield from _free_stuck_pods(view, run, settings, now)
        yield from (repair for repair in _move_pods(view, run, now) if name_of(repair.node) not in going)
        yield from swaps.queue_again(view, run, now)
    yield from swaps.resume_paused(view, settings)
    for run in runs:
        yield from (repairs.note_failure(view.nodes[seen.node], run, seen) for seen in unrecorded(view, run, now))
    for stop in stops:  # while the runs save
        yield from stop.rest


def decide_with_spares(
    view: View, settings: Settings, now: float, pods_on: Callable[[str], list[Object]]
) -> list[Repair]:
    """Only Kueue's and our own use of a node is in the view. This asks who else is on each spare that matters."""
    asked: set[str] = set()
    while True:
        found = list(decide(view, settings, now))
        unasked = {name for repair in found for name in repair.counts_on} - asked
        asked |= unasked
        other_pods = [pod for name in sorted(unasked) for pod in pods_on(name)]
        if not other_pods:
            return found
        view = replace(view, other_pods=[*view.other_pods, *other_pods])


def _repairs_for(suspect: SuspectNode, view: View, settings: Settings, now: float) -> Iterator[Repair]:
    node, run = view.nodes[suspect.node], suspect.run

    def left_in_use(why: str = "") -> Repair:
        return Repair(
            "NotQuarantined", f"Left node {suspect.node} in use. {suspect.explanation} {why}".strip(), node, run
        )

    for name in suspect.others:
        record = records.quarantine_of(view.nodes[name])
        if record and record.by == records.KEEPER and records.is_quarantined(view.nodes[name]):
            why = f"The same failure has happened on {suspect.node}, so this node was not the cause."
            yield repairs.release(view.nodes[name], why, record, run)
    if suspect.blame not in ACCEPTABLE_FATE:
        yield left_in_use()
        return
    neighbour = "" if suspect.blame is Blame.MARKED else other_namespace_on(view, suspect.node, run.namespace)
    if neighbour:
        yield left_in_use(f"Namespace {neighbour} is using its GPUs, and only a failure there takes it out.")
        return
    worst = _worst_forecast(view, suspect.node, run, now)
    cap = settings.max_quarantined
    if cap is None:
        cap = max(2, math.ceil(len(view.nodes) / 10))
    if _is_swapping(view, worst, now):
        return
    if worst.fate > ACCEPTABLE_FATE[suspect.blame]:
        planned = suspect.cause == MAINTENANCE and maintenance.will_stop(node, run, now)
        then = " It will be stopped in time to save." if planned else ""
        yield replace(left_in_use(f"{worst.words} Staying costs the run less time.{then}"), counts_on=worst.counts_on)
    elif sum(map(_counts_towards_cap, view.nodes.values())) >= cap:
        yield left_in_use(f"The cap of {cap:g} quarantined nodes is reached: release one, or raise maxQuarantined.")
    else:
        record = records.Quarantine(
            cause=suspect.cause,
            reason=suspect.explanation,
            by=settings.by,
            namespace=run.namespace,
            run=run.uid,
            at=now,
        )
        if suspect.last:
            record = replace(record, attempt=suspect.last.attempt, index=suspect.last.index)
        words = worst.words
        if worst.fate is Fate.WAIT:
            words += " On this node it would keep failing."
        yield replace(repairs.quarantine(node, record, run, words), counts_on=worst.counts_on)


def _counts_towards_cap(node: Object) -> bool:
    """A whole rack may be out for maintenance, while a faulty node in another still has to be taken out."""
    record = records.quarantine_of(node)
    return records.is_quarantined(node) and not (record and record.cause == MAINTENANCE)


def _worst_forecast(view: View, name: str, run: WatchedRun, now: float) -> SwapForecast:
    """For that run and any other on the node."""
    sharing = [other for other in view.runs if name in other.assigned]
    forecasts = [forecast_swap(view, each, name, now) for each in (run, *sharing)]
    return max(forecasts, key=lambda forecast: forecast.fate)


def _is_swapping(view: View, expected: SwapForecast, now: float) -> bool:
    """Two swaps in turn keep the admission, where two at once would lose it."""
    lost = [view.nodes[name] for name in expected.also_lost if name in view.nodes]
    taken = [records.quarantine_of(node) for node in lost if records.is_quarantined(node)]
    return any(record and now - record.at < SWAP_S for record in taken)


def _free_stuck_pods(view: View, run: WatchedRun, settings: Settings, now: float) -> Iterator[Repair]:
    left_alone = []  # nodes
    for pod in run.pods:
        metadata, node = pod["metadata"], view.nodes.get(dig(pod, "spec", "nodeName", default=""))
        deleted_at = unix(metadata.get("deletionTimestamp"))  # the end of its grace period
        half_freed = dig(pod, "status", "reason") == repairs.FREED and not deleted_at
        lingers = not has_ended(pod) or half_freed or metadata.get("deletionGracePeriodSeconds")
        if not node or not lingers:
            continue
        name, down_at = name_of(node), not_ready_since(node)
        dead = down_at and now - down_at >= settings.dead_after_s
        if dead and not (half_freed or deleted_at) and view.down > max(2, MASS_OUTAGE * len(view.nodes)):
            left_alone.append(node)
        elif dead or half_freed:
            yield repairs.free(pod, node, run, f"Node {name} is not ready.", now)
        elif 0 < deleted_at < now - OVERDUE_S:
            yield repairs.free(pod, node, run, f"Node {name} has not ended it, and its grace period is over.", now)
    if left_alone:
        words = "Most nodes are not ready, which points to the control plane or its network."
        yield Repair("NotFreed", f"Left the pods of run {run.name} alone. {words}", left_alone[0], run)


def _move_pods(view: View, run: WatchedRun, now: float) -> Iterator[Repair]:
    """Evicts pods from quarantined nodes. One is there if GKE marked its node, or a restart came before the taint."""
    for pod in run.pods:
        node = view.nodes.get(dig(pod, "spec", "nodeName", default=""))
        if not node or not is_live(pod):
            continue
        if not (records.is_quarantined(node) and condition(node, "Ready")):
            continue
        name, record = name_of(node), records.quarantine_of(node)
        expected = forecast_swap(view, run, name, now)
        can_train_there = record and (record.lapses or record.cause == SLOW)
        acceptable = Fate.SWAP if can_train_there else Fate.REQUEUE
        stays = f"Left run {run.name} on the quarantined node {name}."
        if fit.tolerates(pod["spec"].get("tolerations", []), records.TAINT):
            yield Repair("NotMoved", f"{stays} It tolerates the taint, and so would come back.", node, run)
        elif record and not record.lapses and record.namespace not in ("", run.namespace):
            yield Repair("NotMoved", f"{stays} The evidence is from another namespace.", node, run)
        elif expected.fate > acceptable:
            message = f"{stays} {expected.words} Staying costs the run less time."
            yield Repair("NotMoved", message, node, run, counts_on=expected.counts_on)
        else:
            why = f"The node is quarantined. {expected.words}"
            yield replace(repairs.evict(pod, node, run, why, now), counts_on=expected.counts_on)
