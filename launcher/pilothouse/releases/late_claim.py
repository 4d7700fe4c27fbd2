"""Putting a new run back in its queue if Kueue has left a `late_claim_mark` on it. The keeper does so too."""

import time

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster
from pilothouse.clients.kube_kinds import Object, dig, name_of
from pilothouse.errors import PilothouseError
from pilothouse.status.snapshot import read_jobset, read_workload
from pilothouse.values.rendering import Rendered
from pilothouse_keeper.repairs import NO_NODE, REQUEUING
from pilothouse_keeper.runs import is_active, late_claim_mark

_WAIT_S = 15.0
_POLL_S = 0.5


def requeue_if_marked(cluster: Cluster, installed: Rendered) -> tuple[str, ...]:
    """Returns a warning if it fails, since the run is installed."""
    domains, name = installed.of_kind("ComputeDomain"), installed.run.name
    if not (installed.run.queue and domains):
        return ()
    template = domains[0]["spec"]["channel"]["resourceClaimTemplate"]["name"]
    deadline = time.monotonic() + _WAIT_S
    try:
        while not _is_settled(cluster, name, template) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    except PilothouseError as error:
        return (f"if {name} waits while there is room, pause and resume it; its Workload was not checked: {error}",)
    return ()


def _is_settled(cluster: Cluster, name: str, template: str) -> bool:
    jobset = read_jobset(cluster, name)
    if not dig(jobset, "spec", "suspend"):  # it has started, or there is no Kueue
        return True
    workload = read_workload(cluster, jobset) if cluster.get(kinds.CLAIM_TEMPLATE, template) else None
    if not workload:
        return False
    if late_claim_mark(workload) and is_active(workload):
        return _clear(cluster, workload)
    return True


def _clear(cluster: Cluster, workload: Object) -> bool:
    """False if Kueue has changed it meanwhile, and so may have admitted it. If we are killed, the keeper resumes it."""
    name = name_of(workload)
    marked = {"resourceVersion": workload["metadata"]["resourceVersion"], "annotations": {REQUEUING: NO_NODE}}
    try:
        cluster.patch(kinds.WORKLOAD, name, {"metadata": marked, "spec": {"active": False}})
    except ApiError as error:
        if error.status == 409:
            return False
        raise
    deadline = time.monotonic() + _WAIT_S
    try:
        while late_claim_mark(cluster.get(kinds.WORKLOAD, name)) and time.monotonic() < deadline:
            time.sleep(_POLL_S / 5)
    finally:
        cluster.patch(kinds.WORKLOAD, name, {"metadata": {"annotations": {REQUEUING: None}}, "spec": {"active": True}})
    return True
