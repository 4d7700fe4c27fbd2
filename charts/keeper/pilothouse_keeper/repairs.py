"""What can be done about a node, as the requests that do it and the Events that record it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pilothouse_keeper import records
from pilothouse_keeper.evidence import NodeFailure
from pilothouse_keeper.objects import (
    EVENT,
    INDEX,
    NODE,
    POD,
    WORKLOAD,
    Kind,
    Object,
    annotation,
    boot_id,
    dig,
    has_ended,
    image_id,
    label,
    name_of,
    stamp,
)
from pilothouse_keeper.runs import View, WatchedRun

COMPONENT = "pilothouse-keeper"
IMAGE_ID = "pilothouse/image-id"
FREED = "FreedByPilothouse"
EVICTED = "EvictedByPilothouse"
RELAPSE_S = 7 * 86400  # a node that fails within this time of passing the probe was not mended
REQUEUING = "pilothouse/requeuing"  # on a Workload that we have paused for a moment: the node that it is to leave
NO_NODE = "-"


@dataclass(frozen=True)
class Write:
    method: str  # a PATCH is a merge patch
    kind: Kind
    body: Object
    namespace: str = ""
    name: str = ""
    subresource: str = ""


@dataclass(frozen=True)
class Repair:
    """A repair with no writes only explains why nothing is done."""

    reason: str  # the Event's
    message: str
    node: Object
    run: WatchedRun | None = None
    writes: tuple[Write, ...] = ()
    counts_on: tuple[str, ...] = ()  # nodes that it takes to be free

    @property
    def key(self) -> str:
        identity = (self.reason, self.message, name_of(self.node), self.run.uid if self.run else None)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def as_dry_run(self) -> "Repair":
        return replace(self, reason="DryRun", message=f"Dry run, so not done: {self.message}", writes=())

    def events(self, now: float, component: str = COMPONENT) -> list[Write]:
        """One on the node and one on the run. Their names hash their text, so an explanation is stored only once."""
        subjects = []
        if name_of(self.node):  # a pod that Kueue has not placed has none
            uid = dig(self.node, "metadata", "uid")
            subjects.append({"apiVersion": "v1", "kind": "Node", "name": name_of(self.node), "uid": uid})
        run = self.run
        if run:
            jobset = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
            subjects.append({**jobset, "namespace": run.namespace, "name": run.name, "uid": run.uid})
        suffix = f"{self.key}.{now:.0f}" if self.writes else self.key
        event = {"type": "Warning", "reason": self.reason, "message": self.message[:1024], "count": 1}
        event |= {"source": {"component": component}, "firstTimestamp": stamp(now), "lastTimestamp": stamp(now)}
        return [
            Write(
                "POST",
                EVENT,
                {"metadata": {"name": f"{subject['name'][:200]}.{suffix}"}, "involvedObject": subject, **event},
                subject.get("namespace", "default"),
            )
            for subject in subjects
        ]


def quarantine(node: Object, record: records.Quarantine, run: WatchedRun | None = None, forecast: str = "") -> Repair:
    before = records.quarantine_of(node)
    relapsed = bool(before and before.passed and record.at - before.at < RELAPSE_S)
    record = replace(record, boot_id=boot_id(node), relapsed=relapsed)
    message = f"Quarantined node {name_of(node)}. {record.reason} {forecast}".strip()
    return amend("Quarantined", message, node, record, run)


def amend(reason: str, message: str, node: Object, record: records.Quarantine, run: WatchedRun | None = None) -> Repair:
    """Stores the record, and keeps the node in quarantine."""
    return Repair(reason, message, node, run, _patch(node, records.with_quarantine(node, record, tainted=True)))


def release(node: Object, why: str, record: records.Quarantine | None, run: WatchedRun | None = None) -> Repair:
    """`record` stays on the node."""
    change = records.with_quarantine(node, record, tainted=False)
    return Repair("Released", f"Released node {name_of(node)}. {why}", node, run, _patch(node, change))


def end_probe(node: Object) -> Repair:
    message = f"Stopped probing node {name_of(node)}, as someone has changed its quarantine."
    return Repair("ProbeStopped", message, node, None, _patch(node, {"metadata": {"labels": {records.PROBE: None}}}))


def note_failure(node: Object, run: WatchedRun, seen: NodeFailure) -> Repair:
    message = f"Run {run.name} failed first on node {seen.node} ({seen.cause} in pod {seen.pod}: {seen.evidence})."
    return Repair("FailedFirst", message, node, run, _patch(node, records.with_failure(node, seen)))


def free(pod: Object, node: Object, run: WatchedRun, why: str, now: float) -> Repair:
    """A forced deletion alone leaves the pod to its Job's finalizer, which waits for it to have ended."""
    message = f"Freed pod {name_of(pod)}, which could not end. {why}"
    mark_failed = _mark_disrupted(pod, FREED, now, phase="Failed", reason=FREED, message=message)
    delete = _delete(POD, pod, gracePeriodSeconds=0)
    return Repair("PodFreed", message, node, run, (delete,) if has_ended(pod) else (mark_failed, delete))


