"""A run's history from its artifact folder. Of each attempt only the first and the last pod's logs are read."""

import dataclasses
import re
from dataclasses import dataclass

from pilothouse.artifacts.runfolder import RunFolder, line_time
from pilothouse.artifacts.surveys import read_survey
from pilothouse.artifacts.swaps import ASK_EACH_POD, swaps
from pilothouse.logs.trainers import EventReader
from pilothouse.report.endings import SILENT_S, ending_of, first_start, status_of
from pilothouse.report.history import FAILED, RUNNING, SUCCEEDED, Attempt, History, Pod, Stage
from pilothouse.report.trace import Steps, Trace
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.artifact_format import Start, StartId
from pilothouse_pod.formats.incidents import incidents_in
from pilothouse_pod.formats.run import BEFORE_TRAINING as BEFORE_TRAINING
from pilothouse_pod.formats.run import BESIDE_TRAINING, Run
from pilothouse_pod.formats.stage_lines import MADE
from pilothouse_pod.health.judging import judge

_Pods = list[StartId]


@dataclass(frozen=True)
class _Read:
    attempt: Attempt
    traces: list[Trace]
    pods: _Pods


def read_folder(folder: RunFolder, now: float, *, with_pods: bool = False) -> History:
    groups = all_attempts(folder)
    starts = folder.map(lambda pods: first_start(folder, pods), groups)
    releases = _releases(groups, starts)

    def read(release: list[_Pods]) -> list[_Read]:
        training = [pods for pods in release if pods[0].stage not in BESIDE_TRAINING]
        return folder.map(lambda pods: _read_attempt(folder, pods, pods is groups[-1], with_pods), training)

    newest = releases.pop()
    start = next(filter(None, (first_start(folder, pods) for pods in reversed(newest))), None)
    run = start.run if start else None
    reads = later = read(newest)
    later_run = run
    while releases and _may_resume(later_run, [each.attempt for each in later]):
        earlier = read(releases[-1])
        if not _continues(later_run, [each.attempt for each in later], [each.attempt for each in earlier]):
            break
        releases.pop()
        reads = earlier + reads
        # A release that never reached a step says nothing of where it would have begun.
        later = earlier if any(each.attempt.steps for each in earlier) else earlier + later
        later_run = next((each.attempt.run for each in later if each.attempt.run), later_run)

    trains = groups[-1][0].stage not in BESIDE_TRAINING
    last = groups[-1][0].stage == run.stages[-1].name if run and run.stages else trains
    ending = ending_of(folder, groups[-1], newest=True)
    status = status_of(ending, trains=last, now=now)
    alive_at = reads[-1].attempt.ended_at if trains else max(ending.at, _last_line_at(folder, groups[-1][0]))
    traces = [trace for each in reads for trace in each.traces]
    stages = _stages(folder, newest, run)
    survey = read_survey(folder, reads[-1].pods[0]) if reads else None
    warnings = []
    if releases:
        warnings.append(f"this folder also holds {len(releases)} earlier run(s), which this one did not resume")
    if start is None:
        warnings.append("no start.json can be read, so the run's settings are unknown; give them with --recipe")
    return History(
        location=folder.location,
        run=run,
        status=status,
        failure=ending.failure,
        attempts=tuple(each.attempt for each in reads),
        stages=stages,
        swaps=tuple(swaps(folder, [each.pods for each in reads], [each.attempt.ending.failure for each in reads])),
        total_steps=(run and run.steps) or next((trace.total for trace in reversed(traces) if trace.total), None),
        allocated_bytes=max((trace.allocated_bytes for trace in traces), default=0),
        reserved_bytes=max((trace.reserved_bytes for trace in traces), default=0),
        silent_s=now - alive_at if status == RUNNING and now - alive_at > SILENT_S else None,
        env=_user_env(start),
        versions=start.versions if start else {},
        probe=judge(survey) if survey else None,
        warnings=(*warnings, *folder.warnings),
    )


def all_attempts(folder: RunFolder) -> list[_Pods]:
    """The attempts of all stages, oldest first."""
    return sorted((pods for stage in folder.stages for pods in folder.attempts(stage)), key=min)


def _releases(groups: list[_Pods], starts: list[Start | None]) -> list[list[_Pods]]:
    """Split the attempts by release, the one that started an attempt most recently last."""
    releases: dict[str, list[_Pods]] = {}
    uid, alone = next((start.jobset_uid for start in starts if start), ""), list[str]()
    for pods, start in zip(groups, starts, strict=True):
        uid = start.jobset_uid if start else uid
        # A stage that ran as a release of its own belongs to the release after it.
        releases[uid] = [*(each for other in dict.fromkeys([*alone, uid]) for each in releases.pop(other, [])), pods]
        alone = [uid] if start and start.run.stages and not start.run.training_stage.trains else []
    return list(releases.values())


def _resumed_from(attempts: list[Attempt]) -> int | None:
    """The step from which a release began; None if it has not yet shown that."""
    return next((attempt.resumed_from for attempt in attempts if attempt.steps or attempt.resumed_from), None)


def _may_resume(run: Run | None, attempts: list[Attempt]) -> bool:
    step = _resumed_from(attempts)
    return bool(run and run.checkpoint.load_from) if step is None else step > 0


