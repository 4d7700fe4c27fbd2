"""A run's state, decided from a snapshot of its objects. `status` prints it, and `diagnose` starts from it."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.status import bad_nodes, jobsets, next_stage, pods
from pilothouse.status.admission import explain_waiting
from pilothouse.status.findings import Headline, Notice, Phase, clause
from pilothouse.status.jobsets import is_failed, is_finished, stage_status
from pilothouse.status.messages import export_again, named_failure, only_export_failed, recognise
from pilothouse.status.snapshot import ATTEMPT, QUEUE, STAGE, NoSuchRun, Snapshot, artifacts_of, newest, read_snapshot
from pilothouse.values.requirements import GPU, quantity
from pilothouse_keeper.objects import annotation
from pilothouse_keeper.runs import is_active
from pilothouse_pod.records.artifact_format import FATAL, FAULT, UNKNOWN, Failure
from pilothouse_pod.records.chain import PAUSED, PROGRAMME, is_gated
from pilothouse_pod.records.formatting import counted

__all__ = ["NoSuchRun", "State", "explain", "headline_of", "state_of"]


@dataclass(frozen=True, kw_only=True)
class State:
    name: str
    namespace: str
    phase: Phase
    sentence: str
    cause: str = ""  # the code of what made it fail or holds it up, as `diagnose` gives it
    advice: str = ""
    waiting_helps: bool | None = None  # None: it is not waiting, or nobody can tell
    warnings: tuple[Notice, ...] = ()
    programme: str = ""  # if it is one, or a phase of one
    waits_for: str = ""  # another phase
    stage: str = ""
    stages: tuple[str, ...] = ()
    jobsets: tuple[str, ...] = ()  # the names of those that exist, in order
    training_succeeded: bool = False  # whatever becomes of the export
    restarts: int = 0  # in all stages
    restarts_counted: int = 0  # towards max_restarts; of the current stage, or of training once that has succeeded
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
    """Raises NoSuchRun if the release has no JobSet."""
    return explain(read_snapshot(cluster, name))


def explain(snapshot: Snapshot) -> State:
    chain, headline = snapshot.chain, headline_of(snapshot)
    training, trained = jobsets.training_stage(chain), jobsets.has_trained(chain)
    main = jobsets.main_jobset(chain) or snapshot.jobset
    limited = main if trained else snapshot.jobset  # each JobSet has its own allowance of restarts
    evictions = []
    for workload in (snapshot.workload, *snapshot.other_workloads.values()):
        evictions += dig(workload, "status", "schedulingStats", "evictions", default=[])
    repairs = bad_nodes.repair_events(snapshot)
    return State(
        name=snapshot.name,
        namespace=snapshot.namespace,
        phase=headline.phase,
        sentence=headline.sentence,
        cause=headline.failure.cause if headline.failure else "",
        advice=headline.advice,
        waiting_helps=headline.waiting_helps,
        warnings=notices_of(snapshot, headline),
        programme=label(main, PROGRAMME),
        waits_for=next_stage.awaited_phase(snapshot),
        stage=snapshot.stage.name,
        stages=tuple(stage.name for stage in jobsets.stages_of(chain)),
        jobsets=tuple(map(name_of, chain)),
        training_succeeded=trained,
        restarts=sum(dig(jobset, "status", "restarts", default=0) for jobset in chain),
        restarts_counted=dig(limited, "status", "restartsCountTowardsMax", default=0),
        max_restarts=dig(limited, "spec", "failurePolicy", "maxRestarts", default=0),
        preemptions=sum(entry["count"] for entry in evictions if entry["reason"] == "Preempted"),
        queue=next(filter(None, (label(jobset, QUEUE) for jobset in (main, *chain))), ""),
        owner=annotation(main, "pilothouse/owner"),
        gpus=int(training.requests().get(GPU, 0)) * training.count,
        nodes=training.count,
        created_at=jobsets.created_at(chain),
        artifacts=artifacts_of(main),
        hidden=snapshot.hidden,
        last_repair=str(repairs[0].get("message")) if repairs else "",
    )


def headline_of(snapshot: Snapshot, from_logs: Failure | None = None) -> Headline:
    """What the run is doing, and why. `from_logs` is a failure that `diagnose` has found in the pods' logs."""
    headline = _headline(snapshot, from_logs)
    refusals = snapshot.run.refusals if snapshot.run and not _keeps_older_values(snapshot) else ()
    if headline.phase in ("queued", "starting") and refusals:
        return _values_refused(snapshot, refusals, "blocked" if headline.phase == "queued" else "stuck")
    if headline.phase in ("blocked", "stuck") and not headline.failure:
        return replace(headline, failure=_cannot_start(headline))
    if headline.phase == "failed" and headline.failure and jobsets.has_trained(snapshot.chain):
        run = f"{snapshot.name} -n {snapshot.namespace}"
        return replace(
            headline,
            sentence=f"{only_export_failed(headline.failure.cause)} {headline.sentence}",
            advice=f"`pilothouse diagnose {run}` says more, and {export_again(run)}",
        )
    return headline


