"""What a release's attempts leave for each other, in the checkpoint folder's .attempts/. Pod 0 alone writes there.

RELEASE.PROGRESS.POD    a mark for each attempt since the last checkpoint; once it has failed, it lists its nodes
RELEASE.PROGRESS-cause  what the last of those to end by itself failed of
RELEASE.failures        the nodes on which the last few failed first
holder                  the attempt, of any release, that last had the right to write checkpoints
beat                    changes every few seconds while that attempt lives
"""

import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.checkpoint_files import SET_ASIDE
from pilothouse_pod.records.whole_file import replacing, write_whole

ATTEMPTS = ".attempts"
_OURS = (ATTEMPTS, checkpoint_records.FOLDER, SET_ASIDE, "data-index")
_FAILURES_KEPT = 3
HOLDER = "holder"
BEAT = "beat"


@dataclass(frozen=True, kw_only=True)
class Holder:
    release: str
    restart: int
    pod: str
    started_at: float  # Unix time
    ended: bool = False


def contents(folder: Path) -> list[Path]:
    """What a trainer has put there."""
    return [path for path in folder.iterdir() if path.name not in _OURS]


def _progress(folder: Path) -> str:
    """A word that changes with each new checkpoint: the step, or in another trainer's layout the newest file's time."""
    if (step := CheckpointStore(folder).tracked()) is not None:
        return str(step)
    entries = contents(folder)
    if steps := [int(path.name[5:]) for path in entries if re.fullmatch(r"iter_\d+", path.name)]:
        return str(max(steps))
    files = [
        path for entry in entries for path in (entry, *entry.rglob("*")) if path.is_file() and path.suffix != ".log"
    ]
    return str(max((path.stat().st_mtime_ns for path in files), default=0))


def count_attempt(folder: Path, release: str, attempt: str) -> tuple[int, Path]:
    """Leave a mark for this attempt. Returns how many of the release's began from the same checkpoint, and the mark.

    An attempt that is interrupted, and so is not to blame, removes its mark.
    """
    marks = CheckpointStore(folder).own_folder(ATTEMPTS)
    prefix = f"{release}.{_progress(folder)}."
    mark, earlier = marks / f"{prefix}{attempt}", 0
    for other in marks.iterdir():
        if other.name.startswith(prefix):
            earlier += 1
        elif other.name not in (f"{release}.failures", _cause_file(mark).name, HOLDER, BEAT):
            other.unlink(missing_ok=True)
    mark.touch()
    return earlier, mark


def earlier_nodes(mark: Path) -> list[set[str]]:
    """Of each other attempt from the same checkpoint. One whose pod 0 vanished lists that pod's node at most."""
    prefix = f"{mark.stem}."
    others = [other for other in mark.parent.iterdir() if other.name.startswith(prefix) and other != mark]
    return [set(_read(other).split()) for other in others]


def list_nodes(mark: Path, nodes: Iterable[str]) -> None:
    mark.write_text("".join(f"{node}\n" for node in nodes))


def _cause_file(mark: Path) -> Path:
    return mark.with_name(f"{mark.stem}-cause")


def note_cause(mark: Path, cause: str) -> None:
    write_whole(_cause_file(mark), cause.encode())


def last_cause(mark: Path) -> str:
    """Empty if pod 0 vanished in every attempt from this checkpoint."""
    return _read(_cause_file(mark))


def failures(folder: Path, release: str) -> list[str]:
    return _read(folder / ATTEMPTS / f"{release}.failures").splitlines()


def add_failure(folder: Path, release: str, line: str) -> None:
    kept = [*failures(folder, release), line][-_FAILURES_KEPT:]
    write_whole(folder / ATTEMPTS / f"{release}.failures", "\n".join(kept).encode())


def holder(folder: Path) -> Holder | None:
    try:
        return jsonform.load(Holder, json.loads(_read(folder / ATTEMPTS / HOLDER)))
    except ValueError:
        return None


def hold(folder: Path, by: Holder) -> None:
    with replacing(CheckpointStore(folder).own_folder(ATTEMPTS) / HOLDER, f".{by.pod}.part") as temporary:
        temporary.write_bytes(jsonform.dump(by))


def beat(folder: Path) -> None:
    (folder / ATTEMPTS / BEAT).write_text(str(time.time()))


def last_beat(folder: Path) -> str:
    return _read(folder / ATTEMPTS / BEAT)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""
