"""How an attempt ends: the failures that its pods report, the one that counts as the cause, and the exit code."""

import dataclasses
import time
from dataclasses import dataclass, field

from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import exit_codes, termination
from pilothouse_pod.records.artifact_format import FATAL, FAULT, KINDS, PEER_FAILED, UNKNOWN, Exit, Failure
from pilothouse_pod.records.survey import NODE_SLOW
from pilothouse_pod.spec.run import NO_LIMIT, Run
from pilothouse_pod.supervisor.monitors.watchdog import HANG
from pilothouse_pod.telemetry.matching import shape

ALIKE_NAMED = 3  # other nodes with the same failure that an exit lists


def stopped_early(step: int | None, steps: int) -> Failure:
    where = f" after step {step}" if step else ""
    if step and steps:
        where += f" of {steps}"
    return Failure(
        cause="stopped_early",
        kind=FATAL,  # a restart would carry on, which is not what the limit was set for
        summary=f"The trainer stopped{where}, before its last step, because of train.exit_interval or a time limit.",
        advice="Deploy again with the same checkpoint folder to go on. checks.earlyStop=false counts this as success.",
    )


def preparation_hung(busy_with: str, allowed_s: float) -> Failure:
    return Failure(
        cause="preparation_hung",
        kind=FAULT,
        summary="Start-up hung before the launcher was started, most likely on a mount that does not answer.",
        evidence=f"the {busy_with} step did not end in {allowed_s:g} s",
        advice="Read the log of the pod's gke-gcsfuse-sidecar. If it is only slow, raise resilience.startupTimeout.",
    )


def preparation_failed(error: str) -> Failure:
    return Failure(cause="preparation_failed", kind=FAULT, summary="Start-up failed.", evidence=error)


def launcher_missing(error: str) -> Failure:
    return Failure(cause="launcher_missing", kind=FATAL, summary="The launcher could not be started.", evidence=error)


def peer_lost(pod: str, node: str, at: float = 0.0) -> Failure:
    return Failure(
        cause="peer_lost",
        kind=FAULT,
        summary=f"Pod {pod} vanished without reporting a failure: it was killed, or its node or network failed.",
        advice=f"Look at the events of node {node}. If it fails again: `pilothouse nodes quarantine {node}`.",
        at=at or time.time(),
        pod=pod,
        node=node,
    )


def unexplained(code: int) -> Failure:
    summary = f"The launcher exited with code {code}, and its output names no error."
    return Failure(cause="launcher_failed", kind=UNKNOWN, summary=summary, advice="Read the end of this pod's log.")


def most_restarts_without_progress(run: Run) -> int:
    """Whatever their causes and nodes. It leaves the keeper time to replace a few."""
    return 3 * run.resilience.max_attempts_without_progress + 1


def _restarts_without_progress(pod: Pod) -> int:
    """Whatever their causes. 0 if that is not known, or if the JobSet has a limit of its own."""
    if not pod.past.progress or pod.run.resilience.max_restarts < NO_LIMIT:
        return 0
    return pod.restart_attempt - (pod.past.progress.restart if pod.stage.trains else 0)


def unless_hopeless(failure: Failure, pod: Pod) -> Failure:
    """For a failure that pod 0's count of attempts may never see: before the launch, in another stage or a dry run."""
    count = _restarts_without_progress(pod)
    is_fault = failure.kind in (FAULT, UNKNOWN) and failure.cause != NODE_SLOW
    if not is_fault or count < most_restarts_without_progress(pod.run):
        return failure
    summary = f"Giving up after {count} restarts with no new checkpoint. {failure.summary}"
    return dataclasses.replace(failure, kind=FATAL, summary=summary)


def endless_restarts(pod: Pod) -> Failure | None:
    """For pods that are killed whole, or never start, and so record no failure. Evictions count too, hence so many."""
    count = _restarts_without_progress(pod)
    if count < 10 * most_restarts_without_progress(pod.run):
        return None
    return Failure(
        cause="no_progress",
        kind=FATAL,
        summary=f"Giving up after {count} restarts with no new checkpoint.",
        advice="Look in the pods' events for a container that is killed or cannot start. "
        "Fix that, and deploy again with the same folder; or raise resilience.maxAttemptsWithoutProgress.",
    )


