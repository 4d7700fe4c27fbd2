"""Whether the nodes can hold a pod set."""

import math
from collections import Counter
from dataclasses import dataclass

from pilothouse.clients.kube_kinds import Object, condition, dig, label
from pilothouse.status.findings import Finding
from pilothouse.values.requirements import PodSet, quantity
from pilothouse_keeper.fit import outage, suits_affinity
from pilothouse_keeper.records import is_quarantined
from pilothouse_pod.records.formatting import counted

# For each kind of NodeProblem.
_FIXES = {
    "not ready": "repair the nodes that are not ready",
    "cordoned": "uncordon nodes",
    "excluded": "widen targetNodes, targetNodepools, avoidNodes or affinity",
    "quarantined": "release nodes that are healthy again (`pilothouse nodes`)",
    "tainted": "add the taint to `tolerations`",
    "short": "check the GPU driver and device plugin, and workload.resources",
}


@dataclass(frozen=True)
class NodeProblem:
    """Why a node cannot take a pod."""

    kind: str
    text: str  # completes "the node is ..."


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
    problems = [problem_of(node, pods, tolerations) for node in nodes]
    usable = [node for node, problem in zip(nodes, problems, strict=True) if not problem]
    summary = f"{len(usable)} of {counted(len(nodes), 'matching node')} can take a pod, and the run needs {pods.count}"
    if len(usable) < pods.count:
        counts = Counter(problem for problem in problems if problem)
        if counts:
            summary += f" ({', '.join(f'{count} {problem.text}' for problem, count in counts.most_common())})"
        kinds = {problem.kind for problem in counts}
        fixes = [fix for kind, fix in _FIXES.items() if kind in kinds]
        return [Finding("nodes", "warning", summary, "; or ".join([*fixes, "add nodes", "lower workload.gpus"]))]
    findings = [Finding("nodes", "ok", summary), *_check_racks(pods, usable)]
    if needs_spare and all(finding.level == "ok" for finding in findings):
        findings.append(_check_spares(pods, usable))
    return findings


def problem_of(node: Object, pods: PodSet, tolerations: list[Object]) -> NodeProblem | None:
    why_unavailable = outage(node, tolerations)
    if why_unavailable:
        if not condition(node, "Ready"):
            return NodeProblem("not ready", why_unavailable)
        if dig(node, "spec", "unschedulable"):
            return NodeProblem("cordoned", why_unavailable)
        if is_quarantined(node):
            return NodeProblem("quarantined", "quarantined")
        return NodeProblem("tainted", why_unavailable)
    if not suits_affinity(node, pods.spec):
        return NodeProblem("excluded", "excluded by the run's affinity")
    for resource, amount in pods.requests().items():
        if quantity(dig(node, "status", "allocatable", resource, default=0)) < amount:
            return NodeProblem("short", f"short of {resource}")
    return None


def _check_racks(pods: PodSet, nodes: list[Object]) -> list[Finding]:
    """Kueue puts all pods in one domain of `run_level`, and each slice of them in one rack, of `slice_level`."""
    run_level, slice_level = pods.topology("required-topology"), pods.topology("slice-required-topology")
    slice_size = int(quantity(pods.topology("slice-size"))) if slice_level else 0
    if not run_level and slice_size < 1:
        return []
    levels = [level for level in (run_level, slice_level) if level]
    for level in levels:
        if not any(label(node, level) for node in nodes):
            fix = "create the node pool with a placement policy, or change tasSettings.topologyRequest"
            return [Finding("racks", "warning", f"no usable node has the topology label {level}", fix)]
    domains: dict[str, Counter[str]] = {}  # domain -> rack -> its usable nodes
    for node in nodes:
        if all(label(node, level) for level in levels):
            domains.setdefault(label(node, run_level), Counter())[label(node, slice_level)] += 1
    unit = max(slice_size, 1)
    best = max(domains.values(), key=lambda racks: _slices_in(list(racks.values()), unit), default=Counter())
    rack_sizes = sorted(best.values(), reverse=True)
    slices = _slices_in(rack_sizes, unit)

    if not slice_size:
        message = f"the largest {run_level} has room for {counted(slices, 'pod')}, and all {pods.count} must be in one"
        fix = "ask for podset-preferred-topology in tasSettings.topologyRequest, or lower workload.gpus"
    else:
        shown = "/".join(map(str, rack_sizes[:16])) + ("/..." if len(rack_sizes) > 16 else "")
        where = f" in one {run_level}" if run_level else ""
        message = (
            f"racks of {shown} usable nodes hold {counted(slices, 'slice')} of {slice_size}{where}, "
            f"and the run needs {math.ceil(pods.count / slice_size)}"
        )
        fix = "repair or add nodes"
        for smaller in range(slice_size - 1, 0, -1):
            if pods.count % smaller == 0 and _slices_in(rack_sizes, smaller) * smaller >= pods.count:
                fix += f", or set kueue.x-k8s.io/podset-slice-size to {smaller} in tasSettings.topologyRequest"
                break
    if slices * unit >= pods.count:
        return [Finding("racks", "ok", message)]
    return [Finding("racks", "warning", message, fix)]


def _slices_in(rack_sizes: list[int], slice_size: int) -> int:
    return sum(nodes // slice_size for nodes in rack_sizes)


def _check_spares(pods: PodSet, nodes: list[Object]) -> Finding:
    """Kueue replaces a node only from its own rack, and prefers the racks that a run fills best."""
    unit = int(quantity(pods.topology("slice-size")))  # how many pods are placed together
    level = pods.topology("slice-required-topology")
    if unit <= 1:
        level = pods.topology("required-topology")
        unit = pods.count if level else 1
    racks = Counter(label(node, level) for node in nodes)
    full = sorted(rack for rack, count in racks.items() if count <= pods.count and count % unit == 0)
    if not full:
        where = " in each rack" if level else ""
        return Finding("spares", "ok", f"there is a spare node{where}, unless other runs take it")
    names = ", ".join(full[:4]) + (", ..." if len(full) > 4 else "")
    where = f" in {counted(len(full), 'rack')} ({names})" if level else ""
    message = f"the run may leave no spare node{where}, so one fault there would evict it until a node is back"
    fix = "repair or add nodes, or use fewer of each rack; see docs/administer/keeper.md"
    return Finding("spares", "warning", message, fix)
