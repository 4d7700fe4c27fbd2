"""The Kubernetes kinds that we use, and helpers to read their JSON. Those that the keeper also needs are its own."""

from pilothouse_keeper.objects import EVENT as EVENT
from pilothouse_keeper.objects import NODE as NODE
from pilothouse_keeper.objects import POD as POD
from pilothouse_keeper.objects import WORKLOAD as WORKLOAD
from pilothouse_keeper.objects import Kind as Kind
from pilothouse_keeper.objects import Object as Object
from pilothouse_keeper.objects import condition as condition
from pilothouse_keeper.objects import dig as dig
from pilothouse_keeper.objects import label as label
from pilothouse_keeper.objects import name_of as name_of


def _kueue(plural: str, *older: str, namespaced: bool = False) -> Kind:
    return Kind(plural, "kueue.x-k8s.io", ("v1beta2", "v1beta1", *older), namespaced)


SECRET = Kind("secrets")
CONFIG_MAP = Kind("configmaps")
SERVICE_ACCOUNT = Kind("serviceaccounts")
PVC = Kind("persistentvolumeclaims")
VOLUME = Kind("persistentvolumes", namespaced=False)
SERVICE = Kind("services")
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
POD_MONITORING = Kind("podmonitorings", "monitoring.googleapis.com")
LOCAL_QUEUE = _kueue("localqueues", namespaced=True)
CLUSTER_QUEUE = _kueue("clusterqueues")
FLAVOR = _kueue("resourceflavors")
TOPOLOGY = _kueue("topologies", "v1alpha1")
WORKLOAD_PRIORITY = _kueue("workloadpriorityclasses")


def kind_of(document: Object) -> Kind:
    """The kind of a manifest that the chart renders. All of those are namespaced, and their plurals end in one s."""
    group, _, version = document["apiVersion"].rpartition("/")
    return Kind(document["kind"].lower().removesuffix("s") + "s", group, (version,))
