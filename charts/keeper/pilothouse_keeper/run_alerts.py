"""Alerts that a run cannot send itself: that it is stuck, is silent, or has failed unreported. It reads no clock."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pilothouse_keeper.objects import (
    ADMISSION_GATE,
    INDEX,
    STAGE,
    Object,
    annotation,
    condition,
    container_statuses,
    created_at,
    dig,
    failed_container,
    has_ended,
    label,
    name_of,
    not_ready_since,
    unix,
    whole,
)
from pilothouse_keeper.runs import (
    STALL_S,
    View,
    WatchedRun,
    attempt_of,
    is_active,
    is_admitted,
    run_of,
    stall_of,
    unhealthy_node,
)
from pilothouse_pod.records import termination

STUCK, SILENT, FAILED, REPAIR = "stuck", "silent", "failed", "node_repair"
# A run's end is reported between these times after it: once its pods have ended, and while deleted ones are remembered.
REPORT_FROM_S, REPORT_UNTIL_S = 15, 55
_UNREPAIRED_S = STALL_S + 60  # a stall that the keeper can repair is over by then
_BESIDE_TRAINING = ("import", "data", "export")  # which may rightly print nothing for hours


@dataclass(frozen=True)
class RunAlert:
    """An alert about a run, or with no namespace about a node."""

    kind: str
    namespace: str
    run: str
    what: str  # our own words, after the run's name
    detail: str = ""  # text from Kubernetes, Kueue or a pod


@dataclass(frozen=True, kw_only=True)
class AlertLimits:
    stuck_after_s: float = 1200  # less than the 30 minutes after which Kueue evicts a run that is not ready
    silent_after_s: float = 3600  # more than a pod's own watchdog allows


def alerts_due(view: View, limits: AlertLimits, last_line_at: Mapping[str, float], now: float) -> Iterator[RunAlert]:
    """`last_line_at` is by the UID of each of the `printers`. A run is not called silent if one is missing."""
    for run in view.runs:
        if not annotation(run.workload, ADMISSION_GATE):
            yield from _of_pods(view, run, limits, last_line_at, now)
    by_uid = {(run.namespace, run.uid): run for run in view.runs}
    for workload in view.workloads:
        if dig(workload, "spec", "ours") and not annotation(workload, ADMISSION_GATE):
            run = run_of(workload)
            yield from _of_workload(workload, by_uid.get((run.namespace, run.uid), run), limits, now)


def about(run: WatchedRun, kind: str, what: str, detail: str = "") -> RunAlert:
    """It names the release, so that the JobSets of its stages read as one run."""
    stage = run.name.removeprefix(f"{run.release}-")
    if run.name != run.release and stage in _BESIDE_TRAINING:
        what = f"(stage {stage}) {what}"
    return RunAlert(kind, run.namespace, run.release, what, detail)


def _of_pods(
    view: View, run: WatchedRun, limits: AlertLimits, last_line_at: Mapping[str, float], now: float
) -> Iterator[RunAlert]:
    waiting = [pod for pod in run.pods if dig(pod, "status", "phase") == "Pending"]
    late = [pod for pod in waiting if now - created_at(pod) > limits.stuck_after_s]
    stall, given_up = stall_of(run.pods, run.workload, view.nodes), unhealthy_node(run.workload)
    down_at = not_ready_since(view.nodes.get(given_up, {}))
    if stall and now - stall.since > _UNREPAIRED_S:
        yield about(run, STUCK, f"is stuck, and has been for {_minutes(now - stall.since)}.", f"{stall.words}.")
    elif late:
        what = f"is stuck: {len(late)} of its pods have not started in {_minutes(limits.stuck_after_s)}."
        yield about(run, STUCK, what, f"{name_of(late[0])}: {_obstacle(late[0])}")
    elif down_at and now - down_at > _UNREPAIRED_S and not stall and is_admitted(run.workload):
        detail = f"Kueue has not replaced node {given_up}, and will evict the run if it loses another."
        yield about(run, STUCK, "still holds a dead node.", detail)
    printed_at = [last_line_at.get(pod["metadata"]["uid"], now) for pod in printers(run)]
    if printed_at and not waiting and now - max(printed_at) > limits.silent_after_s:
        yield about(run, SILENT, f"has printed nothing for {_minutes(now - max(printed_at))}.")


def printers(run: WatchedRun) -> list[Object]:
    """The first and the last of its running training pods, one of which prints the steps."""
    pods = [pod for pod in run.pods if dig(pod, "status", "phase") == "Running"]
    pods = sorted((pod for pod in pods if label(pod, STAGE) not in _BESIDE_TRAINING), key=_index)
    return [pods[0], pods[-1]] if len(pods) > 1 else pods


def _of_workload(workload: Object, run: WatchedRun, limits: AlertLimits, now: float) -> Iterator[RunAlert]:
    def age_s(found: Object) -> float:
        return now - unix(found.get("lastTransitionTime"))

    evicted = condition(workload, "Evicted") or {}
    ended = condition(workload, "Finished")
    if ended:
        if ended.get("reason") == "Failed" and REPORT_FROM_S < age_s(ended) < REPORT_UNTIL_S:
            failures = _last_failures(run)
            # Pod 0 sends the alert for any failure that reaches it, and the last pod sends it if pod 0 is lost.
            if not any(index == 0 or failure.cause == "peer_lost" for index, failure in failures):
                detail = failures[0][1].sentences() if failures else ended.get("message", "")
                yield about(run, FAILED, "has failed:", detail)
    elif not is_active(workload):
        if "due to" in evicted.get("message", "") and age_s(evicted) < REPORT_UNTIL_S:  # and not by a pause
            yield about(run, FAILED, "was stopped by Kueue.", evicted["message"])
    elif evicted and not is_admitted(workload):
        # A run that waits for its first turn needs no alert. One that was resumed counts from then. Kueue also calls
        # a stage or a phase evicted that was paused behind its gate, perhaps weeks before its turn.
        if evicted.get("reason") == "Deactivated" and not condition(workload, "Admitted", "False"):
            return
        since = min(age_s(found) for found in (evicted, condition(workload, "Requeued")) if found)
        if since > limits.stuck_after_s:
            why = (condition(workload, "QuotaReserved", "False") or evicted).get("message", "")
            event = "was resumed" if evicted.get("reason") == "Deactivated" else "lost its nodes"
            yield about(run, STUCK, f"{event}, and has waited for {_minutes(since)}.", why)


def _last_failures(run: WatchedRun) -> list[tuple[int, termination.Termination]]:
    """The index and termination message of each pod of the last attempt that reported a failure."""
    pods = [*run.pods, *run.gone]
    last_attempt = max(map(attempt_of, pods), default=0)
    failures = []
    for pod in pods:
        if attempt_of(pod) == last_attempt and has_ended(pod):
            _, ended = failed_container(pod)
            message = termination.parse(ended.get("message", ""))
            if message and message.outcome == termination.FAILED:
                failures.append((_index(pod), message))
    return failures


def _obstacle(pod: Object) -> str:
    waiting = [dig(status, "state", "waiting") for status in container_statuses(pod)]
    first: Object = next(filter(None, [condition(pod, "PodScheduled", "False"), *waiting]), {})
    return f"{first.get('reason', 'no reason is given')} {first.get('message', '')}"


def _index(pod: Object) -> int:
    return whole(label(pod, INDEX))


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:.0f} min"
