"""The keeper's work, done by hand: the same decisions, with the user's rights."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ALL_NAMESPACES, ApiError, Cluster, Forbidden, NotServed, unless_forbidden
from pilothouse.clients.kube_kinds import Kind, Object, dig, label, name_of
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.node_trouble import COMMAND, read_failures
from pilothouse.status.snapshot import JOBSET_NAME, OURS, belongs_to, is_finished, read_snapshot
from pilothouse_keeper import records, repairs
from pilothouse_keeper.decisions import Settings, decide_with_spares
from pilothouse_keeper.evidence import gke_mark, one_line
from pilothouse_keeper.objects import ALIVE, JOBSET_UID, has_ended, node_of, not_ready_since, unix
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import View, assigned_nodes
from pilothouse_keeper.spares import Fate, outlook
from pilothouse_pod.records.formatting import did_you_mean

RACK = "cloud.google.com/gce-topology-subblock"
RESTART_S = 30  # how long `heal` waits for a restart's pods, which bring word of the last failure
_TRIES = 5  # at an object that keeps changing


@contextlib.contextmanager
def _rights() -> Iterator[None]:
    try:
        yield
    except Forbidden as error:
        raise PilothouseError(
            f"{error}; this needs the pilothouse-operator role of docs/administer/keeper.md, beside pilothouse-user"
        ) from error


def read_nodes(cluster: Cluster) -> dict[str, Object]:
    with _rights():
        return {name_of(node): node for node in cluster.items(kinds.NODE)}


def anywhere(cluster: Cluster, kind: Kind, labels: str = "", fields: str = "") -> list[Object]:
    """In every namespace, or else in the user's own."""
    with contextlib.suppress(Forbidden, NotServed):
        return cluster.items(kind, labels=labels, fields=fields, namespace=ALL_NAMESPACES)
    return list(unless_forbidden(lambda: cluster.items(kind, labels=labels, fields=fields), []))


def _perform(cluster: Cluster, repair: Repair) -> bool:
    """False if an object has changed since it was read."""
    try:
        with _rights():
            for write in repair.writes:
                cluster.send(write)
    except ApiError as error:
        if error.status not in (404, 409):
            raise
        return error.status == 404
    for event in repair.events(time.time(), COMMAND):
        with contextlib.suppress(ApiError):  # the repair stands without its record
            cluster.send(event)
    return True


def _change(cluster: Cluster, name: str, repair_for: Callable[[Object], Repair | None]) -> tuple[Object, bool]:
    """The node afterwards, and whether it was changed."""
    for _ in range(_TRIES):
        with _rights():
            node = cluster.get(kinds.NODE, name) if name.strip(".") and not {"/", "%"} & set(name) else None
        if not node:
            hint = did_you_mean(name, list(unless_forbidden(lambda: map(name_of, cluster.items(kinds.NODE)), [])))
            raise InputError(f"the cluster has no node {name!r}; {hint or '`pilothouse nodes` lists them'}")
        if not (repair := repair_for(node)):
            return node, False
        if _perform(cluster, repair):
            return cluster.get(kinds.NODE, name) or node, True
    raise PilothouseError(f"node {name} kept changing, and was left as it is; try again")


def quarantine(cluster: Cluster, name: str, reason: str) -> tuple[Object, bool]:
    """One that the keeper holds for a mark of GKE's becomes the user's, or it would be released with that mark."""
    record = records.Quarantine(cause="by_hand", reason=one_line(reason) or "By hand.", by=COMMAND, at=time.time())

    def repair_for(node: Object) -> Repair | None:
        before = records.quarantine_of(node)
        stands = records.is_quarantined(node) and not reason and not (before and before.lapses)
        return None if stands else repairs.quarantine(node, record)

    return _change(cluster, name, repair_for)


def release(cluster: Cluster, name: str) -> tuple[Object, bool]:
    def repair_for(node: Object) -> Repair | None:
        if not records.is_quarantined(node):
            return None
        now, mark = time.time(), gke_mark(node, time.time())
        overruled = records.Quarantine(
            cause=mark[0] if mark else "released", reason="Released by hand.", by=COMMAND, at=now
        )
        return repairs.release(node, "By hand.", overruled)

    return _change(cluster, name, repair_for)


