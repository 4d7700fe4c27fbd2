"""Diagnosing an artifact folder: one attempt in depth, and the verdicts of those before it."""

from collections import Counter
from dataclasses import replace

from pilothouse.clients.run_folder import RunFolder, Swap, swaps
from pilothouse.clients.storage import StorageError
from pilothouse.errors import InputError
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.pod_logs import Log, LogReader
from pilothouse.status.diagnosis.result import Cause, Diagnosis
from pilothouse_pod.records.artifact_format import ECHO, EXIT_FILE, FATAL, FAULT, Failure, StartId
from pilothouse_pod.telemetry.signatures import QUARANTINE, WARNING
from pilothouse_pod.telemetry.steps import without_colour

# NCCL chooses its network in the first segment, and a failure is in the last ones, however long the run was.
TAIL_SEGMENTS = 2
MAX_SEGMENT_BYTES = 32 * 2**20  # pods write 4 MiB
_VERDICT_COPIES = 3  # all pods of an attempt store the same verdict
Attempt = list[StartId]


def attempts_of(folder: RunFolder) -> list[Attempt]:
    """Those of every stage, oldest first."""
    return sorted((attempt for stage in folder.stages for attempt in folder.attempts(stage)), key=min)


def diagnose_folder(folder: RunFolder, attempts: list[Attempt], number: int | None = None) -> Diagnosis:
    """The last of the attempts, or the one with that number. Each stage counts its own, from 1."""
    if number is not None:
        stage = attempts[-1][0].stage
        own = [attempt for attempt in attempts if attempt[0].stage == stage]
        if not 1 <= number <= len(own):
            raise InputError(f"--attempt {number} does not exist: stage {stage} has attempts 1 to {len(own)}")
        attempts = attempts[: attempts.index(own[number - 1]) + 1]
    counts: Counter[str] = Counter()
    numbers = []
    for attempt in attempts:
        counts[attempt[0].stage] += 1
        numbers.append(counts[attempt[0].stage])
    diagnosis = _examine(folder, attempts[-1], numbers[-1])
    verdicts = folder.map(lambda attempt: _verdict_of(folder, attempt), attempts[:-1])
    earlier = tuple(
        Cause(failure=verdict, stage=attempt[0].stage, attempt=count)
        for attempt, count, verdict in zip(attempts, numbers, verdicts, strict=False)
        if verdict
    )
    swapped = swaps(folder, attempts, [*verdicts, None])
    gone = {node for swap in swapped for node in swap.left}
    findings = [finding for finding in earlier if finding.failure.node not in gone]
    repeated = _repeat_offenders([*findings, *filter(None, [diagnosis.finding])])
    left = [_node_left(swap, attempts[swap.attempt][0].stage, numbers[swap.attempt]) for swap in swapped]
    warnings = (*diagnosis.warnings, *repeated, *left)
    return replace(diagnosis, earlier=earlier, warnings=warnings).noting(*folder.warnings)


def _node_left(swap: Swap, stage: str, attempt: int) -> Cause:
    blamed = swap.failure or Failure(cause="", kind="", summary="", node=swap.left[0])
    advice = "`pilothouse nodes` shows whether it is quarantined, and how to report it."
    failure = Failure(
        cause="node_left", kind=WARNING, summary=swap.words, evidence=blamed.evidence, advice=advice, node=blamed.node
    )
    return Cause(failure=failure, stage=stage, attempt=attempt)


def _examine(folder: RunFolder, attempt: Attempt, number: int) -> Diagnosis:
    stage = attempt[0].stage
    exits = [ended for ended in folder.map(folder.exit, attempt) if ended]
    logs = folder.map(lambda start: _read(folder, start), attempt)
    diagnosis = judge(logs, [ended.failure for ended in exits if ended.failure])
    record = next(filter(None, map(folder.start, attempt)), None)
    stages = record.run.stages if record else ()
    if finding := diagnosis.finding:
        expected = next((planned.nodes for planned in stages if planned.name == stage), 0)
        if finding.failure.kind == ECHO and diagnosis.status == "failed" and len(attempt) < expected:
            finding = Cause(failure=_never_started(attempt, expected, finding.failure))
        return replace(diagnosis, finding=replace(finding, stage=stage, attempt=number))
    if diagnosis.status == "succeeded" and stages and stages[-1].name != stage:
        return replace(diagnosis, status="unfinished", summary=f"Stage {stage} succeeded; the next has not started.")
    if diagnosis.status == "unfinished" and not exits:
        hint = "It is still running, or all its pods were killed outright."
        return replace(diagnosis, summary=f"{diagnosis.summary} {hint}")
    return diagnosis


def _read(folder: RunFolder, start: StartId) -> Log:
    record, ended = folder.start(start), folder.exit(start)
    pod = record.pod if record else f"{start.stage}-{start.index}"
    reader = LogReader(Log(source=pod, pod=pod, node=record.node if record else "", stage=start.stage))
    segments = folder.segments(start)
    for position, entry in enumerate(segments):
        if 0 < position < len(segments) - TAIL_SEGMENTS:
            reader.skip()
            continue
        url = folder.storage.url(entry.path)
        reader.begin_file(url)
        try:
            data = without_colour(folder.storage.read(entry.path, 0, min(entry.size, MAX_SEGMENT_BYTES)))
        except StorageError as error:
            folder.warnings.append(str(error))
            continue
        if entry.size > MAX_SEGMENT_BYTES:
            folder.warnings.append(f"{url} passes the limit of {MAX_SEGMENT_BYTES:,} bytes; its rest is left out")
        reader.feed(data if data.endswith(b"\n") else data + b"\n")
    log = reader.close()
    if ended:
        log.exit_code, log.verdict = ended.code, None
    return log


def _verdict_of(folder: RunFolder, attempt: Attempt) -> Failure | None:
    stored = [start for start in attempt if EXIT_FILE in folder.files(start)][:_VERDICT_COPIES]
    failures = [ended.failure for start in stored if (ended := folder.exit(start)) and ended.failure]
    return min(failures, key=lambda failure: failure.kind == ECHO, default=None)


def _never_started(attempt: Attempt, expected: int, echo: Failure) -> Failure:
    present = {start.index for start in attempt}
    first = next(index for index in range(expected) if index not in present)
    return Failure(
        cause="pod_never_started",
        kind=FAULT,
        summary=f"{expected - len(present)} of {expected} pods left no trace, the first being index {first}; "
        "the others gave up waiting.",
        evidence=echo.evidence,
        advice="While the pods exist, `pilothouse status` says what holds one back: an image, a mount or a claim.",
        at=echo.at,
    )


# The first pod reports the first two wherever it is, and the rest are the storage's.
_NO_NODES = (
    *("hang", "loss_spike", "storage_full", "storage_error"),
    *("checkpoint_unreadable", "checkpoint_folder_unwritable"),
)


def _repeat_offenders(findings: list[Cause]) -> list[Cause]:
    """Nodes blamed for several attempts."""
    blamed = [f.failure for f in findings if f.failure.kind not in (FATAL, ECHO) and f.failure.cause not in _NO_NODES]
    nodes = Counter(failure.node for failure in blamed if failure.node)
    return [
        Cause(
            failure=Failure(
                cause="node_fails_repeatedly",
                kind=WARNING,
                summary=f"{count} attempts failed first on node {node}.",
                advice=f"Take it out: {QUARANTINE}.",
                node=node,
            )
        )
        for node, count in nodes.most_common()
        if count > 1
    ]
