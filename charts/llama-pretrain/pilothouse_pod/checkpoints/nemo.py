"""A folder of NeMo checkpoints. NeMo's own search fails if the only save was cut short, and goes by file times."""

import re
from pathlib import Path


def _finished(folder: str) -> dict[Path, int]:
    """NeMo keeps NAME-unfinished beside a checkpoint from before its first byte until after its last."""
    steps = {}
    for path in Path(folder).glob("*step=*"):
        step = re.search(r"step=(\d+)", path.name)
        if step and (path / "weights").is_dir() and not Path(f"{path}-unfinished").exists():
            steps[path] = int(step[1])
    return steps


def newest_checkpoint(folder: str) -> Path | None:
    steps = _finished(folder)
    return max(sorted(steps), key=steps.__getitem__, default=None)


def steps_done(folder: str) -> int | None:
    """NeMo counts from 0, so the checkpoint after 100 steps is step=99."""
    return max((step + 1 for step in _finished(folder).values()), default=None)
