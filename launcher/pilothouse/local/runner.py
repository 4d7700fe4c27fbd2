"""`pilothouse run`: the rendered JobSets in turn, and their restarts, with local processes for pods."""

import contextlib
import copy
import random
import re
import shutil
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.local import bridge, container
from pilothouse.local.evaluation import reference_env
from pilothouse.local.machine import this_machine
from pilothouse.local.pods import LocalPod
from pilothouse.text import at_home
from pilothouse.values.rendering import Rendered, render_all
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import BEFORE_TRAINING, NO_LIMIT, Run

MAX_PODS = 64
MAX_RANKS = 32  # each imports torch, at about 300 MB
DEFAULT_PORT = "6002"
EVALUATION = "evaluation"  # the name under which a watcher hears of that pod

Spec = dict[str, Any]


@dataclass(frozen=True)
class JobFailure:
    reason: str
    message: str


@dataclass(frozen=True, kw_only=True)
class LocalOutcome:
    succeeded: bool
    reason: str
    restarts: int = 0


class Watcher:
    """Override what you want to see. `output` is called from other threads."""

    def rendered(self, rendered: Rendered) -> None:
        """At the start, once for each phase."""

    def phase(self, name: str) -> None:
        """Before each stage of a programme."""

    def started(self, stage: str, attempt: int, pods: list[LocalPod]) -> None: ...

    def output(self, pod: LocalPod, lines: bytes) -> None: ...

    def event(self, text: str) -> None: ...


def local_request(request: Request, out: Path) -> Request:
    """The request for a run on this machine, with `out` as its artifact folder."""
    return request.with_values({"embedded": True, "artifacts.folder": str(out)})


def run_locally(request: Request, out: Path, watcher: Watcher | None = None) -> LocalOutcome:
    """Runs to the end, with `out` as the artifact folder. A KeyboardInterrupt stops the pods, and is raised again."""
    out, watcher = at_home(out).resolve(), watcher or Watcher()
    parts = render_all(local_request(request, out))
    for rendered in parts:
        _require_runnable(rendered, out)
    uids = {rendered.run.name: str(uuid.uuid4()) for rendered in parts}
    for rendered in parts:
        watcher.rendered(rendered)
    stages = [(each, *pair) for each in parts for pair in zip(each.run.stages, each.jobsets, strict=True)]
    restarts = 0
    # All phases' data comes first, so that a mistake in the last one's shows before any training.
    for rendered, _, jobset in sorted(stages, key=lambda each: each[1].name not in BEFORE_TRAINING):
        if rendered.run.phase.name:
            watcher.phase(rendered.run.phase.name)
        outcome = _run_jobset(rendered, jobset["spec"], uids[rendered.run.name], out, watcher)
        restarts += outcome.restarts
        if not outcome.succeeded:
            return replace(outcome, restarts=restarts)
    for rendered in parts:  # only now, since the training had this machine's GPUs
        run = rendered.run
        if run.evaluation.tasks and run.training_stage.trains and not run.dry_run:
            if run.phase.name:
                watcher.phase(run.phase.name)
            evaluate_locally(rendered, out, watcher, release_uid=uids[run.name])
    return replace(outcome, restarts=restarts)


def evaluate_locally(
    rendered: Rendered, out: Path, watcher: Watcher, arguments: Sequence[str] = (), release_uid: str = ""
) -> int:
    """Runs the evaluation's entry point in a pod like that of the last stage, and returns its exit code."""
    job = copy.deepcopy(rendered.jobsets[-1]["spec"]["replicatedJobs"][0]) | {"name": EVALUATION}
    spec = job["template"]["spec"]
    spec.pop("activeDeadlineSeconds", None)
    first = spec["template"]["spec"]["containers"][0]
    first["command"] = ["python3", "$(PILOTHOUSE_RUNTIME)", "evaluate", *arguments]
    with tempfile.TemporaryDirectory(prefix="pilothouse-pods-", ignore_cleanup_errors=True) as folder:
        env = {"PILOTHOUSE_STAGE": EVALUATION} | reference_env(rendered.run, Path(folder, "reference"), watcher.event)
        first["env"] += [{"name": name, "value": value} for name, value in env.items()]
        spec["completions"] = 1
        running = _Job(rendered, job, release_uid, 0, watcher)
        running.run(Path(folder), out)
    return running.pods[0].exit_code or 0


