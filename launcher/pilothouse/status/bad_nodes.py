"""What a run's pods and Events say about its nodes, for a user who may not be allowed to read those."""

import itertools

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster, unless_forbidden
from pilothouse.clients.kube_kinds import Object, dig, name_of
from pilothouse.errors import PilothouseError
from pilothouse.status import pods
from pilothouse.status.findings import Headline
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, STAGE, Snapshot, belongs_to, is_finished, newest
from pilothouse.values.requirements import quantity
from pilothouse_keeper import evidence, records
from pilothouse_keeper.decisions import OVERDUE_S
from pilothouse_keeper.evidence import COUNTS_IF_REPEATED, HARDWARE, NodeFailure
from pilothouse_keeper.objects import GPU, failed_container, has_ended, unix
from pilothouse_keeper.repairs import COMPONENT
from pilothouse_keeper.runs import STALL_S, assigned_nodes, is_active, stall_of, unswapped_node
from pilothouse_keeper.suspects import FRESH_S
from pilothouse_pod.records import log_lines, termination
from pilothouse_pod.records.formatting import counted

COMMAND = "pilothouse"  # the source of the Events of `heal` and `nodes`
_HEAD_LINES = 100  # of pod 0's log, in which it lists the failures of earlier attempts


def _heal_command(snapshot: Snapshot) -> str:
    return f"pilothouse heal {snapshot.name} -n {snapshot.namespace}"


def stuck_pods(snapshot: Snapshot, now: float) -> Headline | None:
    """A Job fails, and so restarts, only once all its pods have ended."""
    heal = _heal_command(snapshot)
    node = unswapped_node(snapshot.pods, snapshot.workload)
    if node:
        sentence = f"Kueue keeps the run on node {node}, which cannot be used, so it restarts again and again."
        return Headline("stuck", sentence, f"the keeper queues it again; with no keeper, `{heal}` does")
    alive = [pod for pod in snapshot.pods if not has_ended(pod) and dig(pod, "spec", "nodeName")]
    silent = [pod for pod in alive if not pod["spec"].get("readinessGates") and pods.is_cut_off(pod)]
    overdue = [pod for pod in alive if 0 < unix(pod["metadata"].get("deletionTimestamp")) < now - OVERDUE_S]
    stuck = silent or overdue
    if not stuck:
        return _stalled(snapshot, now)
    more = f" (and {counted(len(stuck) - 1, 'other')})" if len(stuck) > 1 else ""
    why = "its node does not answer" if silent else "its grace period is over"
    advice = f"the keeper frees such a pod within a minute; with no keeper, `{heal}` does"
    sentence = f"Pod {pods.place_of(stuck[0])}{more} cannot end, as {why}, and the run cannot restart until it has."
    return Headline("stuck", sentence, advice)


def _stalled(snapshot: Snapshot, now: float) -> Headline | None:
    """The run holds its quota, and Kueue does not do what it waits for."""
    stall = stall_of(snapshot.pods, snapshot.workload)
    if not stall:
        return None
    if now - stall.since < STALL_S:
        looks = stall.node and not stall.evicted
        return Headline("restarting", f"Kueue is looking for a spare to replace node {stall.node}.") if looks else None
    sentence, heal = f"{stall.words}, for {(now - stall.since) / 60:.0f} min now.", _heal_command(snapshot)
    queues = f"the keeper queues it again; with no keeper, `{heal}` does"
    if stall.jammed and (stall.node or stall.evicted):
        return Headline(
            "stuck", sentence, queues if is_active(snapshot.workload) else f"resume it, and {queues}", False
        )
    if stall.node and not stall.evicted:
        return Headline("stuck", sentence, f"if the free nodes can hold the run, {queues}; else it needs a node", False)
    slice_size = int(quantity(snapshot.stage.topology("slice-size")))
    if not stall.evicted and slice_size and snapshot.stage.count % slice_size:
        return None  # the pods that are left over have an explanation of their own
    return Headline("stuck", sentence, "check that Kueue's controller is running, and read its log", False)


