"""A run's history from its artifact folder. Of each attempt only the first and the last pod's logs are read."""

import bisect
import dataclasses
import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.clients.run_folder import RunFolder, attempts_of, read_data_order, read_survey
from pilothouse.logs.lines import stored_time
from pilothouse.logs.outcomes import SILENT_S, ending_of, status_of
from pilothouse.logs.segments import StoredLog
from pilothouse.logs.trainers import EventReader
from pilothouse.report.contamination import read_contamination
from pilothouse.report.history import (
    FAILED,
    INTERRUPTED,
    RUNNING,
    SUCCEEDED,
    Attempt,
    History,
    PodHistory,
    StageHistory,
)
from pilothouse.report.parent import parent_of
from pilothouse.report.scores import read_evaluations
from pilothouse.report.trace import Steps, Trace
from pilothouse.status.diagnosis.node_swaps import MAX_PODS_READ, swaps
from pilothouse.status.diagnosis.planned_stops import PAUSE, paused_since, request_between
from pilothouse.status.messages import after_training
from pilothouse_pod.probe.node_verdicts import judge
from pilothouse_pod.records.artifact_format import Start, StartId
from pilothouse_pod.records.contamination import FOUND, warnings_of
from pilothouse_pod.records.log_lines import CHANGE, MADE, incidents_in, profiled_in
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import BEFORE_TRAINING, BESIDE_TRAINING, Run

MAX_PODS_LISTED = 1000  # if a local folder has more starts than this, only the newest attempt's pods are listed
_Pods = list[StartId]  # those of one attempt


@dataclass(frozen=True)
class _ReadAttempt:
    attempt: Attempt
    traces: list[Trace]
    pods: _Pods


def read_folder(folder: RunFolder, now: float, *, with_pods: bool = False, last_pause: float = 0.0) -> History:
    """The history of the newest release in the folder, with that of the earlier releases which it resumed."""
    all_attempts = attempts_of(folder)
    last_attempt = all_attempts[-1]
    *earlier_releases, release = _releases(all_attempts, folder.map(folder.first_start, all_attempts))

    def read(attempts: list[_Pods]) -> list[_ReadAttempt]:
        training = [pods for pods in attempts if pods[0].stage not in BESIDE_TRAINING]
        return folder.map(lambda pods: _read_attempt(folder, pods, pods is last_attempt, with_pods), training)

    start = next(filter(None, map(folder.first_start, reversed(release))), None)
    run = start.run if start else None
    reads, included = read(release), release
    later, later_run = [each.attempt for each in reads], run
    while earlier_releases and _may_resume(later_run, later):
        earlier_reads = read(earlier_releases[-1])
        earlier = [each.attempt for each in earlier_reads]
        if not _continues(later_run, later, earlier):
            break
        included = earlier_releases.pop() + included
        reads = earlier_reads + reads
        # A release that never reached a step does not show from which step it would have begun.
        later = earlier if any(attempt.steps for attempt in earlier) else earlier + later
        later_run = next((attempt.run for attempt in later if attempt.run), later_run)

    is_training = last_attempt[0].stage not in BESIDE_TRAINING
    is_last_stage = last_attempt[0].stage == run.stages[-1].name if run and run.stages else is_training
    ending = ending_of(folder, last_attempt, newest=True)
    status = status_of(ending, is_last_stage=is_last_stage, now=now)
    alive_at = reads[-1].attempt.ended_at if is_training else max(ending.at, _last_line_at(folder, last_attempt[0]))
    traces = [trace for each in reads for trace in each.traces]
    logged_total = next((trace.total for trace in reversed(traces) if trace.total), None)
    stages = _stages(folder, release, run)
    survey = read_survey(folder, reads[-1].pods[0]) if reads else None
    order = read_data_order(folder, [each.pods for each in reads])
    failure = ending.failure
    if failure and status == FAILED and folder.follows_training(last_attempt):
        failure = after_training(failure, shlex.quote(folder.location))
    first_loaded = _resumed_from([each.attempt for each in reads]) or 0
    evaluations = read_evaluations(folder)
    warnings = list(evaluations.warnings())
    contamination = read_contamination(folder, run, release, included)
    warnings += warnings_of([each for each in contamination if reads or each.status == FOUND])  # the check comes first
    if earlier_releases:
        warnings.append(f"this folder also holds {len(earlier_releases)} earlier run(s), which this one did not resume")
    if start is None:
        warnings.append("no start.json can be read, so the run's settings are unknown; give them with --recipe")
    return History(
        location=folder.location,
        run=run,
        status=status,
        parent=parent_of(run, folder.storage, first_loaded) if run else None,
        failure=failure,
        attempts=_with_requests(folder, reads, last_pause),
        stages=stages,
        stage_gpu_s=_stage_gpu_s(folder, included, run, stages),
        swaps=tuple(swaps(folder, [each.pods for each in reads], [each.attempt.ending.failure for each in reads])),
        total_steps=run.steps if run and run.steps else logged_total,
        allocated_bytes=max((trace.allocated_bytes for trace in traces), default=0),
        reserved_bytes=max((trace.reserved_bytes for trace in traces), default=0),
        silent_s=now - alive_at if status == RUNNING and now - alive_at > SILENT_S else None,
        env=_user_env(start),
        versions=start.versions if start else {},
        data_order=order,
        contamination=contamination,
        evaluations=evaluations,
        probe=judge(survey) if survey else None,
        warnings=(*warnings, *folder.warnings),
    )


