"""Checks of what the run writes: that it may write its artifacts, and that the data's index is whole.

Megatron writes the index in place and trusts any that it finds, even one that a kill cut short.
"""

import errno
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pilothouse_pod.node.check import CheckContext, CheckResult
from pilothouse_pod.records.artifact_format import FATAL, Failure

WRITE_TIMEOUT_S = 10
_PERMISSION_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
# The start of a NumPy file: the magic bytes, a version, the length of the description, and the description.
_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '.[iu](\d)', 'fortran_order': \w+, 'shape': \(([\d, ]*)\)", re.S
)
_HEADER_BYTES = 128


def artifact_folder(attempt: CheckContext) -> CheckResult | None:
    pod, run, folder = attempt.pod, attempt.pod.run, Path(attempt.env.get("ARTIFACT_DIR", ""))
    if not (run.check_artifacts and folder.is_absolute() and folder.name) or pod.restart_attempt:
        return None
    errors: list[OSError] = []
    # A call into a frozen mount never returns. The thread ends with the checks' subprocess.
    writer = threading.Thread(target=_try_to_write, args=(folder / f".check-{pod.uid}", errors), daemon=True)
    writer.start()
    writer.join(WRITE_TIMEOUT_S)
    if writer.is_alive():
        attempt.say(f"warning: the artifact folder {folder} has not answered in {WRITE_TIMEOUT_S} s")
    if not errors or errors[0].errno not in _PERMISSION_ERRORS:
        return CheckResult()
    way_out = (
        "`pilothouse doctor` with the run's values prints the grant that the pods' service account needs"
        if run.artifacts.url
        else "Make it a writable folder, or choose another artifacts.folder"
    )
    failure = Failure(
        cause="artifact_folder_unwritable",
        kind=FATAL,
        summary=f"The pod may not write to the artifact folder {run.artifacts.url or folder}.",
        evidence=str(errors[0]),
        advice=f"{way_out}. To train without artifacts, set checks.artifacts=false.",
    )
    return CheckResult(failure)


def _try_to_write(file: Path, errors: list[OSError]) -> None:
    """A bucket mount uploads a file only when it is closed. Replacing a file needs the right to delete, too."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"\n")
        file.unlink()
    except OSError as error:
        errors.append(error)


def data_index(attempt: CheckContext) -> CheckResult | None:
    """Pod 0 alone does this, as its rank 0 builds what is missing."""
    folder = attempt.pod.run.data.index_folder
    if attempt.pod.index or not folder:
        return None
    files = list(Path(folder).glob("*Dataset-*_index.npy"))
    with ThreadPoolExecutor(16) as pool:
        removed = [path.name for path, gone in zip(files, pool.map(_remove_if_short, files), strict=True) if gone]
    for name in removed:
        attempt.say(f"removed {name} from {folder}: it was cut short, and will be built again")
    return CheckResult()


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
    except OSError:  # if the error lasts, Megatron will report it
        return False
    return True
