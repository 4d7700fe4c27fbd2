"""JobSet, Kueue, the DRA driver and the keeper: their versions and configuration, as far as the user may read them."""

import re
from dataclasses import dataclass, field

from pilothouse.clients.kube import ALL_NAMESPACES, Cluster, Forbidden, unless_forbidden
from pilothouse.clients.kube_kinds import CONFIG_MAP, DEPLOYMENT, Object, condition, dig
from pilothouse.errors import InputError
from pilothouse.status.findings import ADMIN_PAGE, Finding
from pilothouse.yaml_files import parse_yaml
from pilothouse_keeper.repairs import COMPONENT

KUEUE_CONFIG = "kueue-manager-config"
DRA_CONTROLLERS = ("nvidia-dra-driver-gpu-controller", "dra-driver-nvidia-gpu-controller")  # renamed in 0.4
# Product -> the oldest release that has what the chart asks of it, and what that is.
OLDEST = {
    "JobSet": ((0, 10), "failure rules that match exit codes"),
    "Kueue": ((0, 13), "placement of slices in racks"),
}


@dataclass(frozen=True, kw_only=True)
class Controller:
    product: str
    version: tuple[int, ...] = ()  # empty if it could not be read
    deployment: Object | None = None


@dataclass(frozen=True, kw_only=True)
class KueueSetup:
    version: tuple[int, ...] = ()
    config: Object | None = None  # None if it could not be found or read
    forbidden: bool = False
    gates: dict[str, bool] = field(default_factory=dict)

    def resources(self, key: str) -> list[Object]:
        return [entry for entry in dig(self.config, "resources", key, default=[]) if isinstance(entry, dict)]

    @property
    def mappings(self) -> dict[str, str]:
        """Device class -> the resource that it counts as."""
        entries = self.resources("deviceClassMappings")
        return {name: str(entry.get("name")) for entry in entries for name in entry.get("deviceClassNames") or []}

    @property
    def counts_devices(self) -> bool | None:
        """Whether a pod's device claims must be mapped. None if that depends on a version that is not known."""
        gate = self.gates.get("KueueDRAIntegration", self.gates.get("DynamicResourceAllocation"))
        if gate is not None:
            return gate
        if self.version:
            return self.version >= (0, 18)
        return True if self.mappings else None

    @property
    def refuses_devices(self) -> bool:
        """With its DRA integration turned off, Kueue 0.18 and later admit no pod that has a claim."""
        off = self.gates.get("KueueDRAIntegration") is False
        return off and self.gates.get("KueueDRARejectWorkloadsWhenDRADisabled", True)

    def ignores(self, resource: str) -> bool:
        """Whether a ClusterQueue need not cover the resource."""
        prefixes = tuple(map(str, dig(self.config, "resources", "excludeResourcePrefixes", default=[])))
        replaced = [t.get("input") for t in self.resources("transformations") if t.get("strategy") == "Replace"]
        return resource.startswith(prefixes) or resource in replaced


def find_controller(cluster: Cluster, product: str) -> Controller:
    name, namespace = f"{product.lower()}-controller-manager", f"{product.lower()}-system"
    deployment = unless_forbidden(lambda: cluster.get(DEPLOYMENT, name, namespace), None)
    if not deployment:
        labels = f"app.kubernetes.io/name={product.lower()},control-plane=controller-manager"
        elsewhere = unless_forbidden(lambda: cluster.items(DEPLOYMENT, labels=labels, namespace=ALL_NAMESPACES), [])
        deployment = next(iter(elsewhere), None)
    return Controller(product=product, version=_version(deployment, product.lower()), deployment=deployment)


def find_dra_driver(cluster: Cluster) -> tuple[int, ...]:
    """Its version, or () if it is not found. Listing by name works with a Role that names only these Deployments."""
    for name in DRA_CONTROLLERS:
        found = cluster.items(DEPLOYMENT, fields=f"metadata.name={name}", namespace=ALL_NAMESPACES)
        version = _version(found[0], "") if found else ()
        if version:
            return version
    return ()


