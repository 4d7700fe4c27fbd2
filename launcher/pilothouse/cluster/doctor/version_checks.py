"""Versions and add-ons that let a run start and make it fail later. A check that does not apply finds nothing."""

import re
from collections import Counter
from typing import Literal

from pilothouse.clients.kube_kinds import Object, dig, label
from pilothouse.cluster.doctor.installation import KueueSetup, dotted
from pilothouse.status.findings import ADMIN_PAGE, Finding
from pilothouse.values.requirements import PodSet
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run

DNS_CACHE = "addon.gke.io/node-local-dns-ds-ready"
KUBE_DNS_PODS = 1000
_POD_IDENTITY_FROM = (1, 33, 3, 1226000)
_DRIVER_VERSION = "cloud.google.com/cuda.driver-version.full"  # an annotation, from GKE's device plugin


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", text)))


def gke_versions(nodes: list[Object]) -> list[str]:
    versions = (dig(node, "status", "nodeInfo", "kubeletVersion", default="") for node in nodes)
    return [version for version in versions if "-gke." in version]


def _oldest_gke(nodes: list[Object]) -> str:
    return min(gke_versions(nodes), key=numbers, default="")


def check_dra_driver(version: tuple[int, ...], run: Run) -> list[Finding]:
    if not version:
        return []
    if not (25, 0) <= version < (25, 8):  # 25.12 was followed by 0.4
        return [Finding("dra-driver", "ok", f"NVIDIA's DRA driver {dotted(version)} lets a run change nodes")]
    message = (
        f"NVIDIA's DRA driver {dotted(version)} keeps a run's first set of nodes, so the run loses NVLink between "
        "nodes if one is replaced"
    )
    fix = f"upgrade it to 25.8.0 or later; see {ADMIN_PAGE}"
    return [Finding("dra-driver", "error" if run.mode == "train" and run.nodes > 1 else "warning", message, fix)]


def check_node_replacement(kueue: tuple[int, ...], run: Run) -> list[Finding]:
    if not (kueue and kueue < (0, 17) and run.mode == "train"):
        return []
    message = (
        f"Kueue {dotted(kueue)} does not replace a tainted or cordoned node, so a restart goes back to the bad node"
    )
    return [Finding("node-replacement", "warning", message, f"upgrade Kueue to 0.17 or later; see {ADMIN_PAGE}")]


def check_admission_gate(kueue: KueueSetup, run: Run) -> list[Finding]:
    """Whether a stage can wait its turn outside the queue. AdmissionGatedBy is alpha from 0.17, and on from 0.19."""
    if len(run.stages) < 2:
        return []
    check, gate = "stage-gates", kueue.gates.get("AdmissionGatedBy")
    level: Literal["warning", "error"] = "warning"
    harm = "the training is admitted early, and its GPUs idle until its turn"
    if sum(stage.gpus_per_node > 0 for stage in run.stages) > 1:
        level, harm = "error", "a later stage may take the GPUs that an earlier one needs, and both would wait for ever"
    turn_on = "set `featureGates: {AdmissionGatedBy: true}` in Kueue's configuration, and restart Kueue"
    if kueue.version and kueue.version < (0, 17):
        message = f"Kueue {dotted(kueue.version)} cannot hold a stage back: {harm}"
        return [Finding(check, level, message, f"upgrade Kueue to 0.19 or later; see {ADMIN_PAGE}")]
    if gate or (gate is None and kueue.version >= (0, 19)):
        return [Finding(check, "ok", "Kueue gives a stage no quota until its turn")]
    fix = turn_on if gate is False else f"upgrade Kueue to 0.19 or later; or on 0.17 and 0.18, {turn_on}"
    if gate is False or (kueue.version and kueue.config is not None):
        return [Finding(check, level, f"Kueue's feature gate AdmissionGatedBy is off: {harm}", fix)]
    message = f"Kueue's version or configuration could not be read. If its gate AdmissionGatedBy is off, {harm}"
    return [Finding(check, "unknown", message, fix)]


def check_dns_cache(pods: PodSet, nodes: list[Object], upstream: str) -> list[Finding]:
    """`upstream` is the address of the Service kube-dns-upstream, if it could be read."""
    cached = any(label(node, DNS_CACHE) == "true" for node in nodes)
    if not cached or pods.spec.get("dnsPolicy") != "ClusterFirstWithHostNet":
        return []
    message = "the nodes run NodeLocal DNSCache, and with Dataplane V2 that leaves pods on the host network without DNS"
    address = upstream or "$(kubectl get service -n kube-system kube-dns-upstream -o jsonpath='{.spec.clusterIP}')"
    return [Finding("dns", "warning", message, f"--set network.dnsConfig.nameservers={address}")]


def check_dns_size(pods: PodSet, nodes: list[Object]) -> list[Finding]:
    if pods.count <= KUBE_DNS_PODS or numbers(_oldest_gke(nodes)) >= (1, 36):
        return []
    message = (
        f"before GKE 1.36 kube-dns knows only {KUBE_DNS_PODS:,} of the {pods.count:,} pods, and rank 0 may be missing"
    )
    switch = "gcloud container clusters update CLUSTER --location LOCATION --cluster-dns clouddns"
    fix = f"nothing, with Cloud DNS; else upgrade, or `{switch}`"
    return [Finding("dns", "warning", message, fix)]


def check_gpu_driver(run: Run, nodes: list[Object]) -> list[Finding]:
    plugin = run.network.plugin
    versions = (dig(node, "metadata", "annotations", _DRIVER_VERSION, default="") for node in nodes)
    found = Counter(".".join(re.findall(r"\d{1,9}", version)) for version in versions if numbers(version))
    if not (plugin.oldest_driver and found):
        return []
    old = sorted((version for version in found if numbers(version) < numbers(plugin.oldest_driver)), key=numbers)
    if not old:
        return [Finding("gpu-driver", "ok", f"driver {min(found, key=numbers)} is new enough for {plugin.name}")]
    message = (
        f"{plugin.name} needs GPU driver {plugin.oldest_driver} or later, and {', '.join(old)} is on "
        f"{counted(sum(found[version] for version in old), 'node')}"
    )
    fix = f"upgrade the node pool, with gpu-driver-version=latest; or use an older image and network.{plugin.value}"
    return [Finding("gpu-driver", "warning", message, fix)]


def check_pod_identity(pods: PodSet, nodes: list[Object]) -> list[Finding]:
    asked = any(
        dig(volume, "csi", "volumeAttributes", "hostNetworkPodKSA") == "true" for volume in pods.spec["volumes"]
    )
    version = _oldest_gke(nodes)
    if not (asked and version and numbers(version) < _POD_IDENTITY_FROM):
        return []
    message = (
        f"on GKE {version}, pods on the host network reach buckets as their nodes' account, which is often read-only"
    )
    fix = "upgrade to 1.33.3-gke.1226000, set network.mode=multinic, or grant that account the bucket"
    return [Finding("bucket", "warning", message, fix)]
