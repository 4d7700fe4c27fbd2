"""Noticing when restarts bring no progress, by a mark for each attempt in the checkpoint folder."""

from pathlib import Path

from pilothouse_pod.checkpoints.megatron import ATTEMPTS, iterations_in, tracked_step

_OURS = (ATTEMPTS, "data-index")


def _progress(folder: Path) -> str:
    """A word that changes with each new checkpoint: the step, or in another trainer's layout the newest file's time."""
    if (step := tracked_step(folder)) is not None:
        return str(step)
    if iterations := iterations_in(folder):
        return str(max(iterations))
    entries = [path for path in folder.iterdir() if path.name not in _OURS]
    files = [
        path for entry in entries for path in (entry, *entry.rglob("*")) if path.is_file() and path.suffix != ".log"
    ]
    return str(max((path.stat().st_mtime_ns for path in files), default=0))


def count_attempt(folder: Path, release: str, attempt: str) -> tuple[int, Path]:
    """Leave a mark for this attempt. Returns how many of the release's began from the same checkpoint, and the mark.

    An attempt that is interrupted, and so is not to blame, removes its mark.
    """
    marks = folder / ATTEMPTS
    marks.mkdir(parents=True, exist_ok=True)
    prefix = f"{release}.{_progress(folder)}."
    earlier = 0
    for mark in marks.iterdir():
        if mark.name.startswith(prefix):
            earlier += 1
        else:
            mark.unlink()
    mark = marks / f"{prefix}{attempt}"
    mark.touch()
    return earlier, mark
