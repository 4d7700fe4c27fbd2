"""What a run's pods and Events say about its nodes, for a user who may not be allowed to read those."""

import contextlib
import itertools

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster, unless_forbidden
from pilothouse.clients.kube_kinds import Object, dig, name_of
from pilothouse.errors import PilothouseError
from pilothouse.status import pods
from pilothouse.status.findings import Headline
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, STAGE, Snapshot, belongs_to, is_finished, newest
from pilothouse_keeper import evidence, records
from pilothouse_keeper.decisions import OVERDUE_S
from pilothouse_keeper.evidence import Sighting
from pilothouse_keeper.objects import has_ended, unix
from pilothouse_keeper.repairs import COMPONENT
from pilothouse_keeper.runs import assigned_nodes, unswapped_node
from pilothouse_keeper.suspects import FRESH_S
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.formatting import counted

COMMAND = "pilothouse"  # the source of the Events of `heal` and `nodes`
_HEAD_LINES = 100  # of pod 0's log, among which it tells of earlier failures


def heal_command(snapshot: Snapshot) -> str:
    return f"pilothouse heal {snapshot.name} -n {snapshot.jobset['metadata']['namespace']}"


def stuck_pods(snapshot: Snapshot, now: float) -> Headline | None:
    """A Job fails, and so restarts, only once all its pods have ended."""
    if node := unswapped_node(snapshot.pods, snapshot.workload):
        sentence = f"Kueue keeps the run on node {node}, which is out, so it restarts again and again."
        return Headline(
            "stuck", sentence, f"the keeper queues it again; with no keeper, `{heal_command(snapshot)}` does"
        )
    alive = [pod for pod in snapshot.pods if not has_ended(pod) and dig(pod, "spec", "nodeName")]
    silent = [pod for pod in alive if not pod["spec"].get("readinessGates") and pods.is_cut_off(pod)]
    overdue = [pod for pod in alive if 0 < unix(pod["metadata"].get("deletionTimestamp")) < now - OVERDUE_S]
    if not (stuck := silent or overdue):
        return None
    more = f" (and {counted(len(stuck) - 1, 'other')})" if len(stuck) > 1 else ""
    why = "its node does not answer" if silent else "its grace period is over"
    advice = f"the keeper frees such a pod within a minute; with no keeper, `{heal_command(snapshot)}` does"
    sentence = f"Pod {pods.place_of(stuck[0])}{more} cannot end, as {why}, and the run cannot restart until it has."
    return Headline("stuck", sentence, advice)


def repairs_told(snapshot: Snapshot) -> list[Object]:
    """The Events of the keeper and of `heal` about the run, newest first. Kubernetes keeps them for an hour."""
    about = pods.events_by_object(snapshot.events).get(snapshot.jobset["metadata"]["uid"], [])
    return [event for event in about if dig(event, "source", "component") in (COMPONENT, COMMAND)]


def read_failures(cluster: Cluster, snapshot: Snapshot, now: float) -> list[Sighting]:
    """The last few that name a node, oldest first. A restart deletes the pods, so pod 0 retells them."""
    failed = [pod for pod in snapshot.pods if dig(pod, "status", "phase") == "Failed"]
    # Pod 0 speaks of other nodes here, so only of those that Kueue has given the run, even if it has ended.
    held = set(assigned_nodes({"status": {"admission": dig(snapshot.workload, "status", "admission")}}))
    run = snapshot.jobset["metadata"]["uid"]
    told = [
        Sighting(node=node, run=run, attempt=restart, pod="", cause=cause, at=at, lasted_s=lasted_s)
        for restart, node, cause, at, lasted_s in log_lines.entries(_first_pods_account(cluster, snapshot, failed, now))
        if node in (held or [node]) and cause in evidence.HARDWARE + evidence.TELLING_IF_REPEATED
    ]
    return told + list(filter(None, map(evidence.sighting, failed)))


def _first_pods_account(cluster: Cluster, snapshot: Snapshot, failed: list[Object], now: float) -> str:
    for pod in failed:  # a run that gives up has it in every pod's last words
        for status in dig(pod, "status", "containerStatuses", default=[]):
            if log_lines.OPENING in (message := dig(status, "state", "terminated", "message", default="")):
                return str(message)
    probes = bool(snapshot.run and snapshot.run.probe.enabled)  # a restart for a slow node is not counted
    if dig(snapshot.jobset, "status", "restarts" if probes else "restartsCountTowardsMax"):
        with contextlib.suppress(PilothouseError):
            found = cluster.items(
                kinds.POD, labels=f"{JOBSET_NAME}={snapshot.name},{STAGE}={snapshot.stage.name},{INDEX}=0"
            )
            first = newest([pod for pod in found if belongs_to(snapshot.jobset, pod)])
            if first and (has_ended(first) or now - unix(first["metadata"]["creationTimestamp"]) < FRESH_S):
                head = itertools.islice(cluster.log(name_of(first), pods.main_container(first)), _HEAD_LINES)
                lines = (line.decode(errors="replace") for line in head)
                return next((line for line in lines if f"[pilothouse] {log_lines.OPENING}" in line), "")
    return ""


def bad_node(cluster: Cluster, snapshot: Snapshot, now: float) -> tuple[str, str] | None:
    """A node that the run would restart on although it looks faulty, and the advice."""
    failures = read_failures(cluster, snapshot, now)
    if not failures:
        return None
    last = failures[-1]
    alike = last.alike or any(seen.attempt == last.attempt and seen.node != last.node for seen in failures)
    again = any((seen.node, seen.attempt) == (last.node, last.attempt - 1) for seen in failures)
    stale = now - last.at > FRESH_S and not is_finished(snapshot.jobset)
    if alike or stale or not (again or last.cause in evidence.HARDWARE):
        return None
    node = unless_forbidden(lambda: cluster.get(kinds.NODE, last.node), None) or {}
    overruled = records.quarantine_of(node)
    if records.is_quarantined(node) or (overruled and last.at <= overruled.at):
        return None
    then = ", so that you can deploy again" if is_finished(snapshot.jobset) else " and moves the run, if there is room"
    what = f"node {last.node} failed first{' twice in a row' * again} ({last.cause})"
    return last.node, f"{what}; `{heal_command(snapshot)}` quarantines it{then}"
