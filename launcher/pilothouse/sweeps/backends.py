"""Where the runs of a matrix happen: on the cluster, a release each, or on this machine, one at a time."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pilothouse.clients import helm, kube
from pilothouse.clients.request import Request, Target
from pilothouse.errors import PilothouseError
from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import Watcher, run_locally
from pilothouse.releases.deploy import deploy
from pilothouse.status.findings import Finding
from pilothouse.status.snapshot import artifacts_of, read_jobset
from pilothouse.status.state import NoSuchRun, state_of
from pilothouse.status.watching import Outage
from pilothouse.sweeps.records import RunRecord
from pilothouse_pod.telemetry.steps import Step, read_events

POLL_S = 5.0
Say = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class CaseProgress:
    text: str
    finished: bool = False
    succeeded: bool = False


class Backend(Protocol):
    cluster: str  # CONTEXT/NAMESPACE; empty on this machine

    def root(self, planned: str) -> str:
        """The folder for all runs' artifacts, as the pods see it."""

    def require_free(self, release: str) -> None: ...

    def start(self, request: Request, record: RunRecord, say: Say) -> None: ...

    def progress(self, record: RunRecord) -> CaseProgress | None:
        """None if the run is not there."""

    def remove(self, record: RunRecord) -> None: ...

    def wait(self) -> None: ...


class ClusterVenue:
    def __init__(self, target: Target, checks: bool = True, warn: Say = lambda text: None) -> None:
        self._api = kube.connect(target)
        # Pinned, so that `kubectl config use-context` in another terminal cannot move half of a sweep.
        self._target = dataclasses.replace(target, context=self._api.context, namespace=self._api.namespace)
        self._checks, self._warn = checks, warn
        self._outage = Outage(warn)
        self.cluster = f"{self._api.context}/{self._api.namespace}"

    def root(self, planned: str) -> str:
        return planned

    def require_free(self, release: str) -> None:
        if helm.exists(release, self._target):
            raise PilothouseError(
                f"the release {release} exists, and this --out folder did not start it; continue with the folder "
                f"that did, or run `pilothouse delete {release}`"
            )

    def start(self, request: Request, record: RunRecord, say: Say) -> None:
        deploy(request, self._target, checks=self._checks, on_findings=self._pass_on)

    def _pass_on(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.level == "warning":
                self._warn(finding.message)

    def progress(self, record: RunRecord) -> CaseProgress | None:
        try:
            state = self._outage.outlast(lambda: state_of(self._api, record.release))
        except NoSuchRun:
            return None
        if state.artifacts != record.artifacts:
            return None
        advice = f" Advice: {state.advice}." if state.advice and state.waiting_helps is False else ""
        return CaseProgress(text=state.sentence + advice, finished=state.finished, succeeded=state.succeeded)

    def remove(self, record: RunRecord) -> None:
        """Each run has its own artifact folder, which tells it from someone else's release of the same name."""
        with contextlib.suppress(NoSuchRun):
            if artifacts_of(read_jobset(self._api, record.release)) != record.artifacts:
                return
        helm.uninstall(record.release, self._target)

    def wait(self) -> None:
        time.sleep(POLL_S)


class LocalVenue:
    """`start` returns when the run has ended. Runs that shared the cores would spoil each other's throughput."""

    cluster = ""

    def __init__(self, out: Path) -> None:
        self._folder = out / "runs"
        self._ended: dict[str, CaseProgress] = {}

    def root(self, planned: str) -> str:
        return str(self._folder)

    def require_free(self, release: str) -> None:
        """Nothing here outlives the command."""

    def start(self, request: Request, record: RunRecord, say: Say) -> None:
        outcome = run_locally(request, Path(record.artifacts), _Steps(say))
        self._ended[record.artifacts] = CaseProgress(text=outcome.reason, finished=True, succeeded=outcome.succeeded)

    def progress(self, record: RunRecord) -> CaseProgress | None:
        return self._ended.get(record.artifacts)

    def remove(self, record: RunRecord) -> None:
        """Its pods ended with the run."""

    def wait(self) -> None:
        """Nothing runs between calls."""


class _Steps(Watcher):
    def __init__(self, say: Say) -> None:
        self._say = say

    def output(self, pod: LocalPod, lines: bytes) -> None:
        steps = [event for event in read_events(lines) if isinstance(event, Step) and event.number]
        if steps:
            self._say(f"step {steps[-1].number}" + (f" of {steps[-1].total}" if steps[-1].total else ""))
