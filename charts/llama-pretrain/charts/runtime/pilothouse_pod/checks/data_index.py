"""Megatron writes the data's index in place and trusts any that it finds, even one that a kill cut short."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pilothouse_pod.checks.check import Attempt, Result

# The start of a file of NumPy's: a mark, a version, the length of the description, and the description.
_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '.[iu](\d)', 'fortran_order': \w+, 'shape': \(([\d, ]*)\)", re.S
)
_HEADER_BYTES = 128


def data_index(attempt: Attempt) -> Result | None:
    """Pod 0 alone does this, as its rank 0 builds what is missing."""
    folder = attempt.pod.run.data.index_folder
    if attempt.pod.index or not folder:
        return None
    files = list(Path(folder).glob("*Dataset-*_index.npy"))
    with ThreadPoolExecutor(16) as pool:
        removed = [path.name for path, gone in zip(files, pool.map(_remove_if_short, files), strict=True) if gone]
    for name in removed:
        attempt.say(f"removed {name} from {folder}: it was cut short, and will be built again")
    return Result()


def _remove_if_short(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            header = _HEADER.match(file.read(_HEADER_BYTES))
        needed = _HEADER_BYTES
        if header:
            items = math.prod(map(int, re.findall(rb"\d+", header[3])))
            needed = 10 + int.from_bytes(header[1], "little") + items * int(header[2])
        if path.stat().st_size >= needed:
            return False
        path.unlink()
    except OSError:  # which Megatron will meet too, if it lasts
        return False
    return True
