"""Reading files by the paths that a run's pods know them by."""

import functools
import io
import os
from collections.abc import Callable
from typing import Any

from pilothouse.clients.storage import Storage, open_storage
from pilothouse.errors import InputError
from pilothouse_pod.spec.run import Run


class PodPaths:
    """`artifacts` is the run's folder, which may be a copy. So may that of its programme."""

    def __init__(self, run: Run, artifacts: Storage) -> None:
        self._run, self._artifacts = run, artifacts
        self._open: Callable[[str], Storage] = functools.cache(open_storage)

    def locate(self, path: str) -> tuple[Storage, str]:
        run = self._run
        if path.startswith(f"{run.artifacts.folder}/"):
            return self._artifacts, path.removeprefix(f"{run.artifacts.folder}/")
        programme, _, name = self._artifacts.location.rpartition("/phases/")
        if run.phase.name and name == run.phase.name and path.startswith(f"{run.phase.folder}/"):
            return self._open(programme), path.removeprefix(f"{run.phase.folder}/")
        mount = max((each for each in run.buckets if path.startswith(f"{each}/")), key=len, default="")
        if mount and not (run.embedded or os.path.exists(os.path.dirname(path))):
            return self._open(run.buckets[mount]), path.removeprefix(f"{mount}/")
        if not os.path.exists(os.path.dirname(path)):
            raise InputError(f"this machine has no {path}, and it is in no bucket; mount its volume at that path")
        return self._open("/"), path.lstrip("/")

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        storage, name = self.locate(path)
        return storage.read(name, start, size)

    def open(self, path: str) -> Any:
        """A file that is read only where it is asked for."""
        storage, name = self.locate(path)
        files = storage.children(os.path.dirname(name))[1]
        return _Ranges(storage, name, next((each.size for each in files if each.path == name), 0))


class _Ranges(io.RawIOBase):
    def __init__(self, storage: Storage, name: str, size: int) -> None:
        self._storage, self._name, self._size, self._at = storage, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        content = self._storage.read(self._name, self._at, None if size < 0 else size)
        self._at += len(content)
        return content
