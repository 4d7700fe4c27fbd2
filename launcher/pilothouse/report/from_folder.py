"""A run's history from its artifact folder. Of each attempt only the first and the last pod's logs are read."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.clients.run_folder import ASK_EACH_POD, RunFolder, line_time, read_survey, swaps
from pilothouse.logs.trainers import EventReader
from pilothouse.report.history import (
    FAILED,
    INTERRUPTED,
    LOST,
    RUNNING,
    SUCCEEDED,
    Attempt,
    Ending,
    History,
    PodHistory,
    StageHistory,
)
from pilothouse.report.trace import Steps, Trace
from pilothouse_pod.probe.node_verdicts import judge
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import ECHO, EXIT_FILE, KINDS, Exit, Start, StartId
from pilothouse_pod.records.log_lines import MADE, incidents_in
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import BEFORE_TRAINING as BEFORE_TRAINING
from pilothouse_pod.spec.run import BESIDE_TRAINING, Run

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


def _pod(folder: RunFolder, pod: StartId) -> PodHistory:
    start, ended = folder.start(pod), folder.exit(pod)
    name, node = (start.pod, start.node) if start else ("", "")
    return PodHistory(index=pod.index, name=name, node=node, outcome=ended.outcome if ended else "")


def _stages(folder: RunFolder, release: list[_Pods], run: Run | None) -> tuple[StageHistory, ...]:
    planned = {stage.name for stage in run.stages} if run else set()
    stages = []
    for name in BESIDE_TRAINING:
        tries = [_stage(folder, pods, pods is release[-1]) for pods in release if pods[0].stage == name]
        if tries:
            # After a restart of the whole JobSet, a stage that this run completed skips itself.
            worked = [stage for stage in tries if stage.outcome == SUCCEEDED]
            stages.append(worked[-1] if worked and tries[-1].outcome == "skipped" else tries[-1])
        elif name in planned or (name != "export" and run and run.task != "pretrain" and engine_of(run).built_in):
            stages.append(StageHistory(name=name, outcome="not started" if name in planned else "turned off"))
    return tuple(stages)


def _stage(folder: RunFolder, pods: _Pods, newest: bool) -> StageHistory:
    pod, ending = pods[0], ending_of(folder, pods, newest=newest)
    seconds = max(0.0, ending.at - pod.started_at) if ending.at else None
    stage = StageHistory(name=pod.stage, outcome=ending.outcome, seconds=seconds, failure=ending.failure)
    if ending.outcome in (FAILED, RUNNING):
        return stage
    lines = [line for _, line in folder.log_lines(pod, tail_bytes=32768)]
    skipped = any(f"stage {pod.stage} is skipped" in line for line in lines)
    results = tuple(found[1] for line in lines if (found := MADE.match(line)))
    return dataclasses.replace(stage, outcome="skipped" if skipped else stage.outcome, results=results)


SILENT_S = 900  # a run that has written nothing for this long may be gone
_LAST_WORDS = re.compile(r"\[pilothouse\] exiting with code (\d{1,3})$")


def first_start(folder: RunFolder, pods: Sequence[StartId]) -> Start | None:
    """The first record that can be read. All pods of an attempt hold the same run."""
    return next(filter(None, map(folder.start, pods)), None)


def ending_of(folder: RunFolder, pods: Sequence[StartId], *, newest: bool) -> Ending:
    start = first_start(folder, pods)
    stages = start.run.stages if start else ()
    expected = next((stage.nodes for stage in stages if stage.name == pods[0].stage), pods[-1].index + 1)
    # Pods share their verdict, so any one that knows a cause speaks for all. Only success needs every pod's word.
    for asked in ({pods[0], pods[-1]}, pods):
        exits = [record for record in folder.map(lambda pod: _exit(folder, pod), asked) if record]
        ending = ending_from(exits, expected, newest=newest)
        if ending.outcome == INTERRUPTED or (ending.failure and ending.failure.kind != ECHO):
            break
    if newest and ending.outcome == FAILED and not ending.will_restart:
        witness = next((pod for pod in asked if (end := folder.exit(pod)) and end.failure == ending.failure), None)
        return dataclasses.replace(ending, will_restart=bool(witness and folder.will_restart(witness)))
    return ending


def ending_from(exits: Sequence[Exit], expected: int, *, newest: bool) -> Ending:
    at = max((record.finished_at for record in exits), default=0.0)
    failed = min((record for record in exits if record.outcome == FAILED), key=_rank, default=None)
    interrupted = any(record.outcome == INTERRUPTED for record in exits)
    if failed and not (interrupted and failed.failure and failed.failure.kind == ECHO):
        return Ending(outcome=FAILED, failure=failed.failure, will_restart=failed.will_restart, at=at)
    if interrupted:
        return Ending(outcome=INTERRUPTED, at=at)
    if sum(record.outcome == SUCCEEDED for record in exits) >= expected:
        return Ending(outcome=SUCCEEDED, at=at)
    return Ending(outcome=RUNNING if newest else LOST, at=at)


def status_of(ending: Ending, *, trains: bool, now: float) -> str:
    """The run's status, from its newest attempt of any stage. `trains` is whether no other stage follows that."""
    if ending.outcome == SUCCEEDED and not trains:
        return RUNNING
    return RUNNING if ending.will_restart and now - ending.at < SILENT_S else ending.outcome


def _rank(record: Exit) -> tuple[int, float]:
    failure = record.failure
    return (KINDS.index(failure.kind), failure.at) if failure and failure.kind in KINDS else (len(KINDS), 0.0)


def _exit(folder: RunFolder, pod: StartId) -> Exit | None:
    record = folder.exit(pod)
    if record or EXIT_FILE not in folder.files(pod):
        return record
    for at, line in folder.log_lines(pod, tail_bytes=4096):  # the record is damaged, but the log ends with the code
        if found := _LAST_WORDS.search(line):
            outcome = {0: SUCCEEDED, exit_codes.INTERRUPTED: INTERRUPTED}.get(int(found[1]), FAILED)
            return Exit(outcome=outcome, code=int(found[1]), finished_at=at)
    return None
