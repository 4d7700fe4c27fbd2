"""Whether Kueue can ever admit a run: device classes, covered resources, quota and topology."""

from collections import Counter
from dataclasses import dataclass

from pilothouse.clients.kube_kinds import Object, condition, dig, name_of
from pilothouse.cluster.doctor.installation import KueueSetup
from pilothouse.status.findings import ADMIN_PAGE, Finding
from pilothouse.values.requirements import PodSet, quantity
from pilothouse_keeper.fit import matches

_MAP_FIX = f"have an administrator list it in Kueue's resources.deviceClassMappings and give it quota; see {ADMIN_PAGE}"


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A ClusterQueue, with those of its flavors and topologies that the user may read."""

    cluster_queue: Object
    flavors: dict[str, Object]
    topologies: dict[str, Object]

    @property
    def name(self) -> str:
        return name_of(self.cluster_queue)

    @property
    def groups(self) -> list[Object]:
        return list(dig(self.cluster_queue, "spec", "resourceGroups", default=[]))

    def suits(self, flavor: str, pods: PodSet) -> bool:
        wanted = dig(pods.spec, "nodeSelector", default={})
        labels = dig(self.flavors.get(flavor), "spec", "nodeLabels", default={})
        return all(wanted.get(key, value) == value for key, value in labels.items())

    def flavors_for(self, pods: PodSet) -> list[Object]:
        """The readable flavors that could give the pods what they request."""
        groups = [group for group in self.groups if pods.requests().keys() & set(group["coveredResources"])]
        names = [flavor["name"] for group in groups for flavor in group["flavors"]]
        return [self.flavors[name] for name in names if name in self.flavors and self.suits(name, pods)]


def check_mappings(classes: list[str], kueue: KueueSetup) -> list[Finding]:
    def check(name: str) -> Finding:
        if kueue.refuses_devices:
            message = f"Kueue's KueueDRAIntegration gate is off, so it never admits a run that claims {name}"
            return Finding("device-mapping", "error", message, f"turn the gate on, and {_MAP_FIX}")
        if kueue.counts_devices is False:
            return Finding("device-mapping", "ok", f"this Kueue does not count claims of {name}")
        if name in kueue.mappings:
            return Finding("device-mapping", "ok", f"Kueue counts {name} as {kueue.mappings[name]}")
        if kueue.config is None:
            why = "you may not read Kueue's configuration" if kueue.forbidden else "Kueue's configuration was not found"
            message = f"{why}; from 0.18 Kueue admits the run only if it maps the device class {name}"
            return Finding("device-mapping", "unknown", message, f"if `pilothouse status` says it does not, {_MAP_FIX}")
        message = f"Kueue does not map the device class {name}, and from 0.18 it never admits such a run"
        return Finding("device-mapping", "error" if kueue.counts_devices else "warning", message, _MAP_FIX)

    return [check(name) for name in classes]


def demand(pods: PodSet, devices: Counter[str], kueue: KueueSetup) -> dict[str, float]:
    """What Kueue charges for a pod set."""
    per_pod = {resource: amount for resource, amount in pods.requests().items() if not kueue.ignores(resource)}
    for name, count in devices.items():
        if name in kueue.mappings and kueue.counts_devices:
            per_pod[kueue.mappings[name]] = per_pod.get(kueue.mappings[name], 0) + count
    return {resource: amount * pods.count for resource, amount in per_pod.items() if amount}


def check_open(queue: Queue, local_queue: Object, namespace_labels: dict[str, str] | None) -> Finding:
    """Whether the queue takes work from this namespace at present."""
    local = f"LocalQueue {name_of(local_queue)}"
    for title, document in ((local, local_queue), (f"ClusterQueue {queue.name}", queue.cluster_queue)):
        policy = dig(document, "spec", "stopPolicy", default="None")
        if policy != "None":
            fix = "have an administrator remove its stopPolicy"
            return Finding("queue", "warning", f"{title} is stopped ({policy}), so the run will wait", fix)
    inactive = condition(queue.cluster_queue, "Active", "False")
    if inactive:
        message = f"ClusterQueue {queue.name} is not active: {inactive.get('message')}"
        return Finding("queue", "warning", message, f"have an administrator complete it; see {ADMIN_PAGE}")
    selector = dig(queue.cluster_queue, "spec", "namespaceSelector")
    if selector is None or (namespace_labels is not None and not _selects(selector, namespace_labels)):
        message = f"ClusterQueue {queue.name} does not take work from this namespace, so the run will wait"
        return Finding("queue", "warning", message, "have an administrator widen its namespaceSelector; {} means all")
    return Finding("queue", "ok", f"{local} leads to ClusterQueue {queue.name}")


def _selects(selector: Object, labels: dict[str, str]) -> bool:
    exact = selector.get("matchLabels") or {}
    return exact.items() <= labels.items() and matches(selector.get("matchExpressions") or [], labels)


def check_default_queue(queue: Queue, kueue: KueueSetup) -> list[Finding]:
    """Kueue puts the controller and the stages without GPUs in the LocalQueue named default, if there is one."""
    covered = {resource for group in queue.groups for resource in group["coveredResources"]}
    missing = [resource for resource in ("cpu", "memory") if resource not in covered and not kueue.ignores(resource)]
    if not missing or dig(kueue.config, "resources", "quotaCheckStrategy") == "IgnoreUndeclared":
        return []
    message = (
        f"the LocalQueue named default takes the run's pods that have no GPUs, and ClusterQueue {queue.name} does not "
        f"cover {' or '.join(missing)}, so they would never start"
    )
    fix = f"pass --queue default, or have an administrator add {' and '.join(missing)} to its coveredResources"
    return [Finding("default-queue", "warning" if kueue.forbidden else "error", message, fix)]


def check_quota(queue: Queue, demands: list[tuple[PodSet, dict[str, float]]], kueue: KueueSetup) -> list[Finding]:
    findings = []
    for resource in sorted({resource for _, amounts in demands for resource in amounts}):
        asked = [(pods, amounts[resource]) for pods, amounts in demands if resource in amounts]
        group = next((group for group in queue.groups if resource in group["coveredResources"]), None)
        if group:
            findings.append(_check_amount(queue, group, resource, asked))
        elif dig(kueue.config, "resources", "quotaCheckStrategy") != "IgnoreUndeclared":
            message = f"ClusterQueue {queue.name} does not cover {resource}, so Kueue will not admit the run"
            fix = f"have an administrator add {resource} to its coveredResources, or drop it from workload.resources"
            if kueue.forbidden:
                message += ", unless its configuration, which you may not read, ignores that resource"
            findings.append(Finding("quota", "warning" if kueue.forbidden else "error", message, fix))
    return findings


def _check_amount(queue: Queue, group: Object, resource: str, asked: list[tuple[PodSet, float]]) -> Finding:
    pods, largest = max(asked, key=lambda pair: pair[1])  # the stages hold their quota one after the other
    quotas = {}  # by flavor
    for flavor in group["flavors"]:
        for quota in flavor["resources"]:
            if quota["name"] == resource and queue.suits(flavor["name"], pods):
                quotas[flavor["name"]] = quota
    needs = f"the run needs {largest:,.15g} {resource}"
    if not quotas:
        message = f"{needs}, and every flavor of ClusterQueue {queue.name} is for other nodes than the run selects"
        return Finding("quota", "error", message, "check --platform, --queue and nodeSelector")
    spec = queue.cluster_queue["spec"]
    cohort = spec.get("cohortName") or spec.get("cohort")  # v1beta2, v1beta1
    nominal = {name: quantity(quota["nominalQuota"]) for name, quota in quotas.items()}
    with_borrowing = {name: nominal[name] + (_borrowable(quota) if cohort else 0) for name, quota in quotas.items()}
    free = {name: nominal[name] - _reserved(queue, name, resource) for name in quotas}

    def fits(limits: dict[str, float]) -> bool:
        return largest <= max(limits.values())  # a pod set takes a single flavor

    if not fits(with_borrowing):
        limit = max(with_borrowing.values())
        message = f"{needs}, and the quota of ClusterQueue {queue.name} allows at most {limit:,.15g}"
        return Finding("quota", "error", message, "lower workload.gpus, use another queue, or have the quota raised")
    summary = f"{needs}, and ClusterQueue {queue.name} has a quota of {max(nominal.values()):,.15g}"
    if not fits(nominal):
        fix = "nothing, if the cohort has that much to lend; otherwise lower workload.gpus"
        return Finding("quota", "warning", f"{summary}; the rest must be borrowed from cohort {cohort}", fix)
    if not fits(free):
        message = f"{summary} with {max(0, *free.values()):,.15g} free, so the run may wait"
        return Finding("quota", "warning", message, "nothing: it starts when other runs end")
    return Finding("quota", "ok", summary)


def pods_that_fit(queue: Queue, flavor: str, per_pod: dict[str, float]) -> float:
    """How many such pods fit in the flavor's free quota. A queue with no quota of its own may borrow."""
    counts = [float("inf")]
    for entry in (entry for group in queue.groups for entry in group["flavors"] if entry["name"] == flavor):
        for quota in entry["resources"]:
            resource = quota["name"]
            if resource in per_pod:
                limit = quantity(quota["nominalQuota"]) or _borrowable(quota)
                counts.append(max(limit - _reserved(queue, flavor, resource), 0) / per_pod[resource])
    return min(counts)


