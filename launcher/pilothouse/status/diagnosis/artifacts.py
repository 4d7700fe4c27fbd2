"""Diagnosing an artifact folder: one attempt in depth, and the verdicts of those before it."""

import shlex
from collections import Counter
from dataclasses import replace

from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError
from pilothouse.logs.segments import StoredLog
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.node_swaps import Swap, swaps
from pilothouse.status.diagnosis.planned_stops import request_between, stopped_for
from pilothouse.status.diagnosis.pod_logs import LogReader, ScannedLog
from pilothouse.status.diagnosis.result import Cause, Diagnosis
from pilothouse.status.messages import INTERRUPTED
from pilothouse_pod.records.artifact_format import EXIT_FILE, FATAL, FAULT, PEER_FAILED, Failure, StartId
from pilothouse_pod.telemetry.signatures import QUARANTINE, WARNING

# NCCL chooses its network in the first segment, and a failure is in the last ones, however long the run was.
TAIL_SEGMENTS = 2
_VERDICT_COPIES = 3  # all pods of an attempt store the same verdict
# The first pod reports a hang or a spike whichever node caused it. The others are the plugin's or the storage's.
_NOT_A_NODES_FAULT = {
    "hang",
    "loss_spike",
    "plugin_error",
    "storage_full",
    "storage_error",
    "checkpoint_unreadable",
    "checkpoint_folder_unwritable",
}
Attempt = list[StartId]


def diagnose_folder(folder: RunFolder, attempts: list[Attempt], number: int | None = None) -> Diagnosis:
    """The last of the attempts, or the one with that number. Each stage counts its own, from 1."""
    request = ""
    if number is not None:
        stage = attempts[-1][0].stage
        own = [attempt for attempt in attempts if attempt[0].stage == stage]
        if not 1 <= number <= len(own):
            raise InputError(f"--attempt {number} does not exist: stage {stage} has attempts 1 to {len(own)}")
        if number < len(own):
            request = request_between(folder.first_start(own[number - 1]), folder.first_start(own[number]))
        attempts = attempts[: attempts.index(own[number - 1]) + 1]
    counts: Counter[str] = Counter()
    numbers = []
    for attempt in attempts:
        counts[attempt[0].stage] += 1
        numbers.append(counts[attempt[0].stage])
    diagnosis = _examine(folder, attempts[-1], numbers[-1])
    if request and diagnosis.finding and diagnosis.finding.failure.cause == INTERRUPTED.cause:
        failure = replace(INTERRUPTED, summary=f"The run was {stopped_for(request)}. No pod failed.", advice="")
        diagnosis = replace(diagnosis, finding=replace(diagnosis.finding, failure=failure))
    verdicts = folder.map(lambda attempt: _verdict_of(folder, attempt), attempts[:-1])
    earlier = tuple(
        Cause(failure=verdict, stage=attempt[0].stage, attempt=count)
        for attempt, count, verdict in zip(attempts, numbers, verdicts, strict=False)
        if verdict
    )
    swapped = swaps(folder, attempts, [*verdicts, None])
    gone = set[str]().union(*(swap.left for swap in swapped))
    findings = [finding for finding in earlier if finding.failure.node not in gone]
    if diagnosis.finding:
        findings.append(diagnosis.finding)
    repeated = _nodes_blamed_repeatedly([finding.failure for finding in findings])
    left = [_node_left(swap, attempts[swap.attempt][0].stage, numbers[swap.attempt]) for swap in swapped]
    warnings = (*diagnosis.warnings, *repeated, *left)
    return replace(diagnosis, earlier=earlier, warnings=warnings).noting(*folder.warnings)


def _node_left(swap: Swap, stage: str, attempt: int) -> Cause:
    failure = Failure(
        cause="node_left",
        kind=WARNING,
        summary=swap.description,
        evidence=swap.failure.evidence if swap.failure else "",
        advice="`pilothouse nodes` shows whether the node is quarantined, and how to report it.",
        node=swap.failure.node if swap.failure else swap.left[0],
    )
    return Cause(failure=failure, stage=stage, attempt=attempt)