def _with_requests(folder: RunFolder, reads: list[_ReadAttempt], last_pause: float) -> tuple[Attempt, ...]:
    starts = [folder.first_start(each.pods) for each in reads]
    attempts = []
    for index, (each, start, after) in enumerate(itertools.zip_longest(reads, starts, starts[1:]), 1):
        paused = index == len(reads) and paused_since(start, last_pause)
        attempt = dataclasses.replace(each.attempt, request=PAUSE if paused else request_between(start, after))
        attempts.append(dataclasses.replace(attempt, held_gpus=_held_gpus(attempt, start, after)))
    return tuple(attempts)


def _held_gpus(attempt: Attempt, start: Start | None, after: Start | None) -> bool:
    """A restart after a failure keeps the allocation, as does a change in place. An eviction or a pause does not."""
    if start and after and start.run.has_jobset_for_each_stage:
        if start.jobset_uid != after.jobset_uid or paused_since(start, after.last_pause):
            return False
        if any(incident.kind == CHANGE for incident in attempt.incidents):
            return True
    outcome = attempt.ending.outcome
    return outcome != INTERRUPTED and not (outcome == SUCCEEDED and attempt.request)


def _stage_gpu_s(folder: RunFolder, attempts: list[_Pods], run: Run | None, stages: Sequence[StageHistory]) -> float:
    """Every attempt of a stage counts, until its restart if it failed. In an older release, the one that is shown."""
    total = 0.0
    if run and not run.has_jobset_for_each_stage:
        total = sum((stage.seconds or 0) * _gpus_of(run, stage.name) for stage in stages)
    for pods, following in itertools.zip_longest(attempts, attempts[1:]):
        pod, start = pods[0], folder.first_start(pods)
        if pod.stage not in BESIDE_TRAINING or not (start and start.run.has_jobset_for_each_stage):
            continue
        ending, after = ending_of(folder, pods, newest=not following), folder.first_start(following or ())
        end = ending.at or _last_line_at(folder, pod)
        if ending.outcome == FAILED and after and after.stage == pod.stage and not request_between(start, after):
            end = after.started_at
        total += max(0.0, end - pod.started_at) * _gpus_of(start.run, pod.stage)
    return total


def _gpus_of(run: Run, stage: str) -> int:
    return sum(each.nodes * each.gpus_per_node for each in run.stages if each.name == stage)


def _releases(attempts: list[_Pods], starts: list[Start | None]) -> list[list[_Pods]]:
    """Splits the attempts by release. The release that started an attempt most recently comes last."""
    releases: dict[str, list[_Pods]] = {}
    uid = next((start.jobset_uid for start in starts if start), "")
    stage_release = None  # a stage that ran as a release of its own belongs to the release after it
    for pods, start in zip(attempts, starts, strict=True):
        if start:
            uid = start.jobset_uid
        before: list[_Pods] = [] if stage_release is None else releases.pop(stage_release)
        releases[uid] = [*before, *releases.pop(uid, []), pods]
        stage_release = uid if start and start.run.stages and not start.run.training_stage.trains else None
    return list(releases.values())