def notices_of(snapshot: Snapshot, headline: Headline) -> tuple[Notice, ...]:
    """What else needs attention."""
    if headline.phase in ("succeeded", "failed", "deleting"):
        return ()
    said = headline.failure.cause if headline.failure else ""
    return tuple(notice for notice in next_stage.coming_trouble(snapshot, time.time()) if notice.cause != said)


def _headline(snapshot: Snapshot, from_logs: Failure | None) -> Headline:
    jobset = snapshot.jobset
    if is_failed(jobset):
        return _failed(snapshot, from_logs)
    incomplete = next_stage.deleted_stage(snapshot)
    if is_finished(jobset) and not incomplete:
        folder = artifacts_of(jobset)
        advice = f"pilothouse report {folder}" if folder.startswith("gs://") else ""
        return Headline("succeeded", "Completed successfully.", advice)
    if dig(jobset, "metadata", "deletionTimestamp"):
        return Headline("deleting", "Being deleted; its pods are stopping.")
    stuck = incomplete or bad_nodes.stuck_pods(snapshot, time.time())
    if stuck:
        return stuck
    if _is_paused(snapshot):
        return _paused(snapshot)
    if is_gated(jobset):
        return next_stage.explain_gate(snapshot, time.time())
    if label(jobset, QUEUE) and not _is_admitted(snapshot):
        return _waiting(snapshot)
    return _admitted(snapshot, from_logs)


def _is_paused(snapshot: Snapshot) -> bool:
    jobset = snapshot.jobset
    if not is_active(snapshot.workload):
        return True
    if label(jobset, QUEUE) or not dig(jobset, "spec", "suspend"):
        return False
    return bool(annotation(jobset, PAUSED)) or not is_gated(jobset)  # without a queue, a gated one is suspended too


def _waiting(snapshot: Snapshot) -> Headline:
    headline = explain_waiting(snapshot)
    hang = next_stage.quota_held_by_later_stage(snapshot) if headline.phase == "queued" else None
    if hang or len(snapshot.chain) == 1:
        return hang or headline
    stage = snapshot.stage_in_words
    return replace(headline, sentence=f"{headline.sentence} Next is {stage}.")


def _keeps_older_values(snapshot: Snapshot) -> bool:
    """Once a run has begun, its pods refuse a bad change in place, and go on with the values that they had."""
    has_begun = _restarts(snapshot) or dig(snapshot.workload, "status", "schedulingStats", "evictions")
    return bool(snapshot.changed_at and (has_begun or jobsets.has_trained(snapshot.chain)))


def _is_admitted(snapshot: Snapshot) -> bool:
    jobset, workload = snapshot.jobset, snapshot.workload
    if workload:
        return bool(condition(workload, "Admitted")) and not condition(workload, "Evicted")
    # With no Workload to go by, a JobSet that has Jobs and is not suspended must have been admitted.
    has_begun = bool(snapshot.jobs or snapshot.pods or jobset.get("status") or snapshot.hidden)
    return has_begun and not dig(jobset, "spec", "suspend")


def _in_stage(snapshot: Snapshot) -> str:
    return f" in {snapshot.stage_in_words}" if len(jobsets.stages_of(snapshot.chain)) > 1 else ""


def _restarts(snapshot: Snapshot) -> int:
    return int(dig(snapshot.jobset, "status", "restarts", default=0))


def _current_pods(snapshot: Snapshot, phase: str) -> list[Object]:
    """Pods of the current attempt. Those of an earlier one may still be on their way out."""
    attempt = str(_restarts(snapshot))
    return [pod for pod in snapshot.pods_in(phase) if label(pod, ATTEMPT) in ("", attempt)]


def _cannot_start(headline: Headline, evidence: str = "") -> Failure:
    """For an obstacle that no signature knows."""
    return Failure(
        cause="cannot_start", kind=FAULT, summary=headline.sentence, evidence=evidence, advice=headline.advice
    )