def _examine(folder: RunFolder, attempt: Attempt, number: int) -> Diagnosis:
    stage = attempt[0].stage
    exits = [ended for ended in folder.map(folder.exit, attempt) if ended]
    logs = folder.map(lambda start: _read(folder, start), attempt)
    diagnosis = judge(logs, [ended.failure for ended in exits if ended.failure])
    record = folder.first_start(attempt)
    stages = record.run.stages if record else ()
    if finding := diagnosis.finding:
        expected = next((planned.nodes for planned in stages if planned.name == stage), 0)
        if finding.failure.kind == PEER_FAILED and diagnosis.status == "failed" and len(attempt) < expected:
            finding = Cause(failure=_never_started(attempt, expected, finding.failure))
        if diagnosis.status == "failed" and folder.follows_training(attempt) and not folder.will_restart(attempt[0]):
            diagnosis = replace(diagnosis, to_export=shlex.quote(folder.location))
        return replace(diagnosis, finding=replace(finding, stage=stage, attempt=number))
    if diagnosis.status == "succeeded" and stages and stages[-1].name != stage:
        return replace(diagnosis, status="unfinished", summary=f"Stage {stage} succeeded; the next has not started.")
    if diagnosis.status == "unfinished" and not exits:
        hint = "It is still running, or all its pods were killed outright."
        return replace(diagnosis, summary=f"{diagnosis.summary} {hint}")
    return diagnosis


def _read(folder: RunFolder, start: StartId) -> ScannedLog:
    record, ended = folder.start(start), folder.exit(start)
    pod = record.pod if record else f"{start.stage}-{start.index}"
    reader = LogReader(ScannedLog(source=pod, pod=pod, node=record.node if record else "", stage=start.stage))
    stored = StoredLog(folder, start)
    for position, segment in enumerate(stored.segments):
        if 0 < position < len(stored.segments) - TAIL_SEGMENTS:
            reader.skip()
            continue
        reader.begin_file(folder.storage.url(segment.path))
        for chunk in stored.segment_chunks(segment):
            reader.feed(chunk)
    log = reader.close()
    if ended:
        log.exit_code, log.verdict = ended.code, None
    return log


def _verdict_of(folder: RunFolder, attempt: Attempt) -> Failure | None:
    stored = [start for start in attempt if EXIT_FILE in folder.files(start)][:_VERDICT_COPIES]
    failures = [ended.failure for ended in map(folder.exit, stored) if ended and ended.failure]
    return min(failures, key=lambda failure: failure.kind == PEER_FAILED, default=None)


def _never_started(attempt: Attempt, expected: int, timeout: Failure) -> Failure:
    present = {start.index for start in attempt}
    first = next(index for index in range(expected) if index not in present)
    return Failure(
        cause="pod_never_started",
        kind=FAULT,
        summary=f"{expected - len(present)} of {expected} pods wrote no log, and the others gave up waiting for them. "
        f"The first missing pod has index {first}.",
        evidence=timeout.evidence,
        advice="While the pods exist, `pilothouse status` says what delays one: an image, a mount or a claim.",
        at=timeout.at,
    )


def _nodes_blamed_repeatedly(failures: list[Failure]) -> list[Cause]:
    counts: Counter[str] = Counter()
    for failure in failures:
        if failure.node and failure.kind not in (FATAL, PEER_FAILED) and failure.cause not in _NOT_A_NODES_FAULT:
            counts[failure.node] += 1
    warnings = []
    for node, count in counts.most_common():
        if count > 1:
            summary = f"{count} attempts failed first on node {node}."
            advice = f"Take it out: {QUARANTINE}."
            failure = Failure(cause="node_fails_repeatedly", kind=WARNING, summary=summary, advice=advice, node=node)
            warnings.append(Cause(failure=failure))
    return warnings
