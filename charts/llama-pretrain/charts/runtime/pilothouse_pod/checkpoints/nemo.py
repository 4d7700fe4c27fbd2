"""A folder of NeMo checkpoints. NeMo's own search fails if the only save was cut short, and goes by file times."""

from pathlib import Path

from pilothouse_pod.checkpoints.shelf import Shelf
from pilothouse_pod.formats.checkpoint_files import NEMO


def newest_checkpoint(folder: str) -> Path | None:
    """The folder may itself be one."""
    paths = [Path(folder), *(each.path for each in reversed(Shelf(Path(folder), NEMO).stored()))]
    return next((p for p in paths if (p / NEMO.inner).is_dir() and not Path(f"{p}{NEMO.unfinished}").exists()), None)