def exit_code(failure: Failure, launcher_code: int | None) -> int:
    """The launcher's own code, unless that has a special meaning to the failure policy."""
    if failure.kind == FATAL:
        return exit_codes.FATAL
    if failure.cause == NODE_SLOW:  # slowness must not use up the restarts
        return exit_codes.INTERRUPTED
    if not launcher_code or launcher_code in (exit_codes.FATAL, exit_codes.INTERRUPTED):
        return exit_codes.FAULT
    return launcher_code


def precedence(failure: Failure) -> tuple[int, float]:
    """A sort key: the lowest is the cause of the attempt's failure."""
    return KINDS.index(failure.kind), failure.at


@dataclass
class FailureReports:
    """What this pod and its peers have reported in this attempt. Its times are monotonic, and 0 until then."""

    failures: list[tuple[Failure, int]] = field(default_factory=list)  # each with its exit code
    failed_at: float = 0.0  # when the first came
    explained_at: float = 0.0  # when the first came from a pod that did not fail only because a peer did
    latest_at: float = 0.0
    interrupted: bool = False  # a pod was told to stop before any had failed
    _pods: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # that reported each error

    def add(self, failure: Failure, code: int, now: float) -> None:
        self.failures.append((failure, code))
        self._pods.setdefault((failure.cause, shape(failure.evidence)), set()).add(failure.pod)
        self.failed_at = self.failed_at or now
        self.latest_at = now
        if failure.kind != PEER_FAILED:
            self.explained_at = self.explained_at or now

    def interrupt(self) -> None:
        if not self.explained_at:
            self.interrupted = True

    @property
    def hung(self) -> bool:
        return self.include(HANG)

    def include(self, cause: str) -> bool:
        return any(failure.cause == cause for failure, _ in self.failures)

    def have_seen(self, own: Failure) -> bool:
        """Whether another pod has reported the same error, apart from the numbers in it."""
        return self.pods_with(own) > 0

    def pods_with(self, failure: Failure) -> int:
        return len(self._pods.get((failure.cause, shape(failure.evidence)), ()))

    def exit(self, pod: Pod, launcher_code: int | None, finished: bool, at: float = 0.0) -> Exit:
        """`finished`: the last step was seen, so an interruption came too late to matter."""
        ended = Exit(outcome=termination.SUCCEEDED, code=0, launcher_code=launcher_code, finished_at=at or time.time())
        best = min(self.failures, key=lambda entry: precedence(entry[0]), default=None)
        if best and (best[0].kind == FATAL or not self.interrupted):
            failure, code = best
            restarts = exit_codes.restarts(code, pod.restart_attempt, pod.run.resilience.max_restarts)
            nodes = {
                other.node for other, _ in self.failures if other.cause == failure.cause and other.kind != PEER_FAILED
            }
            alike = tuple(sorted(nodes - {failure.node})[:ALIKE_NAMED])
            return dataclasses.replace(
                ended, outcome=termination.FAILED, code=code, failure=failure, alike=alike, will_restart=restarts
            )
        # A trainer that saved and left on SIGTERM exits 0, which the Job would take for the end of training.
        if self.interrupted and not (finished and launcher_code == 0):
            return dataclasses.replace(ended, outcome=termination.INTERRUPTED, code=exit_codes.INTERRUPTED)
        return ended


def termination_of(ended: Exit) -> termination.Termination:
    """What the pod leaves in its log and as its termination message."""
    failure = ended.failure
    if not failure:
        return termination.Termination(outcome=ended.outcome, will_restart=ended.outcome == termination.INTERRUPTED)
    will_restart: bool | None = ended.will_restart
    if not will_restart and ended.code != exit_codes.FATAL:
        will_restart = None  # JobSet may not have counted all the earlier restarts, and a pod is not told
    return termination.Termination(
        outcome=termination.FAILED, will_restart=will_restart, alike=ended.alike, **dataclasses.asdict(failure)
    )
