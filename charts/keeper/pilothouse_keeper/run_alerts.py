"""What a run cannot say for itself: that it is stuck, silent, or has ended with no word. It reads no clock."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pilothouse_keeper.objects import INDEX, JOB_UID, Object, condition, dig, has_ended, label, name_of, unix, whole
from pilothouse_keeper.runs import View, WatchedRun, attempt_of, is_admitted

STUCK, SILENT, FAILED, REPAIR = "stuck", "silent", "failed", "node_repair"
LATELY_S = (15, 55)  # after an end: once its pods have had their say, and while the deleted ones are remembered
_STAGE = "jobset.sigs.k8s.io/replicatedjob-name"
_BESIDE_TRAINING = ("import", "data", "export")  # which may rightly print nothing for hours


@dataclass(frozen=True)
class Trouble:
    kind: str
    namespace: str
    run: str
    what: str  # our own words, after the run's name
    detail: str = ""  # another's


@dataclass(frozen=True, kw_only=True)
class Patience:
    stuck_after_s: float = 1200  # less than the 30 minutes after which Kueue evicts a run that is not ready
    silent_after_s: float = 3600  # more than a pod's own watchdog allows


def troubles(view: View, patience: Patience, last_line_at: Mapping[str, float], now: float) -> Iterator[Trouble]:
    """`last_line_at` is by the UID of each of the `printers`. A run is not called silent if one is missing."""
    for run in view.runs:
        waiting = [pod for pod in run.pods if dig(pod, "status", "phase") == "Pending"]
        late = [pod for pod in waiting if now - unix(pod["metadata"]["creationTimestamp"]) > patience.stuck_after_s]
        if late:
            what = f"is stuck: {len(late)} of its pods have not started in {_minutes(patience.stuck_after_s)}."
            yield Trouble(STUCK, run.namespace, run.name, what, f"{name_of(late[0])}: {_obstacle(late[0])}")
        heard = [last_line_at.get(pod["metadata"]["uid"], now) for pod in printers(run)]
        if heard and not waiting and now - max(heard) > patience.silent_after_s:
            yield Trouble(SILENT, run.namespace, run.name, f"has printed nothing for {_minutes(now - max(heard))}.")
    by_uid = {run.uid: run for run in view.runs}
    for workload in view.workloads:
        if dig(workload, "spec", "ours"):
            yield from _of_workload(workload, by_uid.get(label(workload, JOB_UID)), patience, now)


def printers(run: WatchedRun) -> list[Object]:
    """The first and the last of its running training pods, one of which prints the steps."""
    pods = [pod for pod in run.pods if dig(pod, "status", "phase") == "Running"]
    pods = sorted((pod for pod in pods if label(pod, _STAGE) not in _BESIDE_TRAINING), key=_index)
    return pods[:1] + pods[1:][-1:]


def _of_workload(workload: Object, run: WatchedRun | None, patience: Patience, now: float) -> Iterator[Trouble]:
    metadata = workload["metadata"]
    home, name = metadata["namespace"], (metadata.get("ownerReferences") or [metadata])[0]["name"]

    def age_s(found: Object) -> float:
        return now - unix(found.get("lastTransitionTime"))

    evicted = condition(workload, "Evicted") or {}
    if ended := condition(workload, "Finished"):
        if ended.get("reason") == "Failed" and LATELY_S[0] < age_s(ended) < LATELY_S[1]:
            words = _last_words(run)
            # Pod 0 tells of what it has heard, and the last pod of its loss. Any other may fail before it has joined.
            if not any(index == 0 or text.startswith("Failed (peer_lost)") for index, text in words):
                yield Trouble(FAILED, home, name, "has failed:", words[0][1] if words else ended.get("message", ""))
    elif not dig(workload, "spec", "active", default=True):
        if "due to" in evicted.get("message", "") and age_s(evicted) < LATELY_S[1]:  # and not by a pause
            yield Trouble(FAILED, home, name, "was stopped by Kueue.", evicted["message"])
    elif evicted and not is_admitted(workload):
        # A run that waits for its first turn is no news. One that was resumed counts from then.
        since = min(age_s(found) for found in (evicted, condition(workload, "Requeued")) if found)
        if since > patience.stuck_after_s:
            why = (condition(workload, "QuotaReserved", "False") or evicted).get("message", "")
            yield Trouble(STUCK, home, name, f"lost its nodes, and has waited for {_minutes(since)}.", why)


def _last_words(run: WatchedRun | None) -> list[tuple[int, str]]:
    """Of the last attempt's pods that failed, each after its index."""
    pods = [*run.pods, *run.gone] if run else []
    last = max(map(attempt_of, pods), default=0)
    return [
        (_index(pod), text)
        for pod in pods
        if attempt_of(pod) == last and has_ended(pod)
        for status in dig(pod, "status", "containerStatuses", default=[])
        if (text := dig(status, "state", "terminated", "message", default="")).startswith("Failed (")
    ]


def _obstacle(pod: Object) -> str:
    statuses = [
        each for key in ("initContainer", "container") for each in dig(pod, "status", f"{key}Statuses", default=[])
    ]
    found = [condition(pod, "PodScheduled", "False"), *(dig(status, "state", "waiting") for status in statuses)]
    first: Object = next(filter(None, found), {})
    return f"{first.get('reason', 'no reason is given')} {first.get('message', '')}"


def _index(pod: Object) -> int:
    return whole(label(pod, INDEX))


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:.0f} min"
