"""A folder of NeMo checkpoints. NeMo's own search fails if the only save was cut short, and goes by file times."""

import re
from pathlib import Path


def newest_checkpoint(folder: str) -> Path | None:
    """NeMo keeps NAME-unfinished beside a checkpoint from before its first byte until after its last."""
    steps = {}
    for path in Path(folder).glob("*step=*"):
        step = re.search(r"step=(\d+)", path.name)
        if step and (path / "weights").is_dir() and not Path(f"{path}-unfinished").exists():
            steps[path] = int(step[1])
    return max(sorted(steps), key=steps.__getitem__, default=None)
