"""Diagnosing a release: what `status` finds in its objects, with what its pods' logs and its bucket add."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, dig, label, name_of
from pilothouse.clients.run_folder import RunFolder, attempts_of
from pilothouse.clients.storage import PARALLEL, is_bucket
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status import jobsets, pods
from pilothouse.status.bad_nodes import repair_events
from pilothouse.status.changes import read_answer, refusal_in
from pilothouse.status.diagnosis.artifacts import diagnose_folder
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.pod_logs import ScannedLog, read_log
from pilothouse.status.diagnosis.result import Cause, Diagnosis, Status, in_natural_order
from pilothouse.status.findings import Headline, Notice
from pilothouse.status.snapshot import STAGE, Snapshot, artifacts_of, read_snapshot
from pilothouse.status.state import headline_of, notices_of
from pilothouse_keeper.objects import failed_container, unix
from pilothouse_pod.records import exit_codes, termination
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.telemetry.signatures import WARNING
from pilothouse_pod.telemetry.steps import without_colour

LOG_LINES = 5000  # from the end of a failed pod's log, or the start of a running one's
PATIENCE_S = 300  # mounts and device claims often fail a few times before they work
_REPAIRS_SHOWN = 5
_STATUS: dict[str, Status] = {"succeeded": "succeeded", "running": "unfinished", "deleting": "unfinished"}


def diagnose_release(cluster: Cluster, name: str, attempt: int | None = None) -> Diagnosis:
    """Raises NoSuchRun."""
    snapshot = read_snapshot(cluster, name)
    notes = [f"you may not list {kind} in namespace {snapshot.namespace}" for kind in snapshot.hidden]
    stored = _from_bucket(snapshot, attempt, notes)
    if attempt is not None:
        if not stored:
            reason = notes[-1] if notes else "it has stored none in a bucket"
            raise InputError(f"--attempt needs the artifacts of {name}, and {reason}; give their folder instead")
        return stored.noting(*notes)
    headline = headline_of(snapshot)
    if headline.phase == "failed" or (headline.phase == "restarting" and snapshot.pods_in("Failed")):
        diagnosis = _after_failure(cluster, snapshot, stored, notes)
    else:
        diagnosis = _while_alive(cluster, snapshot, headline, stored, notes)
    notices = (*refusal_in(read_answer(cluster, snapshot), snapshot), *notices_of(snapshot, headline))
    only_export = headline.phase == "failed" and jobsets.has_trained(snapshot.chain)
    diagnosis = replace(
        diagnosis,
        warnings=(*diagnosis.warnings, *map(_as_warning, notices), *_repairs(snapshot)),
        to_export=f"{name} -n {snapshot.namespace}" if only_export else "",
    )
    if stored:
        diagnosis = diagnosis.noting(*stored.notes)
    return diagnosis.noting(*sorted(notes))


def _after_failure(cluster: Cluster, snapshot: Snapshot, stored: Diagnosis | None, notes: list[str]) -> Diagnosis:
    failed = sorted(snapshot.pods_in("Failed"), key=lambda pod: in_natural_order(name_of(pod)))
    reported = pods.reported_failure(failed)
    from_logs = judge(_read_logs(cluster, failed, notes, tail=True), [reported] if reported else [])
    if not any(map(pods.failed_before_start, failed)):  # such a pod has written nothing to the bucket
        from_logs = _better(from_logs, stored)
    finding = from_logs.finding
    headline = headline_of(snapshot, finding.failure if finding else None)
    if not headline.failure:
        return replace(from_logs, status="unfinished", summary=headline.sentence)
    if not finding or finding.failure != headline.failure:  # the objects know better than the logs
        finding = _as_cause(headline.failure, snapshot)
    return replace(
        from_logs,
        status="interrupted" if finding.failure.cause in pods.STOPPED else "failed",
        finding=replace(finding, stage=finding.stage or snapshot.stage.name),
        warnings=stored.warnings if stored else from_logs.warnings,
        earlier=stored.earlier if stored else (),
    )


def _better(live: Diagnosis, stored: Diagnosis | None) -> Diagnosis:
    """The bucket has whole logs, and those of deleted pods. But it may lack the last attempt."""
    if not stored or not stored.finding:
        return live
    if not live.finding or not pods.is_conclusive(live.finding.failure):
        return stored
    return stored if live.finding.failure.cause == stored.finding.failure.cause else live


def _while_alive(
    cluster: Cluster, snapshot: Snapshot, headline: Headline, stored: Diagnosis | None, notes: list[str]
) -> Diagnosis:
    printer = snapshot.printer
    readable = [printer] if printer and dig(printer, "status", "phase") != "Pending" else []
    from_logs = stored or judge(_read_logs(cluster, readable, notes, tail=False))
    earlier = from_logs.earlier
    # The run is alive, so a failure in the bucket is that of an attempt which has been restarted.
    if stored and stored.finding and stored.status == "failed":
        earlier += (stored.finding,)
    diagnosis = Diagnosis(
        status=_STATUS.get(headline.phase, "waiting"),
        summary=headline.sentence,
        logs=from_logs.logs,
        warnings=from_logs.warnings,
        earlier=earlier,
    )
    obstacle = headline.failure
    if not obstacle:
        return diagnosis
    if headline.phase in ("blocked", "stuck") or _age_s(snapshot, obstacle.pod) > PATIENCE_S:
        return replace(diagnosis, finding=_as_cause(obstacle, snapshot))
    warning = _as_cause(replace(obstacle, kind=WARNING), snapshot)
    return replace(diagnosis, warnings=(*diagnosis.warnings, warning))


def _age_s(snapshot: Snapshot, pod_name: str) -> float:
    for pod in snapshot.pods:
        if name_of(pod) == pod_name:
            return time.time() - unix(pod["metadata"]["creationTimestamp"])
    return 0.0


def _as_cause(failure: Failure, snapshot: Snapshot) -> Cause:
    return Cause(failure=failure, source=failure.pod or snapshot.name, stage=snapshot.stage.name)


def _as_warning(notice: Notice) -> Cause:
    return Cause(failure=Failure(cause=notice.cause, kind=WARNING, summary=notice.summary, advice=notice.advice))


def _repairs(snapshot: Snapshot) -> list[Cause]:
    """The last Events of the keeper or `heal`, oldest first. They tell of problems with nodes that no log shows."""
    return [
        Cause(failure=Failure(cause="node_repair", kind=WARNING, summary=str(event.get("message"))))
        for event in reversed(repair_events(snapshot)[:_REPAIRS_SHOWN])
    ]


def _from_bucket(snapshot: Snapshot, attempt: int | None, notes: list[str]) -> Diagnosis | None:
    location = artifacts_of(snapshot.jobset)
    if not is_bucket(location):
        return None
    try:
        folder = RunFolder.open(location)
        attempts = attempts_of(folder)
        records = folder.map(lambda starts: folder.start(starts[0]), attempts)
    except PilothouseError as error:
        notes.append(str(error))
        return None
    own = [
        starts
        for starts, record in zip(attempts, records, strict=True)
        if record and jobsets.has_written(snapshot.chain, record)
    ]
    return diagnose_folder(folder, own, attempt) if own else None


def _read_logs(cluster: Cluster, of_pods: Sequence[Object], notes: list[str], *, tail: bool) -> list[ScannedLog]:
    errors: list[str] = []

    def fetch(name: str, container: str) -> list[bytes]:
        if len(errors) >= PARALLEL:  # a batch of requests has failed, and the rest would wait for the same timeout
            return []
        try:
            return list(itertools.islice(cluster.log(name, container, tail=LOG_LINES if tail else None), LOG_LINES))
        except PilothouseError as error:
            errors.append(f"cannot read the log of pod {name}: {error}")
            return []

    def read(pod: Object) -> ScannedLog:
        name = name_of(pod)
        container, ended = failed_container(pod)
        log = ScannedLog(source=name, pod=name, node=dig(pod, "spec", "nodeName", default=""), stage=label(pod, STAGE))
        lines = fetch(name, container)
        log.numbered = bool(lines) and (not tail or len(lines) < LOG_LINES)
        message = ended.get("message", "")
        if not lines and not termination.parse(message):  # then the kubelet has stored the end of the log
            lines = message.encode().splitlines()
        read_log(log, [without_colour(b"".join(line + b"\n" for line in lines))])
        if ended.get("exitCode") == exit_codes.INTERRUPTED:
            log.exit_code = exit_codes.INTERRUPTED
        return log

    with ThreadPoolExecutor(PARALLEL) as pool:
        logs = list(pool.map(read, of_pods))
    if errors:
        notes.append(min(errors))
    return [log for log in logs if log.last_line or log.exit_code]
