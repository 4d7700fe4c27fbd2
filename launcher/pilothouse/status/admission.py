"""Why Kueue has not admitted a run. The patterns are Kueue's own messages, as of 0.19."""

import re
from typing import NamedTuple

from pilothouse.clients.kube_kinds import Object, condition, dig, label
from pilothouse.status.findings import ADMIN_PAGE, Headline, clause
from pilothouse.status.messages import named_failure
from pilothouse.status.snapshot import PREBUILT, QUEUE, Snapshot
from pilothouse_keeper.runs import is_overlooked


class _Reason(NamedTuple):
    pattern: str
    waiting_helps: bool | None
    text: str  # with the pattern's groups
    advice: str = ""
    cause: str = ""  # of the signature that gives the advice, if there is one


_ADMIN = f"have an administrator follow {ADMIN_PAGE}"
_DOCTOR = "`pilothouse doctor` with the run's recipe compares it with the nodes"
_NO_SPARE = "it goes on by itself when a node returns, is added or is released; `pilothouse nodes` shows which are out"
_ASK_FOR_LESS = "lower workload.gpus or use another queue, and deploy again; or have the quota raised"
# Kueue lists a reason for each flavor, and one flavor is enough, so the reasons that pass with time come first.
_REASONS = (
    _Reason(
        r"Pending the preemption of (\d+) workload", True, "Kueue is preempting {0} other workload(s) to make room"
    ),
    _Reason(
        r"insufficient unused quota for (\S+) in flavor (\S+), (\S+) more needed",
        True,
        "the quota is in use, and it needs {2} more {0} of flavor {1}",
    ),
    _Reason(
        r'topology "[^"]*" allows to fit only (\d+) out of (\d+) (pod|slice)',
        None,
        "the free nodes hold only {0} of its {1} {2}s in the topology that it asks for",
        f"waiting helps only if other runs hold the missing nodes; {_DOCTOR}",
    ),
    _Reason(
        r'fit any of (\d+) (pod|slice)\(s\)\. Total nodes: (\d+); excluded: taint "([^"]*)": \3\b(?!,)',
        False,
        "all {2} nodes have the taint {3}, which its pods do not tolerate",
        "add the taint to `tolerations` and deploy again",
    ),
    _Reason(
        r"fit any of (\d+) (pod|slice)\(s\)\. Total nodes: (\d+); excluded: ((?:nodeSelector|affinity)): \3\b(?!,)",
        False,
        "its {3} excludes all {2} nodes",
        "correct nodeSelector, targetNodes, targetNodepools or affinity, and deploy again",
    ),
    _Reason(
        r"doesn't allow to fit any of (\d+) (pod|slice)\(s\)([^;]*(?:; excluded[^;]*)?)",
        None,
        "the free nodes hold none of its {0} {1}s{2}",
        f"waiting helps only if other runs hold the nodes; {_DOCTOR}",
    ),
    _Reason(
        r"no topology domains at level",
        None,
        "its flavor has no ready nodes",
        f"waiting helps if nodes come; {_DOCTOR}",
    ),
    _Reason(
        r"insufficient quota for (\S+) in flavor (\S+), [^()]*requests \(0\).*?request \((\S+)\) > maximum capacity "
        r"\((\S+)\)",
        False,
        "it asks for {2} {0}, and flavor {1} can never give more than {3}",
        _ASK_FOR_LESS,
    ),
    _Reason(
        r"insufficient quota for (\S+) in flavor (\S+), .*?requests \((\S+)\).*?request \((\S+)\) > maximum capacity "
        r"\((\S+)\)",
        False,
        "it asks for {3} {0}, on top of {2} for earlier stages, and flavor {1} can never give more than {4}",
        _ASK_FOR_LESS,
    ),
    _Reason(
        r"insufficient quota for (\S+) in flavor ([^\s,]+)",
        False,
        "it asks for more {0} than flavor {1} can ever give",
        _ASK_FOR_LESS,
    ),
    _Reason(
        r"resource (\S+) unavailable in ClusterQueue",
        False,
        "its ClusterQueue does not cover the resource {0}",
        cause="resource_not_in_queue",
    ),
    _Reason(
        r'Flavor "([^"]*)" does not (?:contain the requested level|support TopologyAwareScheduling)',
        False,
        "flavor {0} does not have the topology level that it asks for",
        f"change tasSettings.topologyRequest, or {_ADMIN}",
    ),
    _Reason(
        r"flavor (\S+) doesn't match node affinity|untolerated taint .* in flavor (\S+)",
        False,
        "the queue's flavor {0}{1} is for other nodes",
        "check --platform, --queue, nodeSelector and tolerations, and deploy again",
    ),
    _Reason(
        r"pod set (\S+): no TAS flavor assigned",
        False,
        "stage {0} requests no resource that leads to a flavor with a topology",
        "have it request a resource that the ClusterQueue covers, and deploy again",
    ),
    _Reason(
        r"DeviceClass (\S+) is not mapped",
        False,
        "Kueue's configuration does not map the device class {0}",
        cause="device_class_unmapped",
    ),
    _Reason(
        r"failed to get claim spec for ResourceClaimTemplate (\S+)",
        True,
        "the claim template {0} does not exist yet",
        "NVIDIA's DRA driver makes it from the ComputeDomain; if this lasts, check that the driver runs",
    ),
    _Reason(r"((?:Local|Cluster)Queue \S+ (?:doesn't exist|is inactive|is stopped))", False, "{0}", _ADMIN),
    _Reason(
        r"namespace doesn't match ClusterQueue selector", False, "its ClusterQueue does not take this namespace", _ADMIN
    ),
)


