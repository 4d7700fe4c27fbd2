"""Whether a node would take a pod, by the scheduler's rules."""

from pilothouse_keeper.objects import Object, condition, dig, name_of, whole


def outage(node: Object, tolerations: list[Object]) -> str:
    """Why Kueue would give the node up once its pod there has ended. Empty if it would not."""
    if not condition(node, "Ready"):
        return "not ready"
    if dig(node, "spec", "unschedulable"):
        return "cordoned"
    for taint in dig(node, "spec", "taints", default=[]):
        if taint["effect"] != "PreferNoSchedule" and not tolerates(tolerations, taint):
            return f"tainted {taint['key']}"
    return ""


def tolerates(tolerations: list[Object], taint: Object) -> bool:
    def covers(toleration: Object) -> bool:
        if any(toleration.get(field) and toleration[field] != taint[field] for field in ("key", "effect")):
            return False
        return toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")

    return any(map(covers, tolerations))


def suits_affinity(node: Object, spec: Object) -> bool:
    required = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", default={})
    return any(
        matches(term.get("matchExpressions") or [], dig(node, "metadata", "labels", default={}))
        and matches(term.get("matchFields") or [], {"metadata.name": name_of(node)})
        for term in required.get("nodeSelectorTerms") or [{}]
    )


def matches(expressions: list[Object], labels: dict[str, str]) -> bool:
    """Whether the labels meet every expression of a selector."""

    def meets(expression: Object) -> bool:
        value, wanted = labels.get(expression.get("key", "")), expression.get("values") or []
        operator = expression.get("operator", "")
        if operator in ("Gt", "Lt"):
            difference = whole(value) - whole(wanted[0]) if value and wanted else 0
            return difference > 0 if operator == "Gt" else difference < 0
        if operator == "In":
            return value in wanted
        if operator == "NotIn":
            return value not in wanted
        if operator == "Exists":
            return value is not None
        return value is None  # DoesNotExist

    return all(map(meets, expressions))
