"""A run's state, decided from a snapshot of its objects."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, condition, dig, label
from pilothouse.status import node_trouble, pods
from pilothouse.status.admission import explain_waiting
from pilothouse.status.findings import Headline, Phase, clause
from pilothouse.status.snapshot import (
    ATTEMPT,
    QUEUE,
    STAGE,
    NoSuchRun,
    Snapshot,
    artifacts_of,
    is_failed,
    is_finished,
    newest,
    read_snapshot,
    stage_status,
)
from pilothouse.values.requirements import GPU, pod_sets, quantity
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import BESIDE_TRAINING

__all__ = ["NoSuchRun", "State", "explain", "state_of"]


@dataclass(frozen=True, kw_only=True)
class State:
    name: str
    namespace: str
    phase: Phase
    sentence: str
    advice: str = ""
    waiting_helps: bool | None = None  # None: it is not waiting, or nobody can tell
    stage: str = ""
    stages: tuple[str, ...] = ()
    restarts: int = 0
    restarts_counted: int = 0  # towards max_restarts
    max_restarts: int = 0
    preemptions: int = 0
    queue: str = ""
    owner: str = ""
    gpus: int = 0
    nodes: int = 0
    created_at: str = ""
    artifacts: str = ""
    hidden: tuple[str, ...] = ()  # kinds that the user may not read
    bad_node: str = ""  # one that looks faulty and is not quarantined; only `status` looks for it
    last_repair: str = ""  # what the keeper or `heal` last said about the run, within the hour

    @property
    def finished(self) -> bool:
        return self.phase in ("succeeded", "failed")

    @property
    def succeeded(self) -> bool:
        return self.phase == "succeeded"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"finished": self.finished, "succeeded": self.succeeded}


def state_of(cluster: Cluster, name: str) -> State:
    """Raises NoSuchRun if there is no JobSet of that name."""
    return explain(read_snapshot(cluster, name))


def explain(snapshot: Snapshot) -> State:
    jobset, verdict = snapshot.jobset, _verdict(snapshot)
    stages = pod_sets(jobset)
    largest = next((stage for stage in stages if stage.name not in BESIDE_TRAINING), stages[-1])
    evictions = dig(snapshot.workload, "status", "schedulingStats", "evictions", default=[])
    return State(
        name=snapshot.name,
        namespace=jobset["metadata"]["namespace"],
        phase=verdict.phase,
        sentence=verdict.sentence,
        advice=verdict.advice,
        waiting_helps=verdict.waiting_helps,
        stage=snapshot.stage.name,
        stages=tuple(stage.name for stage in stages),
        restarts=dig(jobset, "status", "restarts", default=0),
        restarts_counted=dig(jobset, "status", "restartsCountTowardsMax", default=0),
        max_restarts=dig(jobset, "spec", "failurePolicy", "maxRestarts", default=0),
        preemptions=sum(entry["count"] for entry in evictions if entry["reason"] == "Preempted"),
        queue=label(jobset, QUEUE),
        owner=str(dig(jobset, "metadata", "annotations", "pilothouse/owner", default="")),
        gpus=int(largest.requests().get(GPU, 0)) * largest.count,
        nodes=largest.count,
        created_at=jobset["metadata"]["creationTimestamp"],
        artifacts=artifacts_of(jobset),
        hidden=snapshot.hidden,
        last_repair=next((str(event.get("message")) for event in node_trouble.repairs_told(snapshot)), ""),
    )


def _verdict(snapshot: Snapshot) -> Headline:
    jobset, workload = snapshot.jobset, snapshot.workload
    if is_failed(jobset):
        return _failure(snapshot)
    if is_finished(jobset):
        return Headline("succeeded", "Completed successfully.", _review("report", snapshot))
    if dig(jobset, "metadata", "deletionTimestamp"):
        return Headline("deleting", "Being deleted; its pods are stopping.")
    if stuck := node_trouble.stuck_pods(snapshot, time.time()):
        return stuck
    suspended, queued = dig(jobset, "spec", "suspend"), label(jobset, QUEUE)
    if dig(workload, "spec", "active") is False or (suspended and not queued):
        return _pause(snapshot)
    # With no Workload to go by, a JobSet that has Jobs and is not suspended must have been admitted.
    begun = not suspended and bool(snapshot.jobs or snapshot.pods or jobset.get("status") or snapshot.hidden)
    admitted = condition(workload, "Admitted") and not condition(workload, "Evicted") if workload else begun
    return explain_waiting(snapshot) if queued and not admitted else _admitted(snapshot)


def _review(command: str, snapshot: Snapshot) -> str:
    folder = artifacts_of(snapshot.jobset)
    return f"pilothouse {command} {folder}" if folder.startswith("gs://") else ""


def _in_stage(snapshot: Snapshot) -> str:
    names = [stage.name for stage in pod_sets(snapshot.jobset)]
    name = snapshot.stage.name
    return f" in stage {name} ({names.index(name) + 1} of {len(names)})" if len(names) > 1 else ""


def _in_phase(snapshot: Snapshot, phase: str) -> list[Object]:
    """Pods of the current attempt. Those of an earlier one may still be on their way out."""
    attempt = str(dig(snapshot.jobset, "status", "restarts", default=0))
    current = [pod for pod in snapshot.pods if label(pod, ATTEMPT) in ("", attempt)]
    return [pod for pod in current if dig(pod, "status", "phase") == phase]


def _failure(snapshot: Snapshot) -> Headline:
    ended = condition(snapshot.jobset, "Failed") or {}
    job_failure = next(filter(None, (condition(job, "Failed") for job in snapshot.jobs)), {})
    if job_failure.get("reason") == "DeadlineExceeded":
        return Headline(
            "failed", f"Failed{_in_stage(snapshot)}: it reached its time limit.", "raise workload.timeLimit"
        )
    restarts = dig(snapshot.jobset, "status", "restarts", default=0)
    how = f" after {counted(restarts, 'restart')}" if restarts else ""
    if ended.get("reason") == "ReachedMaxRestarts":
        how += ", with no restart left" if restarts else ", with no restart allowed"
    elif ended.get("reason") == "FailJobSetFailurePolicyAction":
        how += ", on an error that a restart cannot cure"
    failed = [pod for pod in snapshot.pods if dig(pod, "status", "phase") == "Failed"]
    cause = pods.why_failed(failed) or clause(job_failure.get("message") or ended.get("message"))
    sentence = f"Failed{_in_stage(snapshot)}{how}{cause and ': '}{cause}."
    return Headline(
        "failed", sentence, f"pilothouse diagnose {snapshot.name} -n {dig(snapshot.jobset, 'metadata', 'namespace')}"
    )


def _pause(snapshot: Snapshot) -> Headline:
    resume = f"pilothouse resume {snapshot.name} -n {dig(snapshot.jobset, 'metadata', 'namespace')}"
    evicted = condition(snapshot.workload, "Evicted") or condition(snapshot.workload, "DeactivationTarget") or {}
    said = f"{evicted.get('reason')} {evicted.get('message')}"
    if "MaximumExecutionTimeExceeded" in said or "maximum execution time" in said:
        # Kueue ends a run at its time limit by deactivating it, and the JobSet never gets a terminal state.
        return Headline(
            "failed", "Stopped by Kueue: it reached its time limit.", f"raise workload.timeLimit, or {resume}"
        )
    if "due to" in said and evicted.get("reason", "").startswith("Deactivated"):
        return Headline(
            "blocked", f"Deactivated by Kueue: {clause(evicted['message'])}.", f"cure that, then {resume}", False
        )
    if any(dig(job, "status", key) for job in snapshot.jobs for key in ("active", "terminating")):
        return Headline("paused", "Paused; its pods are still stopping.", resume, False)
    return Headline("paused", "Paused (deactivated); it holds no GPUs until it is resumed.", resume, False)


def _admitted(snapshot: Snapshot) -> Headline:
    jobset, stage, where = snapshot.jobset, snapshot.stage, _in_stage(snapshot)
    events = pods.events_by_object(snapshot.events)
    job = newest([job for job in snapshot.jobs if label(job, STAGE) == stage.name])
    restarts = dig(jobset, "status", "restarts", default=0)
    pending, failed = _in_phase(snapshot, "Pending"), _in_phase(snapshot, "Failed")
    failed = [pod for pod in failed if not dig(pod, "metadata", "deletionTimestamp")]  # else stopped by an eviction
    if failed or condition(job, "Failed") or condition(job, "FailureTarget"):
        cause = pods.why_failed(failed) or "a pod failed"
        return Headline("restarting", f"Stopping its pods{where}, to restart if its failure policy allows: {cause}.")
    if job and label(job, ATTEMPT) not in ("", str(restarts)):
        return Headline("restarting", f"Restart {restarts}: the last attempt's pods are stopping.", "", True)
    ready = dig(job, "status", "ready", default=0) + dig(job, "status", "succeeded", default=0)
    all_ready = ready >= stage.count or stage_status(jobset, stage.name).get("ready")
    if not pending and (all_ready or (not ready and dig(snapshot.printer, "status", "phase") == "Running")):
        again = f", after {counted(restarts, 'restart')}" if restarts else ""
        return Headline("running", f"Running{where} on {counted(stage.count, 'node')}{again}.")
    if not pending and _is_finishing(snapshot, job):
        return Headline("running", f"Finishing{where}: its pods are ending.")
    if refusal := _creation_refusal(snapshot, job, events):
        advice = "correct the cause; if it is in the run's values, delete the run and deploy again"
        return Headline("stuck", f"Holds its quota, but {refusal}.", advice, False)
    if found := pods.commonest_obstacle(pending, events):
        obstacle, held = found
        who = f"{len(held)} of {counted(stage.count, 'pod')} ({'such as ' * (len(held) > 1)}{pods.place_of(held[0])})"
        sentence = f"{who} {obstacle.what}{where}: {clause(obstacle.detail)}."
        lasting = obstacle.waiting_helps is False
        return Headline("stuck" if lasting else "starting", sentence, obstacle.advice, obstacle.waiting_helps)
    gated = [pod for pod in pending if dig(pod, "spec", "schedulingGates")]
    size = int(quantity(stage.topology("slice-size")))
    if gated and size and stage.count % size:
        sentence = (
            f"Kueue will never place {counted(stage.count % size, 'pod')} of {stage.count}: "
            f"the slice size {size} does not divide them."
        )
        return Headline("stuck", sentence, "delete the run, and deploy with a podset-slice-size that does", False)
    waits = f"; Kueue has yet to place {len(gated)}" if gated else "; the rest are being set up"
    counts = f"{ready} of {counted(stage.count, 'pod')} running{waits if pending else ''}"
    if restarts:
        return Headline("restarting", f"Restart {restarts}{where}: {counts}.", "", True)
    return Headline("starting", f"Starting{where}: {counts}.", "", True)


def _is_finishing(snapshot: Snapshot, job: Object | None) -> bool:
    """A pod is no longer ready once its container has ended, and its Job counts it as succeeded only later."""
    current = [pod for phase in ("Running", "Succeeded") for pod in _in_phase(snapshot, phase)]
    statuses = [
        status
        for pod in current
        if label(pod, STAGE) == snapshot.stage.name
        for status in dig(pod, "status", "containerStatuses", default=[])
    ]
    counted_done = dig(job, "status", "succeeded") or dig(job, "status", "uncountedTerminatedPods", "succeeded")
    return bool(counted_done) or any(dig(status, "state", "terminated", "exitCode") == 0 for status in statuses)


def _creation_refusal(snapshot: Snapshot, job: Object | None, events: dict[str, list[Object]]) -> str:
    """The API server's reason for turning away the stage's Job, or its pods."""
    if not job:
        refusals = [e for e in pods.events_about(snapshot.jobset, events) if e.get("reason") == "JobCreationFailed"]
        # A restart can race with the deletion of the old Job, and that passes.
        refusals = [event for event in refusals if "already exists" not in event.get("message", "")]
        return f"its Job cannot be created: {clause(refusals[0].get('message'))}" if refusals else ""
    refusals = [event for event in pods.events_about(job, events) if event.get("reason") == "FailedCreate"]
    short = dig(job, "status", "active", default=0) < snapshot.stage.count
    return f"its pods cannot be created: {clause(refusals[0].get('message'))}" if refusals and short else ""