def _run_jobset(rendered: Rendered, spec: Spec, release_uid: str, out: Path, watcher: Watcher) -> LocalOutcome:
    policy, job = spec["failurePolicy"], spec["replicatedJobs"][0]
    restarts = counted_restarts = 0
    while True:
        with tempfile.TemporaryDirectory(prefix="pilothouse-pods-", ignore_cleanup_errors=True) as folder:
            failed = _Job(rendered, job, release_uid, restarts, watcher).run(Path(folder), out)
        if not failed:
            return LocalOutcome(succeeded=True, reason="Succeeded.", restarts=restarts)
        failure, message = failed
        action = jobset_action(policy, failure)
        counts = action == "RestartJobSet"  # towards maxRestarts
        if action == "FailJobSet" or (counts and counted_restarts >= policy["maxRestarts"]):
            return LocalOutcome(succeeded=False, reason=message, restarts=restarts)
        restarts += 1
        note = "not counted"
        if counts:
            counted_restarts += 1
            limit = f" of {policy['maxRestarts']}" if policy["maxRestarts"] < NO_LIMIT else ""
            note = f"restart {counted_restarts}{limit}"
        watcher.event(f"{message}\nRestarting ({note}).")


def _require_runnable(rendered: Rendered, out: Path) -> None:
    run = rendered.run
    if run.nodes > MAX_PODS or (run.gpus > MAX_RANKS and (engine_of(run).built_in or run.probe.enabled)):
        raise InputError(
            f"{run.gpus} ranks in {run.nodes} pods are too many for one machine, where the limit is {MAX_RANKS} ranks; "
            "lower workload.gpus, try `pilothouse rehearse`, or use `pilothouse deploy`"
        )
    bridge.require_runnable(rendered, this_machine())
    if (run.phase.folder or run.artifacts.folder) != str(out):
        raise InputError(f"artifacts.folder={run.artifacts.folder} contradicts --out {out}; use --out alone")
    has_torchrun = shutil.which("torchrun") or Path(sys.executable).with_name("torchrun").exists()
    if engine_of(run).built_in and not has_torchrun and "PATH" not in run.user_env:
        raise InputError("a local run needs torch; install this package with its torch extra, or run `make demo`")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the artifact folder {out}: {error.strerror}; choose another --out") from error


