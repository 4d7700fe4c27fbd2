"""Pod 0's hold on the checkpoint folder, which keeps an attempt that was given up from writing over the next one's.

A pod whose node is cut off may run on after the JobSet has restarted. With peers it misses them, and stops. This covers
a run of one pod, and pods that are cut off together.
"""

import contextlib
import os
import time
from pathlib import Path

from pilothouse_pod.checkpoints import attempts
from pilothouse_pod.checks.check import Attempt
from pilothouse_pod.formats import blame
from pilothouse_pod.formats.artifact_format import ECHO, FATAL, Exit
from pilothouse_pod.node.pod import Pod

LOOK_EVERY_S = 5
_TO_STOP_S = 2


def take_over(attempt: Attempt) -> None:
    """Leaves a folder with no holder alone, since it is not yet known to be ours."""
    pod, folder = attempt.pod, Path(attempt.pod.run.checkpoint.folder)
    if before := attempts.holder(folder, pod.jobset_uid):
        attempts.hold(folder, pod.jobset_uid, pod.restart_attempt, pod.uid)
        if before[1]:
            attempt.say("the last attempt's pod 0 vanished; in case it was only cut off, it gets a moment to stop")
            time.sleep(LOOK_EVERY_S + _TO_STOP_S)


def wait_until_displaced(pod: Pod) -> bool:
    """For an errand. False if the supervisor has gone first."""
    supervisor = os.getppid()
    while os.getppid() == supervisor:
        try:
            held = attempts.holder(Path(pod.run.checkpoint.folder), pod.jobset_uid)
        except OSError:  # when the mount is back, so are the trainer's writes
            time.sleep(1)
            continue
        # After a preemption the restart number repeats.
        if held and held[0] >= pod.restart_attempt and held[1] not in ("", pod.uid):
            return True
        time.sleep(LOOK_EVERY_S)
    return False


def let_go(pod: Pod, mark: Path, ended: Exit) -> None:
    """An attempt that did not fail takes its mark with it."""
    folder, failure = Path(pod.run.checkpoint.folder), ended.failure
    if attempts.holder(folder, pod.jobset_uid) != (pod.restart_attempt, pod.uid):
        return
    if not failure:
        with contextlib.suppress(FileNotFoundError):
            mark.unlink()
    else:
        attempts.list_nodes(mark, pod.nodes())
        if failure.kind not in (FATAL, ECHO) and failure.node and not ended.alike:
            attempts.add_failure(folder, pod.jobset_uid, blame.entry(pod.restart_attempt, failure.node, failure.cause))
    attempts.hold(folder, pod.jobset_uid, pod.restart_attempt, "")
