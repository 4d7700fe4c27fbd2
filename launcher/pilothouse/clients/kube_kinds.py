"""The Kubernetes kinds that we read or write, and reading their JSON."""

from dataclasses import dataclass
from typing import Any

Object = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    plural: str
    group: str = ""
    versions: tuple[str, ...] = ("v1",)  # those that we can read, best first
    namespaced: bool = True


def _kueue(plural: str, *older: str, namespaced: bool = False) -> Kind:
    return Kind(plural, "kueue.x-k8s.io", ("v1beta2", "v1beta1", *older), namespaced)


POD = Kind("pods")
EVENT = Kind("events")
SECRET = Kind("secrets")
CONFIG_MAP = Kind("configmaps")
SERVICE_ACCOUNT = Kind("serviceaccounts")
PVC = Kind("persistentvolumeclaims")
NODE = Kind("nodes", namespaced=False)
NAMESPACE = Kind("namespaces", namespaced=False)
JOB = Kind("jobs", "batch")
DEPLOYMENT = Kind("deployments", "apps")
CSI_DRIVER = Kind("csidrivers", "storage.k8s.io", namespaced=False)
PRIORITY_CLASS = Kind("priorityclasses", "scheduling.k8s.io", namespaced=False)
ACCESS_REVIEW = Kind("selfsubjectaccessreviews", "authorization.k8s.io", namespaced=False)
CLAIM_TEMPLATE = Kind("resourceclaimtemplates", "resource.k8s.io")
DEVICE_CLASS = Kind("deviceclasses", "resource.k8s.io", ("v1", "v1beta2", "v1beta1"), namespaced=False)
JOBSET = Kind("jobsets", "jobset.x-k8s.io", ("v1alpha2",))
COMPUTE_DOMAIN = Kind("computedomains", "resource.nvidia.com", ("v1beta1",))
WORKLOAD = _kueue("workloads", namespaced=True)
LOCAL_QUEUE = _kueue("localqueues", namespaced=True)
CLUSTER_QUEUE = _kueue("clusterqueues")
FLAVOR = _kueue("resourceflavors")
TOPOLOGY = _kueue("topologies", "v1alpha1")
WORKLOAD_PRIORITY = _kueue("workloadpriorityclasses")


def kind_of(document: Object) -> Kind:
    """The kind of a manifest that the chart renders. All of those are namespaced and have a regular plural."""
    group, _, version = document["apiVersion"].rpartition("/")
    return Kind(document["kind"].lower() + "s", group, (version,))


def dig(tree: Any, *keys: str, default: Any = None) -> Any:
    """tree[key][key]..., or `default` where one is absent or null."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return default if tree is None else tree


def name_of(document: Object) -> str:
    return str(document["metadata"]["name"])


def label(document: Object | None, key: str) -> str:
    return str(dig(document, "metadata", "labels", key, default=""))


def condition(document: Object | None, name: str, status: str = "True") -> Object | None:
    """The condition of that type, if it has that status."""
    conditions = dig(document, "status", "conditions", default=[])
    return next((c for c in conditions if c.get("type") == name and c.get("status") == status), None)