def effects_on_runs(cluster: Cluster, name: str) -> list[str]:
    """Of a quarantine, on the runs that the user can see there."""
    there = {label(pod, JOBSET_UID) for pod in anywhere(cluster, kinds.POD, OURS, f"spec.nodeName={name},{ALIVE}")}
    if not there:
        return []
    nodes = {name_of(node): node for node in unless_forbidden(lambda: cluster.items(kinds.NODE), [])}
    view = View(
        nodes=nodes, pods=anywhere(cluster, kinds.POD, OURS, ALIVE), workloads=anywhere(cluster, kinds.WORKLOAD)
    )
    notices = []
    for run in [run for run in view.runs if nodes and run.uid in there]:
        expected, heal = outlook(view, run, name, time.time()), f"`pilothouse heal {run.name} -n {run.namespace}`"
        moves = (
            f"the keeper or {heal} moves it" if expected.fate < Fate.WAIT else "it stays there until its next restart"
        )
        notices.append(f"run {run.name} has a pod on {name}; {moves}. {expected.words}")
    return notices


def heal(cluster: Cluster, name: str, dry_run: bool, waiting: Callable[[str], None]) -> Iterator[Repair]:
    """What it has done, as it goes, and last why it leaves the rest."""
    settings, done, conflicts = Settings(max_quarantined=math.inf, by=COMMAND), set(), 0
    last, patience = "", time.monotonic() + RESTART_S
    while True:
        now = time.time()
        view, restarting = _read_run(cluster, name, now)
        found = decide_with_spares(
            view, settings, now, lambda node: anywhere(cluster, kinds.POD, "", f"spec.nodeName={node},{ALIVE}")
        )
        found = [repair for repair in found if _is_about(repair, cluster.namespace, name) and repair.key not in done]
        if first := None if dry_run else next((repair for repair in found if repair.writes), None):
            if _perform(cluster, first):
                done.add(first.key)
                last, patience = first.reason, time.monotonic() + RESTART_S
                yield first
            elif (conflicts := conflicts + 1) > _TRIES:
                raise PilothouseError(f"node {name_of(first.node)} or its pod kept changing; try again")
            continue
        alive = [view.nodes[node_of(pod)] for pod in view.pods if not has_ended(pod) and node_of(pod) in view.nodes]
        if (
            left_s := max(map(not_ready_since, alive), default=0) + settings.dead_after_s - now
        ) > 0 and time.monotonic() < patience:
            waiting(f"a node has only just fallen silent; its pod gets {left_s:.0f} s more to stop by itself")
            time.sleep(min(left_s, settings.dead_after_s) + 0.1)
        elif ((restarting and not (found or done)) or last == "AdmissionGivenUp") and time.monotonic() < patience:
            time.sleep(1)
        else:
            yield from (repair.rehearsed() if repair.writes else repair for repair in found)
            return


def _is_about(repair: Repair, namespace: str, name: str) -> bool:
    return bool(repair.run and (repair.run.namespace, repair.run.name) == (namespace, name)) and (
        repair.reason != "FailedFirst"
    )


def _read_run(cluster: Cluster, name: str, now: float) -> tuple[View, bool]:
    """Also whether a restart has only just begun."""
    snapshot = read_snapshot(cluster, name)
    key, value = OURS.split("=")
    if label(snapshot.jobset, key) != value:
        raise InputError(f"{name} is a JobSet that Pilothouse did not install, so its pods are left alone")
    with _rights():
        pods = [
            pod for pod in cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={name}") if belongs_to(snapshot.jobset, pod)
        ]
    told = read_failures(cluster, snapshot, now)
    view = View(nodes=read_nodes(cluster), pods=pods, workloads=anywhere(cluster, kinds.WORKLOAD), told=told)
    at_work = not (is_finished(snapshot.jobset) or dig(snapshot.jobset, "spec", "suspend"))
    young = all(has_ended(pod) or now - unix(pod["metadata"]["creationTimestamp"]) < RESTART_S for pod in pods)
    untold = not told and dig(snapshot.jobset, "status", "restartsCountTowardsMax")
    return view, bool(at_work and young and (untold or set(assigned_nodes(snapshot.workload)) & set(view.owed)))
