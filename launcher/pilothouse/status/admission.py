"""Why Kueue has not admitted a run. The patterns are Kueue's own messages, as of 0.19."""

import re

from pilothouse.clients.kube_kinds import Object, condition, dig, label
from pilothouse.status.findings import ADMIN_PAGE, Headline, clause
from pilothouse.status.snapshot import QUEUE, Snapshot

_ADMIN = f"have an administrator follow {ADMIN_PAGE}"
_DOCTOR = "`pilothouse doctor` with the run's recipe compares it with the nodes"
_NO_SPARE = "it goes on by itself when a node returns, is added or is released; `pilothouse nodes` shows which are out"
# Pattern, whether waiting helps, the reason, and the advice. Kueue lists a reason for each flavor, and one flavor is
# enough, so the reasons that pass with time come first.
_REASONS: tuple[tuple[str, bool | None, str, str], ...] = (
    (r"Pending the preemption of (\d+) workload", True, "Kueue is preempting {0} other workload(s) to make room", ""),
    (
        r"insufficient unused quota for (\S+) in flavor (\S+), (\S+) more needed",
        True,
        "the quota is in use, and it needs {2} more {0} of flavor {1}",
        "",
    ),
    (
        r'topology "[^"]*" allows to fit only (\d+) out of (\d+) (pod|slice)',
        None,
        "the free nodes hold only {0} of its {1} {2}s in the topology that it asks for",
        f"waiting helps only if other runs hold the missing nodes; {_DOCTOR}",
    ),
    (
        r'fit any of (\d+) (pod|slice)\(s\)\. Total nodes: (\d+); excluded: taint "([^"]*)": \3\b(?!,)',
        False,
        "all {2} nodes have the taint {3}, which its pods do not tolerate",
        "add the taint to `tolerations` and deploy again",
    ),
    (
        r"fit any of (\d+) (pod|slice)\(s\)\. Total nodes: (\d+); excluded: ((?:nodeSelector|affinity)): \3\b(?!,)",
        False,
        "its {3} excludes all {2} nodes",
        "correct nodeSelector, targetNodes, targetNodepools or affinity, and deploy again",
    ),
    (
        r"doesn't allow to fit any of (\d+) (pod|slice)\(s\)([^;]*(?:; excluded[^;]*)?)",
        None,
        "the free nodes hold none of its {0} {1}s{2}",
        f"waiting helps only if other runs hold the nodes; {_DOCTOR}",
    ),
    (r"no topology domains at level", None, "its flavor has no ready nodes", f"waiting helps if nodes come; {_DOCTOR}"),
    (
        r"insufficient quota for (\S+) in flavor (\S+), .*?requests \((\S+)\).*?request \((\S+)\) > maximum capacity "
        r"\((\S+)\)",
        False,
        "it asks for {3} {0}, on top of {2} for earlier stages, and flavor {1} can never give more than {4}",
        "lower workload.gpus or use another queue, and deploy again; or have the quota raised",
    ),
    (
        r"insufficient quota for (\S+) in flavor ([^\s,]+)",
        False,
        "it asks for more {0} than flavor {1} can ever give",
        "lower workload.gpus or use another queue, and deploy again; or have the quota raised",
    ),
    (
        r"resource (\S+) unavailable in ClusterQueue",
        False,
        "its ClusterQueue does not cover the resource {0}",
        f"drop it from workload.resources, or {_ADMIN}",
    ),
    (
        r'Flavor "([^"]*)" does not (?:contain the requested level|support TopologyAwareScheduling)',
        False,
        "flavor {0} does not have the topology level that it asks for",
        f"change tasSettings.topologyRequest, or {_ADMIN}",
    ),
    (
        r"flavor (\S+) doesn't match node affinity|untolerated taint .* in flavor (\S+)",
        False,
        "the queue's flavor {0}{1} is for other nodes",
        "check --platform, --queue, nodeSelector and tolerations, and deploy again",
    ),
    (
        r"pod set (\S+): no TAS flavor assigned",
        False,
        "stage {0} requests no resource that leads to a flavor with a topology",
        "have it request a resource that the ClusterQueue covers, and deploy again",
    ),
    (
        r"DeviceClass (\S+) is not mapped",
        False,
        "Kueue's configuration does not map the device class {0}",
        f"it must be in resources.deviceClassMappings; {_ADMIN}",
    ),
    (
        r"failed to get claim spec for ResourceClaimTemplate (\S+)",
        True,
        "the claim template {0} does not exist yet",
        "NVIDIA's DRA driver makes it from the ComputeDomain; if this lasts, check that the driver runs",
    ),
    (r"((?:Local|Cluster)Queue \S+ (?:doesn't exist|is inactive|is stopped))", False, "{0}", _ADMIN),
    (r"namespace doesn't match ClusterQueue selector", False, "its ClusterQueue does not take this namespace", _ADMIN),
)