def repair_events(snapshot: Snapshot) -> list[Object]:
    """The Events of the keeper and of `heal` about the run, newest first. Kubernetes keeps them for an hour."""
    about = pods.events_by_object(snapshot.events).get(snapshot.jobset["metadata"]["uid"], [])
    return [event for event in about if dig(event, "source", "component") in (COMPONENT, COMMAND)]


def read_failures(cluster: Cluster, snapshot: Snapshot, now: float) -> list[NodeFailure]:
    """The run's last few failures that count against a node, oldest first."""
    if not snapshot.stage.requests().get(GPU):
        return []
    # Pod 0 names other nodes, and is believed only about those that Kueue has given the run, even if it has ended.
    held = set(assigned_nodes({"status": {"admission": dig(snapshot.workload, "status", "admission")}}))
    run = snapshot.jobset["metadata"]["uid"]
    failures = []
    for restart, node, cause, at, lasted_s in _blamed_attempts(cluster, snapshot, now):
        if (not held or node in held) and cause in HARDWARE + COUNTS_IF_REPEATED:
            failures.append(
                NodeFailure(node=node, run=run, attempt=restart, pod="", cause=cause, at=at, lasted_s=lasted_s)
            )
    return failures + list(filter(None, map(evidence.node_failure, snapshot.pods_in("Failed"))))


def _blamed_attempts(cluster: Cluster, snapshot: Snapshot, now: float) -> list[log_lines.BlamedAttempt]:
    """A restart deletes the failed pods, so the next pod 0 lists where the earlier attempts failed."""
    for pod in snapshot.pods_in("Failed"):
        _, ended = failed_container(pod)
        message = termination.parse(ended.get("message", ""))
        if message and message.cause == "no_progress":  # a run that gives up has the list as its evidence
            listed = list(log_lines.blamed_attempts(message.evidence))
            if listed:
                return listed
    probes = snapshot.run and snapshot.run.probe.enabled  # a restart for a slow node is not counted
    if not dig(snapshot.jobset, "status", "restarts" if probes else "restartsCountTowardsMax"):
        return []
    try:
        return _listed_in_first_log(cluster, snapshot, now)
    except PilothouseError:
        return []


def _listed_in_first_log(cluster: Cluster, snapshot: Snapshot, now: float) -> list[log_lines.BlamedAttempt]:
    selector = f"{JOBSET_NAME}={name_of(snapshot.jobset)},{STAGE}={snapshot.stage.name},{INDEX}=0"
    found = cluster.items(kinds.POD, labels=selector)
    first = newest([pod for pod in found if belongs_to(snapshot.jobset, pod)])
    if not first or (not has_ended(first) and now - unix(first["metadata"]["creationTimestamp"]) >= FRESH_S):
        return []
    for line in itertools.islice(cluster.log(name_of(first), pods.main_container(first)), _HEAD_LINES):
        _, _, supervisors_text = line.partition(b"[pilothouse] ")
        listed = list(log_lines.blamed_attempts(supervisors_text.decode(errors="replace")))
        if listed:
            return listed
    return []


def bad_node(cluster: Cluster, snapshot: Snapshot, now: float) -> tuple[str, str] | None:
    """A node that the run would restart on although it looks faulty, and the advice."""
    failures = read_failures(cluster, snapshot, now)
    if not failures:
        return None
    last = failures[-1]
    others_too = last.alike or any(seen.attempt == last.attempt and seen.node != last.node for seen in failures)
    again = any((seen.node, seen.attempt) == (last.node, last.attempt - 1) for seen in failures)
    stale = now - last.at > FRESH_S and not is_finished(snapshot.jobset)
    if others_too or stale or not (again or last.cause in HARDWARE):
        return None
    node = unless_forbidden(lambda: cluster.get(kinds.NODE, last.node), None) or {}
    released = records.quarantine_of(node)
    if records.is_quarantined(node) or (released and last.at <= released.at):
        return None
    failed = "failed first twice in a row" if again else "failed first"
    then = ", so that you can deploy again" if is_finished(snapshot.jobset) else " and moves the run, if there is room"
    return last.node, f"node {last.node} {failed} ({last.cause}); `{_heal_command(snapshot)}` quarantines it{then}"
