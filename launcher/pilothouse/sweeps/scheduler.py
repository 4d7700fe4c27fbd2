"""Taking the cases through their runs, a few at a time, in a way that can be interrupted at any point.

A run is recorded before its release is installed, and its measurements before the release is removed. So the records
name every release that may exist, and the next command adopts or removes it.
"""

import dataclasses
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pilothouse.clients.helm import NameInUse
from pilothouse.clients.storage import is_bucket
from pilothouse.errors import InputError, PilothouseError
from pilothouse.sweeps.backends import Backend, CaseProgress
from pilothouse.sweeps.phases import HALF, phases_of
from pilothouse.sweeps.preparation import PreparedCase
from pilothouse.sweeps.records import FAILED, STARTED, SUCCEEDED, CaseRecord, RecordFolder, RunRecord
from pilothouse.sweeps.references import References, measure
from pilothouse.sweeps.verdicts import ERROR, PENDING, CaseResult, before_running, judge, next_phase
from pilothouse.values.rendering import render
from pilothouse_pod.telemetry.steps import Step


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    max_parallel: int = 1
    fresh: bool = False
    retry_failed: bool = False


def remove_releases(folder: RecordFolder, backend: Backend, record: CaseRecord) -> list[str]:
    """Remove a case's releases and forget those of its runs that had not ended. Returns the releases' names."""
    removed = []
    for run in record.runs:
        if run.cluster:
            backend.remove(run)
            removed.append(run.release)
            kept = dataclasses.replace(run, cluster="")
            record = record.without(run.phase) if run.state == STARTED else record.with_run(kept)
            folder.save(record)
    return removed


def live_releases(folder: RecordFolder) -> list[RunRecord]:
    return [run for record in folder.records.values() for run in record.runs if run.cluster]


def require_same_cluster(folder: RecordFolder, backend: Backend) -> None:
    for run in live_releases(folder):
        if run.cluster != backend.cluster:
            context, _, namespace = run.cluster.rpartition("/")
            raise InputError(
                f"this --out folder still has the release {run.release} in {run.cluster}; continue there, or end it "
                f"with `pilothouse matrix stop`, in both cases with --context {context} -n {namespace}"
            )


