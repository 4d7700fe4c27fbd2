"""Holding a run's nodes with one of its spare Workloads, from before the old release stops until the new one has it."""

import contextlib
import json
import signal
import time
from collections.abc import Callable, Iterator

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster, Forbidden
from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.errors import PilothouseError
from pilothouse.interrupts import stoppable, stops_handled_by
from pilothouse.releases import spare_workloads
from pilothouse.releases.driver import Driver
from pilothouse.releases.spare_workloads import NO_PODS, SPARE_OF, reference_to
from pilothouse.status.snapshot import JOB_UID, PREBUILT, QUEUE, read_jobset, read_run, read_workload
from pilothouse.values.rendering import Rendered
from pilothouse.values.requirements import PodSet, pod_sets
from pilothouse_keeper.objects import INDEX, annotation
from pilothouse_pod.records.chain import GATE, GATE_NAME
from pilothouse_pod.spec.run import Run

_HANDOVER_OF = "pilothouse/handover-of"  # a label: the release's name
_INSTALL_S = 600  # to remove the old release, wait for its objects, and install the new one
_KUEUE_S = 30.0  # to admit a Workload, or to give it to its JobSet
_POLL_S = 0.5
_PRIORITY_FIELDS = ("priority", "priorityClassRef", "priorityClassName", "priorityClassSource")  # of both API versions


class Handover:
    """Until the new JobSet owns the spare, a ConfigMap does: the holder. Deleting that frees the nodes.

    The holder and a Job without pods own each other, and the Job expires. So the cluster frees the nodes by itself if
    this process is killed. The Job cannot own the spare directly: Kueue finishes a Workload when any such owner goes.
    """

    def __init__(self, driver: Driver, new: Rendered) -> None:
        self._driver, self._cluster, self._new, self._name = driver, driver.cluster, new, new.run.name
        self._holder: Object | None = None
        self._spare = ""
        self.kept_nodes = False

    def begin(self, timeout_s: float) -> None:
        """Puts the oldest spare in the queue, with the new pods and the run's own priority."""
        cluster, name = self._cluster, self._name
        jobset = read_jobset(cluster, name)
        workload, spares = read_workload(cluster, jobset), spare_workloads.spares_of(cluster, self._new.run)
        if not (workload and spares):
            raise PilothouseError("its Workloads have just changed")
        grace_s = max(pods.spec.get("terminationGracePeriodSeconds", 30) for pods in pod_sets(jobset))
        holder = self._make_holder(int(min(timeout_s, grace_s)) + _INSTALL_S)
        for spare in [] if self._new.run.phase.name else spares[1:]:  # so that they outlive the old release
            owners = [*spare["metadata"]["ownerReferences"], reference_to(holder)]
            cluster.patch(kinds.WORKLOAD, name_of(spare), {"metadata": {"ownerReferences": owners}})
        metadata = {"labels": {SPARE_OF: None}, "annotations": {GATE: None}, "ownerReferences": [reference_to(holder)]}
        spec = {key: workload["spec"].get(key) for key in _PRIORITY_FIELDS if key in workload["spec"]}
        spec |= workload_spec(self._new.jobset)
        cluster.patch(kinds.WORKLOAD, name_of(spares[0]), {"metadata": metadata, "spec": spec})
        self._spare = name_of(spares[0])

    def _make_holder(self, lifetime_s: int) -> Object:
        cluster = self._cluster
        metadata: Object = {"generateName": f"{self._name}-handover-", "labels": {_HANDOVER_OF: self._name}}
        self._holder = holder = cluster.create(kinds.CONFIG_MAP, {"kind": "ConfigMap", "metadata": metadata})
        spec = {"parallelism": 0, "completions": 1, "activeDeadlineSeconds": lifetime_s, "ttlSecondsAfterFinished": 0}
        metadata = {"name": name_of(holder), "ownerReferences": [reference_to(holder)]}
        timer = cluster.create(kinds.JOB, {"kind": "Job", "metadata": metadata, "spec": spec | {"template": NO_PODS}})
        if dig(timer, "spec", "suspend"):
            raise PilothouseError("Kueue queues every Job in this namespace, so nothing would limit the hold")
        cluster.patch(kinds.CONFIG_MAP, name_of(holder), {"metadata": {"ownerReferences": [reference_to(timer)]}})
        return holder

    def admitted_spare(self) -> str:
        """Once the old pods have stopped: the spare's name, if it has the nodes. If not, the run queues anew."""
        if not self._spare:
            return ""
        if _eventually(lambda: condition(self._cluster.get(kinds.WORKLOAD, self._spare), "Admitted")):
            return self._spare
        self._cluster.delete(kinds.WORKLOAD, self._spare)
        self._spare = ""
        self._driver.notify(f"warning: Kueue did not give {self._name} its nodes again, so it joins the queue")
        return ""

    def end(self) -> None:
        """However far it got, this leaves the nodes with the new JobSet or with nobody."""
        cluster, name = self._cluster, self._name
        if self._spare and label(cluster.get(kinds.JOBSET, name), PREBUILT) == self._spare:
            self.kept_nodes = _eventually(self._is_adopted)
            if not self.kept_nodes:  # without the label, Kueue makes it a Workload as usual
                cluster.delete(kinds.WORKLOAD, self._spare)
                cluster.patch(kinds.JOBSET, name, {"metadata": {"labels": {PREBUILT: None}}})
                self._driver.notify(
                    f"warning: Kueue did not pass the nodes on to the new {name}, so it joins the queue"
                )
        run = read_run(cluster, name)
        if run:
            spare_workloads.stock(cluster, run, self._holder)
        if self._holder:
            cluster.delete(kinds.CONFIG_MAP, name_of(self._holder))

    def _is_adopted(self) -> bool:
        jobset, spare = read_jobset(self._cluster, self._name), self._cluster.get(kinds.WORKLOAD, self._spare)
        return label(spare, JOB_UID) == jobset["metadata"]["uid"] and not dig(jobset, "spec", "suspend")


