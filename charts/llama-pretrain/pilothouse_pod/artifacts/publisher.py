"""Copying a pod's records to the artifact folder, in a thread, so that a slow or failing bucket holds nothing up.

A bucket mount uploads a file only when it is closed, so each one is written whole and then renamed into place.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pilothouse_pod.artifacts.pod_log import PodLog
from pilothouse_pod.formats.artifact_format import FILES_FOLDER, StartId, log_file

STALL_S = 30  # at exit, give up after this long without a byte written
_SMALL_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**20


class Publisher:
    def __init__(
        self, root: Path, start: StartId, log: PodLog, output: Path, records: Callable[[], dict[str, bytes]]
    ) -> None:
        """`records` gives the start's JSON and summary files as they are now."""
        self.error = ""
        self._root, self._folder = root, root / start.folder
        self._temporary = f".{start.pod}.part"
        self._log, self._output, self._records = log, output, records
        self._done: dict[Path, object] = {}  # destination -> the version that is there
        self._seen: dict[Path, object] = {}
        self._closing = False
        self._active_at = time.monotonic()

    def start(self, every_s: float) -> None:
        self._thread = threading.Thread(target=self._loop, args=(every_s,), daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._log.segment_closed.set()

    def close(self) -> None:
        self._closing, self._active_at = True, time.monotonic()
        self.wake()
        while self._thread.is_alive() and time.monotonic() - self._active_at < STALL_S:
            self._thread.join(0.5)
        if self._thread.is_alive():
            self.error = f"no answer for {STALL_S} s"

    def _loop(self, every_s: float) -> None:
        while True:
            self._log.segment_closed.clear()
            last = self._closing
            self._publish(last)
            if last:
                if self.error:
                    self._publish(last)
                return
            self._log.segment_closed.wait(every_s)

    def _publish(self, last: bool) -> None:
        error = ""
        # The records go first so that a start is known, and again after the log and files, which exit.json vouches for.
        for part in (self._put_start, self._put_log, self._put_files, self._put_records):
            try:
                part(last)
            except Exception as problem:  # whatever it is, training goes on
                error = error or str(problem) or repr(problem)
        if error and not self.error:
            self._log.say(f"warning: cannot write to the artifact folder {self._root}, and will keep trying: {error}")
        elif self.error and not error:
            self._log.say(f"the artifact folder {self._root} can be written again")
        self.error = error

    def _put_start(self, last: bool) -> None:
        if not self._folder.exists():  # not yet, or not any more
            self._done.clear()
        if not self._done:
            name, content = next(iter(self._records().items()))
            self._put(self._folder / name, content, [content])

    def _put_records(self, last: bool) -> None:
        for name, content in self._records().items():
            self._put(self._folder / name, content, [content])
            if name.startswith("summary."):
                self._put(self._root / name, content, [content])

    def _put_log(self, last: bool) -> None:
        assert self._log.spool
        for number, size in sorted(self._log.segments().items()):
            self._put(self._folder / log_file(number), size, _blocks(self._log.spool / log_file(number), size))
            self._log.published(number, size)

    def _put_files(self, last: bool) -> None:
        errors = []
        for path in sorted(self._output.rglob("*")):
            try:
                if path.is_symlink() or not path.is_file():
                    continue
                status = path.stat()
                version = (status.st_size, status.st_mtime_ns)
                settled, self._seen[path] = self._seen.get(path) == version, version
                if last or settled or status.st_size < _SMALL_BYTES:
                    self._put(self._folder / FILES_FOLDER / path.relative_to(self._output), version, self._masked(path))
            except OSError as error:  # one file must not hold back the rest
                errors += [error] if path.exists() else []
        if errors:
            raise errors[0]

    def _masked(self, path: Path) -> Iterator[bytes]:
        """Text with its secrets masked. Masking would corrupt a binary file, so that stays as it is."""
        with path.open("rb") as file:
            binary = b"\0" in file.read(8192)
            file.seek(0)
            while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
                yield block if binary else self._log.redactor.data(block)

    def _put(self, destination: Path, version: object, blocks: Iterable[bytes]) -> None:
        if self._done.get(destination) == version:
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary = destination.with_name(self._temporary)
        try:
            with temporary.open("wb") as file:
                for block in blocks:
                    file.write(block)
                    self._active_at = time.monotonic()
            os.replace(temporary, destination)
        except OSError:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise
        self._done[destination] = version


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size and (block := file.read(min(size, _BLOCK_BYTES))):
            size -= len(block)
            yield block