def _resumed_from(attempts: list[Attempt]) -> int | None:
    """The step from which a release began; None if it has not yet shown that."""
    return next((attempt.resumed_from for attempt in attempts if attempt.steps or attempt.resumed_from), None)


def _may_resume(run: Run | None, attempts: list[Attempt]) -> bool:
    step = _resumed_from(attempts)
    return bool(run and run.checkpoint.load_from) if step is None else step > 0


def _continues(run: Run | None, later: list[Attempt], earlier: list[Attempt]) -> bool:
    """Whether the later attempts, of `run`, went on from a checkpoint of the earlier ones."""
    before = next((attempt.run for attempt in reversed(earlier) if attempt.run), None)
    if run is None or before is None:
        return True
    model, model_before = (each.model.name if each.model else None for each in (run, before))
    if model != model_before or run.task != before.task:
        return False
    step = _resumed_from(later)
    ours, theirs = run.checkpoint, before.checkpoint
    is_same_branch = ours.branch and (ours.load_from, ours.folder) == (theirs.load_from, theirs.folder)
    same_folder = ours.load_from in ("", theirs.folder) or is_same_branch
    if step is None:
        return same_folder and (any(attempt.saved for attempt in earlier) or bool(_resumed_from(earlier)))
    return same_folder or any(step in attempt.saved for attempt in earlier)  # the folder may have been moved


def _read_attempt(folder: RunFolder, pods: _Pods, newest: bool, with_pods: bool) -> _ReadAttempt:
    start = folder.first_start(pods)
    ending = ending_of(folder, pods, newest=newest)
    other_trainers = not (start and engine_of(start.run).built_in)
    first_and_last = sorted({pods[0], pods[-1]}, key=lambda pod: pod.index)
    logs = folder.map(lambda pod: _read_log(folder, pod, other_trainers), first_and_last)
    traces = [trace for trace, _ in logs]
    first = traces[0]
    # Megatron prints steps on the last rank, and NeMo on the first.
    steps = max(reversed(traces), key=lambda trace: len(trace.steps)).steps
    resumed_from = first.loads[-1][1] if first.loads else 0
    if steps and not (first.loads and resumed_from < steps.numbers[0]):  # no load was logged, or one of weights alone
        resumed_from = max(0, steps.numbers[0] - steps.stride)
    if ending.outcome != RUNNING or not steps:
        _add_unpublished(steps, first.unnumbered, resumed_from)
    ended_at = max(ending.at, *(at for _, at in logs))
    first.end(ended_at)
    if folder.storage.remote:
        each_pod = with_pods and newest and len(pods) <= MAX_PODS_READ
    else:
        each_pod = with_pods and (newest or len(folder.starts) <= MAX_PODS_LISTED)
    attempt = Attempt(
        ending=ending,
        steps=steps,
        run=start.run if start else None,
        started_at=min(pods).started_at,
        ended_at=ended_at,
        resumed_from=resumed_from,
        batch=traces[-1].sizes.batch or first.sizes.batch,
        batch_since=max(trace.sizes.batch_since for trace in traces),
        saves=tuple(first.saves),
        saved=frozenset(first.saved),
        validation_loss=first.validation_loss | traces[-1].validation_loss,
        preference_accuracy=traces[-1].preference_accuracy,
        set_losses=tuple(traces[-1].set_losses),
        incidents=tuple(first.incidents),
        profiled=_untime(steps, first.profiled),
        pods=tuple(folder.map(lambda pod: _pod(folder, pod), pods)) if each_pod else (),
        nodes=start.nodes if start else (),
        env=_user_env(start),
    )
    return _ReadAttempt(attempt, traces, pods)


