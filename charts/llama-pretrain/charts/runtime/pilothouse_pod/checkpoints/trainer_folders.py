"""Finding the checkpoint to read in a Megatron or NeMo folder, without changing the folder.

NeMo's own search is not used: it fails if the only save was cut short, and it relies on file times.
"""

from pathlib import Path

from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.records.checkpoint_files import METADATA, NEMO, TRACKER


def newest(folder: Path) -> Path:
    """The checkpoint that Megatron loads from a folder, which may itself be one."""
    step = CheckpointStore(folder).tracked()
    return folder if step is None else CheckpointStore(folder).at(step).path


def has_checkpoint(folder: Path) -> bool:
    """Whether the folder holds a checkpoint, or is one. NeMo 2 marks an unfinished one with a file beside it."""
    if (folder / TRACKER).exists() or (folder / METADATA).exists():
        return True
    nemo = [folder / "weights", *folder.glob("*step=*"), *folder.glob("*/*step=*")]
    return any(path.is_dir() and not Path(f"{path}{NEMO.unfinished}").exists() for path in nemo)


def newest_checkpoint(folder: str) -> Path | None:
    """The newest finished NeMo 2 checkpoint in the folder, which may itself be one."""
    paths = [Path(folder), *(each.path for each in reversed(CheckpointStore(Path(folder), NEMO).stored()))]
    return next((p for p in paths if (p / NEMO.inner).is_dir() and not Path(f"{p}{NEMO.unfinished}").exists()), None)
