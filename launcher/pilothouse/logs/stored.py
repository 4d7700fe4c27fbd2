"""`pilothouse logs` for a run folder: choosing the pod, and following its log across restarts and stages."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError, PilothouseError
from pilothouse.logs.segments import StoredLog
from pilothouse.status.snapshot import printer_index
from pilothouse_pod.records.artifact_format import StartId, timestamp

Note = Callable[[str], None]
Line = tuple[str, str]  # its time, and its text
LOCAL_POLL_S, BUCKET_POLL_S = 0.5, 10.0


class NoLog(PilothouseError):
    """What was asked for has not been written, or not yet."""


@dataclass(frozen=True, kw_only=True)
class LogRequest:
    node: str = ""  # an index, or the name of a node or a pod. Empty: the pod that prints the loss
    stage: str = ""  # empty: the current one
    attempt: int | None = None  # from 1. None: the newest
    tail: int | None = None
    follow: bool = False

    @property
    def index(self) -> int | None:
        return int(self.node) if self.node.isascii() and self.node.isdigit() and len(self.node) < 10 else None


def check_stage(stage: str, stages: list[str]) -> None:
    if stage and stage not in stages:
        raise InputError(f"--stage {stage}: the run has no such stage; use one of {', '.join(stages)}")


def check_index(index: int | None, stage: str, pods: int) -> None:
    if index is not None and index >= pods:
        raise InputError(f"--node {index}: stage {stage} has the nodes 0 to {pods - 1}; choose one of those")


def folder_lines(folder: RunFolder, wanted: LogRequest, note: Note) -> Iterator[Line]:
    shown_bytes: dict[StartId, int] = {}
    while True:
        try:
            start = _choose(folder, wanted, (lambda _: None) if wanted.follow else note)
        except NoLog:
            if not wanted.follow or _has_ended(folder):
                raise
        else:
            previous = next(reversed(shown_bytes), start)
            if previous != start:  # it may have written its last lines since the last listing
                yield from _new_lines(folder, previous, shown_bytes, wanted.tail)
            if start not in shown_bytes:
                note(f"reading {folder.storage.url(start.folder)}")
            yield from _new_lines(folder, start, shown_bytes, wanted.tail)
            for warning in folder.warnings:
                note(f"warning: {warning}")
            if not wanted.follow:
                return
            end = folder.exit(start)
            wanted_part_ended = end and (wanted.attempt or (wanted.stage and end.outcome == "succeeded"))
            if wanted_part_ended or _has_ended(folder, start):
                if end and end.outcome == "interrupted":
                    note("the pod was interrupted, and the folder does not show whether the run will start again")
                return
        time.sleep(BUCKET_POLL_S if folder.storage.remote else LOCAL_POLL_S)
        folder = RunFolder(folder.storage)


def _new_lines(folder: RunFolder, start: StartId, shown_bytes: dict[StartId, int], tail: int | None) -> Iterator[Line]:
    """The lines that have not been shown yet. `tail` applies only to the first log that is shown."""
    log = StoredLog(folder, start)
    use_tail = tail is not None and not shown_bytes
    new_bytes = log.size - shown_bytes.get(start, 0)
    shown_bytes[start] = log.size
    for at, text in log.last_lines(tail or 0) if use_tail else log.lines(new_bytes):
        yield timestamp(at), text


def _has_ended(folder: RunFolder, shown: StartId | None = None) -> bool:
    """Whether the newest attempt has ended, and no restart or stage will follow it."""
    if not folder.starts:
        return False
    newest = folder.attempts(folder.starts[-1].stage)[-1]
    if shown and shown in newest and folder.exit(shown):
        pod = shown
    else:
        exits = folder.map(folder.exit, newest)
        # A pod that was killed outright has no exit record, but its peers then record a failure.
        may_be_missing = 1 if any(end and end.outcome == "failed" for end in exits) else 0
        if exits.count(None) > may_be_missing:
            return False
        pod = next(start for start, end in zip(newest, exits, strict=True) if end)
    end, record = folder.exit(pod), folder.start(pod)
    if end is None or folder.will_restart(pod):
        return False
    return end.outcome != "succeeded" or not record or pod.stage == record.run.stages[-1].name


def _choose(folder: RunFolder, wanted: LogRequest, note: Note) -> StartId:
    if not folder.starts:
        raise NoLog(f"{folder.location} holds no pod logs; give a run's artifact folder, which has pods/ in it")
    record = folder.start(folder.starts[-1])
    sizes = {stage.name: stage.nodes for stage in record.run.stages} if record else {}
    check_stage(wanted.stage, list(dict.fromkeys([*sizes, *folder.stages])))
    stage = wanted.stage or folder.starts[-1].stage
    attempts = folder.attempts(stage)
    if not attempts:
        raise NoLog(f"stage {stage} has not started")
    if wanted.attempt and wanted.attempt > len(attempts):
        raise InputError(f"--attempt {wanted.attempt}: stage {stage} has the attempts 1 to {len(attempts)}")
    number = wanted.attempt or len(attempts)
    starts = attempts[number - 1]
    if len(attempts) > 1:
        note(f"attempt {number} of {len(attempts)}; --attempt shows another")
    if wanted.node and wanted.index is None:
        for start, began in zip(starts, folder.map(folder.start, starts), strict=True):
            if began and wanted.node in (began.node, began.pod):
                return start
        raise NoLog(f"attempt {number} of stage {stage} has no log from a node or pod {wanted.node!r}")
    pods = max(sizes.get(stage, 0), starts[-1].index + 1)
    check_index(wanted.index, stage, pods)
    index = printer_index(record.run if record else None, pods) if wanted.index is None else wanted.index
    for start in starts:
        if start.index == index:
            return start
    if wanted.node or (wanted.follow and not _has_ended(folder)):
        raise NoLog(f"node {index} wrote no log in attempt {number} of stage {stage}")
    note(f"node {index}, which prints the loss, wrote no log; showing node {starts[0].index}")
    return starts[0]
