"""Evidence that a node is bad: how a pod on it failed, and GKE's taints, labels and conditions."""

from dataclasses import dataclass

from pilothouse_keeper.objects import (
    ATTEMPT,
    INDEX,
    JOBSET_UID,
    Object,
    condition,
    dig,
    failed_container,
    gpus_of,
    label,
    name_of,
    stamp,
    unix,
    whole,
)
from pilothouse_pod.records import exit_codes, termination
from pilothouse_pod.records.redaction import Redactor

# The causes are the pod's (telemetry/signatures.py, supervisor/checks/). One that is in neither HARDWARE nor
# COUNTS_IF_REPEATED never counts against a node, so a keeper that is older than a run errs towards doing nothing.
SLOW = "node_slow"  # found by the probe; the restart that follows is not counted
HARDWARE = (
    "gpu_fault", "gpu_contained_error", "nvlink_fault", "rdma_fault", "gpus_missing", "imex_channel_missing",
    "probe_failed", SLOW,
)  # fmt: skip
POD_FAILED = "pod_failed"  # with no termination message: it was killed outright, or never started
VAGUE = ("unrecognised", "launcher_failed", "loss_not_finite", "cuda_kernel_error")  # may well be the run's own bug
COUNTS_IF_REPEATED = (
    "cuda_unavailable", "cuda_launch_failure", "nccl_plugin_missing", "port_in_use", "nvls_failed", "nvshmem_failed",
    "rank_killed", "rank_crashed", "host_out_of_memory", "peer_lost", POD_FAILED, *VAGUE,
)  # fmt: skip
MAINTENANCE, CRITICAL_XID = "maintenance", "critical_xid"
MAINTENANCE_LEAD_S = 3600  # how long before a scheduled maintenance a run moves
MAINTENANCE_LATE_S = 4 * 3600  # after its time, a maintenance that has not begun is a label that nobody cleared

_GKE = "cloud.google.com/"


@dataclass(frozen=True, kw_only=True)
class NodeFailure:
    """A run's attempt failed first on a node. Nodes store these."""

    node: str
    namespace: str = ""  # the first release stored none
    run: str  # the JobSet's UID
    attempt: int
    pod: str
    index: int = -1  # the pod's
    cause: str
    evidence: str = ""
    at: float  # Unix time
    lasted_s: float = 0.0  # from the pod's creation
    alike: int = 0  # other nodes that failed in the same way, according to this pod


def node_failure(pod: Object) -> NodeFailure | None:
    """The pod's failure, if it counts against the node that the pod ran on.

    A pod is not believed about other nodes. Nor is one without GPUs, which Kueue puts on nodes that others train on.
    """
    node, status = dig(pod, "spec", "nodeName"), pod.get("status") or {}
    if status.get("phase") != "Failed" or not node or not gpus_of(pod):
        return None
    _, ended = failed_container(pod)
    message = termination.parse(ended.get("message", ""))
    cause = message.cause if message else ""
    if ended.get("exitCode") in (exit_codes.FATAL, exit_codes.INTERRUPTED) and cause != SLOW:
        return None
    created_at = unix(pod["metadata"]["creationTimestamp"])
    ended_at = max(created_at, unix(ended.get("finishedAt")))
    if message and cause:
        if message.node != node or cause not in HARDWARE + COUNTS_IF_REPEATED:
            return None
        evidence = message.evidence or message.summary
    elif _was_stopped(pod, ended_at):
        return None
    else:
        details = (status.get("reason"), status.get("message"), ended.get("reason"), ended.get("exitCode"))
        cause, evidence = POD_FAILED, " ".join(str(detail) for detail in details if detail)
    return NodeFailure(
        node=node,
        namespace=pod["metadata"]["namespace"],
        run=label(pod, JOBSET_UID),
        attempt=whole(label(pod, ATTEMPT)),
        pod=name_of(pod),
        index=whole(label(pod, INDEX)),
        cause=cause,
        evidence=one_line(evidence),
        at=ended_at,
        lasted_s=ended_at - created_at,
        alike=len(message.alike) if message else 0,
    )


def _was_stopped(pod: Object, ended_at: float) -> bool:
    metadata = pod["metadata"]
    deleted_at = unix(metadata.get("deletionTimestamp")) - metadata.get("deletionGracePeriodSeconds", 0)
    return bool(0 < deleted_at <= ended_at or condition(pod, "DisruptionTarget") or condition(pod, "TerminatedByKueue"))


def gke_mark(node: Object, now: float) -> tuple[str, str] | None:
    """The cause and the evidence, if GKE says that the node is about to go or has a failed GPU."""
    xid = condition(node, "XidCriticalError")
    if xid:
        return CRITICAL_XID, one_line(f"condition XidCriticalError {xid.get('reason', '')}")
    if is_going_down(node):
        return MAINTENANCE, "its maintenance has begun"
    if is_asked_for(node):
        return MAINTENANCE, "someone has asked for its maintenance"
    due = maintenance_due(node, now)
    if due and due - now < MAINTENANCE_LEAD_S:
        return MAINTENANCE, f"scheduled for {stamp(due)}"
    return None


def is_going_down(node: Object) -> bool:
    tainted = _has_taint(node, "impending-node-termination") or _has_taint(node, "maintenance-window-started")
    return tainted or bool(label(node, _GKE + "active-node-maintenance"))


def is_asked_for(node: Object) -> bool:
    """Whether someone has asked for its scheduled maintenance to begin now. With none scheduled, nothing follows."""
    return label(node, _GKE + "perform-maintenance") == "true"


def is_in_repair(node: Object) -> bool:
    """Whether Google is working on its host. GKE removes the label of a reported host when the repair is done."""
    return is_going_down(node) or bool(label(node, _GKE + "fault-behavior"))


def maintenance_due(node: Object, now: float) -> float:
    """When its scheduled maintenance begins. 0 if there is none, or if the node has been down and come back since."""
    due = whole(label(node, _GKE + "scheduled-maintenance-time"))
    if not due or now - due > MAINTENANCE_LATE_S:
        return 0
    ready_since = unix(dig(condition(node, "Ready"), "lastTransitionTime"))
    return due if ready_since <= due else 0


def _has_taint(node: Object, name: str) -> bool:
    return any(taint["key"] == _GKE + name for taint in dig(node, "spec", "taints", default=[]))


def one_line(text: str, limit: int = 300) -> str:
    """Text from a pod, made fit for an Event, an annotation and a log."""
    return " ".join("".join(c if c.isprintable() else " " for c in Redactor({}).text(text)).split())[:limit]
