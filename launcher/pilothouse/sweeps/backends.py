"""Where a matrix runs: on the cluster, with one release for each run, or on this machine, one run at a time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pilothouse.clients.request import Request, Target
from pilothouse.errors import PilothouseError
from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import Watcher, run_locally
from pilothouse.releases.deploy import deploy
from pilothouse.releases.driver import Driver, Notify
from pilothouse.status.findings import Finding
from pilothouse.status.scoring import is_worth_waiting, read_scorings
from pilothouse.status.watching import Outage
from pilothouse.sweeps.records import RunRecord
from pilothouse_pod.telemetry.steps import Step, read_events

POLL_S = 5.0
OnStep = Callable[[Step], None]


@dataclass(frozen=True, kw_only=True)
class CaseProgress:
    text: str
    finished: bool = False
    succeeded: bool = False


class Backend(Protocol):
    cluster: str  # CONTEXT/NAMESPACE; empty on this machine

    def root(self, planned: str) -> str:
        """The folder for all runs' artifacts, as the pods see it."""

    def require_free(self, release: str) -> None:
        """Raises PilothouseError if the name is in use."""

    def start(self, request: Request, record: RunRecord, on_step: OnStep) -> None: ...

    def progress(self, record: RunRecord) -> CaseProgress | None:
        """None if the run is not there."""

    def remove(self, record: RunRecord) -> None: ...

    def wait(self) -> None:
        """Called when no run has changed."""


class ClusterBackend:
    """Each run has its own artifact folder, and that tells it apart from someone else's release of the same name."""

    def __init__(self, target: Target, checks: bool = True, warn: Notify = lambda text: None) -> None:
        self._driver = Driver(target, warn)
        self._checks, self._warn = checks, warn
        self.cluster = f"{self._driver.cluster.context}/{self._driver.cluster.namespace}"

    def root(self, planned: str) -> str:
        return planned

    def require_free(self, release: str) -> None:
        if self._driver.exists(release):
            raise PilothouseError(
                f"the release {release} exists, and this --out folder did not start it; continue with the folder "
                f"that did, or run `pilothouse delete {release}`"
            )

    def start(self, request: Request, record: RunRecord, on_step: OnStep) -> None:
        deploy(request, self._driver.target, checks=self._checks, spares=False, on_findings=self._show_warnings)

    def _show_warnings(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.level == "warning":
                self._warn(finding.message)

    def progress(self, record: RunRecord) -> CaseProgress | None:
        state = self._driver.state(record.release)
        if not state or state.artifacts != record.artifacts:
            return None
        if state.succeeded:  # removing the release would end its benchmarks
            scorings = Outage(self._warn).retry(lambda: read_scorings(self._driver.cluster, [record.release]))
            if is_worth_waiting(scorings):
                return CaseProgress(text=f"Trained; {scorings[0].sentence}.")
            for each in (each for each in scorings if each.problem):
                self._warn(f"{each.run} lacks scores, as {each.problem}; run `pilothouse evaluate {record.artifacts}`")
        advice = f" Advice: {state.advice}." if state.advice and state.waiting_helps is False else ""
        return CaseProgress(text=state.sentence + advice, finished=state.finished, succeeded=state.succeeded)

    def remove(self, record: RunRecord) -> None:
        self._driver.remove(record.release, artifacts=record.artifacts)

    def wait(self) -> None:
        time.sleep(POLL_S)


class LocalBackend:
    """`start` returns when the run has ended. Runs that shared the cores would spoil each other's throughput."""

    cluster = ""

    def __init__(self, out: Path) -> None:
        self._folder = out / "runs"
        self._ended: dict[str, CaseProgress] = {}

    def root(self, planned: str) -> str:
        return str(self._folder)

    def require_free(self, release: str) -> None:
        """Nothing here outlives the command."""

    def start(self, request: Request, record: RunRecord, on_step: OnStep) -> None:
        outcome = run_locally(request, Path(record.artifacts), _StepWatcher(on_step))
        self._ended[record.artifacts] = CaseProgress(text=outcome.reason, finished=True, succeeded=outcome.succeeded)

    def progress(self, record: RunRecord) -> CaseProgress | None:
        return self._ended.get(record.artifacts)

    def remove(self, record: RunRecord) -> None:
        """Its pods ended with the run."""

    def wait(self) -> None:
        """Nothing runs between calls."""


class _StepWatcher(Watcher):
    def __init__(self, on_step: OnStep) -> None:
        self._on_step = on_step

    def output(self, pod: LocalPod, lines: bytes) -> None:
        steps = [event for event in read_events(lines) if isinstance(event, Step) and event.number]
        if steps:
            self._on_step(steps[-1])
