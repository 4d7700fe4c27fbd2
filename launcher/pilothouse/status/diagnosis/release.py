"""Diagnosing a release: its objects first, then its pods' logs, then its bucket."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, dig, label, name_of
from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import PARALLEL, is_bucket
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.diagnosis import cluster_objects
from pilothouse.status.diagnosis.artifacts import attempts_of, diagnose_folder
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.pod_logs import Log, read_log
from pilothouse.status.diagnosis.result import Cause, Diagnosis, Status, in_natural_order
from pilothouse.status.snapshot import STAGE, Snapshot, read_snapshot
from pilothouse.status.state import State, explain
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import ECHO, FATAL, UNKNOWN, Failure
from pilothouse_pod.telemetry.failures import UNRECOGNISED
from pilothouse_pod.telemetry.signatures import WARNING
from pilothouse_pod.telemetry.steps import without_colour

LOG_LINES = 5000  # from the end of a failed pod's log, or the start of a running one's
_STOPPED = ("interrupted", "terminated")
_STATUS: dict[str, Status] = {"succeeded": "succeeded", "running": "unfinished", "deleting": "unfinished"}


def diagnose_release(cluster: Cluster, name: str, attempt: int | None = None) -> Diagnosis:
    """Raises NoSuchRun."""
    snapshot = read_snapshot(cluster, name)
    state = explain(snapshot)
    notes = [f"you may not list {kind} in namespace {state.namespace}" for kind in snapshot.hidden]
    stored = _from_bucket(snapshot, state, attempt, notes)
    if attempt is not None:
        if not stored:
            reason = notes[-1] if notes else "it has stored none in a bucket"
            raise InputError(f"--attempt needs the artifacts of {name}, and {reason}; give their folder instead")
        return stored.noting(*notes)
    if state.phase == "failed" or (state.phase == "restarting" and cluster_objects.in_phase(snapshot, "Failed")):
        diagnosis = _after_failure(cluster, snapshot, state, stored, notes)
    else:
        diagnosis = _while_alive(cluster, snapshot, state, stored, notes)
    diagnosis = replace(diagnosis, warnings=(*diagnosis.warnings, *cluster_objects.repairs(snapshot)))
    return diagnosis.noting(*(stored.notes if stored else ()), *sorted(notes))


def _after_failure(
    cluster: Cluster, snapshot: Snapshot, state: State, stored: Diagnosis | None, notes: list[str]
) -> Diagnosis:
    failed = sorted(cluster_objects.in_phase(snapshot, "Failed"), key=lambda pod: in_natural_order(name_of(pod)))
    verdicts = list(filter(None, map(cluster_objects.stored_verdict, failed)))
    live = judge(_logs(cluster, failed, notes, tail=True), verdicts)
    best = _better(live, stored)
    finding = best.finding
    unstarted = [pod for pod in failed if cluster_objects.ended_container(pod)[0] != "workload"]
    if "time limit" in state.sentence:
        finding = _from_state(state)
    elif unstarted and not _explains(live.finding, UNRECOGNISED):
        finding = cluster_objects.bare_exit(unstarted) or finding
    elif not _explains(finding):
        finding = cluster_objects.killed_by_kubernetes(failed) or finding
    elif finding and finding.failure.cause == "rank_killed":
        finding = (
            cluster_objects.killed_by_kubernetes([p for p in failed if name_of(p) == finding.failure.pod]) or finding
        )
    if not finding or finding.failure.cause in _STOPPED:
        finding = cluster_objects.bare_exit(failed) or (_from_state(state) if state.phase == "failed" else finding)
    if not finding:
        return replace(best, status="unfinished", summary=state.sentence)
    return replace(
        best,
        status="interrupted" if finding.failure.cause in _STOPPED else "failed",
        finding=replace(finding, stage=finding.stage or state.stage),
        warnings=stored.warnings if stored else best.warnings,
        earlier=stored.earlier if stored else (),
    )


def _while_alive(
    cluster: Cluster, snapshot: Snapshot, state: State, stored: Diagnosis | None, notes: list[str]
) -> Diagnosis:
    printer = [pod for pod in [snapshot.printer] if pod and dig(pod, "status", "phase") != "Pending"]
    seen = stored or judge(_logs(cluster, printer, notes, tail=False))
    # The run is alive, so a failure in the bucket is that of an attempt which has been restarted.
    earlier = (*seen.earlier, *([seen.finding] if stored and seen.finding and seen.status == "failed" else ()))
    diagnosis = Diagnosis(
        status=_STATUS.get(state.phase, "waiting"),
        summary=state.sentence,
        logs=seen.logs,
        warnings=seen.warnings,
        earlier=earlier,
    )
    if found := cluster_objects.start_obstacle(snapshot, state, time.time()):
        finding, lasting = found
        if lasting:
            return replace(diagnosis, finding=finding)
        passing = replace(finding, failure=replace(finding.failure, kind=WARNING))
        return replace(diagnosis, warnings=(*diagnosis.warnings, passing))
    return diagnosis


def _better(live: Diagnosis, stored: Diagnosis | None) -> Diagnosis:
    """The bucket has whole logs, and those of deleted pods. But it may lack the last attempt."""
    if not stored or not stored.finding:
        return live
    agrees = live.finding and live.finding.failure.cause == stored.finding.failure.cause
    return stored if agrees or not _explains(live.finding) else live


def _explains(finding: Cause | None, *also_vague: str) -> bool:
    vague = ("peer_lost", "silent_pod", "launcher_failed", *also_vague)
    return bool(finding and finding.failure.kind != ECHO and finding.failure.cause not in vague)


def _from_state(state: State) -> Cause:
    timed_out = "time limit" in state.sentence
    failure = Failure(
        cause="time_limit" if timed_out else "pods_gone",
        kind=FATAL if timed_out else UNKNOWN,
        summary=state.sentence,
        advice=state.advice if timed_out else "Its pods left no cause. Mount a bucket (--bucket) to keep their logs.",
    )
    return Cause(failure=failure, source=state.name)


def _from_bucket(snapshot: Snapshot, state: State, attempt: int | None, notes: list[str]) -> Diagnosis | None:
    if not is_bucket(state.artifacts):
        return None
    try:
        folder = RunFolder.open(state.artifacts)
        attempts = attempts_of(folder)
        records = folder.map(lambda starts: folder.start(starts[0]), attempts)
    except PilothouseError as error:
        notes.append(str(error))
        return None
    # Earlier releases may have used the same folder.
    uid = snapshot.jobset["metadata"]["uid"]
    own = [starts for starts, record in zip(attempts, records, strict=True) if record and record.jobset_uid == uid]
    return diagnose_folder(folder, own, attempt) if own else None


def _logs(cluster: Cluster, pods: Sequence[Object], notes: list[str], *, tail: bool) -> list[Log]:
    errors: list[str] = []

    def read(pod: Object) -> Log:
        name, (container, ended) = name_of(pod), cluster_objects.ended_container(pod)
        log = Log(source=name, pod=name, node=dig(pod, "spec", "nodeName", default=""), stage=label(pod, STAGE))
        try:
            # Once a batch of requests has failed, the rest would only wait for the same timeout.
            stream = cluster.log(name, container, tail=LOG_LINES if tail else None) if len(errors) < PARALLEL else ()
            lines = list(itertools.islice(stream, LOG_LINES))
        except PilothouseError as error:
            errors.append(f"cannot read the log of pod {name}: {error}")
            lines = []
        log.numbered = bool(lines) and (not tail or len(lines) < LOG_LINES)
        # Where the supervisor wrote no message, the kubelet keeps the end of the log.
        lines = lines or ([] if cluster_objects.stored_verdict(pod) else ended.get("message", "").encode().splitlines())
        read_log(log, [without_colour(b"".join(line + b"\n" for line in lines))])
        if ended.get("exitCode") == exit_codes.INTERRUPTED:
            log.exit_code = exit_codes.INTERRUPTED
        return log

    with ThreadPoolExecutor(PARALLEL) as pool:
        logs = list(pool.map(read, pods))
    notes += sorted(errors)[:1]
    return [log for log in logs if log.last_line or log.exit_code]
