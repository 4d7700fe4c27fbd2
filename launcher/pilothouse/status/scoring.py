"""A run's benchmarks on the cluster: its newest scores, the steps that wait, and what holds them up."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster, unless_forbidden
from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.status import pods
from pilothouse.status.findings import clause
from pilothouse.status.snapshot import QUEUE, ProgrammeSnapshot, Snapshot, newest, read_workload
from pilothouse.status.watching import LOOK_EVERY_S, Outage
from pilothouse_keeper.objects import annotation, failed_container
from pilothouse_pod.records import backlog, jsonform
from pilothouse_pod.records.backlog import Backlog

_JOB_UID = "batch.kubernetes.io/controller-uid"
_START_S = 120  # the pod that lists runs for a while before it answers


@dataclass(frozen=True, kw_only=True)
class Scoring:
    run: str
    state: str  # one of those in records/backlog.py
    sentence: str
    due: tuple[int, ...] = ()  # steps
    step: int | None = None  # the newest that has scores
    scores: dict[str, float] = field(default_factory=dict)  # of that step, by task
    problem: str = ""
    is_stuck: bool = False  # waiting is unlikely to help
    finished: bool = False

    @property
    def is_under_way(self) -> bool:
        return self.state in (backlog.LOOKING, backlog.SCORING, backlog.RETRYING)


def evaluated_runs(release: Snapshot | ProgrammeSnapshot) -> list[str]:
    snapshots = [release] if isinstance(release, Snapshot) else release.snapshots.values()
    return [each.name for each in snapshots if each.run and each.run.evaluation.tasks]


def read_scorings(cluster: Cluster, runs: Sequence[str]) -> list[Scoring]:
    """Without those that the controller does not score, or that the user may not read."""
    found = (unless_forbidden(partial(_read_scoring, cluster, run), None) for run in runs)
    return [each for each in found if each]


def is_worth_waiting(scorings: Sequence[Scoring]) -> bool:
    return not (all(each.finished for each in scorings) or any(each.is_stuck for each in scorings))


def watch_scoring(cluster: Cluster, runs: Sequence[str], outage: Outage) -> Iterator[list[Scoring]]:
    """Every few seconds, until nothing is left that waiting would bring."""
    while True:
        found = outage.retry(lambda: read_scorings(cluster, runs))
        yield found
        if not is_worth_waiting(found):
            return
        time.sleep(LOOK_EVERY_S)


def read_job(cluster: Cluster, run: str) -> tuple[Object | None, Object | None]:
    """The newest Job that scores the run, and its pod."""
    job = cluster.get(kinds.JOB, backlog.JOB.format(run))
    return job, newest(cluster.items(kinds.POD, labels=f"{_JOB_UID}={job['metadata']['uid']}")) if job else None


def _read_scoring(cluster: Cluster, run: str) -> Scoring | None:
    settings = cluster.get(kinds.CONFIG_MAP, backlog.CONFIG_MAP.format(run))
    if not settings:
        return None
    noted = jsonform.load(Backlog, json.loads(annotation(settings, backlog.NOTE) or "{}"))
    waits = json.loads(settings["data"][backlog.OBJECTS_FILE])["waits"]
    problem, is_stuck = noted.problem, False
    if noted.state == backlog.LOOKING and not problem:
        problem, is_stuck = _why_not_running(cluster, cluster.get(kinds.POD, backlog.POD.format(run)))
    elif noted.state == backlog.SCORING:
        job, pod = read_job(cluster, run)
        obstacle, is_stuck = _why_not_running(cluster, pod)
        is_stuck |= bool(obstacle) and noted.has_alerted  # for an hour, as in a pool that does not exist
        problem = obstacle or _why_not_admitted(cluster, job) or problem
    elif noted.state in (backlog.RETRYING, backlog.FAILED):
        is_stuck = noted.state == backlog.RETRYING
        problem = problem or why_failed(read_job(cluster, run)[1])
    has_lasted = time.time() > noted.held_since + _START_S
    return Scoring(
        run=run,
        state=noted.state,
        sentence=_sentence(run, noted, waits),
        due=noted.due,
        step=noted.step,
        scores=noted.scores,
        problem=clause(problem),
        is_stuck=is_stuck or (noted.state == backlog.LOOKING and bool(noted.problem) and has_lasted),
        finished=bool(noted.final_for) or noted.state == backlog.DONE,
    )


def _sentence(run: str, noted: Backlog, waits: bool) -> str:
    steps = ", ".join(map(str, noted.due if len(noted.due) < 6 else (noted.due[0], "...", noted.due[-1])))
    steps = f"{len(noted.due)} steps ({steps})" if len(noted.due) > 1 else f"step {steps}"
    later = "nothing is scored until all training has ended; to score now, set evaluator.nodePool with `update`"
    return {
        backlog.DEFERRED: later if waits else "the training has not begun",
        backlog.LOOKING: "looking for checkpoints to score",
        backlog.IDLE: "no checkpoint waits for a score",
        backlog.SCORING: f"scoring {steps}" if noted.due else "scoring",
        backlog.RETRYING: f"scoring {steps} failed, and will be tried again; see `{_logs(run)}`",
        backlog.FAILED: f"some scores are missing; see `{_logs(run)}`, and then run `pilothouse evaluate {run}`",
        backlog.DONE: "nothing is left to score",
    }.get(noted.state, noted.state)


def _logs(run: str) -> str:
    return f"pilothouse logs {run} --stage {backlog.STAGE}"


def _why_not_running(cluster: Cluster, pod: Object | None) -> tuple[str, bool]:
    if not pod or dig(pod, "status", "phase") != "Pending":
        return "", False
    events = cluster.items(kinds.EVENT, fields=f"type=Warning,involvedObject.name={name_of(pod)}")
    found = pods.commonest_obstacle([pod], pods.events_by_object(events))
    if not found:
        return "", False
    return f"pod {name_of(pod)} {found[0].what}: {found[0].detail}", found[0].waiting_helps is False


def _why_not_admitted(cluster: Cluster, job: Object | None) -> str:
    if not (job and dig(job, "spec", "suspend")):
        return ""
    why = dig(condition(read_workload(cluster, job), "QuotaReserved", "False"), "message")
    return f"its Job waits in queue {label(job, QUEUE)}" + (f": {why}" if why else "")


def why_failed(pod: Object | None) -> str:
    ended = failed_container(pod)[1] if pod else {}
    if not ended:
        return str(dig(pod, "status", "message", default="its pod was lost"))
    last_line = ended.get("message", "").strip().rpartition("\n")[2]
    return f"its pod ended with {ended.get('reason', 'Error')} (exit code {ended['exitCode']}): {last_line}"