def _untime(steps: Steps, profiles: list[tuple[int, int]]) -> frozenset[int]:
    """Takes the times from the steps that a profile slowed, and from the next, during which its trace is written."""
    slowed = set()
    for first, last in profiles:
        start, end = bisect.bisect_left(steps.numbers, first), bisect.bisect_right(steps.numbers, last) + 1
        for index in range(start, min(end, len(steps))):
            steps.seconds[index] = 0.0
            slowed.add(steps.numbers[index])
    return frozenset(slowed)


def _user_env(start: Start | None) -> dict[str, str]:
    if start is None:
        return {}
    env = {name: start.env[name] for name in start.run.user_env if name in start.env}
    if "PYTHONPATH" in env:  # the supervisor adds itself, from a folder that is new for each local attempt
        env["PYTHONPATH"] = re.sub(r"^[^:]*/pilothouse_pod/startup:|:[^:]*/runtime$", "", env["PYTHONPATH"])
    return env


def _add_unpublished(steps: Steps, rank_zero: Steps, resumed_from: int) -> None:
    """If the last pod was killed outright, its newest lines were never stored. Adds the steps that rank 0 timed."""
    stride = steps.stride
    number = steps.numbers[-1] if steps else resumed_from
    for index in range(max(0, number - resumed_from + stride - 1) // stride, len(rank_zero)):
        number += stride
        steps.append(number, rank_zero.seconds[index], None, rank_zero.ended_at[index])


def _read_log(folder: RunFolder, pod: StartId, other_trainers: bool) -> tuple[Trace, float]:
    """The pod's trace, and the time of its last line."""
    trace, events = Trace(), EventReader(other_trainers=other_trainers)
    at = pod.started_at

    def clock(offset: int) -> float:
        nonlocal at
        at = stored_time(chunk, offset) or at
        return at

    for chunk in StoredLog(folder, pod).chunks():
        trace.read(chunk, events.locate(chunk), clock)
        trace.incidents += incidents_in(chunk)
        trace.profiled += profiled_in(chunk)
        clock(len(chunk) - 1)
    return trace, at


def _last_line_at(folder: RunFolder, pod: StartId) -> float:
    return max((at for at, _ in StoredLog(folder, pod).lines(tail_bytes=4096)), default=pod.started_at)


def _pod(folder: RunFolder, pod: StartId) -> PodHistory:
    (name, node), ended = folder.pod_and_node(pod), folder.exit(pod)
    return PodHistory(index=pod.index, name=name, node=node, outcome=ended.outcome if ended else "")


def _stages(folder: RunFolder, release: list[_Pods], run: Run | None) -> tuple[StageHistory, ...]:
    planned = {stage.name for stage in run.stages} if run else set()
    is_fine_tune = run and run.task != "pretrain" and engine_of(run).built_in and not run.phase.parent
    stages = []
    for name in BESIDE_TRAINING:
        tries = [_stage(folder, pods, pods is release[-1]) for pods in release if pods[0].stage == name]
        if tries:
            # In an older release a restart ran every stage again, and one that had completed skipped itself.
            worked = [stage for stage in tries if stage.outcome == SUCCEEDED]
            stages.append(worked[-1] if worked and tries[-1].outcome == "skipped" else tries[-1])
        elif name in planned:
            stages.append(StageHistory(name=name, outcome="not started"))
        elif name in BEFORE_TRAINING and is_fine_tune:
            stages.append(StageHistory(name=name, outcome="turned off"))
    return tuple(stages)


def _stage(folder: RunFolder, pods: _Pods, newest: bool) -> StageHistory:
    pod, ending = pods[0], ending_of(folder, pods, newest=newest)
    seconds = max(0.0, ending.at - pod.started_at) if ending.at else None
    stage = StageHistory(name=pod.stage, outcome=ending.outcome, seconds=seconds, failure=ending.failure)
    if ending.outcome in (FAILED, RUNNING):
        return stage
    lines = [line for _, line in StoredLog(folder, pod).lines(tail_bytes=32768)]
    skipped = any(f"stage {pod.stage} is skipped" in line for line in lines)
    results = tuple(match[1] for match in map(MADE.match, lines) if match)
    return dataclasses.replace(stage, outcome="skipped" if skipped else stage.outcome, results=results)
