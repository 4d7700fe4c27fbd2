"""When a quarantined node goes back into use.

A faulty one is probed once it has been rebooted or repaired. The keeper creates no pods: it labels the node, and one
of the chart's DaemonSets then runs `probe.py` there. Only a pass releases the node.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from pilothouse_keeper import records, repairs
from pilothouse_keeper.decisions.settings import Settings
from pilothouse_keeper.evidence import COUNTS_IF_REPEATED, SLOW, VAGUE, gke_mark, is_in_repair, one_line
from pilothouse_keeper.objects import (
    JOB_UID,
    Object,
    boot_id,
    condition,
    created_at,
    dig,
    is_live,
    label,
    name_of,
    node_of,
    offered_gpus,
    unix,
)
from pilothouse_keeper.records import Quarantine
from pilothouse_keeper.repairs import Repair
from pilothouse_keeper.runs import View, is_active
from pilothouse_keeper.suspects import has_trained_since

VAGUE_QUARANTINE_S = 86400  # for a cause that may be a bug in the run; or such runs would use up the spares
STRANDED_S = 60  # for Kueue to admit an evicted run again, before it gets back a slow node
PROBE_S = 3600  # a repaired node has to pull the probe's image
CLOCK_SKEW_S = 5  # between the keeper and the API server
PROBE_POD = "app.kubernetes.io/component", "node-probe"
_MACHINE_LABELS = ("node.kubernetes.io/instance-type", "cloud.google.com/gke-accelerator")


def bring_back(view: View, settings: Settings, now: float) -> Iterator[Repair]:
    for node in view.nodes.values():
        record, quarantined = records.quarantine_of(node), records.is_quarantined(node)
        probing = quarantined and record and record.probing_since
        if label(node, records.PROBE) and not probing:  # or the probe's pod would keep the GPUs
            yield repairs.end_probe(node)
        elif record:
            repair = _release_unprobed(view, node, record, now) if condition(node, "Ready") else None
            if not repair and quarantined and not record.lapses and record.cause != records.BY_HAND:
                repair = _next_step(view, node, record, settings, now)
            if repair:
                yield repair


def _release_unprobed(view: View, node: Object, record: Quarantine, now: float) -> Repair | None:
    """For a node that may never have been faulty."""
    if record.lapses and not gke_mark(node, now):
        return repairs.release(node, f"GKE no longer marks it ({record.cause}).", None)
    if not records.is_quarantined(node):
        return None
    released = replace(record, at=now, probing_since=0.0)
    if record.cause in COUNTS_IF_REPEATED and has_trained_since(view, name_of(node), record.at, now):
        return repairs.release(node, f"A run has done well on it since the {record.cause}.", released)
    unproven = record.cause in VAGUE and record.by == records.KEEPER and not record.probe_result
    if unproven and now - record.at > VAGUE_QUARANTINE_S:
        return repairs.release(node, f"A day has passed, and {record.cause} may have been a bug in the run.", None)
    if record.cause == SLOW and _is_stranded(view, record, now):
        return repairs.release(node, "Its run waits for a node, and a slow one is better than none.", released)
    return None


def _is_stranded(view: View, record: Quarantine, now: float) -> bool:
    """Whether the record's run has lost its admission for want of a node."""
    for workload in view.workloads:
        if not record.run or not record.is_about(workload["metadata"]["namespace"], label(workload, JOB_UID)):
            continue
        evicted, waits = condition(workload, "Evicted") or {}, condition(workload, "QuotaReserved", "False")
        if waits and evicted.get("reason") == "NodeFailures" and is_active(workload):
            return now - unix(waits.get("lastTransitionTime")) > STRANDED_S
    return False


