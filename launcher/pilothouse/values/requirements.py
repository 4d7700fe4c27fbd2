"""What rendered manifests need from a cluster."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pilothouse.clients.kube_kinds import Object, dig, name_of
from pilothouse_keeper.objects import GPU as GPU

CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
_TOPOLOGY = "kueue.x-k8s.io/podset-"


@dataclass(frozen=True, kw_only=True)
class PodSet:
    """The pods of one replicated job."""

    name: str
    count: int
    template: Object

    @property
    def spec(self) -> Object:
        return dict(self.template["spec"])

    def topology(self, key: str) -> str:
        return str(dig(self.template, "metadata", "annotations", _TOPOLOGY + key, default=""))

    @property
    def levels(self) -> list[str]:
        """The node labels that its topology request names."""
        keys = ("required-topology", "preferred-topology", "slice-required-topology")
        return [level for level in map(self.topology, keys) if level]

    def requests(self) -> dict[str, float]:
        """One pod's requests. A missing request equals its limit. Zeros are kept: Kueue picks a flavor by them."""
        total: dict[str, float] = {}
        for container in self.spec["containers"]:
            resources = container.get("resources") or {}
            for name, text in {**(resources.get("limits") or {}), **(resources.get("requests") or {})}.items():
                total[name] = total.get(name, 0) + quantity(text)
        return total


def quantity(text: object) -> float:
    from kubernetes.utils.quantity import parse_quantity

    try:
        return float(parse_quantity(text))
    except (ValueError, TypeError, ArithmeticError):
        return 0  # the dry run reports it


def pod_sets(jobset: Object) -> list[PodSet]:
    return [
        PodSet(
            name=job["name"],
            count=job.get("replicas", 1) * job["template"]["spec"].get("parallelism", 1),
            template=job["template"]["spec"]["template"],
        )
        for job in jobset["spec"]["replicatedJobs"]
    ]


def devices(pods: PodSet, objects: list[Object]) -> Counter[str]:
    """How many devices of each class one pod claims."""
    by_template: dict[str, Counter[str]] = {}
    for document in objects:
        if document["kind"] == "ComputeDomain":
            by_template[document["spec"]["channel"]["resourceClaimTemplate"]["name"]] = Counter([CHANNEL_CLASS])
        elif document["kind"] == "ResourceClaimTemplate":
            asked = [request["exactly"] for request in document["spec"]["spec"]["devices"]["requests"]]
            by_template[name_of(document)] = Counter({r["deviceClassName"]: r.get("count", 1) for r in asked})
    names = (claim.get("resourceClaimTemplateName") for claim in pods.spec.get("resourceClaims") or [])
    return sum((by_template.get(name, Counter()) for name in names), Counter())


def references(all_pods: list[PodSet], field: str) -> dict[str, set[str]]:
    """The keys that the pods' variables need, by object name. `field` is `secretKeyRef` or `configMapKeyRef`."""
    found: dict[str, set[str]] = {}
    containers = [container for pods in all_pods for container in pods.spec["containers"]]
    for container in containers:
        for variable in container.get("env") or []:
            reference = dig(variable, "valueFrom", field, default={})
            is_needed = not reference.get("optional") and variable["name"] != "JOB_UUID"  # the controller writes that
            if reference.get("name") and reference.get("key") and is_needed:
                found.setdefault(str(reference["name"]), set()).add(str(reference["key"]))
    return found


def volumes(all_pods: list[PodSet], source: str) -> Iterator[Any]:
    """The settings of each volume with that source, such as `csi`."""
    return (volume[source] for pods in all_pods for volume in pods.spec.get("volumes") or [] if source in volume)


def claim_names(all_pods: list[PodSet]) -> list[str]:
    return sorted({source["claimName"] for source in volumes(all_pods, "persistentVolumeClaim")})
