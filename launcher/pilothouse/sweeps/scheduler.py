"""Taking the cases through their runs, a few at a time, in a way that can be interrupted at any point.

A run is written to the ledger before its release is installed, and its measurements before the release is removed.
So the ledger knows of every release that may exist, and the next command adopts or removes it.
"""

import dataclasses
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pilothouse.clients.helm import NameInUse
from pilothouse.errors import InputError, PilothouseError
from pilothouse.sweeps.backends import Backend, CaseProgress
from pilothouse.sweeps.phases import HALF, phases_of
from pilothouse.sweeps.preparation import PreparedCase
from pilothouse.sweeps.records import FAILED, STARTED, SUCCEEDED, CaseRecord, RecordFolder, RunRecord
from pilothouse.sweeps.references import References, measure
from pilothouse.sweeps.verdicts import ERROR, PENDING, CaseResult, before_running, judge, next_phase
from pilothouse.values.rendering import render

WAITING = "not started"
_NO_BUCKET = "its artifacts are in no bucket"


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_parallel: int = 1
    fresh: bool = False
    retry_failed: bool = False


def remove_releases(ledger: RecordFolder, site: Backend, record: CaseRecord) -> list[str]:
    """Remove a case's releases and forget those of its runs that had not ended. Returns the releases' names."""
    removed = []
    for run in record.runs:
        if run.cluster:
            site.remove(run)
            removed.append(run.release)
            kept = dataclasses.replace(run, cluster="")
            record = record.without(run.phase) if run.state == STARTED else record.with_run(kept)
            ledger.save(record)
    return removed


def live_releases(ledger: RecordFolder) -> list[RunRecord]:
    return [run for record in ledger.records.values() for run in record.runs if run.cluster]


def require_same_cluster(ledger: RecordFolder, site: Backend) -> None:
    for run in live_releases(ledger):
        if run.cluster != site.cluster:
            context, _, namespace = run.cluster.rpartition("/")
            raise InputError(
                f"this --out folder still has the release {run.release} in {run.cluster}; continue there, or end it "
                f"with `pilothouse matrix stop`, in both cases with --context {context} -n {namespace}"
            )