def _next_step(view: View, node: Object, record: Quarantine, settings: Settings, now: float) -> Repair | None:
    """Towards the release of a faulty node."""
    name = name_of(node)
    if not settings.probe_namespace:
        stopped = replace(record, probing_since=0.0)
        message = f"Stopped probing node {name}, as the probe is turned off."
        return repairs.amend("ProbeStopped", message, node, stopped) if record.probing_since else None
    if is_in_repair(node):
        noted = replace(record, repaired=True, probing_since=0.0)
        message = f"Google is working on node {name}. It will be probed afterwards."
        return repairs.amend("InRepair", message, node, noted) if noted != record else None
    if record.probing_since:
        return _judge_probe(view, node, record, settings, now)
    if not record.boot_id and boot_id(node):  # the first release stored none
        message = f"Node {name} will be probed after its next reboot."
        return repairs.amend("AwaitingReboot", message, node, replace(record, boot_id=boot_id(node)))
    rebooted = boot_id(node) not in ("", record.boot_id)
    if not (record.repaired or (rebooted and not record.relapsed)):
        return None
    if not _looks_well(view, node, now) or name in view.taken:
        return None
    message = f"Probing node {name}, which has been {'repaired' if record.repaired else 'rebooted'}."
    return repairs.amend("Probing", message, node, replace(record, probing_since=now))


def _looks_well(view: View, node: Object, now: float) -> bool:
    """It is ready, GKE has nothing against it, and it offers as many GPUs as any machine of its type."""
    alike = [other for other in view.nodes.values() if all(label(other, k) == label(node, k) for k in _MACHINE_LABELS)]
    has_gpus = offered_gpus(node) >= max(1, *map(offered_gpus, alike))
    return bool(has_gpus and condition(node, "Ready") and not gke_mark(node, now))


def _judge_probe(view: View, node: Object, record: Quarantine, settings: Settings, now: float) -> Repair | None:
    name, problem = name_of(node), _probe_problem(view, node, record, settings)
    ended = replace(record, probing_since=0.0, boot_id=boot_id(node), repaired=False)
    if problem == "" and _looks_well(view, node, now):
        return repairs.release(node, "It has passed the probe.", replace(ended, at=now, passed=True, probe_result=""))
    if not problem:
        if now - record.probing_since < PROBE_S:
            return None
        where = f"`kubectl get events -n {settings.probe_namespace}` may say why"
        problem = f"It has not passed within {PROBE_S // 60} minutes; {where}."
    message = f"Node {name} stays in quarantine after its probe. {problem}"
    return repairs.amend("ProbeFailed", message, node, replace(ended, probe_result=problem))


def _probe_problem(view: View, node: Object, record: Quarantine, settings: Settings) -> str | None:
    """None until the probe has ended, and empty if it has passed. Only a pod of the keeper's namespace is believed."""
    key, value = PROBE_POD
    for pod in view.pods:
        if (pod["metadata"]["namespace"], label(pod, key), node_of(pod)) != (
            settings.probe_namespace,
            value,
            name_of(node),
        ):
            continue
        if not is_live(pod) or created_at(pod) < record.probing_since - CLOCK_SKEW_S:  # of an earlier probe
            continue
        for status in dig(pod, "status", "initContainerStatuses", default=[]):
            # The kubelet tries a failed probe again, but it is the first result that counts.
            ended = dig(status, "lastState", "terminated") or dig(status, "state", "terminated")
            if ended:
                return _read_result(ended, record.cause)
    return None


def _read_result(ended: Object, cause: str) -> str:
    try:
        result = json.loads(ended.get("message", ""))
        problem, ports_up = result["problem"], result["rdma_ports_up"]
    except (ValueError, TypeError, KeyError):
        return one_line(
            f"The probe gave no result, and exited with {ended.get('exitCode')}: {ended.get('message', '')}"
        )
    if problem or ended.get("exitCode"):
        return one_line(str(problem or "The probe failed."))
    if cause == "rdma_fault" and ports_up is not True:
        return "Its GPUs are sound, but it does not show that all its RDMA ports are up."
    return ""
