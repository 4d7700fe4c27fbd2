"""`pilothouse nodes` and `heal`. They make the keeper's decisions, and act with the user's permissions."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ALL_NAMESPACES, ApiError, Cluster, Forbidden, NotServed, unless_forbidden
from pilothouse.clients.kube_kinds import Kind, Object, dig, label, name_of
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.bad_nodes import COMMAND, read_failures
from pilothouse.status.snapshot import JOBSET_NAME, OURS, belongs_to, is_finished, read_snapshot
from pilothouse_keeper import records, repairs
from pilothouse_keeper.decisions import Settings, decide_with_spares
from pilothouse_keeper.evidence import gke_mark, one_line
from pilothouse_keeper.objects import ALIVE, JOBSET_UID, has_ended, node_of, not_ready_since, unix
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import STALL_S, View, assigned_nodes, stall_of
from pilothouse_keeper.spares import Fate, forecast_swap
from pilothouse_pod.records.formatting import did_you_mean

RACK = "cloud.google.com/gce-topology-subblock"
RESTART_S = 30  # how long `heal` waits for a restart's pods, which report the last failure
_TRIES = 5  # to write an object that keeps changing


@contextlib.contextmanager
def _needs_operator_role() -> Iterator[None]:
    try:
        yield
    except Forbidden as error:
        raise PilothouseError(
            f"{error}; this needs the pilothouse-operator role of docs/administer/keeper.md, as well as pilothouse-user"
        ) from error


def read_nodes(cluster: Cluster) -> dict[str, Object]:
    with _needs_operator_role():
        return {name_of(node): node for node in cluster.items(kinds.NODE)}


def list_everywhere(cluster: Cluster, kind: Kind, labels: str = "", fields: str = "") -> list[Object]:
    """Lists objects in all namespaces if the user may, and otherwise in the user's own."""
    with contextlib.suppress(Forbidden, NotServed):
        return cluster.items(kind, labels=labels, fields=fields, namespace=ALL_NAMESPACES)
    return list(unless_forbidden(lambda: cluster.items(kind, labels=labels, fields=fields), []))


def _perform(cluster: Cluster, repair: Repair) -> bool:
    """Sends the repair's writes. Returns False if an object has changed since it was read."""
    try:
        with _needs_operator_role():
            for write in repair.writes:
                cluster.send(write)
    except ApiError as error:
        if error.status not in (404, 409):
            raise
        return error.status == 404
    for event in repair.events(time.time(), COMMAND):
        with contextlib.suppress(ApiError):  # the repair is done even if its event cannot be stored
            cluster.send(event)
    return True


def _change(cluster: Cluster, name: str, repair_for: Callable[[Object], Repair | None]) -> tuple[Object, bool]:
    """Applies a repair to a node. Returns the node afterwards, and whether it was changed."""
    is_path_segment = bool(name.strip(".")) and "/" not in name and "%" not in name
    for _ in range(_TRIES):
        with _needs_operator_role():
            node = cluster.get(kinds.NODE, name) if is_path_segment else None
        if not node:
            hint = did_you_mean(name, list(unless_forbidden(lambda: map(name_of, cluster.items(kinds.NODE)), [])))
            raise InputError(f"the cluster has no node {name!r}; {hint or '`pilothouse nodes` lists them'}")
        repair = repair_for(node)
        if not repair:
            return node, False
        if _perform(cluster, repair):
            return cluster.get(kinds.NODE, name) or node, True
    raise PilothouseError(f"node {name} kept changing, and was left as it is; try again")


def quarantine(cluster: Cluster, name: str, reason: str) -> tuple[Object, bool]:
    """Takes over a quarantine of the keeper's or of `heal`, as that one would end without a person."""

    def repair_for(node: Object) -> Repair | None:
        quarantined = records.is_quarantined(node)
        before = records.quarantine_of(node) if quarantined else None
        if quarantined and not reason and (not before or before.cause == records.BY_HAND):
            return None
        why = one_line(reason) or (before.reason if before else "By hand.")
        record = records.Quarantine(cause=records.BY_HAND, reason=why, by=COMMAND, at=time.time())
        return repairs.quarantine(node, record)

    return _change(cluster, name, repair_for)


def release(cluster: Cluster, name: str) -> tuple[Object, bool]:
    def repair_for(node: Object) -> Repair | None:
        if not records.is_quarantined(node):
            return None
        now = time.time()
        mark = gke_mark(node, now)
        overruled = records.Quarantine(
            cause=mark[0] if mark else "released", reason="Released by hand.", by=COMMAND, at=now
        )
        return repairs.release(node, "By hand.", overruled)

    return _change(cluster, name, repair_for)