class Scheduler:
    def __init__(
        self, cases: Sequence[PreparedCase], ledger: RecordFolder, site: Backend, references: References, policy: Limits
    ) -> None:
        """Reads every golden file and baseline, and changes nothing yet."""
        require_same_cluster(ledger, site)
        self._cases, self._ledger, self._site = cases, ledger, site
        self._references, self._policy = references, policy
        self._changed: Callable[[CaseResult], None] = lambda result: None
        self.reused = self.redefined = 0
        self.results = {
            case.name: before_running(case, references) or CaseResult(prepared=case, status=PENDING, reason=WAITING)
            for case in cases
        }

    def take_over(self, all_names: Collection[str]) -> None:
        """Keep what still holds of an earlier command's work, and remove the releases that nothing will wait for."""
        for record in list(self._ledger.records.values()):
            ended = all(run.state != STARTED for run in record.runs if run.cluster)
            if record.name not in all_names or ended:
                remove_releases(self._ledger, self._site, record)
        for case in self._cases:
            if case.name not in self._ledger.records:
                continue
            if self._record(case).fingerprint != case.fingerprint:
                self.redefined += bool(self._record(case).runs)
                remove_releases(self._ledger, self._site, self._record(case))
                self._ledger.redefine(_blank(case))
            record = self._record(case)
            if self._policy.fresh:
                self._forget(case)
            elif self.results[case.name].status == PENDING and not next_phase(case, record):
                for run in record.runs:
                    if run.unread not in ("", _NO_BUCKET):
                        self._save(case, _measured(run))
                result = judge(case, self._record(case), self._references)
                if self._policy.retry_failed and result.status == FAILED:
                    self._forget(case)
                else:
                    self.results[case.name] = result
                    self.reused += 1

    def run(self, changed: Callable[[CaseResult], None]) -> None:
        """`changed` gets each new state of a case, at times from another thread."""
        self._changed = changed
        pending = [case for case in self._cases if self.results[case.name].status == PENDING]
        # Releases that are already there count towards the cap, even beyond it.
        active = [case for case in pending if any(run.cluster for run in self._record(case).runs)]
        adopted = {case.name for case in active}
        waiting = deque(case for case in pending if case.name not in adopted)
        for case in active:
            self._adopt(case)
        while active or waiting:
            while waiting and len(active) < self._policy.max_parallel:
                active.append(waiting.popleft())
            moved = [self._advance(case) for case in active]
            active = [case for case in active if self.results[case.name].status == PENDING]
            if not any(moved):
                self._site.wait()

    def _adopt(self, case: PreparedCase) -> None:
        """An install that was cut short may have left half a release, which is cleared for a new start."""
        record = self._record(case)
        if any(run.state == STARTED and self._site.progress(run) is None for run in record.runs):
            remove_releases(self._ledger, self._site, record)

    def _advance(self, case: PreparedCase) -> bool:
        """Take one step with a case. False if there was nothing to do but wait."""
        record = self._record(case)
        phase = next_phase(case, record)
        if not phase:
            self._publish(judge(case, record, self._references))
            return True
        run = record.run(phase)
        progress = self._site.progress(run) if run else None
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
                self._ledger.save(record.without(phase))
            self._give_up(case, str(error))
        return True

    def _start(self, case: PreparedCase, phase: str) -> None:
        self._show(case, phase, "starting")
        release, half = case.release(phase), self._record(case).run(HALF)
        token = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        launch = case.launcher.launch(
            phase, release, self._site.root(case.root), token, half.checkpoints if half else ""
        )
        resolved = render(launch.request).run
        self._site.require_free(release)
        local = not self._site.cluster
        run = RunRecord(
            phase=phase,
            release=release,
            cluster=self._site.cluster,
            artifacts=launch.folder if local else resolved.artifacts.url or resolved.artifacts.folder,
            checkpoints=resolved.checkpoint.folder,
            started_at=time.time(),
        )
        self._save(case, run)
        self._site.start(launch.request, run, lambda text: self._show(case, phase, text))

    def _finish(self, case: PreparedCase, run: RunRecord, progress: CaseProgress) -> None:
        state, reason = (SUCCEEDED, "") if progress.succeeded else (FAILED, progress.text)
        ended = dataclasses.replace(run, state=state, reason=reason, finished_at=time.time())
        if run.cluster and not run.artifacts.startswith("gs://"):
            ended = dataclasses.replace(ended, unread=_NO_BUCKET)
        else:
            ended = _measured(ended)
        self._save(case, ended)
        remove_releases(self._ledger, self._site, self._record(case))

    def _give_up(self, case: PreparedCase, reason: str) -> None:
        remove_releases(self._ledger, self._site, self._record(case))
        runs = tuple(run for run in self._record(case).runs if run.state != STARTED)
        self._publish(CaseResult(prepared=case, status=ERROR, reason=reason, runs=runs))

    def _forget(self, case: PreparedCase) -> None:
        remove_releases(self._ledger, self._site, self._record(case))
        self._ledger.save(_blank(case))

    def _record(self, case: PreparedCase) -> CaseRecord:
        return self._ledger.records.get(case.name) or _blank(case)

    def _save(self, case: PreparedCase, run: RunRecord) -> None:
        self._ledger.save(self._record(case).with_run(run))

    def _show(self, case: PreparedCase, phase: str, text: str) -> None:
        phases = phases_of(case.criteria)
        prefix = f"run {phases.index(phase) + 1} of {len(phases)} ({phase}): " if len(phases) > 1 else ""
        self._publish(CaseResult(prepared=case, status=PENDING, reason=prefix + text, runs=self._record(case).runs))

    def _publish(self, result: CaseResult) -> None:
        before, self.results[result.name] = self.results[result.name], result
        if (before.status, before.reason) != (result.status, result.reason):
            self._changed(result)


def _blank(case: PreparedCase) -> CaseRecord:
    return CaseRecord(matrix=case.matrix, name=case.name, release=case.release(), fingerprint=case.fingerprint)


def _measured(run: RunRecord) -> RunRecord:
    """A bucket that cannot be read today costs no run: the next command reads it again."""
    try:
        return dataclasses.replace(run, measurement=measure(run.artifacts), unread="")
    except PilothouseError as error:
        return dataclasses.replace(run, unread=str(error))
