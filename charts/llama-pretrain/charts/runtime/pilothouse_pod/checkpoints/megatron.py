"""A glance at a folder of Megatron's, for those who only read it.

Megatron writes iter_NNNNNNN/, then train_state.pt inside it, then the tracker files that name the step to load.
"""

from pathlib import Path

from pilothouse_pod.checkpoints.shelf import Shelf
from pilothouse_pod.formats.checkpoint_files import METADATA, TRACKER


def newest(folder: Path) -> Path:
    """The checkpoint that Megatron loads from a folder, which may itself be one."""
    step = Shelf(folder).tracked()
    return folder if step is None else Shelf(folder).at(step).path


def has_checkpoint(folder: Path) -> bool:
    """Whether the folder holds a checkpoint, or is one. NeMo 2 marks an unfinished one with a file beside it."""
    if (folder / TRACKER).exists() or (folder / METADATA).exists():
        return True
    nemo = (path for pattern in ("*step=*", "*/*step=*") for path in folder.glob(pattern))
    return any(path.is_dir() and not Path(f"{path}-unfinished").exists() for path in (folder / "weights", *nemo))
