"""Checking a cluster against a rendered run. This module reads; the *_checks modules beside it decide."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster, Forbidden, unless_forbidden
from pilothouse.clients.kube_kinds import Kind, Object, dig, label, name_of
from pilothouse.operate import requirements
from pilothouse.operate.doctor import access_checks, installation, node_checks, queue_checks
from pilothouse.operate.findings import ADMIN_PAGE, Finding, unknown
from pilothouse.values.rendering import Rendered
from pilothouse_pod.formats.wording import counted

__all__ = ["Finding", "examine"]

GCS_DRIVER = "gcsfuse.csi.storage.gke.io"
_DRIVER_FIXES = {
    GCS_DRIVER: "gcloud container clusters update CLUSTER --update-addons GcsFuseCsiDriver=ENABLED",
    requirements.CHANNEL_CLASS: f"install NVIDIA's DRA driver for GPUs; see {ADMIN_PAGE}",
    "mrdma.google.com": "turn on DRANET for the node pool, or set network.mode to host or multinic",
}
_READERS = 4  # the kubernetes package keeps at least this many connections


def examine(cluster: Cluster, rendered: Rendered) -> list[Finding]:
    """Every finding, the good ones too. It changes nothing on the cluster."""
    visit = _Visit(cluster, rendered)
    namespace = _guarded("namespace", f"namespace {cluster.namespace}", visit.check_namespace)
    if namespace[0].level == "error":  # every check of what is in it would only say so again
        return [*visit.check_apis(), *namespace]
    checks = (
        visit.check_apis,
        lambda: namespace,
        lambda: access_checks.check_permissions(cluster, rendered),
        lambda: _guarded("queue", f"LocalQueue {visit.queue_name}", visit.check_queue),
        visit.check_mappings,
        lambda: _guarded("nodes", "the nodes", visit.check_nodes),
        lambda: _guarded("keeper", "the keeper's Deployment", visit.check_keeper) if visit.unattended else [],
        visit.check_drivers,
        visit.check_references,
        lambda: access_checks.dry_run(cluster, rendered),
    )
    with ThreadPoolExecutor(_READERS) as pool:
        return [finding for findings in pool.map(lambda check: check(), checks) for finding in findings]


def _guarded(check: str, what: str, look: Callable[[], list[Finding]]) -> list[Finding]:
    try:
        return look()
    except Forbidden:
        return [unknown(check, what)]


class _Visit:
    """The checks, and what several of them read."""

    def __init__(self, cluster: Cluster, rendered: Rendered) -> None:
        self.cluster, self.rendered = cluster, rendered
        self.all_pods = requirements.pod_sets(rendered.jobset)
        self.trainers = self.all_pods[-1]
        self.classes = sorted({name for pods in self.all_pods for name in requirements.devices(pods, rendered.objects)})
        self.queue_name = label(rendered.jobset, "kueue.x-k8s.io/queue-name")
        self.has_kueue = bool(cluster.version_of(kinds.LOCAL_QUEUE))
        self.unattended = rendered.run.mode == "train"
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
        name = dig(self.local_queue, "spec", "clusterQueue")
        cluster_queue = self.cluster.get(kinds.CLUSTER_QUEUE, name) if name else None
        if not cluster_queue:
            return None
        flavors, topologies = self._by_name(kinds.FLAVOR), self._by_name(kinds.TOPOLOGY)
        return queue_checks.Queue(cluster_queue=cluster_queue, flavors=flavors, topologies=topologies)

    def _by_name(self, kind: Kind) -> dict[str, Object]:
        return {name_of(item): item for item in unless_forbidden(lambda: self.cluster.items(kind), [])}

    def check_apis(self) -> list[Finding]:
        claims = kinds.CLAIM_TEMPLATE if self.rendered.of_kind("ResourceClaimTemplate") else kinds.DEVICE_CLASS
        domain = bool(self.rendered.of_kind("ComputeDomain"))
        findings = []
        for product, kind, needed, fix in (
            ("JobSet", kinds.JOBSET, True, f"install JobSet; see {ADMIN_PAGE}"),
            ("Kueue", kinds.LOCAL_QUEUE, self.queue_name, f"install Kueue (see {ADMIN_PAGE}), or leave out --queue"),
            ("ComputeDomain", kinds.COMPUTE_DOMAIN, domain, _DRIVER_FIXES[requirements.CHANNEL_CLASS]),
            ("DRA", claims, self.classes, "upgrade the cluster to Kubernetes 1.34 or later"),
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
        # The dry run cannot show this: Pod Security turns away pods, but not their Jobs.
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
            (pods, queue_checks.demand(pods, requirements.devices(pods, objects), kueue)) for pods in self.all_pods
        ]
        return [
            queue_checks.check_open(queue, self.local_queue, self.namespace_labels),
            *queue_checks.check_quota(queue, demands, kueue),
            *(finding for pods in self.all_pods for finding in queue_checks.check_topology(queue, pods)),
        ]

    def _without_local_queue(self) -> list[Finding]:
        others = ", ".join(self._by_name(kinds.LOCAL_QUEUE))
        if not self.queue_name:
            message = "the run names no queue, so it takes GPUs outside Kueue's quota and placement"
            return [Finding("queue", "warning", message, f"pass --queue with one of {others}")] if others else []
        missing = f"namespace {self.cluster.namespace} has no LocalQueue {self.queue_name}"
        if others:
            return [Finding("queue", "error", missing, f"pass --queue with one of {others}")]
        fix = f"check --namespace, or have an administrator create it; see {ADMIN_PAGE}"
        return [Finding("queue", "warning", f"{missing}, so the run will wait for it", fix)]

    def check_mappings(self) -> list[Finding]:
        queued = self.has_kueue and self.queue_name
        return queue_checks.check_mappings(self.classes, self.kueue_setup) if queued and self.classes else []

    def check_nodes(self) -> list[Finding]:
        queue = unless_forbidden(lambda: self.queue, None)
        flavors = queue.flavors_for(self.trainers) if queue else []
        tolerations = [toleration for f in flavors for toleration in dig(f, "spec", "tolerations", default=[])]
        findings = node_checks.check_nodes(self.trainers, self.nodes, tolerations, needs_spare=self.unattended)
        return findings if self.queue_name else findings[:1]  # only Kueue places pods by rack

    def check_keeper(self) -> list[Finding]:
        return [installation.check_keeper(installation.find_keeper(self.cluster), self.cluster.namespace)]

    def check_drivers(self) -> list[Finding]:
        drivers = sorted({source["driver"] for source in requirements.volumes(self.all_pods, "csi")})
        classes = self.classes if self.cluster.version_of(kinds.DEVICE_CLASS) else []
        return [
            *(self._check_driver("csi-driver", "CSI driver", kinds.CSI_DRIVER, name) for name in drivers),
            *(self._check_driver("device-class", "device class", kinds.DEVICE_CLASS, name) for name in classes),
        ]

    def _check_driver(self, check: str, noun: str, kind: Kind, name: str) -> Finding:
        title = "the GCS FUSE driver" if name == GCS_DRIVER else f"the {noun} {name}"
        try:
            if self.cluster.get(kind, name):
                return Finding(check, "ok", f"{title} is installed")
        except Forbidden:
            return unknown(check, title)
        # With nodes, the run would be admitted and hold them while its pods cannot start.
        nodes, fix = unless_forbidden(lambda: self.nodes, []), _DRIVER_FIXES.get(name, "install it")
        return Finding(check, "error" if nodes else "warning", f"{title} is not installed", fix)

    def check_references(self) -> list[Finding]:
        """Objects that the pods name and the release does not bring."""
        spec, within = self.trainers.spec, f"-n {self.cluster.namespace}"
        secrets = requirements.references(self.all_pods, "secretKeyRef")
        findings = []
        for entry in spec.get("imagePullSecrets") or []:
            fix = f"kubectl create secret docker-registry {entry['name']} {within} --docker-server=..."
            findings += self._check_object("Secret", kinds.SECRET, entry["name"], fix)
        for noun, kind, verb, named in (
            ("Secret", kinds.SECRET, "secret generic", secrets),
            ("ConfigMap", kinds.CONFIG_MAP, "configmap", requirements.references(self.all_pods, "configMapKeyRef")),
        ):
            for name in sorted(named.keys() - set(map(name_of, self.rendered.of_kind(noun)))):
                files = " ".join(f"--from-file={key}=FILE" for key in sorted(named[name]))
                fix = f"kubectl create {verb} {name} {within} {files}"
                findings += self._check_object(noun, kind, name, fix, functools.partial(_check_keys, named[name]))
        for name in sorted(
            {source["claimName"] for source in requirements.volumes(self.all_pods, "persistentVolumeClaim")}
        ):
            fix = "create the claim, or correct its name under `volumes`"
            findings += self._check_object("PVC", kinds.PVC, name, fix, self._check_claim)
        if name := spec.get("serviceAccountName", ""):
            fix = f"kubectl create serviceaccount {name} {within}, and give it the bucket as in {ADMIN_PAGE}"
            findings += self._check_object("service account", kinds.SERVICE_ACCOUNT, name, fix)
        if name := spec.get("priorityClassName", ""):
            fix = "set workload.priorityClassName to one that `kubectl get priorityclasses` lists"
            findings += self._check_object("priority class", kinds.PRIORITY_CLASS, name, fix)
        if self.has_kueue and (name := label(self.rendered.jobset, "kueue.x-k8s.io/priority-class")):
            fix = "set priority to one that `kubectl get workloadpriorityclasses` lists"
            findings += self._check_object("workload priority class", kinds.WORKLOAD_PRIORITY, name, fix)
        return findings

    def _check_object(
        self, noun: str, kind: Kind, name: str, fix: str, closer: Callable[[Object], Finding | None] = lambda _: None
    ) -> list[Finding]:
        check = noun.lower().replace(" ", "-")

        def look() -> list[Finding]:
            if found := self.cluster.get(kind, name):
                return [closer(found) or Finding(check, "ok", f"{noun} {name} exists")]
            where = f" in namespace {self.cluster.namespace}" if kind.namespaced else ""
            return [Finding(check, "error", f"{noun} {name} does not exist{where}", fix)]

        return _guarded(check, f"{noun} {name}", look)

    def _check_claim(self, claim: Object) -> Finding | None:
        modes = dig(claim, "spec", "accessModes", default=[])
        if self.trainers.count > 1 and not any(mode.endswith("Many") for mode in modes):
            message = f"PVC {name_of(claim)} mounts on one node, and the run has {counted(self.trainers.count, 'node')}"
            return Finding("pvc", "warning", message, "use a ReadWriteMany claim, or a bucket")
        if (phase := dig(claim, "status", "phase")) != "Bound":
            fix = f"nothing, if it binds on first use; otherwise see `kubectl describe pvc {name_of(claim)}`"
            return Finding("pvc", "warning", f"PVC {name_of(claim)} is {phase}, not Bound", fix)
        return None


def _check_keys(keys: set[str], found: Object) -> Finding | None:
    present = [*(found.get("data") or {}), *(found.get("binaryData") or {})]
    if missing := sorted(keys.difference(present)):
        has = ", ".join(present) or "none"
        message = f"{found['kind']} {name_of(found)} has no key {', '.join(missing)}; its keys: {has}"
        return Finding(found["kind"].lower(), "error", message, "add the key, or name one that it has, as NAME/KEY")
    return None
