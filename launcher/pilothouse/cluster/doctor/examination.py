"""Running all the doctor's checks. This module reads the cluster, and the *_checks modules beside it decide."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.bucket_policy import read_policies
from pilothouse.clients.kube import ApiError, Cluster, Forbidden, unless_forbidden
from pilothouse.clients.kube_kinds import Kind, Object, dig, label, name_of
from pilothouse.cluster.doctor import (
    access_checks,
    bucket_checks,
    evaluator_checks,
    installation,
    maintenance_checks,
    node_checks,
    queue_checks,
    version_checks,
)
from pilothouse.cluster.doctor.access_checks import guarded
from pilothouse.cluster.doctor.bucket_checks import GCS_DRIVER
from pilothouse.cluster.doctor.object_checks import ObjectChecks
from pilothouse.status.findings import ADMIN_PAGE, Finding, unknown
from pilothouse.status.jobsets import stages_of
from pilothouse.status.snapshot import QUEUE
from pilothouse.values import requirements
from pilothouse.values.phases import each_once
from pilothouse.values.rendering import Rendered

_DRIVER_FIXES = {
    GCS_DRIVER: "gcloud container clusters update CLUSTER --location LOCATION --update-addons GcsFuseCsiDriver=ENABLED",
    requirements.CHANNEL_CLASS: f"install NVIDIA's DRA driver for GPUs; see {ADMIN_PAGE}",
    "mrdma.google.com": "turn on DRANET for the node pool, or set network.mode to host or multinic",
}
_THREADS = 4  # the kubernetes package keeps at least this many connections


def examine(cluster: Cluster, rendered: Rendered) -> list[Finding]:
    """Every finding, the good ones too. It changes nothing on the cluster."""
    doctor = _Doctor(cluster, rendered)
    namespace = guarded("namespace", f"namespace {cluster.namespace}", doctor.check_namespace)
    if namespace[0].level == "error":  # the checks of what is in it would all fail for that reason
        return [*doctor.check_apis(), *namespace]
    checks = (
        doctor.check_apis,
        lambda: namespace,
        lambda: access_checks.check_permissions(cluster, rendered),
        lambda: guarded("queue", f"LocalQueue {doctor.queue_name}", doctor.check_queue),
        doctor.check_mappings,
        doctor.check_stage_gates,
        lambda: unless_forbidden(doctor.check_default_queue, []),
        lambda: guarded("nodes", "the nodes", doctor.check_nodes),
        lambda: guarded("keeper", "the keeper's Deployment", doctor.check_keeper),
        lambda: guarded("evaluator", "the evaluator's queue or claims", doctor.check_evaluator),
        doctor.check_maintenance,
        doctor.check_drivers,
        lambda: guarded("dra-driver", "the version of NVIDIA's DRA driver", doctor.check_dra_driver),
        doctor.check_versions,
        doctor.check_buckets,
        ObjectChecks(cluster, rendered, doctor.all_pods, doctor.trainers).check,
        lambda: unless_forbidden(lambda: access_checks.check_names(cluster, rendered), []),
        lambda: access_checks.dry_run(cluster, rendered),
    )
    with ThreadPoolExecutor(_THREADS) as pool:
        return [finding for findings in pool.map(lambda check: check(), checks) for finding in findings]


def examine_all(cluster: Cluster, parts: Sequence[Rendered]) -> list[Finding]:
    """For a run, or for the phases of a programme. What several phases have in common is given once."""
    found = each_once({part.run.phase.name: examine(cluster, part) for part in parts})
    findings = [replace(finding, message=whose + finding.message) for whose, finding in found]
    order = [finding.check for finding in findings]
    return sorted(findings, key=lambda each: order.index(each.check)) if len(parts) > 1 else findings


def read_queue(cluster: Cluster, local_queue: Object | None) -> queue_checks.Queue | None:
    name = dig(local_queue, "spec", "clusterQueue")
    cluster_queue = cluster.get(kinds.CLUSTER_QUEUE, name) if name else None
    if not cluster_queue:
        return None
    flavors, topologies = (_by_name(cluster, kind) for kind in (kinds.FLAVOR, kinds.TOPOLOGY))
    return queue_checks.Queue(cluster_queue=cluster_queue, flavors=flavors, topologies=topologies)


def _by_name(cluster: Cluster, kind: Kind) -> dict[str, Object]:
    return {name_of(item): item for item in unless_forbidden(lambda: cluster.items(kind), [])}


class _Doctor:
    """The checks, and a cache of the objects that several of them read."""

    def __init__(self, cluster: Cluster, rendered: Rendered) -> None:
        self.cluster, self.rendered = cluster, rendered
        self.all_pods = stages_of(rendered.jobsets)
        if rendered.evaluator:
            self.all_pods.append(evaluator_checks.pods_of(rendered.evaluator))
        self.queued_pods = stages_of([jobset for jobset in rendered.jobsets if label(jobset, QUEUE)])
        self.trainers = next(pods for pods in self.all_pods if pods.name == rendered.run.training_stage.name)
        self.device_classes = sorted(
            {name for pods in self.all_pods for name in requirements.devices(pods, rendered.objects)}
        )
        self.queue_name = label(rendered.jobset, QUEUE)
        self.has_kueue = bool(cluster.version_of(kinds.LOCAL_QUEUE))
        self.train_mode = rendered.run.mode == "train"
        self.namespace_labels: dict[str, str] | None = None

    @functools.cached_property
    def kueue(self) -> installation.Controller:
        return installation.find_controller(self.cluster, "Kueue")

    @functools.cached_property
    def kueue_setup(self) -> installation.KueueSetup:
        return installation.read_kueue_setup(self.cluster, self.kueue)

    @functools.cached_property
    def nodes(self) -> list[Object]:
        try:
            return self.cluster.items(kinds.NODE, labels=node_checks.selector_of(self.trainers))
        except ApiError as error:
            if error.status == 400:  # no node can have such a label, and the dry run says why
                return []
            raise

    @functools.cached_property
    def local_queue(self) -> Object | None:
        return self.cluster.get(kinds.LOCAL_QUEUE, self.queue_name) if self.queue_name else None

    @functools.cached_property
    def queue(self) -> queue_checks.Queue | None:
        return read_queue(self.cluster, self.local_queue)

    def check_apis(self) -> list[Finding]:
        claims = kinds.CLAIM_TEMPLATE if self.rendered.of_kind("ResourceClaimTemplate") else kinds.DEVICE_CLASS
        domain = bool(self.rendered.of_kind("ComputeDomain"))
        managed = "turn on Google's managed Prometheus, or set metrics.podMonitoring=false"
        findings = []
        for product, kind, needed, fix in (
            ("JobSet", kinds.JOBSET, True, f"install JobSet; see {ADMIN_PAGE}"),
            ("Kueue", kinds.LOCAL_QUEUE, self.queue_name, f"install Kueue (see {ADMIN_PAGE}), or leave out --queue"),
            ("ComputeDomain", kinds.COMPUTE_DOMAIN, domain, _DRIVER_FIXES[requirements.CHANNEL_CLASS]),
            ("DRA", claims, self.device_classes, "upgrade the cluster to Kubernetes 1.34 or later"),
            ("PodMonitoring", kinds.POD_MONITORING, self.rendered.of_kind("PodMonitoring"), managed),
        ):
            if not needed:
                continue
            version = self.cluster.version_of(kind)
            api = f"{kind.group}/{version or kind.versions[0]}"
            if not version:
                findings.append(Finding(product.lower(), "error", f"the cluster has no {product} API ({api})", fix))
            elif product in installation.OLDEST:
                controller = self.kueue if product == "Kueue" else installation.find_controller(self.cluster, product)
                findings.append(installation.check_controller(controller, api))
            else:
                findings.append(Finding(product.lower(), "ok", f"{api} is served"))
        return findings

    def check_namespace(self) -> list[Finding]:
        name = self.cluster.namespace
        namespace = self.cluster.get(kinds.NAMESPACE, name)
        if not namespace:
            fix = f"kubectl create namespace {name}, or choose another with --namespace"
            return [Finding("namespace", "error", f"namespace {name} does not exist", fix)]
        self.namespace_labels = dig(namespace, "metadata", "labels", default={})
        # The dry run cannot show this: Pod Security rejects pods, but not their Jobs.
        level = label(namespace, "pod-security.kubernetes.io/enforce")
        if level in ("baseline", "restricted"):
            message = f"namespace {name} enforces the {level} Pod Security level, which forbids what RDMA needs"
            fix = f"kubectl label --overwrite namespace {name} pod-security.kubernetes.io/enforce=privileged"
            return [Finding("namespace", "warning", message, fix)]
        return [Finding("namespace", "ok", f"namespace {name} exists, in context {self.cluster.context}")]

    def check_queue(self) -> list[Finding]:
        if not self.has_kueue:
            return []
        if not self.local_queue:
            return self._without_local_queue()
        name = dig(self.local_queue, "spec", "clusterQueue")
        try:
            queue = self.queue
        except Forbidden:
            found = Finding("queue", "ok", f"LocalQueue {self.queue_name} exists")
            return [found, unknown("quota", f"ClusterQueue {name}")]
        if not queue:
            message = f"LocalQueue {self.queue_name} leads to ClusterQueue {name}, which does not exist yet"
            return [Finding("queue", "warning", message, f"have an administrator create it; see {ADMIN_PAGE}")]
        kueue, objects = self.kueue_setup, self.rendered.objects
        demands = [
            (pods, queue_checks.demand(pods, requirements.devices(pods, objects), kueue)) for pods in self.queued_pods
        ]
        return [
            queue_checks.check_open(queue, self.local_queue, self.namespace_labels),
            *queue_checks.check_quota(queue, demands, kueue),
            *(finding for pods in self.queued_pods for finding in queue_checks.check_topology(queue, pods)),
        ]

    def _without_local_queue(self) -> list[Finding]:
        others = ", ".join(_by_name(self.cluster, kinds.LOCAL_QUEUE))
        if not self.queue_name:
            message = "the run names no queue, so it takes GPUs outside Kueue's quota and placement"
            return [Finding("queue", "warning", message, f"pass --queue with one of {others}")] if others else []
        missing = f"namespace {self.cluster.namespace} has no LocalQueue {self.queue_name}"
        if others:
            return [Finding("queue", "error", missing, f"pass --queue with one of {others}")]
        fix = f"check --namespace, or have an administrator create it; see {ADMIN_PAGE}"
        return [Finding("queue", "warning", f"{missing}, so the run will wait for it", fix)]

    def check_mappings(self) -> list[Finding]:
        if not (self.has_kueue and self.queue_name and self.device_classes):
            return []
        return queue_checks.check_mappings(self.device_classes, self.kueue_setup)

    def check_stage_gates(self) -> list[Finding]:
        if not (self.has_kueue and self.queue_name):
            return []
        return version_checks.check_admission_gate(self.kueue_setup, self.rendered.run)

    def check_default_queue(self) -> list[Finding]:
        if not (self.has_kueue and self.rendered.of_kind("Deployment")) or self.queue_name == "default":
            return []
        queue = read_queue(self.cluster, self.cluster.get(kinds.LOCAL_QUEUE, "default"))
        return queue_checks.check_default_queue(queue, self.kueue_setup) if queue else []

    def check_maintenance(self) -> list[Finding]:
        if not self.train_mode:
            return []
        cluster, nodes = self.cluster, unless_forbidden(lambda: self.nodes, [])
        if not (cluster.context.startswith("gke_") or version_checks.gke_versions(nodes)):
            return []
        try:
            config = cluster.get(kinds.CONFIG_MAP, maintenance_checks.DISRUPTION_CONFIG, "kube-system")
            termination = maintenance_checks.check_graceful_termination(config, nodes)
        except Forbidden:
            termination = maintenance_checks.check_graceful_termination(None, nodes, forbidden=True)
        at_google = maintenance_checks.read_gke_cluster(cluster.context)
        return [termination, maintenance_checks.check_upgrades(at_google, nodes, time.time())]

    def check_nodes(self) -> list[Finding]:
        queue = unless_forbidden(lambda: self.queue, None)
        flavors = queue.flavors_for(self.trainers) if queue else []
        tolerations = []
        for flavor in flavors:
            tolerations += dig(flavor, "spec", "tolerations", default=[])
        findings = node_checks.check_nodes(self.trainers, self.nodes, tolerations, needs_spare=self.train_mode)
        return findings if self.queue_name else findings[:1]  # only Kueue places pods by rack

    def check_evaluator(self) -> list[Finding]:
        objects = self.rendered.evaluator
        return evaluator_checks.check_evaluator(self.cluster, objects) if objects else []

    def check_keeper(self) -> list[Finding]:
        if not self.train_mode:
            return []
        return [installation.check_keeper(installation.find_keeper(self.cluster), self.cluster.namespace)]

    def check_drivers(self) -> list[Finding]:
        drivers = sorted({source["driver"] for source in requirements.volumes(self.all_pods, "csi")})
        device_classes = self.device_classes if self.cluster.version_of(kinds.DEVICE_CLASS) else []
        return [
            *(self._check_driver("csi-driver", "CSI driver", kinds.CSI_DRIVER, name) for name in drivers),
            *(self._check_driver("device-class", "device class", kinds.DEVICE_CLASS, name) for name in device_classes),
        ]

    def _check_driver(self, check: str, noun: str, kind: Kind, name: str) -> Finding:
        title = "the GCS FUSE driver" if name == GCS_DRIVER else f"the {noun} {name}"
        try:
            if self.cluster.get(kind, name):
                return Finding(check, "ok", f"{title} is installed")
        except Forbidden:
            return unknown(check, title)
        # If there are nodes, the run would be admitted and hold them while its pods cannot start.
        nodes = unless_forbidden(lambda: self.nodes, [])
        fix = _DRIVER_FIXES.get(name, "install it")
        return Finding(check, "error" if nodes else "warning", f"{title} is not installed", fix)

    def check_versions(self) -> list[Finding]:
        run, pods = self.rendered.run, self.trainers
        nodes = unless_forbidden(lambda: self.nodes, [])
        service = unless_forbidden(lambda: self.cluster.get(kinds.SERVICE, "kube-dns-upstream", "kube-system"), None)
        return [
            *version_checks.check_node_replacement(self.kueue.version if self.queue_name else (), run),
            *version_checks.check_dns_cache(pods, nodes, dig(service, "spec", "clusterIP", default="")),
            *version_checks.check_dns_size(pods, nodes),
            *version_checks.check_gpu_driver(run, nodes),
            *version_checks.check_pod_identity(pods, nodes),
        ]

    def check_dra_driver(self) -> list[Finding]:
        if requirements.CHANNEL_CLASS not in self.device_classes:
            return []
        return version_checks.check_dra_driver(installation.find_dra_driver(self.cluster), self.rendered.run)

    def check_buckets(self) -> list[Finding]:
        cluster, run = self.cluster, self.rendered.run
        claims = requirements.claim_names(self.all_pods)
        claimed = {name: unless_forbidden(functools.partial(self._csi_settings_of, name), {}) for name in claims}
        uses = [use for pods in self.all_pods for use in bucket_checks.uses(run, pods, claimed)]
        if not uses:
            return []
        name = self.trainers.spec.get("serviceAccountName", "default")
        found = unless_forbidden(lambda: cluster.get(kinds.SERVICE_ACCOUNT, name), None)
        account = bucket_checks.ServiceAccount(
            namespace=cluster.namespace,
            name=name,
            project=bucket_checks.project_of(cluster.context, unless_forbidden(lambda: self.nodes, [])),
            linked=dig(found, "metadata", "annotations", bucket_checks.LINKED_ACCOUNT, default=""),
        )
        policies = read_policies(use.bucket for use in uses)
        findings = [bucket_checks.check_grant(use, account, policies[use.bucket]) for use in uses]
        for use in uses:
            if use.checkpoints:
                findings += bucket_checks.check_deleted(run, use.bucket, policies[use.bucket])
        return list(dict.fromkeys(findings))

    def _csi_settings_of(self, claim: str) -> Object:
        name = dig(self.cluster.get(kinds.PVC, claim), "spec", "volumeName")
        volume = self.cluster.get(kinds.VOLUME, name) if name else None
        return dict(dig(volume, "spec", "csi", default={}))
