"""What a local evaluation needs beside its pod: the scores of a reference that is in a bucket."""

from collections.abc import Callable
from pathlib import Path

from pilothouse.clients.storage import is_bucket, open_storage
from pilothouse.errors import PilothouseError
from pilothouse_pod.records.scores import FOLDER, RECORD_FILE, REFERENCE_VARIABLE
from pilothouse_pod.spec.run import Run


def reference_env(run: Run, copy: Path, say: Callable[[str], None]) -> dict[str, str]:
    """Copies its records, since a local pod has no bucket mounts."""
    if not is_bucket(run.evaluation.reference):
        return {}
    try:
        storage = open_storage(run.evaluation.reference)
        for folder in (FOLDER, *(f"{phase}/{FOLDER}" for phase in storage.children("phases")[0] if ".." not in phase)):
            for file in storage.children(folder)[1]:
                if RECORD_FILE.fullmatch(Path(file.path).name):
                    (copy / folder).mkdir(parents=True, exist_ok=True)
                    (copy / file.path).write_bytes(storage.read(file.path))
    except PilothouseError as error:
        say(f"The reference cannot be read: {error}")
    return {REFERENCE_VARIABLE: str(copy)}
