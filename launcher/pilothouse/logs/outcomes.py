"""How an attempt in a run folder ended, and what that makes the run's status."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.clients.run_folder import RunFolder
from pilothouse.logs.segments import StoredLog
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import EXIT_FILE, KINDS, PEER_FAILED, Exit, Failure, StartId
from pilothouse_pod.records.log_lines import EXITING

SUCCEEDED, FAILED, INTERRUPTED, RUNNING = "succeeded", "failed", "interrupted", "running"
LOST = "lost"  # no pod recorded how the attempt ended, and another attempt has started since
SILENT_S = 900  # a run that has written nothing for this long may be gone
_EXITING = re.compile(rf"\[pilothouse\] {EXITING.pattern}")


@dataclass(frozen=True, kw_only=True)
class Ending:
    outcome: str
    failure: Failure | None = None
    will_restart: bool = False
    at: float = 0.0  # Unix time; 0 if no pod has ended


def ending_of(folder: RunFolder, pods: Sequence[StartId], *, newest: bool) -> Ending:
    """How an attempt ended. `newest` says that no other attempt has started since."""
    start = folder.first_start(pods)
    stages = start.run.stages if start else ()
    expected = next((stage.nodes for stage in stages if stage.name == pods[0].stage), pods[-1].index + 1)
    # Pods share their verdict, so one record with a cause is enough. Only success needs every pod's record.
    for read in ({pods[0], pods[-1]}, pods):
        exits = [record for record in folder.map(lambda pod: _exit(folder, pod), read) if record]
        ending = _ending_from(exits, expected, newest=newest)
        if ending.outcome == INTERRUPTED or (ending.failure and ending.failure.kind != PEER_FAILED):
            break
    if newest and ending.outcome == FAILED and not ending.will_restart:
        for pod in read:
            record = folder.exit(pod)
            if record and record.failure == ending.failure:
                return dataclasses.replace(ending, will_restart=folder.will_restart(pod))
    return ending


def _ending_from(exits: Sequence[Exit], expected: int, *, newest: bool) -> Ending:
    at = max((record.finished_at for record in exits), default=0.0)
    failed = min((record for record in exits if record.outcome == FAILED), key=_failure_order, default=None)
    interrupted = any(record.outcome == INTERRUPTED for record in exits)
    if failed and not (interrupted and failed.failure and failed.failure.kind == PEER_FAILED):
        return Ending(outcome=FAILED, failure=failed.failure, will_restart=failed.will_restart, at=at)
    if interrupted:
        return Ending(outcome=INTERRUPTED, at=at)
    if sum(record.outcome == SUCCEEDED for record in exits) >= expected:
        return Ending(outcome=SUCCEEDED, at=at)
    return Ending(outcome=RUNNING if newest else LOST, at=at)


def status_of(ending: Ending, *, is_last_stage: bool, now: float) -> str:
    """The run's status, from the ending of its newest attempt of any stage."""
    if ending.outcome == SUCCEEDED and not is_last_stage:
        return RUNNING
    return RUNNING if ending.will_restart and now - ending.at < SILENT_S else ending.outcome


def _failure_order(record: Exit) -> tuple[int, float]:
    failure = record.failure
    return (KINDS.index(failure.kind), failure.at) if failure and failure.kind in KINDS else (len(KINDS), 0.0)


def _exit(folder: RunFolder, pod: StartId) -> Exit | None:
    record = folder.exit(pod)
    if record or EXIT_FILE not in folder.files(pod):
        return record
    # The record is damaged, but the log ends with the exit code.
    for at, line in StoredLog(folder, pod).lines(tail_bytes=4096):
        if found := _EXITING.search(line):
            outcome = {0: SUCCEEDED, exit_codes.INTERRUPTED: INTERRUPTED}.get(int(found[1]), FAILED)
            return Exit(outcome=outcome, code=int(found[1]), finished_at=at)
    return None
