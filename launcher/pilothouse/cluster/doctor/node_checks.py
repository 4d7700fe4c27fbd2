"""Whether the nodes can hold a pod set."""

from collections import Counter

from pilothouse.clients.kube_kinds import Object, dig, label
from pilothouse.status.findings import Finding
from pilothouse.values.requirements import PodSet, quantity
from pilothouse_keeper.fit import matches as matches
from pilothouse_keeper.fit import outage, suits_affinity
from pilothouse_keeper.records import TAINT
from pilothouse_pod.records.formatting import counted

_FIXES = {
    "not ready": "repair the nodes that are not ready",
    "cordoned": "uncordon nodes",
    "excluded": "widen targetNodes, targetNodepools, avoidNodes or affinity",
    "quarantined": "release nodes that are sound again (`pilothouse nodes`)",
    "tainted": "add the taint to `tolerations`",
    "short": "check the GPU driver and device plugin, and workload.resources",
}


def selector_of(pods: PodSet) -> str:
    return ",".join(f"{key}={value}" for key, value in dig(pods.spec, "nodeSelector", default={}).items())


def check_nodes(
    pods: PodSet, nodes: list[Object], flavor_tolerations: list[Object], *, needs_spare: bool = False
) -> list[Finding]:
    """`nodes` are those that match the pods' selector. Nothing here is an error, as nodes come and go."""
    if not nodes:
        fix = "nothing, if the node pool scales from zero; otherwise create it, or check --platform and nodeSelector"
        return [Finding("nodes", "warning", f"no node matches {selector_of(pods)}, so the run will wait", fix)]
    tolerations = [*(pods.spec.get("tolerations") or []), *flavor_tolerations]
    obstacles = [obstacle_of(node, pods, tolerations) for node in nodes]
    usable = [node for node, obstacle in zip(nodes, obstacles, strict=True) if not obstacle]
    summary = f"{len(usable)} of {counted(len(nodes), 'matching node')} can take a pod, and the run needs {pods.count}"
    if len(usable) < pods.count:
        reasons = Counter(filter(None, obstacles))
        detail = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
        fixes = [fix for word, fix in _FIXES.items() if any(reason.startswith(word) for reason in reasons)]
        fix = "; or ".join([*fixes, "add nodes", "lower workload.gpus"])
        return [Finding("nodes", "warning", summary + (f" ({detail})" if detail else ""), fix)]
    racks = _check_racks(pods, usable)
    fits = all(finding.level == "ok" for finding in racks)
    return [Finding("nodes", "ok", summary), *racks, *([_check_spares(pods, usable)] if needs_spare and fits else [])]


def obstacle_of(node: Object, pods: PodSet, tolerations: list[Object]) -> str:
    if reason := outage(node, tolerations):
        return "quarantined" if reason.endswith(TAINT["key"]) else reason
    if not suits_affinity(node, pods.spec):
        return "excluded by the run's affinity"
    for resource, amount in pods.requests().items():
        if quantity(dig(node, "status", "allocatable", resource, default=0)) < amount:
            return f"short of {resource}"
    return ""


def _check_racks(pods: PodSet, nodes: list[Object]) -> list[Finding]:
    whole, level = pods.topology("required-topology"), pods.topology("slice-required-topology")
    size = int(quantity(pods.topology("slice-size"))) if level else 0
    if not whole and size < 1:
        return []
    for needed in filter(None, (whole, level)):
        if not any(label(node, needed) for node in nodes):
            fix = "create the node pool with a placement policy, or change tasSettings.topologyRequest"
            return [Finding("racks", "warning", f"no usable node has the topology label {needed}", fix)]
    racks: dict[str, Counter[str]] = {}  # by the domain that must hold all pods
    for node in nodes:
        if all(label(node, needed) for needed in (whole, level) if needed):
            racks.setdefault(label(node, whole), Counter())[label(node, level)] += 1
    unit = max(size, 1)
    best = max(racks.values(), key=lambda sizes: sum(n // unit for n in sizes.values()), default=Counter())
    sizes = sorted(best.values(), reverse=True)
    fit = sum(n // unit for n in sizes)
    if not size:
        message = f"the largest {whole} has room for {counted(fit, 'pod')}, and all {pods.count} must be in one"
        fix = "ask for podset-preferred-topology in tasSettings.topologyRequest, or lower workload.gpus"
    else:
        shown = "/".join(map(str, sizes[:16])) + ("/..." if len(sizes) > 16 else "")
        message = f"racks of {shown} usable nodes hold {counted(fit, 'slice')} of {size}"
        message += (f" in one {whole}" if whole else "") + f", and the run needs {-(-pods.count // size)}"
        smaller = (s for s in range(size - 1, 0, -1) if not pods.count % s)
        fitting = next((s for s in smaller if sum(n // s for n in sizes) * s >= pods.count), None)
        fix = "repair or add nodes"
        if fitting:
            fix += f", or set kueue.x-k8s.io/podset-slice-size to {fitting} in tasSettings.topologyRequest"
    return [Finding("racks", "ok", message) if fit * unit >= pods.count else Finding("racks", "warning", message, fix)]


def _check_spares(pods: PodSet, nodes: list[Object]) -> Finding:
    """Kueue replaces a node only from its own rack, and prefers the racks that a run fills best."""
    size = int(quantity(pods.topology("slice-size")))
    level = pods.topology("slice-required-topology") if size > 1 else pods.topology("required-topology")
    unit = size if size > 1 else pods.count if level else 1
    racks = Counter(label(node, level) for node in nodes)
    full = sorted(rack for rack, count in racks.items() if count <= pods.count and not count % unit)
    if not full:
        return Finding(
            "spares", "ok", "there is a spare node" + " in each rack" * bool(level) + ", unless other runs take it"
        )
    where = f" in {counted(len(full), 'rack')} ({', '.join(full[:4])}{', ...' * (len(full) > 4)})" if level else ""
    message = f"the run may leave no spare node{where}, so one fault there would evict it until a node is back"
    return Finding(
        "spares", "warning", message, "repair or add nodes, or use fewer of each rack; see docs/administer/keeper.md"
    )