def _values_refused(snapshot: Snapshot, refusals: tuple[str, ...], phase: Phase) -> Headline:
    """Plain Helm has installed values at which the first pod will stop."""
    sentence = f"Its first pod will refuse its values: {clause('. Also, '.join(refusals))}."
    advice = f"correct them with `pilothouse update {snapshot.name} --set KEY=VALUE`"
    failure = Failure(cause="bad_configuration", kind=FATAL, summary=sentence, advice=advice)
    return Headline(phase, sentence, advice, waiting_helps=False, failure=failure)


def _time_limit(sentence: str, advice: str) -> Headline:
    failure = Failure(cause="time_limit", kind=FATAL, summary=sentence, advice=advice)
    return Headline("failed", sentence, advice, failure=failure)


def _failed(snapshot: Snapshot, from_logs: Failure | None) -> Headline:
    jobset_failure = condition(snapshot.jobset, "Failed") or {}
    job_failure = next(filter(None, (condition(job, "Failed") for job in snapshot.jobs)), {})
    opening = f"Failed{_in_stage(snapshot)}"
    if job_failure.get("reason") == "DeadlineExceeded":
        return _time_limit(f"{opening}: it reached its time limit.", "raise workload.timeLimit")
    restarts = _restarts(snapshot)
    if restarts:
        opening += f" after {counted(restarts, 'restart')}"
    if jobset_failure.get("reason") == "ReachedMaxRestarts":
        opening += ", with no restart left" if restarts else ", with no restart allowed"
    elif jobset_failure.get("reason") == "FailJobSetFailurePolicyAction":
        opening += ", on an error that a restart cannot fix"

    found = pods.explain_failure(snapshot.pods_in("Failed"), from_logs)
    if found and found.failure.cause not in pods.STOPPED:  # a stop from outside never fails a JobSet
        sentence, failure = f"{opening}: {found.clause}.", found.failure
    else:
        why = clause(job_failure.get("message") or jobset_failure.get("message"))
        sentence = f"{opening}: {why}." if why else f"{opening}."
        advice = "Its pods left no cause. Mount a bucket (--bucket) to keep their logs."
        failure = Failure(cause="pods_gone", kind=UNKNOWN, summary=sentence, advice=advice)
    return Headline("failed", sentence, f"pilothouse diagnose {snapshot.name} -n {snapshot.namespace}", failure=failure)


def _paused(snapshot: Snapshot) -> Headline:
    resume = f"pilothouse resume {snapshot.name} -n {snapshot.namespace}"
    evicted = condition(snapshot.workload, "Evicted") or condition(snapshot.workload, "DeactivationTarget") or {}
    reason, message = evicted.get("reason", ""), evicted.get("message", "")
    if "MaximumExecutionTimeExceeded" in reason or "maximum execution time" in message:
        # Kueue ends a run at its time limit by deactivating it, and the JobSet never gets a terminal state.
        return _time_limit("Stopped by Kueue: it reached its time limit.", f"raise workload.timeLimit, or {resume}")
    if reason.startswith("Deactivated") and "due to" in message:
        return Headline("blocked", f"Deactivated by Kueue: {clause(message)}.", f"fix that, then {resume}", False)
    if any(dig(job, "status", "active") or dig(job, "status", "terminating") for job in snapshot.jobs):
        return Headline("paused", "Paused; its pods are still stopping.", resume, False)
    return Headline("paused", "Paused (deactivated); it holds no GPUs until it is resumed.", resume, False)


def _admitted(snapshot: Snapshot, from_logs: Failure | None) -> Headline:
    stage, where, restarts = snapshot.stage, _in_stage(snapshot), _restarts(snapshot)
    job = newest([job for job in snapshot.jobs if label(job, STAGE) == stage.name])
    found = pods.explain_failure(snapshot.pods_in("Failed"), from_logs)
    failure = found.failure if found else None

    # A failed pod that is being deleted was stopped by an eviction.
    has_failed_pod = any(not dig(pod, "metadata", "deletionTimestamp") for pod in _current_pods(snapshot, "Failed"))
    if has_failed_pod or condition(job, "Failed") or condition(job, "FailureTarget"):
        why = found.clause if found else "a pod failed"
        sentence = f"Stopping its pods{where}, to restart if its failure policy allows: {why}."
        return Headline("restarting", sentence, failure=failure)
    if job and label(job, ATTEMPT) not in ("", str(restarts)):
        return Headline("restarting", f"Restart {restarts}: the last attempt's pods are stopping.", "", True, failure)

    pending = _current_pods(snapshot, "Pending")
    ready = dig(job, "status", "ready", default=0) + dig(job, "status", "succeeded", default=0)
    all_ready = ready >= stage.count or stage_status(snapshot.jobset, stage.name).get("ready")
    running_uncounted = not ready and dig(snapshot.printer, "status", "phase") == "Running"
    if not pending and (all_ready or running_uncounted):
        again = f", after {counted(restarts, 'restart')}" if restarts else ""
        return Headline("running", f"Running{where} on {counted(stage.count, 'node')}{again}.")
    if not pending and _is_finishing(snapshot, job):
        return Headline("running", f"Finishing{where}: its pods are ending.")

    events = pods.events_by_object(snapshot.events)
    gated = [pod for pod in pending if dig(pod, "spec", "schedulingGates")]
    held_up = _refused(snapshot, job, events) or _obstructed(snapshot, pending, events) or _left_over(snapshot, gated)
    if held_up:
        return held_up
    counts = f"{ready} of {counted(stage.count, 'pod')} running"
    if gated:
        counts += f"; Kueue has yet to place {len(gated)}"
    elif pending:
        counts += "; the rest are being set up"
    if restarts:
        return Headline("restarting", f"Restart {restarts}{where}: {counts}.", "", True, failure)
    return Headline("starting", f"Starting{where}: {counts}.", "", True)


