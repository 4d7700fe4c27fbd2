"""Pod 0's hold on the checkpoint folder: it refuses a second live run, and stops an attempt that was given up.

A pod whose node is cut off may run on after the JobSet has restarted. With peers it misses them, and stops. This covers
a run of one pod, and pods that are cut off together.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from pilothouse_pod.checkpoints import attempts, journal, resume_point, rollbacks
from pilothouse_pod.checkpoints.attempts import Holder
from pilothouse_pod.node.check import CheckContext
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.artifact_format import ECHO, FATAL, FAULT, Exit, Failure
from pilothouse_pod.records.survey import NODE_SLOW

DISPLACED = "displaced"
LOOK_EVERY_S = 5
_TO_STOP_S = 2
_TEND_EVERY_S = 0.25


def hold(pod: Pod, *, ended: bool = False) -> None:
    who = Holder(
        release=pod.jobset_uid, restart=pod.restart_attempt, pod=pod.uid, started_at=pod.started_at, ended=ended
    )
    attempts.hold(_folder(pod), who)


def take_over(attempt: CheckContext) -> Failure | None:
    """Leaves a folder with no holder alone, since it is not yet known to be ours."""
    pod = attempt.pod
    if not (before := attempts.holder(_folder(pod))):
        return None
    if before.release != pod.jobset_uid:
        return None if before.ended else _other_live_run(attempt)
    if failure := _displacement(pod):  # this pod was cut off before it came this far
        return failure
    hold(pod)
    if not before.ended:
        attempt.say("the last attempt's pod 0 has not let go of the checkpoint folder; it gets a moment to stop")
        time.sleep(LOOK_EVERY_S + _TO_STOP_S)
    return _displacement(pod)


def _other_live_run(attempt: CheckContext) -> Failure | None:
    attempt.say("another release has not let go of the checkpoint folder; looking whether it still runs")
    folder = _folder(attempt.pod)
    before, deadline = attempts.last_beat(folder), time.monotonic() + 2 * LOOK_EVERY_S
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if attempts.last_beat(folder) != before:
            other = resume_point.store_of(attempt.pod.run).ledger()
            summary = f"The run {other.name}, in namespace {other.namespace}, is using the checkpoint folder {folder}."
            advice = "Give this run a folder of its own, or wait until that one's pods have stopped."
            return Failure(cause="folder_in_use", kind=FATAL, summary=summary, advice=advice)
    return None


def tend(pod: Pod, say: Callable[[str], None]) -> None:
    """For a thread of the errand that waits below. What fails here is tried again, and never stops training."""
    warned = False
    while True:
        time.sleep(_TEND_EVERY_S)
        try:
            if any(pod.journal.glob("*")) and not _displacement(pod):
                _catch_up(pod, say)
        except (OSError, ValueError) as error:
            if not warned:
                say(f"warning: cannot tend the checkpoint folder, so none is pruned for now: {error}")
            warned = True
            time.sleep(LOOK_EVERY_S)


def _catch_up(pod: Pod, say: Callable[[str], None], *, may_prune: bool = True) -> None:
    store = resume_point.store_of(pod.run)
    for line in journal.catch_up(store, pod.run, journal.waiting(pod.journal), may_prune=may_prune):
        say(line)


def wait_until_displaced(pod: Pod) -> Failure | None:
    """For an errand. None if the supervisor has gone first."""
    supervisor = os.getppid()
    while os.getppid() == supervisor:
        try:
            if failure := _displacement(pod):
                return failure
            attempts.beat(_folder(pod))
        except OSError:  # when the mount is back, so are the trainer's writes
            time.sleep(1)
        else:
            time.sleep(LOOK_EVERY_S)
    return None


def _displacement(pod: Pod) -> Failure | None:
    held = attempts.holder(_folder(pod))
    if not held or held.pod == pod.uid:
        return None
    # The restart number repeats after a preemption. An earlier holder's write that lands late displaces nobody.
    same = held.release == pod.jobset_uid
    if (held.restart * same, held.started_at) < (pod.restart_attempt * same, pod.started_at):
        return None
    if not same:  # with restarts, two live releases would displace each other in turn
        summary = f"Another release has taken over the checkpoint folder {_folder(pod)}."
        return Failure(cause=DISPLACED, kind=FATAL, summary=summary, advice="Give each run a folder of its own.")
    summary = "A later attempt has taken over the checkpoint folder, so this pod was given up while it was cut off."
    return Failure(cause=DISPLACED, kind=FAULT, summary=summary)


def let_go(pod: Pod, mark: Path, ended: Exit, say: Callable[[str], None] = lambda _: None) -> None:
    """An attempt that did not fail takes its mark with it, and so does one that a rollback or a move follows."""
    if _displacement(pod):
        return
    with contextlib.suppress(OSError):  # a full disk must not keep the mark
        _catch_up(pod, say, may_prune=ended.outcome == "succeeded")
    failure = ended.failure
    if not failure or failure.cause == NODE_SLOW or rollbacks.pending(resume_point.store_of(pod.run).ledger(), pod.run):
        mark.unlink(missing_ok=True)
    else:
        attempts.list_nodes(mark, pod.nodes())
        if failure.kind not in (FATAL, ECHO) and failure.node and not ended.alike:
            entry = log_lines.BlamedAttempt(
                pod.restart_attempt, failure.node, failure.cause, ended.finished_at, ended.finished_at - pod.started_at
            )
            attempts.add_failure(_folder(pod), pod.jobset_uid, str(entry))
        if failure.kind != FATAL:
            attempts.note_cause(mark, failure.cause)
    hold(pod, ended=True)


def _folder(pod: Pod) -> Path:
    return Path(pod.run.checkpoint.folder)
