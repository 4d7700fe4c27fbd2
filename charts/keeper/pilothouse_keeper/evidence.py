"""What speaks against a node: the way in which a pod on it ended, and GKE's marks on it."""

import re
from dataclasses import dataclass

from pilothouse_keeper.objects import (
    ATTEMPT,
    INDEX,
    JOBSET_UID,
    Object,
    condition,
    dig,
    label,
    name_of,
    stamp,
    unix,
    whole,
)

# Causes are the pod runtime's (logs/signatures.py, checks/). One that is in neither list never counts against a node,
# so a keeper that is older than a run errs on the side of doing nothing.
SLOW = "node_slow"  # by the probe, which then takes a restart that is not counted
HARDWARE = (
    *("gpu_fault", "gpu_contained_error", "nvlink_fault", "rdma_fault", "gpus_missing", "imex_channel_missing"),
    *("probe_failed", SLOW),
)
POD_FAILED = "pod_failed"  # with no verdict: it was killed outright, or never started
VAGUE = ("unrecognised", "launcher_failed", "loss_not_finite", "cuda_kernel_error")  # as likely the run's own doing
TELLING_IF_REPEATED = (
    *("cuda_unavailable", "cuda_launch_failure", "nccl_plugin_missing", "port_in_use", "nvls_failed", "nvshmem_failed"),
    *VAGUE,
    *("rank_killed", "rank_crashed", "host_out_of_memory", "peer_lost", POD_FAILED),
)
MAINTENANCE, CRITICAL_XID = "maintenance", "critical_xid"
MAINTENANCE_LEAD_S = 3600  # how long before a scheduled maintenance a run moves

_GKE = "cloud.google.com/"
_NOT_A_FAULT = (42, 143)  # the pod runtime's formats/exit_codes.py
# The pod runtime's supervisor/verdict.py, `describe`.
_VERDICT = re.compile(
    r"Failed \((\w+)\): (.*)\nWhere: pod \S*, node ([^\s,]*).*(?:\nAlike: (.*))?(?:\nEvidence: (.*))?"
)


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """A run's attempt failed first on a node. Nodes store these."""

    node: str
    run: str  # the JobSet's UID
    attempt: int
    pod: str
    index: int = -1  # the pod's
    cause: str
    evidence: str = ""
    at: float  # Unix time
    lasted_s: float = 0.0  # the pod
    alike: int = 0  # other nodes that, by this pod's account, failed in the same way


def sighting(pod: Object) -> Sighting | None:
    """A pod's word counts only against the node that it ran on, as the API server knows it."""
    node, status = dig(pod, "spec", "nodeName"), pod.get("status") or {}
    if status.get("phase") != "Failed" or not node:
        return None
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    states = [dig(container, "state", "terminated", default={}) for container in reversed(containers)]
    ended: Object = next((state for state in states if state.get("exitCode")), {})
    created, message, alike = unix(pod["metadata"]["creationTimestamp"]), ended.get("message", ""), 0
    if ended.get("exitCode") in _NOT_A_FAULT and not message.startswith(f"Failed ({SLOW})"):
        return None
    at = max(created, unix(ended.get("finishedAt")))
    if verdict := _VERDICT.match(message):
        if verdict[3] != node:
            return None
        cause, evidence, alike = verdict[1], verdict[5] or verdict[2], len(verdict[4].split(",")) if verdict[4] else 0
    elif message.startswith("Failed (") or _was_stopped(pod, at):
        return None
    else:
        said = (status.get("reason"), status.get("message"), ended.get("reason"), ended.get("exitCode"))
        cause, evidence = POD_FAILED, " ".join(map(str, filter(None, said)))
    if cause not in HARDWARE + TELLING_IF_REPEATED:
        return None
    run, attempt = label(pod, JOBSET_UID), whole(label(pod, ATTEMPT))
    found = {"node": node, "run": run, "pod": name_of(pod), "cause": cause, "evidence": one_line(evidence)}
    return Sighting(**found, attempt=attempt, index=whole(label(pod, INDEX)), at=at, lasted_s=at - created, alike=alike)


def _was_stopped(pod: Object, ended_at: float) -> bool:
    metadata = pod["metadata"]
    deleted_at = unix(metadata.get("deletionTimestamp")) - metadata.get("deletionGracePeriodSeconds", 0)
    return bool(0 < deleted_at <= ended_at or condition(pod, "DisruptionTarget") or condition(pod, "TerminatedByKueue"))


def gke_mark(node: Object, now: float) -> tuple[str, str] | None:
    """The cause and the evidence, if GKE says that the node is about to go or has a failed GPU."""
    if xid := condition(node, "XidCriticalError"):
        return CRITICAL_XID, one_line(f"condition XidCriticalError {xid.get('reason', '')}")
    for taint in dig(node, "spec", "taints", default=[]):
        if taint["key"] in (_GKE + "impending-node-termination", _GKE + "maintenance-window-started"):
            return MAINTENANCE, f"taint {taint['key']}"
    if label(node, _GKE + "active-node-maintenance") or label(node, _GKE + "perform-maintenance") == "true":
        return MAINTENANCE, "its labels say that maintenance has begun"
    due = whole(label(node, _GKE + "scheduled-maintenance-time"))
    # A time long past is a label that nobody cleared.
    return (MAINTENANCE, f"scheduled for {stamp(due)}") if -86400 < due - now < MAINTENANCE_LEAD_S else None


def one_line(text: str, limit: int = 300) -> str:
    """Text from a pod, made fit for an Event, an annotation and a log."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:limit]
