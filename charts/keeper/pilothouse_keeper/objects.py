"""Kubernetes objects as plain JSON, and the kinds that the keeper uses."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

Object = dict[str, Any]

OURS = "app.kubernetes.io/part-of=pilothouse"
RELEASE = "app.kubernetes.io/instance"
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
JOBSET_UID = "jobset.sigs.k8s.io/jobset-uid"
STAGE = "jobset.sigs.k8s.io/replicatedjob-name"
ATTEMPT = "jobset.sigs.k8s.io/restart-attempt"
INDEX = "batch.kubernetes.io/job-completion-index"
JOB_UID = "kueue.x-k8s.io/job-uid"
ADMISSION_GATE = "kueue.x-k8s.io/admission-gated-by"  # on a Workload that waits its turn in a release's chain
HOSTNAME = "kubernetes.io/hostname"
GPU = "nvidia.com/gpu"
CONTAINER = "workload"  # the one that runs the supervisor
ALIVE = "status.phase!=Succeeded,status.phase!=Failed"


@dataclass(frozen=True)
class Kind:
    plural: str
    group: str = ""
    versions: tuple[str, ...] = ("v1",)  # those that we can read, best first
    namespaced: bool = True

    def path(self, version: str, namespace: str = "", *rest: str) -> list[str]:
        """The parts of a URL's path. With no namespace, it spans them all."""
        parts = ["apis", self.group, version] if self.group else ["api", version]
        if self.namespaced and namespace:
            parts += ["namespaces", namespace]
        return [*parts, self.plural, *filter(None, rest)]


POD = Kind("pods")
EVENT = Kind("events")
NODE = Kind("nodes", namespaced=False)
WORKLOAD = Kind("workloads", "kueue.x-k8s.io", ("v1beta2", "v1beta1"))


def dig(tree: Any, *keys: str, default: Any = None) -> Any:
    """tree[key][key]..., or `default` where one is absent or null."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return default if tree is None else tree


def name_of(document: Object) -> str:
    return str(document["metadata"]["name"])


def label(document: Object | None, key: str) -> str:
    return str(dig(document, "metadata", "labels", key, default=""))


def annotation(document: Object | None, key: str) -> str:
    return str(dig(document, "metadata", "annotations", key, default=""))


def condition(document: Object | None, name: str, status: str = "True") -> Object | None:
    """The condition of that type, if it has that status."""
    conditions = dig(document, "status", "conditions", default=[])
    return next((c for c in conditions if c.get("type") == name and c.get("status") == status), None)


def whole(text: object) -> int:
    """A count in a label, an annotation or a GPU quantity. Anything else is 0."""
    return int(str(text)) if str(text).isdecimal() and len(str(text)) < 19 else 0


def unix(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0.0


def stamp(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"


def not_ready_since(node: Object) -> float:
    """0 for a node that is ready."""
    down = condition(node, "Ready", "Unknown") or condition(node, "Ready", "False")
    if not down:
        return 0.0
    return unix(down.get("lastTransitionTime") or node["metadata"]["creationTimestamp"])


def boot_id(node: Object) -> str:
    return str(dig(node, "status", "nodeInfo", "bootID", default=""))


def offered_gpus(node: Object) -> int:
    return whole(dig(node, "status", "allocatable", GPU))


def created_at(document: Object) -> float:
    return unix(document["metadata"].get("creationTimestamp"))


def is_live(pod: Object) -> bool:
    """It has not ended, and nobody has asked it to."""
    return not has_ended(pod) and not pod["metadata"].get("deletionTimestamp")


def node_of(pod: Object) -> str:
    """Where it runs, or else where Kueue has pinned it."""
    return str(dig(pod, "spec", "nodeName") or dig(pod, "spec", "nodeSelector", HOSTNAME, default=""))


def has_ended(pod: Object) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def container_statuses(pod: Object) -> list[Object]:
    """Init containers and sidecars first."""
    return [
        *dig(pod, "status", "initContainerStatuses", default=[]),
        *dig(pod, "status", "containerStatuses", default=[]),
    ]


def failed_container(pod: Object) -> tuple[str, Object]:
    """The name and `terminated` state of the container that failed the pod. The state is empty if none has failed."""
    for status in reversed(container_statuses(pod)):  # sidecars are listed before it, and are killed after it
        state = dig(status, "state", "terminated", default={})
        if state.get("exitCode"):
            return status["name"], state
    return CONTAINER, {}


def main_status(pod: Object) -> Object:
    """Of the container that runs the supervisor."""
    statuses = dig(pod, "status", "containerStatuses", default=[])
    return next((each for each in statuses if each.get("name") == CONTAINER), {})


def image_id(pod: Object) -> str:
    return str(main_status(pod).get("imageID", ""))


def gpus_of(pod: Object) -> int:
    return sum(whole(dig(container, "resources", "limits", GPU)) for container in pod["spec"]["containers"])


def failing_sidecar(pod: Object) -> Object | None:
    """The status of a sidecar that has twice failed to start. The kubelet tries for ever, and the pod never fails."""
    if dig(pod, "status", "phase") != "Pending" or pod["metadata"].get("deletionTimestamp"):
        return None
    statuses = dig(pod, "status", "initContainerStatuses", default=[])
    return next(
        (status for status in statuses if status.get("restartCount", 0) >= 2 and not status.get("started")), None
    )
