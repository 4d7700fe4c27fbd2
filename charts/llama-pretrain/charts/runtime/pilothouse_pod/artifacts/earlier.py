"""What the attempt before this one left in the artifact folder."""

import contextlib
import json
import time
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.formats import jsonform
from pilothouse_pod.formats.artifact_format import EXIT_FILE, Exit, Failure, StartId
from pilothouse_pod.formats.tally import TALLY_FILE, Tally
from pilothouse_pod.node.pod import Pod

SEARCH_S = 20


def read_earlier(folder: Path, pod: Pod) -> tuple[Tally, Failure | None]:
    """Also a failure that pod 0 never heard of, as when another pod failed before it had joined."""
    tally, since = _tally(folder, pod)
    if pod.index or not is_untold(tally, pod):
        return tally, None
    failure = _failure(folder, pod, since or pod.started_at - 3600)
    return (replace(tally, code=1) if failure else tally), failure


def has_gap(before: Tally, pod: Pod) -> bool:
    """Whether an attempt has come and gone with no tally."""
    return pod.restart_attempt > before.attempt + bool(before.release)


def is_untold(before: Tally, pod: Pod) -> bool:
    return (has_gap(before, pod) or bool(before.release and not before.told)) and pod.stage == pod.run.stages[0]


def _tally(folder: Path, pod: Pod) -> tuple[Tally, float]:
    """The newest that this release has left, and when its pod started. The name of a start begins with its time."""
    starts = [start for stage in pod.run.stages for start in (folder / "pods" / f"{stage.name}-0000").glob("2*")]
    for start in sorted(starts, key=lambda path: path.name, reverse=True)[:8]:
        with contextlib.suppress(OSError, ValueError):
            tally = jsonform.load(Tally, json.loads((start / TALLY_FILE).read_bytes()))
            if tally.release == pod.jobset_uid:
                named = StartId.of(str(start.relative_to(folder)))
                return tally, named.started_at if named else 0
    return Tally(), 0


def _failure(folder: Path, pod: Pod, since: float) -> Failure | None:
    deadline = time.monotonic() + SEARCH_S
    for index in range(1, pod.run.training_stage.nodes):
        starts = sorted((folder / "pods" / f"{pod.run.training_stage.name}-{index:04}").glob("2*"))
        for start in reversed(starts[-2:]):  # the newest may be of this attempt
            with contextlib.suppress(OSError, ValueError):
                ended = jsonform.load(Exit, json.loads((start / EXIT_FILE).read_bytes()))
                if ended.failure and since < ended.finished_at < pod.started_at:
                    return ended.failure
                break
        if time.monotonic() > deadline:
            break
    return None