def _continues(run: Run | None, later: list[Attempt], earlier: list[Attempt]) -> bool:
    before = next((attempt.run for attempt in reversed(earlier) if attempt.run), None)
    if run is None or before is None:
        return True
    step = _resumed_from(later)
    saved = {number for attempt in earlier for number in attempt.saved}
    same_folder = run.checkpoint.load_from in ("", before.checkpoint.folder)
    if (run.model and run.model.name, run.task) != (before.model and before.model.name, before.task):
        return False
    if step is None:
        return same_folder and bool(saved or _resumed_from(earlier))
    return same_folder or step in saved  # the folder may have been moved in between


def _read_attempt(folder: RunFolder, pods: _Pods, newest: bool, with_pods: bool) -> _Read:
    start = first_start(folder, pods)
    ending = ending_of(folder, pods, newest=newest)
    any_trainer = not (start and engine_of(start.run).built_in)
    ends = sorted({pods[0], pods[-1]}, key=lambda pod: pod.index)
    logs = folder.map(lambda pod: _read_log(folder, pod, any_trainer), ends)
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
    each_pod = with_pods and (not folder.storage.remote or (newest and len(pods) <= ASK_EACH_POD))
    attempt = Attempt(
        ending=ending,
        steps=steps,
        run=start.run if start else None,
        started_at=min(pods).started_at,
        ended_at=ended_at,
        resumed_from=resumed_from,
        batch=traces[-1].batch or first.batch,
        batch_since=max(trace.sizes.batch_since for trace in traces),
        saves=tuple(first.saves),
        saved=frozenset(first.saved),
        validation_loss=first.validation_loss | traces[-1].validation_loss,
        incidents=tuple(first.incidents),
        pods=tuple(folder.map(lambda pod: _pod(folder, pod), pods)) if each_pod else (),
        nodes=start.nodes if start else (),
        env=_user_env(start),
    )
    return _Read(attempt, traces, pods)


def _user_env(start: Start | None) -> dict[str, str]:
    env = {name: start.env[name] for name in start.run.user_env if name in start.env} if start else {}
    if "PYTHONPATH" in env:  # the supervisor adds itself, from a folder that is new for each local attempt
        env["PYTHONPATH"] = re.sub(r"^[^:]*/pilothouse_pod/startup:|:[^:]*/runtime$", "", env["PYTHONPATH"])
    return env


def _add_unpublished(steps: Steps, rank_zero: Steps, resumed_from: int) -> None:
    """A last pod that was killed outright takes its newest lines with it. Rank 0 timed those steps too."""
    stride = steps.stride
    number = steps.numbers[-1] if steps else resumed_from
    for index in range(max(0, number - resumed_from + stride - 1) // stride, len(rank_zero)):
        number += stride
        steps.append(number, rank_zero.seconds[index], None, rank_zero.ended_at[index])


def _read_log(folder: RunFolder, pod: StartId, any_trainer: bool) -> tuple[Trace, float]:
    """The pod's trace, and the time of its last line."""
    trace, events, at = Trace(), EventReader(others=any_trainer), pod.started_at

    def clock(offset: int) -> float:
        nonlocal at
        at = line_time(chunk, offset) or at
        return at

    for chunk in folder.log_chunks(pod):
        trace.read(chunk, events.locate(chunk), clock)
        trace.incidents += incidents_in(chunk)
        clock(len(chunk) - 1)
    return trace, at


def _last_line_at(folder: RunFolder, pod: StartId) -> float:
    return max((at for at, _ in folder.log_lines(pod, tail_bytes=4096)), default=pod.started_at)


def _pod(folder: RunFolder, pod: StartId) -> Pod:
    start, ended = folder.start(pod), folder.exit(pod)
    name, node = (start.pod, start.node) if start else ("", "")
    return Pod(index=pod.index, name=name, node=node, outcome=ended.outcome if ended else "")


def _stages(folder: RunFolder, release: list[_Pods], run: Run | None) -> tuple[Stage, ...]:
    planned = {stage.name for stage in run.stages} if run else set()
    stages = []
    for name in BESIDE_TRAINING:
        tries = [_stage(folder, pods, pods is release[-1]) for pods in release if pods[0].stage == name]
        if tries:
            # After a restart of the whole JobSet, a stage that this run completed skips itself.
            worked = [stage for stage in tries if stage.outcome == SUCCEEDED]
            stages.append(worked[-1] if worked and tries[-1].outcome == "skipped" else tries[-1])
        elif name in planned or (name != "export" and run and run.task != "pretrain" and engine_of(run).built_in):
            stages.append(Stage(name=name, outcome="not started" if name in planned else "turned off"))
    return tuple(stages)


def _stage(folder: RunFolder, pods: _Pods, newest: bool) -> Stage:
    pod, ending = pods[0], ending_of(folder, pods, newest=newest)
    seconds = max(0.0, ending.at - pod.started_at) if ending.at else None
    stage = Stage(name=pod.stage, outcome=ending.outcome, seconds=seconds, failure=ending.failure)
    if ending.outcome in (FAILED, RUNNING):
        return stage
    lines = [line for _, line in folder.log_lines(pod, tail_bytes=32768)]
    skipped = any(f"stage {pod.stage} is skipped" in line for line in lines)
    results = tuple(found[1] for line in lines if (found := MADE.match(line)))
    return dataclasses.replace(stage, outcome="skipped" if skipped else stage.outcome, results=results)
