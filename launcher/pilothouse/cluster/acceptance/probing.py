"""One release of the probe, followed to its end."""

import contextlib
import re
import time
from dataclasses import dataclass, field

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster, Unreachable
from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.cluster.acceptance.releases import HOPELESS_S, Say, snapshots
from pilothouse.status import pods
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, Snapshot, newest
from pilothouse.status.state import explain
from pilothouse_keeper.objects import has_ended, node_of
from pilothouse_pod.records import exit_codes
from pilothouse_pod.spec.run import Run

_TOLD = re.compile(rb"\[pilothouse\] probe: ([^\n]*(?:round|joined|at most)[^\n]*)")


@dataclass(frozen=True, kw_only=True)
class ProbeEnd:
    first_pod: str = ""  # the UID of pod 0, if it ended by itself
    why: str = ""  # what to say if there are no results
    silent: str = ""  # pod 0's node, if the others ran and it did not answer
    vanished: bool = False  # that pod had started
    waiting: dict[str, str] = field(default_factory=dict)  # why a node's pod has not started, or has failed
    began: bool = False  # any pod did


def follow(cluster: Cluster, run: Run, say: Say) -> ProbeEnd:
    told: set[bytes] = set()
    sentence, news_at, began = "", time.monotonic(), False
    for snapshot in snapshots(cluster, run.name, say):
        state, first, now = explain(snapshot), _first_pod(cluster, run.name), time.monotonic()
        for line in (line for line in _log(cluster, first) if line not in told):
            told.add(line)
            if found := _TOLD.search(line):
                news_at = now
                say(found[1].decode(errors="replace"))
        if state.sentence != sentence and not told:
            sentence, news_at = state.sentence, now
            say(sentence)
        running = any(dig(job, "status", "ready") for job in snapshot.jobs)
        code = _exit_code(first)
        began = began or running or bool(told) or code is not None
        if first and code in (0, exit_codes.FATAL, exit_codes.FAULT):
            why = pods.why_failed([first] * bool(code))
            return ProbeEnd(first_pod=first["metadata"]["uid"], why=why, waiting=_waiting(snapshot), began=True)
        # Pod 0 says something every minute once it has imported torch, for which it has five times probe.timeout.
        patience_s = max(120, 10 * run.probe.timeout_s) if running else run.resilience.startup_timeout_s
        if state.waiting_helps is False and not running:
            patience_s = min(patience_s, HOPELESS_S)
        lost = (first and pods.is_cut_off(first)) or code not in (None, exit_codes.INTERRUPTED)
        others_gave_up = any(_exit_code(pod) == exit_codes.FATAL for pod in snapshot.pods)
        evicted = began and condition(snapshot.workload, "Evicted")
        if lost or others_gave_up or evicted or state.finished or now - news_at > patience_s:
            silent = node_of(first) if first and began and not evicted and (lost or running or others_gave_up) else ""
            vanished = bool(silent) and dig(first, "status", "phase") != "Pending"
            why = state.sentence.rstrip(".")
            return ProbeEnd(why=why, silent=silent, vanished=vanished, waiting=_waiting(snapshot), began=began)
    raise AssertionError("snapshots has no end")


def _first_pod(cluster: Cluster, name: str) -> Object | None:
    with contextlib.suppress(ApiError, Unreachable):
        return newest(cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={name},{INDEX}=0"))
    return None


def _log(cluster: Cluster, pod: Object | None) -> list[bytes]:
    """Each line has its time, and so differs from the others."""
    if pod and pods.container_to_read(pod) == (container := pods.main_container(pod)):
        with contextlib.suppress(ApiError, Unreachable):
            return list(cluster.log(name_of(pod), container, tail=100))
    return []


def _exit_code(pod: Object | None) -> int | None:
    if not pod or not has_ended(pod):
        return None
    own = (each for each in dig(pod, "status", "containerStatuses", default=[]) if each["name"] == "workload")
    return int(dig(next(own, None), "state", "terminated", "exitCode", default=-1))


def _waiting(snapshot: Snapshot) -> dict[str, str]:
    events, reasons = pods.events_by_object(snapshot.events), {}
    for pod in (pod for pod in snapshot.pods if node_of(pod) and label(pod, INDEX)):
        if dig(pod, "status", "phase") == "Pending":
            found = pods.commonest_obstacle([pod], events)
            reasons[node_of(pod)] = f"Its pod {found[0].what}: {found[0].detail}" if found else "Its pod did not start"
        elif dig(pod, "status", "phase") == "Failed":
            reasons[node_of(pod)] = f"Its {pods.why_failed([pod])}"
    return reasons