class _Job:
    def __init__(self, rendered: Rendered, job: Spec, jobset_uid: str, attempt: int, watcher: Watcher) -> None:
        self.rendered, self.name, self.spec = rendered, job["name"], job["template"]["spec"]
        self.attempt, self.watcher = attempt, watcher
        self.labels = {
            "jobset.sigs.k8s.io/jobset-uid": jobset_uid,
            "jobset.sigs.k8s.io/restart-attempt": str(attempt),
            "batch.kubernetes.io/controller-uid": str(uuid.uuid4()),
        }
        self.pods: list[LocalPod] = []

    def run(self, folder: Path, out: Path) -> tuple[JobFailure, str] | None:
        """Returns None on success, and otherwise how the Job failed and the first failed pod's message."""
        deadline = time.monotonic() + self.spec.get("activeDeadlineSeconds", float("inf"))
        port = _free_port_pair()
        try:
            for index in range(self.spec["completions"]):
                self.pods.append(self._start(index, port, folder / str(index), out))
            for pod in self.pods:  # no threads before the last fork
                pod.follow()
            self.watcher.started(self.name, self.attempt, self.pods)
            while True:
                codes = [pod.poll() for pod in self.pods]
                for pod, code in zip(self.pods, codes, strict=True):
                    failure = job_failure(self.spec, pod.name, code, others_run=None in codes) if code else None
                    if failure:
                        return failure, pod.message or f"{failure.message}."
                if None not in codes:
                    return None
                if time.monotonic() > deadline:
                    return JobFailure("DeadlineExceeded", ""), "The time limit (workload.timeLimit) ran out."
                time.sleep(0.05)
        finally:
            self._delete_pods()

    def _start(self, index: int, port: int, folder: Path, out: Path) -> LocalPod:
        run, uid = self.rendered.run, str(uuid.uuid4())
        name = f"{run.name}-{self.name}-0-{index}-{uid[:5]}"
        fields = {f"metadata.labels['{label}']": value for label, value in self.labels.items()} | {
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
            "metadata.name": name,
            "metadata.namespace": run.namespace,
            "metadata.uid": uid,
            "spec.nodeName": f"local-{index}",
            "status.podIP": "127.0.0.1",
            "status.hostIP": "127.0.0.1",
        }
        built = container.build(self.rendered, self.spec["template"], fields, folder, out)
        # What the cluster's DNS and the pod's own network would provide.
        built.env.update(MASTER_ADDR="127.0.0.1", RANK_0_FQDN="127.0.0.1")
        if built.env["MASTER_PORT"] == DEFAULT_PORT:
            built.env["MASTER_PORT"] = str(port)
        built.env.update(_from_this_machine(run, built.env, index if self.name == run.training_stage.name else 0))
        try:
            return LocalPod(name, index, built, self.watcher.output)
        except OSError as error:
            raise InputError(
                f"cannot start {built.command[0]}: {error.strerror}; check PATH in workload.envs"
            ) from error

    def _delete_pods(self) -> None:
        """SIGTERM, then SIGKILL once the grace period is over, or at a second Ctrl-C."""
        try:
            running = [pod for pod in self.pods if pod.poll() is None]
            for pod in running:
                pod.terminate()
            deadline = time.monotonic() + self.spec["template"]["spec"]["terminationGracePeriodSeconds"]
            while running and time.monotonic() < deadline:
                time.sleep(0.02)
                running = [pod for pod in running if pod.poll() is None]
        finally:
            for pod in self.pods:
                if pod.exit_code is None:
                    pod.kill()


def _from_this_machine(run: Run, env: Mapping[str, str], pod: int) -> dict[str, str]:
    """What the image and the node would provide: the trainer's library, and GPUs that are the pod's own."""
    added, machine = {}, this_machine()
    path = bridge.python_path(run, env.get("PYTHONPATH", ""))
    if path:
        added["PYTHONPATH"] = path
    # The probe shares the GPUs out by itself, and another PATH may have another torch.
    if machine.has_driver and engine_of(run).built_in and not {"CUDA_VISIBLE_DEVICES", "PATH"} & set(run.user_env):
        added["CUDA_VISIBLE_DEVICES"] = machine.visible_gpus(run, pod)
    return added


def _free_port_pair() -> int:
    """Below the ephemeral range, so that no outgoing connection takes one before torchrun listens."""
    while True:
        port = random.SystemRandom().randrange(10_000, 27_000, 2)
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port


def job_failure(job: Spec, pod: str, exit_code: int, others_run: bool = False) -> JobFailure | None:
    """How a pod's exit fails its Job, as the Job controller decides it. None if the Job goes on for now.

    With backoffLimit 0 any failed pod fails the Job. With a limit for each index, only a matching rule does so at once.
    """
    for number, rule in enumerate(job["podFailurePolicy"]["rules"]):
        if exit_code in rule.get("onExitCodes", {}).get("values", ()):
            where = f"Container {rule['onExitCodes']['containerName']} for pod {pod}"
            return JobFailure(
                "PodFailurePolicy",
                f"{where} failed with exit code {exit_code} matching {rule['action']} rule at index {number}",
            )
    if others_run and "backoffLimitPerIndex" in job:
        return None
    return JobFailure("BackoffLimitExceeded", f"Pod {pod} failed with exit code {exit_code}")


def jobset_action(policy: Spec, failure: JobFailure) -> str:
    """What the JobSet controller does about a failed Job."""
    for rule in policy["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if failure.reason in rule["onJobFailureReasons"] and any(re.search(p, failure.message) for p in patterns):
            return str(rule["action"])
    return "RestartJobSet"