def _version(deployment: Object | None, word: str) -> tuple[int, ...]:
    """From the tag of the first image that has the word in its name."""
    images = [c.get("image", "") for c in _containers(deployment) if word in c.get("image", "")]
    match = re.search(r":v?(\d+)\.(\d+)\.(\d+)", " ".join(images))
    return tuple(map(int, match.groups())) if match else ()


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _containers(deployment: Object | None) -> list[Object]:
    return list(dig(deployment, "spec", "template", "spec", "containers", default=[]))


def _arguments(deployment: Object | None) -> list[str]:
    return [word for container in _containers(deployment) for word in container.get("args") or []]


def read_kueue_setup(cluster: Cluster, kueue: Controller) -> KueueSetup:
    volumes = dig(kueue.deployment, "spec", "template", "spec", "volumes", default=[])
    name = next((volume["configMap"]["name"] for volume in volumes if "configMap" in volume), KUEUE_CONFIG)
    namespace = dig(kueue.deployment, "metadata", "namespace", default="kueue-system")
    arguments = " ".join(_arguments(kueue.deployment))
    gates = {gate: value == "true" for gate, value in re.findall(r"(\w+)=(true|false)", arguments)}
    try:
        text = dig(cluster.get(CONFIG_MAP, name, namespace), "data", "controller_manager_config.yaml")
        config = None if text is None else (parse_yaml(text, name) or {})
    except (Forbidden, InputError) as error:
        return KueueSetup(version=kueue.version, forbidden=isinstance(error, Forbidden), gates=gates)
    return KueueSetup(version=kueue.version, config=config, gates=gates | dig(config, "featureGates", default={}))


def check_controller(controller: Controller, api: str) -> Finding:
    product, check = controller.product, controller.product.lower()
    oldest, feature = OLDEST[product]
    version = dotted(controller.version)
    if controller.version and controller.version < oldest:
        fix = f"upgrade {product} to {oldest[0]}.{oldest[1]} or later; see {ADMIN_PAGE}"
        return Finding(check, "warning", f"{product} {version} has no {feature}", fix)
    if condition(controller.deployment, "Available", "False"):
        fix = f"kubectl describe deployment -n {dig(controller.deployment, 'metadata', 'namespace')}"
        return Finding(check, "warning", f"{product}'s controller is not running, so nothing will start", fix)
    if not version:
        return Finding(check, "ok", f"{api} is served; the controller's version could not be read")
    return Finding(check, "ok", f"{product} {version} serves {api}")


def find_keeper(cluster: Cluster) -> Object | None:
    """Its Deployment. Raises Forbidden if the user may not look for it even in its usual namespace."""
    try:  # listing by name works with a Role that names only this Deployment
        found = cluster.items(DEPLOYMENT, fields=f"metadata.name={COMPONENT}", namespace=ALL_NAMESPACES)
    except Forbidden:
        return cluster.get(DEPLOYMENT, COMPONENT, "pilothouse")
    return found[0] if found else None


def check_keeper(keeper: Object | None, namespace: str) -> Finding:
    def warning(what: str, fix: str) -> Finding:
        return Finding("keeper", "warning", f"{what}, so a dead or bad node will stop the run until someone acts", fix)

    if not keeper:
        return warning(
            "the cluster has no keeper", "helm install keeper charts/keeper -n pilothouse --create-namespace"
        )
    flags = _arguments(keeper)
    namespaces = [word.partition("=")[2] for word in flags if word.startswith("--namespace=")]
    if namespaces and namespace not in namespaces:
        return warning(
            f"the keeper does not look after namespace {namespace}", "have it added to the keeper's `namespaces`"
        )
    if "--dry-run" in flags:
        return warning("the keeper is in a dry run", "have it upgraded with --set dryRun=false")
    if not dig(keeper, "status", "availableReplicas"):
        return warning("the keeper is not running", f"kubectl describe pods -n {keeper['metadata']['namespace']}")
    return Finding("keeper", "ok", f"the keeper looks after namespace {namespace}")
