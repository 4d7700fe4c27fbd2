"""How an attempt ends: what the pods have told each other, and the one exit code that follows from it."""

import dataclasses
import time
from dataclasses import dataclass, field

from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import ECHO, FATAL, FAULT, KINDS, UNKNOWN, Exit, Failure
from pilothouse_pod.records.survey import NODE_SLOW
from pilothouse_pod.supervisor.monitors.watchdog import HANG
from pilothouse_pod.telemetry.matching import shape

ALIKE_NAMED = 3


def stopped_early(step: int | None, steps: int) -> Failure:
    where = f" after step {step}" + (f" of {steps}" if steps else "") if step else ""
    return Failure(
        cause="stopped_early",
        kind=FATAL,  # a restart would carry on, which is not what the limit was set for
        summary=f"The trainer stopped{where}, before its last, as train.exit_interval or a time limit told it to.",
        advice="Deploy again with the same checkpoint folder to go on. checks.earlyStop=false calls this success.",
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
        summary=f"Pod {pod} vanished without a word: it was killed, or its node or network failed.",
        advice=f"Look at the events of node {node}. If it fails again: `pilothouse nodes quarantine {node}`.",
        at=at or time.time(),
        pod=pod,
        node=node,
    )


def unexplained(code: int) -> Failure:
    summary = f"The launcher exited with code {code}, and its output names no error."
    return Failure(cause="launcher_failed", kind=UNKNOWN, summary=summary, advice="Read the end of this pod's log.")


def exit_code(failure: Failure, launcher_code: int | None) -> int:
    """The launcher's own code, unless the failure policy would read something into it."""
    if failure.kind == FATAL:
        return exit_codes.FATAL
    if failure.cause == NODE_SLOW:  # slowness must not use up the restarts
        return exit_codes.INTERRUPTED
    reserved = (None, 0, exit_codes.FATAL, exit_codes.INTERRUPTED)
    return exit_codes.FAULT if launcher_code in reserved else launcher_code or exit_codes.FAULT


def standing(failure: Failure) -> tuple[int, float]:
    """The lowest is the run's verdict."""
    return KINDS.index(failure.kind), failure.at


@dataclass
class Verdicts:
    failures: list[tuple[Failure, int]] = field(default_factory=list)  # each with its exit code
    failed_at: float = 0.0  # monotonic
    explained_at: float = 0.0  # when the first that is no mere echo came
    latest_at: float = 0.0
    interrupted: bool = False  # a pod was told to stop before any had failed
    _pods: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # that reported each error

    def add(self, failure: Failure, code: int, now: float) -> None:
        self.failures.append((failure, code))
        self._pods.setdefault((failure.cause, shape(failure.evidence)), set()).add(failure.pod)
        self.failed_at, self.latest_at = self.failed_at or now, now
        if failure.kind != ECHO:
            self.explained_at = self.explained_at or now

    def interrupt(self) -> None:
        self.interrupted = self.interrupted or not self.explained_at

    @property
    def hung(self) -> bool:
        return self.include(HANG)

    def include(self, cause: str) -> bool:
        return any(failure.cause == cause for failure, _ in self.failures)

    def have_seen(self, own: Failure) -> bool:
        """Whether another pod has reported the same error, but for its numbers."""
        return self.pods_with(own) > 0

    def pods_with(self, failure: Failure) -> int:
        return len(self._pods.get((failure.cause, shape(failure.evidence)), ()))

    def exit(self, pod: Pod, launcher_code: int | None, finished: bool, at: float = 0.0) -> Exit:
        """`finished`: the last step was seen, so an interruption came too late to matter."""
        ended = Exit(outcome="succeeded", code=0, launcher_code=launcher_code, finished_at=at or time.time())
        best = min(self.failures, key=lambda entry: standing(entry[0]), default=None)
        if best and (best[0].kind == FATAL or not self.interrupted):
            failure, code = best
            restarts = exit_codes.restarts(code, pod.restart_attempt, pod.run.resilience.max_restarts)
            nodes = {other.node for other, _ in self.failures if other.cause == failure.cause and other.kind != ECHO}
            alike = tuple(sorted(nodes - {failure.node})[:ALIKE_NAMED])
            return dataclasses.replace(
                ended, outcome="failed", code=code, failure=failure, alike=alike, will_restart=restarts
            )
        # A trainer that saved and left on SIGTERM exits 0, which the Job would take for the end of training.
        if self.interrupted and not (finished and launcher_code == 0):
            return dataclasses.replace(ended, outcome="interrupted", code=exit_codes.INTERRUPTED)
        return ended


def describe(ended: Exit) -> str:
    """For the log and the termination message, which the keeper reads: keep the form of its lines."""
    if not (failure := ended.failure):
        return "Interrupted: a pod was told to stop." if ended.outcome == "interrupted" else "Succeeded."
    rank = "" if failure.rank is None else f", rank {failure.rank}"
    lines = [f"Failed ({failure.cause}): {failure.summary}", f"Where: pod {failure.pod}, node {failure.node}{rank}"]
    details = {"Alike": ", ".join(ended.alike), "Evidence": failure.evidence, "Advice": failure.advice}
    lines += [f"{title}: {text}" for title, text in details.items() if text]
    return "\n".join(lines)
