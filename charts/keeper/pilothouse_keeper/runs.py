"""The cluster as the keeper sees it, and the runs in it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pilothouse_keeper import records
from pilothouse_keeper.evidence import NodeFailure
from pilothouse_keeper.objects import (
    ATTEMPT,
    GPU,
    HOSTNAME,
    INDEX,
    JOB_UID,
    JOBSET_NAME,
    JOBSET_UID,
    OURS,
    RELEASE,
    STAGE,
    Object,
    condition,
    created_at,
    dig,
    gpus_of,
    has_ended,
    is_live,
    label,
    name_of,
    node_of,
    not_ready_since,
    unix,
    whole,
)

STALL_S = 120  # Kueue swaps a node, places a pod or stops an evicted run within seconds
_TOPOLOGY_GATE = "kueue.x-k8s.io/topology"


@dataclass(frozen=True, kw_only=True, eq=False)
class WatchedRun:
    """One JobSet. A release has one for each of its stages."""

    namespace: str
    name: str
    uid: str  # its JobSet's
    pods: list[Object] = field(default_factory=list)
    gone: list[Object] = field(default_factory=list)  # pods that were deleted lately
    workload: Object | None = None

    @functools.cached_property
    def newest_pod(self) -> Object:
        """It shows what a node must offer the run."""
        return max(self.pods or self.gone, key=lambda pod: (pod["metadata"]["creationTimestamp"], attempt_of(pod)))

    @functools.cached_property
    def release(self) -> str:
        """The name that its user knows it by."""
        labels = (label(pod, RELEASE) for pod in (*self.pods, *self.gone))
        return next(filter(None, labels), dig(self.workload, "spec", "release") or self.name)

    @functools.cached_property
    def assigned(self) -> frozenset[str]:
        """The nodes to which Kueue pins its pods, through every restart."""
        return frozenset(assigned_nodes(self.workload))

    @functools.cached_property
    def nodes(self) -> frozenset[str]:
        """Those that it holds, or will take again in a moment."""
        if self.workload and not is_admitted(self.workload):
            return frozenset()
        return self.assigned or frozenset(filter(None, map(node_of, self.pods + self.gone)))

    @functools.cached_property
    def size(self) -> int:
        return max(len(self.assigned), len({label(pod, INDEX) for pod in self.pods + self.gone}))


@dataclass(frozen=True, kw_only=True, eq=False)
class View:
    nodes: dict[str, Object]
    pods: Sequence[Object]
    gone: Sequence[Object] = ()
    workloads: Sequence[Object] = ()  # everybody's
    other_pods: Sequence[Object] = ()  # anybody's pods on the nodes that looked free
    logged_failures: Sequence[NodeFailure] = ()  # failures of deleted pods, which `heal` has read in pod 0's log

    @functools.cached_property
    def runs(self) -> list[WatchedRun]:
        """Only Pilothouse's runs, whatever other pods were read."""
        # Anyone can give a pod another run's labels, but not its namespace.
        workloads = {(each["metadata"]["namespace"], label(each, JOB_UID)): each for each in self.workloads}
        key, value = OURS.split("=")
        runs: dict[tuple[str, str, str], WatchedRun] = {}
        for pods, is_gone in ((self.pods, False), (self.gone, True)):
            for pod in pods:
                namespace, name, uid = pod["metadata"]["namespace"], label(pod, JOBSET_NAME), label(pod, JOBSET_UID)
                if not name or label(pod, key) != value:
                    continue
                run = runs.get((namespace, name, uid))
                if not run:
                    workload = workloads.get((namespace, uid)) if uid else None
                    run = WatchedRun(namespace=namespace, name=name, uid=uid, workload=workload)
                    runs[namespace, name, uid] = run
                if is_gone:
                    run.gone.append(pod)
                else:
                    run.pods.append(pod)
        return list(runs.values())

    @functools.cached_property
    def gpu_pods(self) -> dict[str, list[Object]]:
        """The runs' pods that have GPUs, also those that were deleted lately, by node."""
        by_node: dict[str, list[Object]] = {}
        for run in self.runs:
            for pod in filter(gpus_of, run.pods + run.gone):
                by_node.setdefault(node_of(pod), []).append(pod)
        return by_node

    @functools.cached_property
    def failures(self) -> list[NodeFailure]:
        """Those that the nodes have stored."""
        return [seen for node in self.nodes.values() for seen in records.failures_of(node)]

    @functools.cached_property
    def down(self) -> int:
        """How many nodes are not ready."""
        return sum(bool(not_ready_since(node)) for node in self.nodes.values())

    @functools.cached_property
    def taken(self) -> frozenset[str]:
        """Nodes whose GPUs are in use or promised, wholly or in part."""
        used = [node_of(pod) for pod in (*self.pods, *self.other_pods) if not has_ended(pod) and gpus_of(pod)]
        for workload in self.workloads:
            used += assigned_nodes(workload, with_gpus=True)
        return frozenset(used)

    @functools.cached_property
    def owed(self) -> list[str]:
        """Taken nodes that are quarantined or not ready, for each of which Kueue will soon take a spare."""
        held = (self.nodes[name] for name in self.taken & self.nodes.keys())
        return [name_of(node) for node in held if records.is_quarantined(node) or not_ready_since(node)]


def run_of(workload: Object) -> WatchedRun:
    """For a Workload that may have no pods."""
    metadata = workload["metadata"]
    name = (metadata.get("ownerReferences") or [metadata])[0]["name"]
    return WatchedRun(namespace=metadata["namespace"], name=name, uid=label(workload, JOB_UID), workload=workload)