def effects_on_runs(cluster: Cluster, name: str) -> list[str]:
    """A notice for each run with a pod on the node, saying what the quarantine will do to it."""
    pods_there = list_everywhere(cluster, kinds.POD, OURS, f"spec.nodeName={name},{ALIVE}")
    uids = {(pod["metadata"]["namespace"], label(pod, JOBSET_UID)) for pod in pods_there}
    if not uids:
        return []
    nodes = {name_of(node): node for node in unless_forbidden(lambda: cluster.items(kinds.NODE), [])}
    if not nodes:
        return []
    view = View(
        nodes=nodes,
        pods=list_everywhere(cluster, kinds.POD, OURS, ALIVE),
        workloads=list_everywhere(cluster, kinds.WORKLOAD),
    )
    notices = []
    for run in view.runs:
        if (run.namespace, run.uid) not in uids:
            continue
        forecast = forecast_swap(view, run, name, time.time())
        if forecast.fate < Fate.WAIT:
            what_happens = f"the keeper or `pilothouse heal {run.release} -n {run.namespace}` moves it"
        else:
            what_happens = "it stays there until its next restart"
        notices.append(f"run {run.release} has a pod on {name}; {what_happens}. {forecast.words}")
    return notices


def heal(cluster: Cluster, name: str, dry_run: bool, notify: Callable[[str], None]) -> Iterator[Repair]:
    """Yields each repair as it makes it, and finally those that it leaves undone, which say why."""
    settings = Settings(max_quarantined=math.inf, by=COMMAND)
    done: set[object] = set()
    conflicts, last_reason = 0, ""
    deadline = time.monotonic() + RESTART_S

    def pods_on(node: str) -> list[Object]:
        return list_everywhere(cluster, kinds.POD, "", f"spec.nodeName={node},{ALIVE}")

    while True:
        now = time.time()
        view, restarting = _read_run(cluster, name, now)
        due = [
            repair
            for repair in decide_with_spares(view, settings, now, pods_on)
            if _is_about(repair, cluster.namespace, name) and repair.key not in done
        ]
        first = next((repair for repair in due if repair.writes), None)
        if first and not dry_run:
            if _perform(cluster, first):
                done.add(first.key)
                last_reason, deadline = first.reason, time.monotonic() + RESTART_S
                yield first
                continue
            conflicts += 1
            if conflicts > _TRIES:
                raise PilothouseError(f"node {name_of(first.node)} or its pod kept changing; try again")
            continue

        in_use = [view.nodes[node_of(pod)] for pod in view.pods if not has_ended(pod) and node_of(pod) in view.nodes]
        until_dead_s = max(map(not_ready_since, in_use), default=0) + settings.dead_after_s - now
        expects_more = (restarting and not due and not done) or last_reason == "AdmissionGivenUp"
        stall = next(filter(None, (stall_of(run.pods, run.workload, view.nodes) for run in view.runs)), None)
        may_wait = time.monotonic() < deadline
        if may_wait and until_dead_s > 0:
            notify(f"a node has just stopped answering; its pod gets {until_dead_s:.0f} s more to stop by itself")
            time.sleep(min(until_dead_s, settings.dead_after_s) + 0.1)
        elif may_wait and expects_more:
            time.sleep(1)
        else:
            if stall and not due and not done:
                notify(f"{stall.words}; if that lasts for {STALL_S} s and the run is not paused, run `heal` again")
            yield from (repair.as_dry_run() if repair.writes else repair for repair in due)
            return


def _is_about(repair: Repair, namespace: str, name: str) -> bool:
    if not repair.run or repair.reason == "FailedFirst":  # that one is only the keeper's bookkeeping
        return False
    return repair.run.namespace == namespace and name in (repair.run.release, repair.run.name)


def _read_run(cluster: Cluster, name: str, now: float) -> tuple[View, bool]:
    """The run as the keeper would see it, and whether a restart has only just begun."""
    snapshot = read_snapshot(cluster, name)
    key, value = OURS.split("=")
    if label(snapshot.jobset, key) != value:
        raise InputError(f"{name} is a JobSet that Pilothouse did not install, so its pods are left alone")
    with _needs_operator_role():
        found = cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={name_of(snapshot.jobset)}")
    pods = [pod for pod in found if belongs_to(snapshot.jobset, pod)]
    failures = read_failures(cluster, snapshot, now)
    view = View(
        nodes=read_nodes(cluster),
        pods=pods,
        workloads=list_everywhere(cluster, kinds.WORKLOAD),
        logged_failures=failures,
    )
    active = not (is_finished(snapshot.jobset) or dig(snapshot.jobset, "spec", "suspend"))
    pods_are_new = all(has_ended(pod) or now - unix(pod["metadata"]["creationTimestamp"]) < RESTART_S for pod in pods)
    failure_unreported = not failures and dig(snapshot.jobset, "status", "restartsCountTowardsMax")
    awaits_spare = set(assigned_nodes(snapshot.workload)) & set(view.owed)
    return view, bool(active and pods_are_new and (failure_unreported or awaits_spare))
