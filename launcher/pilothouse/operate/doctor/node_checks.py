"""Whether the nodes can hold a pod set."""

from collections import Counter

from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.operate.findings import Finding, counted
from pilothouse.operate.requirements import PodSet, quantity

_FIXES = {
    "not ready": "repair the nodes that are not ready",
    "cordoned": "uncordon nodes",
    "excluded": "widen targetNodes, targetNodepools, avoidNodes or affinity",
    "tainted": "add the taint to `tolerations`",
    "short": "check the GPU driver and device plugin, and workload.resources",
}


def selector_of(pods: PodSet) -> str:
    return ",".join(f"{key}={value}" for key, value in dig(pods.spec, "nodeSelector", default={}).items())


def check_nodes(pods: PodSet, nodes: list[Object], flavor_tolerations: list[Object]) -> list[Finding]:
    """`nodes` are those that match the pods' selector. Nothing here is an error, as nodes come and go."""
    if not nodes:
        fix = "nothing, if the node pool scales from zero; otherwise create it, or check --platform and nodeSelector"
        return [Finding("nodes", "warning", f"no node matches {selector_of(pods)}, so the run will wait", fix)]
    tolerations = [*(pods.spec.get("tolerations") or []), *flavor_tolerations]
    obstacles = [_obstacle(node, pods, tolerations) for node in nodes]
    usable = [node for node, obstacle in zip(nodes, obstacles, strict=True) if not obstacle]
    summary = f"{len(usable)} of {counted(len(nodes), 'matching node')} can take a pod, and the run needs {pods.count}"
    if len(usable) < pods.count:
        reasons = Counter(filter(None, obstacles))
        detail = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
        fixes = [fix for word, fix in _FIXES.items() if any(reason.startswith(word) for reason in reasons)]
        fix = "; or ".join([*fixes, "add nodes", "lower workload.gpus"])
        return [Finding("nodes", "warning", summary + (f" ({detail})" if detail else ""), fix)]
    return [Finding("nodes", "ok", summary), *_check_racks(pods, usable)]


def _obstacle(node: Object, pods: PodSet, tolerations: list[Object]) -> str:
    if not condition(node, "Ready"):
        return "not ready"
    if dig(node, "spec", "unschedulable"):
        return "cordoned"
    required = dig(pods.spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", default={})
    terms = required.get("nodeSelectorTerms")
    if terms and not any(_term_matches(term, node) for term in terms):
        return "excluded by the run's affinity"
    for taint in dig(node, "spec", "taints", default=[]):
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(t, taint) for t in tolerations):
            return f"tainted {taint['key']}"
    for resource, amount in pods.requests().items():
        if quantity(dig(node, "status", "allocatable", resource, default=0)) < amount:
            return f"short of {resource}"
    return ""


def _tolerates(toleration: Object, taint: Object) -> bool:
    if any(toleration.get(field) and toleration[field] != taint[field] for field in ("key", "effect")):
        return False
    return toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")


def _term_matches(term: Object, node: Object) -> bool:
    return matches(term.get("matchExpressions") or [], dig(node, "metadata", "labels", default={})) and matches(
        term.get("matchFields") or [], {"metadata.name": name_of(node)}
    )


def matches(expressions: list[Object], labels: dict[str, str]) -> bool:
    """Whether the labels meet every expression of a selector."""

    def meets(expression: Object) -> bool:
        value, wanted = labels.get(expression.get("key", "")), expression.get("values") or []
        operator = expression.get("operator", "")
        if operator in ("Gt", "Lt"):
            difference = quantity(value) - quantity(wanted[0]) if value and wanted else 0
            return difference > 0 if operator == "Gt" else difference < 0
        results = {"In": value in wanted, "NotIn": value not in wanted, "Exists": value is not None}
        return results.get(operator, value is None)

    return all(map(meets, expressions))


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
