"""One pod's output, from an artifact folder."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.snapshot import printer_index
from pilothouse_pod.records.artifact_format import StartId, timestamp

Note = Callable[[str], None]
Line = tuple[str, str]  # its time, and its text
LOOK_EVERY_S = {True: 10.0, False: 0.5}  # by whether the folder is remote


class NoLog(PilothouseError):
    """What was asked for has not been written, or not yet."""


@dataclass(frozen=True, kw_only=True)
class Wanted:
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


def folder_lines(folder: RunFolder, wanted: Wanted, note: Note) -> Iterator[Line]:
    shown: dict[StartId, int] = {}  # bytes
    while True:
        try:
            start = _choose(folder, wanted, note if not wanted.follow else lambda _: None)
        except NoLog:
            if not wanted.follow or _has_ended(folder):
                raise
        else:
            # An earlier start may have written its last lines since the last look.
            for each in dict.fromkeys([*list(shown)[-1:], start]):
                if each not in shown:
                    note(f"reading {folder.storage.url(each.folder)}")
                size = sum(entry.size for entry in folder.segments(each))
                yield from _lines(folder, each, size - shown.get(each, 0), None if shown else wanted.tail)
                shown[each] = size
            for warning in folder.warnings:
                note(f"warning: {warning}")
            end = folder.exit(start)
            last = end and (wanted.attempt or (wanted.stage and end.outcome == "succeeded"))
            if not wanted.follow or last or _has_ended(folder, start):
                if wanted.follow and end and end.outcome == "interrupted":
                    note("the pod was interrupted, and the folder cannot tell whether the run will start again")
                return
        time.sleep(LOOK_EVERY_S[folder.storage.remote])
        folder = RunFolder(folder.storage)


def _lines(folder: RunFolder, start: StartId, new_bytes: int, tail: int | None) -> Iterator[Line]:
    if new_bytes <= 0 or tail == 0:
        return iter(())
    if tail is None:
        return ((timestamp(at), text) for at, text in folder.log_lines(start, new_bytes))
    size = min(new_bytes, 1024 * tail)
    while True:  # a log may be gigabytes, so read only as much of its end as holds the lines
        lines = deque(folder.log_lines(start, size), maxlen=tail)
        if len(lines) == tail or size == new_bytes:
            return ((timestamp(at), text) for at, text in lines)
        size = min(new_bytes, 8 * size)


def _has_ended(folder: RunFolder, shown: StartId | None = None) -> bool:
    """Whether the newest attempt was the last. A pod that was killed outright leaves it to its peers to say."""
    if not folder.starts:
        return False
    newest = folder.attempts(folder.starts[-1].stage)[-1]
    witness = shown if shown in newest and shown and folder.exit(shown) else None
    if not witness:
        exits = folder.map(folder.exit, newest)
        if sum(end is None for end in exits) > (1 if any(end and end.outcome == "failed" for end in exits) else 0):
            return False
        witness = next(start for start, end in zip(newest, exits, strict=True) if end)
    end, record = folder.exit(witness), folder.start(witness)
    if end is None or folder.will_restart(witness):
        return False
    return end.outcome != "succeeded" or not record or witness.stage == record.run.stages[-1].name


def _choose(folder: RunFolder, wanted: Wanted, note: Note) -> StartId:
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
        for start, its in zip(starts, folder.map(folder.start, starts), strict=True):
            if its and wanted.node in (its.node, its.pod):
                return start
        raise NoLog(f"attempt {number} of stage {stage} has no log from a node or pod {wanted.node!r}")
    pods = max(sizes.get(stage, 0), starts[-1].index + 1)
    check_index(wanted.index, stage, pods)
    index = printer_index(record.run if record else None, pods) if wanted.index is None else wanted.index
    if found := next((start for start in starts if start.index == index), None):
        return found
    if wanted.node or (wanted.follow and not _has_ended(folder)):
        raise NoLog(f"node {index} wrote no log in attempt {number} of stage {stage}")
    note(f"node {index}, which prints the loss, wrote no log; showing node {starts[0].index}")
    return starts[0]