class Scheduler:
    def __init__(
        self,
        cases: Sequence[PreparedCase],
        folder: RecordFolder,
        backend: Backend,
        references: References,
        options: SchedulerOptions,
    ) -> None:
        """Reads every golden file and baseline, and changes nothing yet."""
        require_same_cluster(folder, backend)
        self._cases, self._folder, self._backend = cases, folder, backend
        self._references, self._options = references, options
        self._on_change: Callable[[CaseResult], None] = lambda result: None
        self.reused = 0  # cases that an earlier command finished
        self.redefined = 0  # cases that have changed since they ran
        self.stopped_releases: list[str] = []  # an earlier command's, which were removed before they ended
        self.results = {
            case.name: before_running(case, references)
            or CaseResult(prepared=case, status=PENDING, reason="not started", waiting=True)
            for case in cases
        }

    def load_earlier_runs(self, all_names: Collection[str]) -> None:
        """Keeps the results of an earlier command that are still valid, and removes the releases that are not needed.

        `all_names` are the matrix's cases, including those that are not chosen this time.
        """
        for record in list(self._folder.records.values()):
            ended = all(run.state != STARTED for run in record.runs if run.cluster)
            if record.name not in all_names or ended:
                self._remove_earlier_releases(record)
        for case in self._cases:
            if case.name not in self._folder.records:
                continue
            if self._record(case).fingerprint != case.fingerprint:
                if self._record(case).runs:
                    self.redefined += 1
                self._remove_earlier_releases(self._record(case))
                self._folder.redefine(_blank(case))
            if self._options.fresh:
                self._forget(case)
            elif self.results[case.name].status == PENDING and not next_phase(case, self._record(case)):
                self._reuse(case)

    def _reuse(self, case: PreparedCase) -> None:
        for run in self._record(case).runs:
            if run.unread:
                self._save(case, self._measured(run))
        result = judge(case, self._record(case), self._references)
        if self._options.retry_failed and result.status == FAILED:
            self._forget(case)
        else:
            self.results[case.name] = result
            self.reused += 1

    def _forget(self, case: PreparedCase) -> None:
        self._remove_earlier_releases(self._record(case))
        self._folder.save(_blank(case))

    def _remove_earlier_releases(self, record: CaseRecord) -> None:
        remove_releases(self._folder, self._backend, record)
        self.stopped_releases += [run.release for run in record.runs if run.cluster and run.state == STARTED]

    def run(self, on_change: Callable[[CaseResult], None]) -> None:
        """`on_change` gets each new state of a case, sometimes from another thread."""
        self._on_change = on_change
        pending = [case for case in self._cases if self.results[case.name].status == PENDING]
        # Releases that already exist count towards max_parallel, and all are kept even if there are more.
        active = [case for case in pending if any(run.cluster for run in self._record(case).runs)]
        adopted = {case.name for case in active}
        waiting = deque(case for case in pending if case.name not in adopted)
        for case in active:
            self._adopt(case)
        while active or waiting:
            while waiting and len(active) < self._options.max_parallel:
                active.append(waiting.popleft())
            moved = [self._advance(case) for case in active]
            active = [case for case in active if self.results[case.name].status == PENDING]
            if not any(moved):
                self._backend.wait()

    def _adopt(self, case: PreparedCase) -> None:
        """An interrupted install may have left half a release. That is removed, so that the run can start again."""
        record = self._record(case)
        if any(run.state == STARTED and self._backend.progress(run) is None for run in record.runs):
            remove_releases(self._folder, self._backend, record)

    def _advance(self, case: PreparedCase) -> bool:
        """Take one step with a case. False if there was nothing to do but wait."""
        record = self._record(case)
        phase = next_phase(case, record)
        if not phase:
            self._publish(judge(case, record, self._references))
            return True
        run = record.run(phase)
        progress = self._backend.progress(run) if run else None
        if run and progress:
            self._show(case, phase, progress.text)
            if progress.finished:
                self._finish(case, run, progress)
            return progress.finished
        if run and run.cluster:
            self._give_up(case, f"the release {run.release} was deleted before it ended")
            return True
        try:
            self._start(case, phase)
        except PilothouseError as error:
            if isinstance(error, NameInUse):  # someone else took the name first, so it is not ours to remove
                self._folder.save(record.without(phase))
            self._give_up(case, str(error))
        return True

    def _start(self, case: PreparedCase, phase: str) -> None:
        self._show(case, phase, "starting")
        release = case.release(phase)
        half = self._record(case).run(HALF)
        token = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        launch = case.builder.launch(
            phase, release, self._backend.root(case.root), token, half.checkpoints if half else ""
        )
        resolved = render(launch.request).run
        self._backend.require_free(release)
        artifacts = launch.folder
        if self._backend.cluster:
            artifacts = resolved.artifacts.url or resolved.artifacts.folder
        run = RunRecord(
            phase=phase,
            release=release,
            cluster=self._backend.cluster,
            artifacts=artifacts,
            checkpoints=resolved.checkpoint.folder,
            started_at=time.time(),
        )
        self._save(case, run)

        def show_step(step: Step) -> None:
            total = f" of {step.total}" if step.total else ""
            self._show(case, phase, f"step {step.number}{total}", step.number)

        self._backend.start(launch.request, run, show_step)

    def _finish(self, case: PreparedCase, run: RunRecord, progress: CaseProgress) -> None:
        state, reason = (SUCCEEDED, "") if progress.succeeded else (FAILED, progress.text)
        ended = dataclasses.replace(run, state=state, reason=reason, finished_at=time.time())
        self._save(case, self._measured(ended))
        remove_releases(self._folder, self._backend, self._record(case))

    def _give_up(self, case: PreparedCase, reason: str) -> None:
        remove_releases(self._folder, self._backend, self._record(case))
        runs = tuple(run for run in self._record(case).runs if run.state != STARTED)
        self._publish(CaseResult(prepared=case, status=ERROR, reason=reason, runs=runs))

    def _measured(self, run: RunRecord) -> RunRecord:
        """If the artifacts cannot be read now, the next command tries again. The run is not repeated for that."""
        if self._backend.cluster and not is_bucket(run.artifacts):
            return dataclasses.replace(run, unread="its artifacts are not in a bucket")
        try:
            return dataclasses.replace(run, measurement=measure(run.artifacts), unread="")
        except PilothouseError as error:
            return dataclasses.replace(run, unread=str(error))

    def _record(self, case: PreparedCase) -> CaseRecord:
        return self._folder.records.get(case.name) or _blank(case)

    def _save(self, case: PreparedCase, run: RunRecord) -> None:
        self._folder.save(self._record(case).with_run(run))

    def _show(self, case: PreparedCase, phase: str, text: str, step: int | None = None) -> None:
        phases = phases_of(case.criteria)
        prefix = f"run {phases.index(phase) + 1} of {len(phases)} ({phase}): " if len(phases) > 1 else ""
        runs = self._record(case).runs
        self._publish(CaseResult(prepared=case, status=PENDING, reason=prefix + text, step=step, runs=runs))

    def _publish(self, result: CaseResult) -> None:
        before = self.results[result.name]
        self.results[result.name] = result
        if (before.status, before.reason) != (result.status, result.reason):
            self._on_change(result)


def _blank(case: PreparedCase) -> CaseRecord:
    return CaseRecord(matrix=case.matrix, name=case.name, release=case.release(), fingerprint=case.fingerprint)
