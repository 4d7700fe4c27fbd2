"""Getting a checkpoint folder ready for a resume.

Megatron writes iter_NNNNNNN/, then train_state.pt inside it, then the tracker files that name the step to load.
"""

import io
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pilothouse_pod.formats.whole_file import write_whole

TRACKER = "latest_checkpointed_iteration.txt"
BRIDGE_TRACKER = "latest_train_state.pt"  # a copy of train_state.pt, which Megatron-Bridge reads first
ATTEMPTS = ".attempts"


def iterations_in(folder: Path) -> dict[int, Path]:
    return {int(path.name[5:]): path for path in folder.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name)}


def _complete(iteration: Path) -> bool:
    """A read error is raised and not taken for damage, since damaged checkpoints get deleted."""
    try:
        (iteration / ".metadata").stat()
        state = (iteration / "train_state.pt").read_bytes()
    except FileNotFoundError:
        return False
    return zipfile.is_zipfile(io.BytesIO(state))  # a torch file is a zip archive, whose index comes last


def tracked_step(folder: Path) -> int | None:
    try:
        return int((folder / TRACKER).read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def newest(folder: Path) -> Path:
    """The checkpoint that Megatron loads from a folder, which may itself be one."""
    step = tracked_step(folder)
    return folder if step is None else folder / f"iter_{step:07}"


def steps_done(folder: str) -> int | None:
    return resume_step(Path(folder))


def resume_step(folder: Path) -> int | None:
    """The step that `repair` chooses, before or after it has run. Every pod asks, so it reads as little as it can."""
    tracked, iterations = tracked_step(folder), iterations_in(folder)
    if tracked in iterations and _complete(iterations[tracked]):
        return tracked
    return max((step for step, path in iterations.items() if _complete(path)), default=None)


def has_checkpoint(folder: Path) -> bool:
    """Whether the folder holds a checkpoint, or is one. NeMo 2 marks an unfinished one with a file beside it."""
    if (folder / TRACKER).exists() or (folder / ".metadata").exists():
        return True
    nemo = (path for pattern in ("*step=*", "*/*step=*") for path in folder.glob(pattern))
    return any(path.is_dir() and not Path(f"{path}-unfinished").exists() for path in (folder / "weights", *nemo))


def repair(folder: Path) -> Iterator[str]:
    """Point the trackers at a complete checkpoint and delete newer, half-written ones. Yields what it did.

    Left in place, a half-written folder would count towards "keep the newest K" and push out a good one.
    """
    iterations = iterations_in(folder)
    tracked = tracked_step(folder)
    if tracked in iterations and not any((path / "train_state.pt").exists() for path in iterations.values()):
        return  # written by Megatron-LM or another trainer, whose marks of completion we do not know
    complete = [step for step, path in iterations.items() if _complete(path)]
    chosen = tracked if tracked in complete else max(complete, default=None)
    if chosen is None and (folder / TRACKER).exists():
        raise ValueError(f"{folder / TRACKER} names no complete checkpoint, and there is no other in that folder")
    ours = (folder / ATTEMPTS).exists()
    whole = [path for path in iterations.values() if (path / ".metadata").exists() or any(path.glob("mp_rank_*"))]
    if chosen is None and whole and not ours:
        raise ValueError(f"{whole[0]} looks like another trainer's checkpoint, and there is no {TRACKER} beside it")
    for step, path in sorted(iterations.items()):
        if ours and step not in (*complete, tracked) and step > (chosen or -1):
            shutil.rmtree(path)
            yield f"removed {path}, which was cut off while it was being saved"
    if chosen is None:
        return
    if tracked != chosen:
        write_whole(folder / TRACKER, str(chosen).encode())
        yield f"pointed {TRACKER} at step {chosen}, the newest complete checkpoint"
    state = (iterations[chosen] / "train_state.pt").read_bytes()
    if (folder / BRIDGE_TRACKER).exists() and (folder / BRIDGE_TRACKER).read_bytes() != state:
        write_whole(folder / BRIDGE_TRACKER, state)
    yield f"resuming from step {chosen} in {folder}"
