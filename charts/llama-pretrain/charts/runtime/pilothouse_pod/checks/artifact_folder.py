"""Whether the pod may write to the artifact folder. A run that may not would train for days and leave no log.

Only a refusal on the run's first attempt stops it. An outage does not, then or later: the publisher keeps trying.
"""

import errno
import threading
from pathlib import Path

from pilothouse_pod.checks.check import Attempt, Result
from pilothouse_pod.formats.artifact_format import FATAL, Failure

PATIENCE_S = 10
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def artifact_folder(attempt: Attempt) -> Result | None:
    pod, run, folder = attempt.pod, attempt.pod.run, Path(attempt.env.get("ARTIFACT_DIR", ""))
    if not (run.check_artifacts and folder.is_absolute() and folder.name) or pod.restart_attempt:
        return None
    errors: list[OSError] = []
    # A call into a frozen mount never returns. This is in an errand, which can be left behind with it.
    writer = threading.Thread(target=_try, args=(folder / f".check-{pod.uid}", errors), daemon=True)
    writer.start()
    writer.join(PATIENCE_S)
    if writer.is_alive():
        attempt.say(f"warning: the artifact folder {folder} has not answered in {PATIENCE_S} s")
    if not errors or errors[0].errno not in _REFUSALS:
        return Result()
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
        advice=f"{way_out}. checks.artifacts=false trains without it.",
    )
    return Result(failure)


def _try(file: Path, errors: list[OSError]) -> None:
    """A bucket hears of a file only when it is closed, and replacing one takes the right to delete."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"\n")
        file.unlink()
    except OSError as error:
        errors.append(error)