@contextlib.contextmanager
def holding_nodes(driver: Driver, new: Rendered, timeout_s: float) -> Iterator[Handover]:
    """If the nodes cannot be held after all, it raises before the block, and so before the run has stopped."""
    handover = Handover(driver, new)
    try:
        with stoppable():
            try:
                handover.begin(timeout_s)
            except PilothouseError as error:
                raise PilothouseError(
                    f"{new.run.name} was not changed, because its nodes cannot be held: {error}; "
                    f"to change it all the same, first run `pilothouse pause {new.run.name}`"
                ) from error
            yield handover
    finally:
        try:
            with stops_handled_by(signal.SIG_IGN):
                handover.end()
        except PilothouseError as error:  # which must not hide the error that ended the work
            driver.notify(f"warning: the hold on the nodes was not ended ({error}); it expires by itself")


def take_place(cluster: Cluster, run: Run) -> bool:
    """Swaps the Workload of a phase's new JobSet for a spare, which is older. Returns False if Kueue would not.

    Kueue takes no gate off a prebuilt Workload. So the JobSet names it only until it owns it, and it is then ordinary.
    """
    jobset = read_jobset(cluster, run.name)
    own = read_workload(cluster, jobset) if _eventually(lambda: read_workload(cluster, jobset)) else None
    spares = spare_workloads.spares_of(cluster, run)
    if not (own and spares) or annotation(own, GATE) not in ("", GATE_NAME):
        return False
    if condition(own, "QuotaReserved"):
        return True
    spare, uid = name_of(spares[0]), jobset["metadata"]["uid"]
    labels = own["metadata"]["labels"] | {JOB_UID: None, SPARE_OF: None}
    annotations = own["metadata"].get("annotations", {}) | {GATE: GATE_NAME}
    is_adopted = False
    with stops_handled_by(signal.SIG_IGN):
        try:
            metadata = {"labels": labels, "annotations": annotations}
            cluster.patch(kinds.WORKLOAD, spare, {"metadata": metadata, "spec": own["spec"]})
            cluster.patch(kinds.JOBSET, run.name, {"metadata": {"labels": {PREBUILT: spare}}})
            is_adopted = _eventually(lambda: label(cluster.get(kinds.WORKLOAD, spare), JOB_UID) == uid)
        except ApiError:  # as when it was admitted just now
            return bool(condition(read_workload(cluster, jobset), "QuotaReserved"))
        finally:
            if is_adopted:
                owners = own["metadata"].get("ownerReferences")
                cluster.patch(kinds.WORKLOAD, spare, {"metadata": {"ownerReferences": owners}})
                cluster.patch(kinds.WORKLOAD, name_of(own), {"metadata": {"finalizers": None}})
            cluster.delete(kinds.WORKLOAD, name_of(own) if is_adopted else spare)
            cluster.patch(kinds.JOBSET, run.name, {"metadata": {"labels": {PREBUILT: None}}})
    return is_adopted


def end_any(cluster: Cluster, name: str) -> None:
    """Frees any nodes that a killed command has left held, which would otherwise wait for its Job to expire."""
    with contextlib.suppress(Forbidden):
        for holder in cluster.items(kinds.CONFIG_MAP, labels=f"{_HANDOVER_OF}={name}"):
            cluster.delete(kinds.CONFIG_MAP, name_of(holder))


def workload_spec(jobset: Object) -> Object:
    """What Kueue would ask for the JobSet. It refuses a prebuilt Workload whose pods or time limit differ."""
    limit_s = label(jobset, "kueue.x-k8s.io/max-exec-time-seconds")
    sets = [
        {"name": pods.name, "count": pods.count, "template": pods.template, "topologyRequest": _topology_request(pods)}
        for pods in pod_sets(jobset)
    ]
    return {
        "active": True,
        "queueName": label(jobset, QUEUE),
        "podSets": sets,
        "maximumExecutionTimeSeconds": int(limit_s) if limit_s else None,
    }


def _topology_request(pods: PodSet) -> Object:
    """As Kueue reads it from the annotations, in pkg/controller/jobframework/tas.go."""
    annotated: dict[str, tuple[str, Callable[[str], object]]] = {
        "required": ("required-topology", str),
        "preferred": ("preferred-topology", str),
        "unconstrained": ("unconstrained-topology", lambda text: text.lower() in ("1", "t", "true")),
        "podSetGroupName": ("group-name", str),
        "podSetSliceRequiredTopology": ("slice-required-topology", str),
        "podSetSliceSize": ("slice-size", int),
        "podsetSliceRequiredTopologyConstraints": ("slice-required-topology-constraints", json.loads),
    }
    request = {field: parse(pods.topology(key)) for field, (key, parse) in annotated.items() if pods.topology(key)}
    return request | {"podIndexLabel": INDEX, "subGroupIndexLabel": "jobset.sigs.k8s.io/job-index", "subGroupCount": 1}


def _eventually(check: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _KUEUE_S
    while not check():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True
