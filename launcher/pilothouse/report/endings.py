"""How an attempt ended, from the exit records of as few of its pods as will tell."""

import dataclasses
import re
from collections.abc import Sequence

from pilothouse.artifacts.runfolder import RunFolder
from pilothouse.report.history import FAILED, INTERRUPTED, LOST, RUNNING, SUCCEEDED, Ending
from pilothouse_pod.formats import exit_codes
from pilothouse_pod.formats.artifact_format import ECHO, EXIT_FILE, KINDS, Exit, Start, StartId

SILENT_S = 900  # a run that has written nothing for this long may be gone
_LAST_WORDS = re.compile(r"\[pilothouse\] exiting with code (\d{1,3})$")


def first_start(folder: RunFolder, pods: Sequence[StartId]) -> Start | None:
    """The first record that can be read. All pods of an attempt hold the same run."""
    return next(filter(None, map(folder.start, pods)), None)


def ending_of(folder: RunFolder, pods: Sequence[StartId], *, newest: bool) -> Ending:
    start = first_start(folder, pods)
    stages = start.run.stages if start else ()
    expected = next((stage.nodes for stage in stages if stage.name == pods[0].stage), pods[-1].index + 1)
    # Pods share their verdict, so any one that knows a cause speaks for all. Only success needs every pod's word.
    for asked in ({pods[0], pods[-1]}, pods):
        exits = [record for record in folder.map(lambda pod: _exit(folder, pod), asked) if record]
        ending = judge(exits, expected, newest=newest)
        if ending.outcome == INTERRUPTED or (ending.failure and ending.failure.kind != ECHO):
            break
    if newest and ending.outcome == FAILED and not ending.will_restart:
        witness = next((pod for pod in asked if (end := folder.exit(pod)) and end.failure == ending.failure), None)
        return dataclasses.replace(ending, will_restart=bool(witness and folder.will_restart(witness)))
    return ending


def judge(exits: Sequence[Exit], expected: int, *, newest: bool) -> Ending:
    at = max((record.finished_at for record in exits), default=0.0)
    failed = min((record for record in exits if record.outcome == FAILED), key=_rank, default=None)
    interrupted = any(record.outcome == INTERRUPTED for record in exits)
    if failed and not (interrupted and failed.failure and failed.failure.kind == ECHO):
        return Ending(outcome=FAILED, failure=failed.failure, will_restart=failed.will_restart, at=at)
    if interrupted:
        return Ending(outcome=INTERRUPTED, at=at)
    if sum(record.outcome == SUCCEEDED for record in exits) >= expected:
        return Ending(outcome=SUCCEEDED, at=at)
    return Ending(outcome=RUNNING if newest else LOST, at=at)


def status_of(ending: Ending, *, trains: bool, now: float) -> str:
    """The run's status, from its newest attempt of any stage. `trains` is whether no other stage follows that."""
    if ending.outcome == SUCCEEDED and not trains:
        return RUNNING
    return RUNNING if ending.will_restart and now - ending.at < SILENT_S else ending.outcome


def _rank(record: Exit) -> tuple[int, float]:
    failure = record.failure
    return (KINDS.index(failure.kind), failure.at) if failure and failure.kind in KINDS else (len(KINDS), 0.0)


def _exit(folder: RunFolder, pod: StartId) -> Exit | None:
    record = folder.exit(pod)
    if record or EXIT_FILE not in folder.files(pod):
        return record
    for at, line in folder.log_lines(pod, tail_bytes=4096):  # the record is damaged, but the log ends with the code
        if found := _LAST_WORDS.search(line):
            outcome = {0: SUCCEEDED, exit_codes.INTERRUPTED: INTERRUPTED}.get(int(found[1]), FAILED)
            return Exit(outcome=outcome, code=int(found[1]), finished_at=at)
    return None
