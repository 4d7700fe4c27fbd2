"""Copying files out of a storage, in parallel. A file appears whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from pilothouse.clients.storage import PARALLEL, Storage, StorageError, StoredFile
from pilothouse.errors import InputError
from pilothouse_pod.records.whole_file import replacing

_MTIME_SLACK_S = 0.01


@dataclass
class Fetched:
    copied: int = 0
    bytes: int = 0
    up_to_date: int = 0
    failures: list[str] = field(default_factory=list)


def fetch(storage: Storage, entries: Sequence[StoredFile], target: Path, progress: Callable[[int], object]) -> Fetched:
    """A file that fails does not stop the others. `progress` is called with each file's size, copied or not."""
    if not storage.remote and target.resolve() == Path(storage.location).resolve():
        raise InputError(f"{target} is the folder that is being read; fetch into another")
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {target}: {error.strerror}; name another") from error
    result = Fetched()
    pool = ThreadPoolExecutor(PARALLEL)
    try:
        pending = {pool.submit(_fetch_one, storage, entry, target): entry for entry in entries}
        for future in as_completed(pending):
            entry = pending[future]
            try:
                if future.result():
                    result.copied += 1
                    result.bytes += entry.size
                else:
                    result.up_to_date += 1
            except StorageError as error:
                result.failures.append(str(error))
            except (OSError, ValueError) as error:
                result.failures.append(f"cannot write {target / entry.path}: {getattr(error, 'strerror', error)}")
            progress(entry.size)
    finally:
        pool.shutdown(cancel_futures=True)  # on Ctrl-C, finish only the files under way
    return result


def _fetch_one(storage: Storage, entry: StoredFile, target: Path) -> bool:
    """Copies the file and returns True, unless an earlier fetch left the same file."""
    if {"", ".", ".."} & set(entry.path.split("/")):  # an object's name may be any text
        raise StorageError(f"{storage.url(entry.path)} is left out, as its name would not stay inside {target}")
    path = target / entry.path
    with contextlib.suppress(FileNotFoundError):
        existing = path.stat()
        if existing.st_size == entry.size and abs(existing.st_mtime - entry.modified_at) < _MTIME_SLACK_S:
            return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, f".{uuid.uuid4().hex}.part") as partial:
        with partial.open("wb") as file:
            storage.copy(entry.path, file)
        os.utime(partial, (entry.modified_at, entry.modified_at))
    return True