def _is_finishing(snapshot: Snapshot, job: Object | None) -> bool:
    """A pod is no longer ready once its container has ended, and its Job counts it as succeeded only later."""
    if dig(job, "status", "succeeded") or dig(job, "status", "uncountedTerminatedPods", "succeeded"):
        return True
    stage = snapshot.stage.name
    for pod in _current_pods(snapshot, "Running") + _current_pods(snapshot, "Succeeded"):
        statuses = dig(pod, "status", "containerStatuses", default=[])
        if label(pod, STAGE) == stage and any(dig(each, "state", "terminated", "exitCode") == 0 for each in statuses):
            return True
    return False


def _refused(snapshot: Snapshot, job: Object | None, events: dict[str, list[Object]]) -> Headline | None:
    """The API server turns away the stage's Job, or its pods."""
    if not job:
        what = "its Job"
        refusals = _messages(pods.events_about(snapshot.jobset, events), "JobCreationFailed")
        # A restart can race with the deletion of the old Job, and that passes.
        refusals = [message for message in refusals if "already exists" not in message]
    elif dig(job, "status", "active", default=0) < snapshot.stage.count:
        what = "its pods"
        refusals = _messages(pods.events_about(job, events), "FailedCreate")
    else:
        return None
    if not refusals:
        return None
    sentence = f"Holds its quota, but {what} cannot be created: {clause(refusals[0])}."
    advice = "correct the cause; if it is in the run's values, delete the run and deploy again"
    headline = Headline("stuck", sentence, advice, False)
    known = recognise(refusals[0])
    return headline.because_of(known) if known else headline


def _messages(events: list[Object], reason: str) -> list[str]:
    return [event.get("message", "") for event in events if event.get("reason") == reason]


def _obstructed(snapshot: Snapshot, pending: list[Object], events: dict[str, list[Object]]) -> Headline | None:
    """Pods exist, and something keeps them from starting."""
    found = pods.commonest_obstacle(pending, events)
    if not found:
        return None
    obstacle, held = found
    example = f"such as {pods.place_of(held[0])}" if len(held) > 1 else pods.place_of(held[0])
    who = f"{len(held)} of {counted(snapshot.stage.count, 'pod')} ({example})"
    sentence = f"{who} {obstacle.what}{_in_stage(snapshot)}: {clause(obstacle.detail)}."
    phase: Phase = "stuck" if obstacle.waiting_helps is False else "starting"
    headline = Headline(phase, sentence, obstacle.general_advice, obstacle.waiting_helps)
    failure = obstacle.known_failure or _cannot_start(headline, obstacle.detail)
    return headline.because_of(pods.at_pod(failure, held[0]))


def _left_over(snapshot: Snapshot, gated: list[Object]) -> Headline | None:
    """Kueue places only whole slices, and leaves the other pods gated."""
    stage = snapshot.stage
    size = int(quantity(stage.topology("slice-size")))
    if not gated or not size or stage.count % size == 0:
        return None
    left_over = counted(stage.count % size, "pod")
    sentence = f"Kueue will never place {left_over} of {stage.count}: the slice size {size} does not divide them."
    failure = named_failure("pods_gated", sentence)
    failure = replace(failure, advice=f"{failure.advice} Then delete the run and deploy again.")
    return Headline("stuck", sentence, waiting_helps=False).because_of(pods.at_pod(failure, gated[0]))