def attempt_of(pod: Object) -> int:
    return whole(label(pod, ATTEMPT))


def is_admitted(workload: Object | None) -> bool:
    over = condition(workload, "Evicted") or condition(workload, "Finished")
    return bool(dig(workload, "status", "admission")) and not over


def late_claim_mark(workload: Object | None) -> Object | None:
    """Kueue 0.19.2 leaves it on a Workload that it saw before NVIDIA's controller had made the claim template.

    It then never tries that one again, unless it fits at once. Deactivating the Workload clears the mark.
    This can go when every supported Kueue has https://github.com/kubernetes-sigs/kueue/pull/15959.
    """
    mark = condition(workload, "Requeued", "False")
    return mark if mark and mark.get("reason") == "Inadmissible" and not condition(workload, "QuotaReserved") else None


def is_overlooked(workload: Object | None) -> bool:
    """Whether only that mark keeps it waiting: Kueue has found the template since, and then no room."""
    mark, waiting = late_claim_mark(workload), condition(workload, "QuotaReserved", "False") or {}
    return bool(mark and is_active(workload) and "assign flavors" in waiting.get("message", ""))


def is_active(workload: Object | None) -> bool:
    """False while it is paused."""
    return bool(dig(workload, "spec", "active", default=True))


def unhealthy_node(workload: Object | None) -> str:
    """The node that Kueue has given up, and has yet to replace."""
    return next((name["name"] for name in dig(workload, "status", "unhealthyNodes", default=[])), "")


@dataclass(frozen=True, kw_only=True)
class Stall:
    """A run holds its quota, and waits for Kueue to swap a node, to place a pod, or to carry out its eviction."""

    pod: Object
    since: float
    node: str  # that Kueue has given up, if any
    evicted: bool
    # The pod runs a stage again that had finished in the same JobSet. Kueue 0.19.2 then refuses its own changes to the
    # Workload ("reclaimablePods: cannot be removed"), and so cannot even pause the run.
    jammed: bool

    @property
    def words(self) -> str:
        if self.evicted:
            return "Kueue has evicted the run, but does not stop its pods"
        if self.node:
            return f"Kueue has not replaced node {self.node}"
        return f"Kueue has admitted the run, but has not placed pod {name_of(self.pod)}"


def stall_of(pods: Sequence[Object], workload: Object | None, nodes: dict[str, Object] | None = None) -> Stall | None:
    """It is a fault only once it has lasted for STALL_S. Without `nodes`, it may seem older than it is."""
    if not dig(workload, "status", "admission") or condition(workload, "Finished"):
        return None
    evicted, node = condition(workload, "Evicted"), unhealthy_node(workload)

    def waits(pod: Object) -> bool:
        gated = {"name": _TOPOLOGY_GATE} in dig(pod, "spec", "schedulingGates", default=[])
        return bool(evicted or gated or (node and not dig(pod, "spec", "nodeName")))

    waiting = [pod for pod in pods if waits(pod) and is_live(pod)]
    if not waiting:
        return None
    finished_stages = [stage["name"] for stage in dig(workload, "status", "reclaimablePods", default=[])]
    again = [pod for pod in waiting if label(pod, STAGE) in finished_stages]
    pod = min(again or waiting, key=created_at)
    began = unix(evicted.get("lastTransitionTime")) if evicted else _given_up_at(dig(nodes, node, default={}))
    return Stall(
        pod=pod,
        since=max(created_at(pod), began),
        node=node,
        evicted=bool(evicted),
        jammed=bool(again),
    )


def _given_up_at(node: Object) -> float:
    """Kueue does not record when it gave a node up, and the pod may have waited there long before."""
    record = records.quarantine_of(node) if records.is_quarantined(node) else None
    return max(record.at if record else 0.0, not_ready_since(node))


def unswapped_node(pods: Sequence[Object], workload: Object | None) -> str:
    """A node to which Kueue pins the run while it ends each pod that waits for it, so that the run restarts for ever.

    Kueue 0.19.2 takes any live pod of the namespace on that node for the run's own (`hasProgressingPods`). Otherwise it
    lists the node as unhealthy before it ends such a pod.
    """
    refused = {node_of(pod) for pod in pods if condition(pod, "TerminatedByKueue")}
    if not refused or unhealthy_node(workload) or not is_active(workload):
        return ""
    in_use = {dig(pod, "spec", "nodeName") for pod in pods if not has_ended(pod)}
    return min(refused.intersection(assigned_nodes(workload)) - in_use, default="")


def assigned_nodes(workload: Object | None, with_gpus: bool = False) -> Iterator[str]:
    """The nodes that Kueue has given an admitted Workload. `with_gpus` leaves out those of stages that use no GPU."""
    if not is_admitted(workload):
        return
    for pod_set in dig(workload, "status", "admission", "podSetAssignments", default=[]):
        if with_gpus and not whole(dig(pod_set, "resourceUsage", GPU)):
            continue
        placed = pod_set.get("topologyAssignment") or {}
        if placed.get("levels", [])[-1:] != [HOSTNAME]:
            continue
        yield from (domain["values"][-1] for domain in placed.get("domains", []))  # v1beta1
        for piece in placed.get("slices", []):  # v1beta2, which factors out what the names share
            names = piece["valuesPerLevel"][-1]
            each = names.get("individual") or {"roots": [names.get("universal", "")]}
            yield from (each.get("prefix", "") + root + each.get("suffix", "") for root in each["roots"])
