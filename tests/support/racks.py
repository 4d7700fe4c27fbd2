"""Nodes, a run's pods and its Workload as JSON, shaped like those of the real controllers."""

import itertools

from pilothouse_keeper.objects import ATTEMPT, GPU, HOSTNAME, INDEX, JOB_UID, JOBSET_NAME, JOBSET_UID, stamp
from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.supervisor.verdict import termination_of

RACK = "cloud.google.com/gce-topology-subblock"
LONG_AGO = "2026-01-01T00:00:00Z"
_NUMBERS = itertools.count()


def _metadata(name, at, **more):
    number = next(_NUMBERS)
    return {"name": name, "uid": f"uid-{number}", "resourceVersion": str(number), "creationTimestamp": at, **more}


def ready(status="True", since=LONG_AGO):
    return {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": since}]}


def node(name):
    """Its rack is its name without the last character."""
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": _metadata(name, LONG_AGO, labels={HOSTNAME: name, RACK: name[:-1], "accelerator": "gb200"}),
        "spec": {"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}]},
        "status": {"allocatable": {GPU: "4"}, "capacity": {GPU: "4"}, **ready()},
    }


def pod(on, index, at, *, run="x", uid="", namespace="team", attempt=0, slice_size=2):
    labels = {JOBSET_NAME: run, JOBSET_UID: uid or f"uid-{run}", ATTEMPT: str(attempt), INDEX: str(index)}
    slices = {
        "kueue.x-k8s.io/podset-slice-size": str(slice_size),
        "kueue.x-k8s.io/podset-slice-required-topology": RACK,
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": _metadata(
            f"{run}-{index}-{next(_NUMBERS)}",
            stamp(at),
            namespace=namespace,
            labels=labels | {"app.kubernetes.io/part-of": "pilothouse"},
            annotations=slices if slice_size else {},
        ),
        "spec": {
            "nodeName": on,
            "nodeSelector": {"accelerator": "gb200", HOSTNAME: on},
            "tolerations": [{"key": GPU, "operator": "Exists"}],
            "containers": [{"name": "workload", "image": "image", "resources": {"limits": {GPU: "4"}}}],
        },
        "status": {"phase": "Running"},
    }


def failed(at, cause="", on="", code=1, alike=(), evidence="the line"):
    """A pod's status, with the supervisor's termination message if there is a cause."""
    failure = Failure(cause=cause, kind="fault", summary="It failed.", evidence=evidence, pod="p", node=on, rank=3)
    ended = Exit(outcome="failed", code=code, finished_at=at, failure=failure, alike=tuple(alike))
    message = termination_of(ended).text() if cause else ""
    state = {"terminated": {"exitCode": code, "finishedAt": stamp(at), "message": message}}
    container = {"name": "workload", "image": "image", "imageID": "", "ready": False, "restartCount": 0, "state": state}
    return {"phase": "Failed", "containerStatuses": [container]}


def refused():
    """The status of a pod that waited for a node that Kueue has marked as failed."""
    return {"phase": "Failed", "conditions": [{"type": "TerminatedByKueue", "status": "True"}]}


def gated(pod):
    """The same pod, before Kueue has placed it."""
    spec = pod["spec"] | {
        "nodeSelector": {"accelerator": "gb200"},
        "schedulingGates": [{"name": "kueue.x-k8s.io/topology"}],
    }
    del spec["nodeName"]
    return pod | {"spec": spec, "status": {"phase": "Pending"}}


def without_sidecar(restarts):
    """The status of a pod whose daemon never passes its start-up probe."""
    sidecar = {"name": "tcpxo-daemon", "restartCount": restarts, "started": False, "state": {"running": {}}}
    return {"phase": "Pending", "initContainerStatuses": [sidecar]}


def workload(nodes, run="x", uid="", namespace="team"):
    names = {
        "domainCount": len(nodes),
        "podCounts": {"universal": 1},
        "valuesPerLevel": [{"individual": {"roots": [*nodes]}}],
    }
    placed = {
        "name": "workload",
        "resourceUsage": {GPU: "8"},
        "topologyAssignment": {"levels": [HOSTNAME], "slices": [names]},
    }
    ours = {"labels": {"app.kubernetes.io/part-of": "pilothouse"}}
    template = {"metadata": ours, "spec": {"containers": [{"name": "workload", "image": "image"}]}}
    return {
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": "Workload",
        "metadata": _metadata(f"jobset-{run}", LONG_AGO, namespace=namespace, labels={JOB_UID: uid or f"uid-{run}"}),
        "spec": {"queueName": "a4x", "podSets": [{"name": "workload", "count": len(nodes), "template": template}]},
        "status": {"admission": {"clusterQueue": "a4x", "podSetAssignments": [placed]}},
    }
