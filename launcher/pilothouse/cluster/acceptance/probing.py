"""Watching one release of the probe until it ends, or until it is clear that it never will."""

import contextlib
import re
import time
from dataclasses import dataclass, field

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster, Unreachable
from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.releases.driver import Driver
from pilothouse.status import pods
from pilothouse.status.snapshot import INDEX, JOBSET_NAME, Snapshot, newest
from pilothouse.status.state import State, explain
from pilothouse_keeper.objects import has_ended, node_of
from pilothouse_pod.records import exit_codes
from pilothouse_pod.spec.run import Run

GIVE_UP_S = 30  # how long a run may stay in a state in which waiting does not help
_PROBE_LINE = re.compile(rb"\[pilothouse\] probe: ([^\n]*)")


@dataclass(frozen=True, kw_only=True)
class ProbeEnd:
    """The leader is pod 0, which directs the tests and stores their results."""

    leader_uid: str = ""  # set if the leader ended by itself, so that there may be results
    reason: str = ""  # what to say if there are no results
    silent_node: str = ""  # the leader's node, if the other pods ran and the leader did not answer
    leader_lost: bool = False  # the silent leader had started
    pod_problems: dict[str, str] = field(default_factory=dict)  # node -> why its pod has not started, or has failed
    started: bool = False  # whether any pod did


def follow(driver: Driver, run: Run) -> ProbeEnd:
    seen_lines: set[bytes] = set()
    last_status, last_change_at, started = "", time.monotonic(), False
    for snapshot in driver.snapshots(run.name):
        state, leader, now = explain(snapshot), _leader(driver.cluster, run.name), time.monotonic()
        for line in _log(driver.cluster, leader):
            match = None if line in seen_lines else _PROBE_LINE.search(line)
            seen_lines.add(line)
            if match:
                last_change_at = now
                driver.notify(match[1].decode(errors="replace"))
        if state.sentence != last_status and not seen_lines:
            last_status, last_change_at = state.sentence, now
            driver.notify(last_status)

        running = any(dig(job, "status", "ready") for job in snapshot.jobs)
        code = _exit_code(leader)
        started = started or running or bool(seen_lines) or code is not None
        if leader and code in (0, exit_codes.FATAL, exit_codes.FAULT):
            return ProbeEnd(
                leader_uid=leader["metadata"]["uid"],
                reason=pods.why_failed([leader]) if code else "",
                pod_problems=_pod_problems(snapshot),
                started=True,
            )

        leader_died = (leader and pods.is_cut_off(leader)) or code not in (None, exit_codes.INTERRUPTED)
        others_gave_up = any(_exit_code(pod) == exit_codes.FATAL for pod in snapshot.pods)
        evicted = started and condition(snapshot.workload, "Evicted")
        timed_out = now - last_change_at > _timeout_s(run, state, running)
        if leader_died or others_gave_up or evicted or state.finished or timed_out:
            leader_at_fault = started and not evicted and (leader_died or running or others_gave_up)
            silent_node = node_of(leader) if leader and leader_at_fault else ""
            return ProbeEnd(
                reason=state.sentence.rstrip("."),
                silent_node=silent_node,
                leader_lost=bool(silent_node) and dig(leader, "status", "phase") != "Pending",
                pod_problems=_pod_problems(snapshot),
                started=started,
            )
    raise AssertionError("the snapshots never end")


def _timeout_s(run: Run, state: State, running: bool) -> float:
    """How long the probe may go without any change."""
    if running:  # the leader logs every minute once it has imported torch, for which it has five times probe.timeout
        return max(120, 10 * run.probe.timeout_s)
    if state.waiting_helps is False:
        return min(run.resilience.startup_timeout_s, GIVE_UP_S)
    return run.resilience.startup_timeout_s


def _leader(cluster: Cluster, name: str) -> Object | None:
    with contextlib.suppress(ApiError, Unreachable):
        return newest(cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={name},{INDEX}=0"))
    return None


def _log(cluster: Cluster, pod: Object | None) -> list[bytes]:
    """The pod's last lines. Each starts with its time, so no two are equal."""
    if pod and pods.container_to_read(pod) == pods.main_container(pod):
        with contextlib.suppress(ApiError, Unreachable):
            return list(cluster.log(name_of(pod), pods.main_container(pod), tail=100))
    return []


def _exit_code(pod: Object | None) -> int | None:
    if not pod or not has_ended(pod):
        return None
    statuses = dig(pod, "status", "containerStatuses", default=[])
    workload = next((status for status in statuses if status["name"] == "workload"), None)
    return int(dig(workload, "state", "terminated", "exitCode", default=-1))


def _pod_problems(snapshot: Snapshot) -> dict[str, str]:
    events = pods.events_by_object(snapshot.events)
    problems = {}
    for pod in snapshot.pods:
        node, phase = node_of(pod), dig(pod, "status", "phase")
        if not (node and label(pod, INDEX)):
            continue
        if phase == "Pending":
            found = pods.commonest_obstacle([pod], events)
            problems[node] = f"Its pod {found[0].what}: {found[0].detail}" if found else "Its pod did not start"
        elif phase == "Failed":
            problems[node] = f"Its {pods.why_failed([pod])}"
    return problems
