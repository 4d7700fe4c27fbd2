"""What checksums add to a blocking save and to a load of 1 GB, through torch's distributed checkpoints.

PILOTHOUSE_BENCH_MOUNT may name another folder to use, such as a gcsfuse mount. A local load comes from the page cache,
which is the hardest case.
"""

import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from harness import Figure, interleaved_medians

from pilothouse_pod.checkpoints import checksums


def measure() -> list[Figure]:
    import torch
    from torch.distributed.checkpoint import filesystem, state_dict_loader, state_dict_saver

    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(1)  # as torchrun does
    assert checksums.install()
    state: Any = {f"{size}-{n}": torch.rand(size) for size, count in ((2**23, 32), (2**12, 32)) for n in range(count)}

    def save(place: Path, summed: bool) -> None:
        writer = filesystem.FileSystemWriter(place / str(len(os.listdir(place))))
        if not summed:
            writer.transforms = filesystem._StorageWriterTransforms()
        state_dict_saver.save(state, storage_writer=writer)

    with tempfile.TemporaryDirectory(dir=os.environ.get("PILOTHOUSE_BENCH_MOUNT")) as folder:
        plain, summed = Path(folder, "plain"), Path(folder, "summed")
        plain.mkdir()
        summed.mkdir()
        saves = interleaved_medians(lambda: save(plain, False), lambda: save(summed, True), rounds=5)
        for place in (plain, summed):
            for extra in range(1, 5):
                shutil.rmtree(place / str(extra))
        loads = interleaved_medians(
            lambda: state_dict_loader.load(state, checkpoint_id=plain / "0"),
            lambda: state_dict_loader.load(state, checkpoint_id=summed / "0"),
            rounds=9,
        )
    return [
        Figure(f"{what} with checksums", ours / bare, "x", 1.05, f"{ours:.2f} s against {bare:.2f} s without")
        for what, (bare, ours) in (("A blocking save", saves), ("A load", loads))
    ]