def explain_waiting(snapshot: Snapshot) -> Headline:
    """For a queued run that is neither admitted nor paused."""
    queue, workload = label(snapshot.jobset, QUEUE), snapshot.workload
    message = dig(condition(workload, "QuotaReserved", "False"), "message", default="")
    # A message about quota or nodes proves that the queue was there; one about a claim does not.
    judged = "assign flavors" in message or condition(workload, "QuotaReserved") or _eviction(workload)
    if (snapshot.queue_exists is False and not judged) or re.search(r"LocalQueue \S+ doesn't exist", message):
        advice = "have it created, or delete the run and deploy with a --queue that `kubectl get localqueues` lists"
        return Headline("blocked", f"Cannot be admitted: LocalQueue {queue} does not exist.", advice, False)
    if not workload:
        return _without_workload(snapshot)
    if condition(workload, "QuotaReserved"):
        checks = [c for c in dig(workload, "status", "admissionChecks", default=[]) if c.get("state") != "Ready"]
        detail = "; ".join(f"{c['name']} is {c.get('state')} {clause(c.get('message'))}".strip() for c in checks)
        return Headline(
            "queued", f"Has quota, and waits for {detail and 'admission checks: '}{detail or 'nodes'}.", "", True
        )
    if dig(condition(workload, "Evicted"), "reason") == "PodsReadyTimeout" and "PodsReady timeout" in message:
        again = dig(workload, "status", "requeueState", "requeueAt", default="a later time")
        sentence = f"Evicted because its pods were not all ready in time; Kueue queues it again at {again}."
        advice = "waiting helps only if the delay was passing; watch the next start"
        if len(snapshot.jobset["spec"]["replicatedJobs"]) > 1:
            advice = (
                "that timeout also covers the stages before training; `pilothouse deploy --prepare` runs them first"
            )
        return Headline("queued", sentence, advice, None)
    opening = _eviction(workload)
    lost_node = dig(condition(workload, "Evicted"), "reason") == "NodeFailures"
    for pattern, helps, reason, advice in _REASONS:
        if match := re.search(pattern, message):
            text = clause(reason.format(*match.groups(default="")).replace(", on top of 0 for earlier stages", ""))
            if lost_node and "topology" in message:  # whatever else it says of the nodes that are left
                return Headline("queued", f"{opening} in queue {queue}: {text}.", _NO_SPARE, None)
            if helps is False:
                return Headline("blocked", f"Cannot be admitted: {text}.", advice, False)
            return Headline("queued", f"{opening or 'Waiting'} in queue {queue}: {text}.", advice, helps)
    if dig(condition(workload, "QuotaReserved", "False"), "reason") == "Inadmissible":
        return Headline("blocked", f"Cannot be admitted: {clause(message)}.", _ADMIN, False)
    # Just after an eviction or a resume, the message is still that of the eviction.
    if not message or message == dig(condition(workload, "Evicted"), "message"):
        return Headline("queued", f"{opening or 'Waiting'} in queue {queue} for its turn.", "", True)
    return Headline("queued", f"{opening or 'Waiting'} in queue {queue}: {clause(message)}.")


def _eviction(workload: Object | None) -> str:
    reason = dig(condition(workload, "Evicted"), "reason", default="Deactivated")
    if reason == "NodeFailures":
        said = clause(dig(condition(workload, "Evicted"), "message"))
        nodes = re.search(r"(?:node\(s\)|including): ([\w.,\- ]+)", said)
        return f"Evicted, with no spare to swap for {f'node {nodes[1]}' if nodes else 'a lost node'}, and waiting again"
    if reason == "Preempted":
        return "Preempted by another workload, and waiting again"
    return "" if reason.startswith("Deactivated") else f"Evicted ({reason}), and waiting again"


def _without_workload(snapshot: Snapshot) -> Headline:
    queue = label(snapshot.jobset, QUEUE)
    if "workloads" in snapshot.hidden:
        return Headline("queued", f"Waiting in queue {queue}; you may not read the Workload that says why.")
    priority = label(snapshot.jobset, "kueue.x-k8s.io/priority-class")
    doubt = f" and that WorkloadPriorityClass {priority} exists" if priority else ""
    advice = f"if this lasts, check that Kueue runs with its JobSet integration on{doubt}"
    return Headline("queued", f"Waiting in queue {queue}: Kueue has not made its Workload yet.", advice)