def evict(pod: Object, node: Object, run: WatchedRun, why: str, now: float) -> Repair:
    """Every pod of the run then saves and stops, and the restart is not counted.

    These are the two writes of the Eviction API. An admission policy sees no labels in a request to that API, and so
    could not keep the keeper from evicting any pod of the cluster.
    """
    message = f"Evicted pod {name_of(pod)} from node {name_of(node)}, so that the run saves. {why}"
    return Repair("PodEvicted", message, node, run, (_mark_disrupted(pod, EVICTED, now), _delete(POD, pod)))


def give_up_admission(workload: Object, node: Object, run: WatchedRun, why: str) -> Repair:
    message = f"Paused run {run.name} to queue it again. {why}"
    return Repair("AdmissionGivenUp", message, node, run, _set_paused(workload, name_of(node)))


def remind_kueue(workload: Object, run: WatchedRun) -> Repair:
    message = f"Paused run {run.name} to queue it again. Kueue saw it before its claim template, and has overlooked it."
    return Repair("Overlooked", message, {"metadata": {"name": ""}}, run, _set_paused(workload, NO_NODE))


def renew_workload(workload: Object, node: Object, run: WatchedRun, why: str) -> Repair:
    """Kueue then stops the run's pods, and queues it with a new Workload."""
    message = f"Deleted the Workload of run {run.name}, which Kueue can no longer change, to queue it again. {why}"
    return Repair("WorkloadRenewed", message, node, run, (_delete(WORKLOAD, workload),))


def requeue(workload: Object, node: Object, run: WatchedRun) -> Repair:
    without = f", to be placed without node {name_of(node)}" if name_of(node) else ""
    message = f"Queued run {run.name} again{without}."
    return Repair("Requeued", message, node, run, _set_paused(workload, None))


def image_notes(view: View, namespaces: Sequence[str]) -> Iterator[Write]:
    """Copies the image's digest from pod 0's status, which a pod cannot read, to an annotation, which it can."""
    for run in view.runs:
        if namespaces and run.namespace not in namespaces:
            continue
        for pod in run.pods:
            if label(pod, INDEX) != "0" or has_ended(pod) or annotation(pod, IMAGE_ID):
                continue
            digest = image_id(pod)
            if digest:
                change = {"metadata": {"annotations": {IMAGE_ID: digest}}}
                yield Write("PATCH", POD, change, run.namespace, name_of(pod), "status")


def _mark_disrupted(pod: Object, why: str, now: float, **status: str) -> Write:
    """The JobSet does not count the restart for a pod that has this condition."""
    metadata = pod["metadata"]
    others = [entry for entry in dig(pod, "status", "conditions", default=[]) if entry["type"] != "DisruptionTarget"]
    disrupted = {"type": "DisruptionTarget", "status": "True", "reason": why, "lastTransitionTime": stamp(now)}
    change = {
        "metadata": {"resourceVersion": metadata["resourceVersion"]},
        "status": {**status, "conditions": [*others, disrupted]},
    }
    return Write("PATCH", POD, change, metadata["namespace"], name_of(pod), "status")


def _delete(kind: Kind, document: Object, **options: int) -> Write:
    metadata = document["metadata"]
    body = {**options, "preconditions": {"uid": metadata["uid"]}}
    return Write("DELETE", kind, body, metadata["namespace"], name_of(document))


def _set_paused(workload: Object, node_to_leave: str | None) -> tuple[Write]:
    """Pauses the Workload, or resumes it with None. It is refused if Kueue has changed the Workload meanwhile."""
    metadata = workload["metadata"]
    marked = {"resourceVersion": metadata["resourceVersion"], "annotations": {REQUEUING: node_to_leave}}
    change = {"metadata": marked, "spec": {"active": not node_to_leave}}
    return (Write("PATCH", WORKLOAD, change, metadata["namespace"], name_of(workload)),)


def _patch(node: Object, change: Object) -> tuple[Write]:
    return (Write("PATCH", NODE, change, name=name_of(node)),)
