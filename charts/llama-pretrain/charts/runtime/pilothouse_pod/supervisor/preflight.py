"""What a pod does before the launch: its environment, then each check in turn, then the trainer's command."""

import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import Command
from pilothouse_pod.engines.stage_commands import stage_files
from pilothouse_pod.node import changes
from pilothouse_pod.node.check import Check, CheckContext, CheckResult
from pilothouse_pod.node.environment import launcher_env
from pilothouse_pod.node.hub import LONGEST_FETCH_S
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.probe import hardware
from pilothouse_pod.probe.check import probe
from pilothouse_pod.probe.leader import longest_s
from pilothouse_pod.records.artifact_format import FATAL, Failure
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.supervisor import events
from pilothouse_pod.supervisor.checks import inputs, resume, storage
from pilothouse_pod.supervisor.checks.same_run import same_run
from pilothouse_pod.supervisor.verdict import endless_restarts, preparation_hung
from pilothouse_pod.telemetry.pod_records import installed_version


def known_release(attempt: CheckContext) -> CheckResult | None:
    run, engine = attempt.pod.run, engine_of(attempt.pod.run)
    release = engine.package and attempt.pod.index == 0 and installed_version(engine.package)
    if release and run.task == "dpo" and [*map(int, re.findall("[0-9]+", release)[:2])] < [0, 8]:
        summary = f"training.task=dpo needs {engine.package} 0.8.0, and {run.image} has {release}."
        advice = "Unset workload.image, or give one that is built on NeMo 26.12 or later."
        return CheckResult(Failure(cause="bad_configuration", kind=FATAL, summary=summary, advice=advice))
    if release and release.partition("+")[0] not in engine.known_releases:
        attempt.say(
            f"warning: this image has {engine.package} {release}, which Pilothouse does not know; it knows "
            f"{', '.join(engine.known_releases)}. Settings may be rejected, so try a few steps before a long run"
        )
    return None


def faults(attempt: CheckContext) -> CheckResult | None:
    """In every stage that leads to training, so that the first one stops the run."""
    run = attempt.pod.run
    if not (engine_of(run).has_script and run.check_settings) or attempt.pod.stage.name == "export":
        return None
    from pilothouse_pod.engines.bridge.faults import known_faults  # a release ships only its own engine

    found = "; ".join(known_faults(run))
    return CheckResult(Failure(cause="bad_configuration", kind=FATAL, summary=f"{found}.")) if found else None


# In order, by the name under which start.json holds their measurements.
CHECKS: dict[str, Check] = {
    "release": known_release,
    "artifact_folder": storage.artifact_folder,
    "faults": faults,
    "owner": resume.owner,
    "same_run": same_run,
    "parent_phase": resume.parent_phase,
    "hold": resume.hold,
    "steps_left": resume.steps_left,
    "hardware": hardware.hardware,
    "weights": inputs.weights,
    "data": inputs.data,
    "checkpoint_folder": resume.checkpoint_folder,
    "data_index": storage.data_index,
    "hub": inputs.hub_files,
    "dns": inputs.first_pods_name,
    "probe": probe,
}
_BESIDE_TRAINING = ("release", "artifact_folder", "faults", "same_run", "hold", "hub")  # all that other stages get


class Preparation(CheckContext):
    def __init__(self, pod: Pod, command: Command, env: dict[str, str], say: Callable[[str], None]) -> None:
        super().__init__(pod, command, say, dict(env))
        self.measurements: dict[str, dict[str, float]] = {}

    def run(self, announce: Callable[[str], None] = lambda _: None) -> Failure | None:
        """The first failure. `announce` is given each check's name."""
        for name, check in CHECKS.items():
            if not (self.pod.stage.trains or name in _BESIDE_TRAINING):
                continue
            announce(name)
            began = time.monotonic()
            if result := check(self):
                self.measurements[name] = {"seconds": round(time.monotonic() - began, 3), **result.measurements}
                if result.failure or self.finished:
                    return result.failure
        return None


@dataclass(frozen=True, kw_only=True)
class Readiness:
    """How far the preparation has come."""

    busy_with: str = ""  # empty once it is over
    allowed_s: float = 0  # for that
    trainer: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    measurements: dict[str, dict[str, float]] = field(default_factory=dict)
    attempt_mark: Path | None = None
    finished: bool = False
    resume_point: ResumePoint = field(default_factory=ResumePoint)
    failure: Failure | None = None


def prepare(pod: Pod, arguments: Sequence[str], report: Callable[[Readiness | events.Changed | str], None]) -> bool:
    """Runs in a timed subprocess. It reports lines for the log, and its state before each check, as any may hang.

    Returns whether this pod holds the checkpoint folder.
    """
    run, limits = pod.run, pod.run.resilience
    if pod.past.hung or pod.past.failure:
        report(Readiness(failure=pod.past.failure or preparation_hung("first read", limits.startup_timeout_s)))
        return False
    if endless := endless_restarts(pod):
        report(Readiness(failure=endless))
        return False
    if run.refusals:  # only plain Helm gets this far with them
        summary = f"The values are refused: {'. Also, '.join(run.refusals)}."
        report(Readiness(failure=Failure(cause="bad_configuration", kind=FATAL, summary=summary)))
        return False

    def command(look_for_checkpoint: bool) -> Command:
        if not pod.stage.trains:
            return stage_files(run, pod.stage.name, pod.facts(look_for_checkpoint=False))
        return trainer_command(run, arguments, pod.facts(look_for_checkpoint=look_for_checkpoint))

    def state(busy_with: str) -> Readiness:
        repos = len(first.hub_repos) + len(first.hub_configs)
        # These have limits of their own, which name the cause better.
        own_limits = {"dns": limits.dns_timeout_s, "hub": repos * LONGEST_FETCH_S, "probe": longest_s(run)}
        return Readiness(
            busy_with=busy_with,
            allowed_s=limits.startup_timeout_s + own_limits.get(busy_with, 0),
            trainer=preparation.command.argv,
            env=preparation.env,
            measurements=preparation.measurements,
            attempt_mark=preparation.attempt_mark,
            finished=preparation.finished,
            resume_point=preparation.resume_point,
        )

    first = command(look_for_checkpoint=False)
    preparation = Preparation(pod, first, launcher_env(pod, os.environ, first.env, report), report)
    failure = preparation.run(lambda name: report(state(name)))
    if failure and failure.kind == FATAL and pod.stage.trains and changes.is_pending(run, pod.jobset_uid):
        if pod.index == 0:  # new values must not end a run that has good ones to go back to
            changes.refuse(run, pod.jobset_uid, run.revision, failure.summary)
            report(events.Changed(failure.summary, goes_back=True))
            return False
        time.sleep(limits.startup_timeout_s / 2)  # for pod 0 to find the same, and stop all pods
    if not (failure or preparation.finished):
        report(state("command"))
        preparation.command = command(look_for_checkpoint=True)  # now that the checkpoints and the data are known
    report(replace(state(""), failure=failure))
    return preparation.attempt_mark is not None
