"""Pod 0's lock on the checkpoint folder. It keeps out a second live run, and stops an attempt that was replaced.

A pod whose node is cut off may keep running after the JobSet has restarted. Usually it notices that its peers are gone,
and stops. The lock covers the other cases: a run of one pod, and pods that are cut off together.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pilothouse_pod.checkpoints import attempts, journal, resume_point, rollbacks
from pilothouse_pod.checkpoints.attempts import Holder
from pilothouse_pod.node import changes
from pilothouse_pod.node.check import CheckContext
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.artifact_format import FATAL, FAULT, PEER_FAILED, Exit, Failure
from pilothouse_pod.records.survey import NODE_SLOW
from pilothouse_pod.supervisor.monitors import new_plugin
from pilothouse_pod.telemetry.signatures import PLUGIN_ERROR

DISPLACED = "displaced"
POLL_S = 5
_TIME_TO_STOP_S = 2
_JOURNAL_EVERY_S = 0.25


def write_lock(pod: Pod, *, ended: bool = False) -> None:
    who = Holder(
        release=pod.jobset_uid, restart=pod.restart_attempt, pod=pod.uid, started_at=pod.started_at, ended=ended
    )
    attempts.write_holder(_folder(pod), who)


def take_over(attempt: CheckContext) -> Failure | None:
    """Takes the lock from an earlier attempt. A folder with no lock is left alone, as it may not be ours."""
    pod = attempt.pod
    before = attempts.read_holder(_folder(pod))
    if not before:
        return None
    if before.release != pod.jobset_uid:
        return None if before.ended else _other_live_run(attempt)
    if failure := _lost_lock(pod):  # this pod was cut off before it came this far
        return failure
    write_lock(pod)
    if not before.ended:
        attempt.say("the previous attempt's pod 0 has not released the checkpoint folder; waiting for it to stop")
        time.sleep(POLL_S + _TIME_TO_STOP_S)
    return _lost_lock(pod)


def _other_live_run(attempt: CheckContext) -> Failure | None:
    attempt.say("another release has locked the checkpoint folder; checking whether it is still running")
    folder = _folder(attempt.pod)
    before, deadline = attempts.read_heartbeat(folder), time.monotonic() + 2 * POLL_S
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if attempts.read_heartbeat(folder) != before:
            other = resume_point.store_of(attempt.pod.run).ledger()
            summary = f"The run {other.name}, in namespace {other.namespace}, is using the checkpoint folder {folder}."
            advice = "Give this run a folder of its own, or wait until that one's pods have stopped."
            return Failure(cause="folder_in_use", kind=FATAL, summary=summary, advice=advice)
    return None


def apply_journal_forever(pod: Pod, say: Callable[[str], None]) -> None:
    """Applies the journal for ever, in a thread beside `wait_until_displaced`. An error never stops training."""
    warned = False
    while True:
        time.sleep(_JOURNAL_EVERY_S)
        try:
            if any(pod.journal.glob("*")) and not _lost_lock(pod):
                _apply_journal(pod, say)
        except (OSError, ValueError) as error:
            if not warned:
                say(f"warning: cannot update the checkpoint folder, so no checkpoint is pruned for now: {error}")
            warned = True
            time.sleep(POLL_S)


def _apply_journal(pod: Pod, say: Callable[[str], None], *, may_prune: bool = True) -> None:
    store = resume_point.store_of(pod.run)
    for line in journal.apply(store, pod.run, _entries(pod), may_prune=may_prune):
        say(line)


def _entries(pod: Pod) -> Iterator[journal.JournalEntry]:
    """The journal, without the verdict on a new plugin, which is applied here."""
    for entry in journal.pending(pod.journal):
        if entry.kind == new_plugin.ACCEPTED and pod.past.allocation:
            changes.accept(pod.past.allocation, pod.jobset_uid)
        elif entry.kind == new_plugin.REFUSED:
            changes.refuse(pod.run, pod.jobset_uid, pod.run.revision, entry.text)
        else:
            yield entry


def wait_until_displaced(pod: Pod) -> Failure | None:
    """Writes the heartbeat, in a subprocess, until another pod takes the lock. None if the supervisor ends first."""
    supervisor = os.getppid()
    while os.getppid() == supervisor:
        try:
            if failure := _lost_lock(pod):
                return failure
            attempts.write_heartbeat(_folder(pod))
        except OSError:  # when the mount is back, so are the trainer's writes
            time.sleep(1)
        else:
            time.sleep(POLL_S)
    return None


def _lost_lock(pod: Pod) -> Failure | None:
    held = attempts.read_holder(_folder(pod))
    if not held or held.pod == pod.uid:
        return None
    same_release = held.release == pod.jobset_uid
    if same_release and held.restart != pod.restart_attempt:
        holder_is_older = held.restart < pod.restart_attempt
    else:  # the restart number repeats after a preemption
        holder_is_older = held.started_at < pod.started_at
    if holder_is_older:  # its write has only landed late
        return None
    if not same_release:  # fatal, or two live releases would restart and displace each other in turn
        summary = f"Another release has taken over the checkpoint folder {_folder(pod)}."
        return Failure(cause=DISPLACED, kind=FATAL, summary=summary, advice="Give each run a folder of its own.")
    summary = "A later attempt has taken over the checkpoint folder: the run restarted while this pod was cut off."
    return Failure(cause=DISPLACED, kind=FAULT, summary=summary)


def release(pod: Pod, mark: Path, ended: Exit, say: Callable[[str], None] = lambda _: None) -> None:
    """Records how the attempt ended, and releases the lock.

    The attempt's mark is removed unless it failed. A rollback or a move off a slow node is not counted as a failure.
    """
    if _lost_lock(pod):
        return
    with contextlib.suppress(OSError):  # a full disk must not keep the mark
        _apply_journal(pod, say, may_prune=ended.outcome == "succeeded")
        attempts.note_progress(_folder(pod), pod.jobset_uid, pod.restart_attempt)
    failure = ended.failure
    if not failure or failure.cause == NODE_SLOW or rollbacks.pending(resume_point.store_of(pod.run).ledger(), pod.run):
        mark.unlink(missing_ok=True)
    else:
        attempts.record_nodes(mark, pod.nodes())
        of_the_plugin = failure.cause == PLUGIN_ERROR.cause
        if failure.kind not in (FATAL, PEER_FAILED) and failure.node and not (ended.alike or of_the_plugin):
            entry = log_lines.BlamedAttempt(
                pod.restart_attempt, failure.node, failure.cause, ended.finished_at, ended.finished_at - pod.started_at
            )
            attempts.add_failure(_folder(pod), pod.jobset_uid, str(entry))
        if failure.kind != FATAL:
            place = re.search(r"plugin\.py(, line \d+)?", failure.evidence) if of_the_plugin else None
            attempts.record_cause(mark, f"{failure.cause} at {place[0]}" if place else failure.cause)
    write_lock(pod, ended=True)


def _folder(pod: Pod) -> Path:
    return Path(pod.run.checkpoint.folder)