def _borrowable(quota: Object) -> float:
    return float("inf") if quota.get("borrowingLimit") is None else quantity(quota["borrowingLimit"])


def _reserved(queue: Queue, flavor: str, resource: str) -> float:
    return sum(
        quantity(usage.get("total", 0))
        for entry in dig(queue.cluster_queue, "status", "flavorsReservation", default=[])
        for usage in entry["resources"]
        if (entry["name"], usage["name"]) == (flavor, resource)
    )


def check_topology(queue: Queue, pods: PodSet) -> list[Finding]:
    """Kueue gives a pod set that asks for a topology only a flavor that has all its levels."""
    problems = []
    # Where every flavor has a topology Kueue places every pod set, and finds no flavor for one that requests nothing.
    flavors = [queue.flavors.get(flavor["name"]) for group in queue.groups for flavor in group["flavors"]]
    if flavors and all(dig(flavor, "spec", "topologyName") for flavor in flavors) and not pods.requests():
        message = f"stage {pods.name} requests no resource, so ClusterQueue {queue.name} will not admit the run"
        return [Finding("topology", "warning", message, "request a resource that it covers, in workload.resources")]
    if not pods.levels:
        return []
    for flavor in queue.flavors_for(pods):
        topology = dig(flavor, "spec", "topologyName")
        if not topology:
            problems.append(f"flavor {name_of(flavor)} has no topologyName")
            continue
        if topology not in queue.topologies:
            return []  # unreadable, or missing and then reported as an inactive queue
        levels = [level["nodeLabel"] for level in queue.topologies[topology]["spec"]["levels"]]
        missing = [level for level in pods.levels if level not in levels]
        if not missing:
            return [Finding("topology", "ok", f"Topology {topology} has the levels that the run asks for")]
        problems.append(f"Topology {topology} has no level {missing[0]}")
    if not problems:
        return []
    fix = f"have an administrator set the topology up as in {ADMIN_PAGE}, or change tasSettings.topologyRequest"
    return [Finding("topology", "warning", f"{'; '.join(problems)}, so Kueue will not admit the run", fix)]