def explain_waiting(snapshot: Snapshot) -> Headline:
    """For a queued run that is neither admitted nor paused."""
    queue, workload = label(snapshot.jobset, QUEUE), snapshot.workload
    no_quota = condition(workload, "QuotaReserved", "False") or {}
    evicted = condition(workload, "Evicted") or {}
    message, eviction = no_quota.get("message") or "", _eviction(evicted)

    # A message about quota or nodes proves that the queue was there; one about a claim does not.
    queue_was_found = "assign flavors" in message or condition(workload, "QuotaReserved") or eviction
    if (snapshot.queue_exists is False and not queue_was_found) or re.search(r"LocalQueue \S+ doesn't exist", message):
        advice = "have it created, or delete the run and deploy with a --queue that `kubectl get localqueues` lists"
        return Headline("blocked", f"Cannot be admitted: LocalQueue {queue} does not exist.", advice, False)
    if not workload:
        return _without_workload(snapshot)
    if no_quota.get("reason") == "AdmissionGated":
        return Headline("queued", f"Waiting for its turn, and holding no quota in queue {queue}: {clause(message)}.")
    if condition(workload, "QuotaReserved"):
        if evicted:  # Kueue gives the quota back once the pods have stopped, which they may never do
            return Headline("queued", f"{eviction or 'Resumed, and waiting again'} once its pods have stopped.")
        return _with_quota(workload)
    if evicted.get("reason") == "PodsReadyTimeout" and "PodsReady timeout" in message:
        return _not_ready_in_time(snapshot)

    if is_overlooked(workload):
        where = f"{snapshot.name} -n {snapshot.namespace}"
        sentence = f"Overlooked in queue {queue}: Kueue saw it before its claim template, and will not try it again."
        return Headline("queued", sentence, f"pilothouse pause {where}, and then pilothouse resume {where}", False)

    opening = f"{eviction or 'Waiting'} in queue {queue}"
    for reason in _REASONS:
        match = re.search(reason.pattern, message)
        if not match:
            continue
        text = clause(reason.text.format(*match.groups(default="")))
        if evicted.get("reason") == "NodeFailures" and "topology" in message:  # whatever it says of the other nodes
            return Headline("queued", f"{opening}: {text}.", _NO_SPARE, None)
        if reason.waiting_helps is not False:
            return Headline("queued", f"{opening}: {text}.", reason.advice, reason.waiting_helps)
        blocked = Headline("blocked", f"Cannot be admitted: {text}.", reason.advice, False)
        return blocked.because_of(named_failure(reason.cause, message)) if reason.cause else blocked
    if no_quota.get("reason") == "Inadmissible":
        return Headline("blocked", f"Cannot be admitted: {clause(message)}.", _ADMIN, False)
    # Just after an eviction or a resume, the message is still that of the eviction.
    if not message or message == evicted.get("message"):
        return Headline("queued", f"{opening} for its turn.", "", True)
    return Headline("queued", f"{opening}: {clause(message)}.")


def _with_quota(workload: Object) -> Headline:
    checks = [
        f"{check['name']} is {check.get('state')} {clause(check.get('message'))}".strip()
        for check in dig(workload, "status", "admissionChecks", default=[])
        if check.get("state") != "Ready"
    ]
    awaited = f"admission checks: {'; '.join(checks)}" if checks else "nodes"
    return Headline("queued", f"Has quota, and waits for {awaited}.", "", True)


def _not_ready_in_time(snapshot: Snapshot) -> Headline:
    again = dig(snapshot.workload, "status", "requeueState", "requeueAt", default="a later time")
    sentence = f"Evicted because its pods were not all ready in time; Kueue queues it again at {again}."
    if len(snapshot.jobset["spec"]["replicatedJobs"]) > 1:
        advice = "that timeout also covers the stages before training; deploy it again, and they run apart"
    else:
        advice = "waiting helps only if the delay was temporary; watch the next start"
    return Headline("queued", sentence, advice, None)


def _eviction(evicted: Object) -> str:
    """How a sentence about an evicted run begins. Empty if it was not evicted, or only paused."""
    reason = evicted.get("reason")
    if not reason or reason.startswith("Deactivated"):
        return ""
    if reason == "NodeFailures":
        nodes = re.search(r"(?:node\(s\)|including): ([\w.,\- ]+)", clause(evicted.get("message")))
        lost = f"node {nodes[1]}" if nodes else "a lost node"
        return f"Evicted, with no spare to swap for {lost}, and waiting again"
    if reason == "Preempted":
        return "Preempted by another workload, and waiting again"
    return f"Evicted ({reason}), and waiting again"


def _without_workload(snapshot: Snapshot) -> Headline:
    queue = label(snapshot.jobset, QUEUE)
    if snapshot.lacks_prebuilt:
        sentence = (
            f"Cannot be admitted: its Workload {label(snapshot.jobset, PREBUILT)} is gone, and Kueue makes no other."
        )
        return Headline("blocked", sentence, f"pilothouse resume {snapshot.name} -n {snapshot.namespace}", False)
    if "workloads" in snapshot.hidden:
        return Headline("queued", f"Waiting in queue {queue}; you may not read the Workload that says why.")
    priority = label(snapshot.jobset, "kueue.x-k8s.io/priority-class")
    also = f" and that WorkloadPriorityClass {priority} exists" if priority else ""
    advice = f"if this lasts, check that Kueue runs with its JobSet integration on{also}"
    return Headline("queued", f"Waiting in queue {queue}: Kueue has not made its Workload yet.", advice)
