"""What a pod copies to the artifact folder, and when. A slow, failing or frozen bucket holds nothing up."""

import contextlib
import functools
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pilothouse_pod.node.timed_subprocess import TimedSubprocess
from pilothouse_pod.records.artifact_format import EXIT_FILE, FILES_FOLDER, StartId, log_file
from pilothouse_pod.records.curve_points import SPOOL
from pilothouse_pod.records.whole_file import replacing
from pilothouse_pod.spec.plugin import PLUGIN_FILE
from pilothouse_pod.spec.recipe import LAUNCHER_FILE, PROGRAMME_FILE, VALUES_FILE
from pilothouse_pod.telemetry.pod_log import PodLog

# A batch is abandoned after this long without a byte written. Each MiB of the current file adds a second, because a
# bucket mount may upload all of it on closing.
WRITE_STALL_S = 600
STALL_S = 30  # the same limit while the pod exits
SELDOM = 8  # a pod whose log nobody follows publishes once in this many periods
_BYTES_A_ROUND = 16 * 2**20  # of a file that keeps changing, on average
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Upload:
    destination: Path  # absolute, or relative to the start's folder
    version: object
    blocks: Iterable[bytes]  # read only in the writer's subprocess, so a generator can serve more than one batch
    grows: bool = False  # it is appended to, and not replaced, since TensorBoard keeps a file open


class SourceGone(Exception):
    """The trainer has deleted a file since it was listed."""


@dataclass(frozen=True)
class _Progress:
    written: int = 0  # of the file under way
    done: int | None = None  # an index into the uploads
    error: str = ""
    made_folder: bool = False


class Batch:
    """Uploads that one subprocess writes in order."""

    def __init__(self, folder: Path, temporary: str, uploads: Iterable[Upload], published: dict[Path, object]) -> None:
        """`published` has the version at each destination, and is kept up to date. Only other versions are written."""
        self.errors: list[str] = []
        self.folder_was_gone = False
        self.active_at = time.monotonic()
        self._uploads = [each for each in uploads if published.get(each.destination) != each.version]
        self._published, self._written = published, 0
        work = functools.partial(_write, folder, temporary, self._uploads)
        self._writer = TimedSubprocess(work, self._on_progress, self.errors.append) if self._uploads else None

    def wait(self, timeout_s: float) -> bool:
        """Whether it is over. One that has stalled is killed, but is over only once it has died, so none pile up."""
        if not self._writer or self._writer.wait(timeout_s):
            return True
        if time.monotonic() - self.active_at > WRITE_STALL_S + self._written / 2**20:
            self.abandon(f"no answer for {WRITE_STALL_S} s")
        return False

    def abandon(self, reason: str) -> None:
        self.errors[:] = [reason]
        if self._writer:
            self._writer.abandon()

    def _on_progress(self, progress: _Progress) -> None:
        self.active_at, self._written = time.monotonic(), progress.written
        if progress.error:
            self.errors.append(progress.error)
        if progress.made_folder:
            self.folder_was_gone = bool(self._published)
            self._published.clear()
        if progress.done is not None:
            self._published[self._uploads[progress.done].destination] = self._uploads[progress.done].version


def _write(folder: Path, temporary_name: str, uploads: Sequence[Upload], report: Callable[[_Progress], None]) -> None:
    try:
        os.chdir(folder)
    except FileNotFoundError:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        report(_Progress(made_folder=True))
    made = {Path(), *folder.parents}
    for index, each in enumerate(uploads):
        try:
            if each.destination.parent not in made:
                each.destination.parent.mkdir(parents=True, exist_ok=True)
                made.add(each.destination.parent)
            with _opened(each, temporary_name) as file:
                there, written = file.tell(), 0
                for block in each.blocks:
                    file.write(block[max(there - written, 0) :])
                    written += len(block)
                    report(_Progress(written=written))
        except SourceGone:
            continue
        except OSError as error:  # one file must not hold back the rest
            report(_Progress(error=str(error)))
        else:
            report(_Progress(done=index))


@contextlib.contextmanager
def _opened(upload: Upload, temporary_name: str) -> Iterator[BinaryIO]:
    if upload.grows:
        with upload.destination.open("ab") as file:
            yield file
    else:
        with replacing(upload.destination, temporary_name) as temporary, temporary.open("wb") as file:
            yield file


class Publisher:
    def __init__(
        self,
        root: Path,
        start: StartId,
        log: PodLog,
        output: Path,
        records: Callable[[], dict[str, bytes]],
        owns_values: Callable[[], bool] = lambda: True,
        curves: Path | None = None,
    ) -> None:
        """`records` gives the start's JSON and summary files as they are now.

        `owns_values` says whether its values may replace those at the top of the folder. `curves` is where the
        pod's spool goes, if not to `root`.
        """
        self._owns_values, self._curves = owns_values, (curves or root).absolute()
        self.error = ""
        self._root, self._folder = root.absolute(), root.absolute() / start.folder
        self._temporary = f".{start.pod}.part"
        self._log, self._output, self._records = log, output.absolute(), records
        self._published: dict[Path, object] = {}  # destination -> the version that is there
        self._seen: dict[Path, object] = {}
        self._rounds_to_wait: dict[Path, int] = {}
        # The trainer's files may be huge, so they go in a batch of their own, and the log does not wait for it.
        self._main = self._files = self._batch([])
        self._file_errors: list[str] = []
        self._closing = self._given_up = False

    def start(self, every_s: float, followed: Callable[[], bool] = lambda: True) -> None:
        self._thread = threading.Thread(target=self._loop, args=(every_s, followed), daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._log.segment_closed.set()

    def close(self) -> None:
        self._closing, began = True, time.monotonic()
        self.wake()
        while self._thread.is_alive():
            if time.monotonic() - max(began, self._main.active_at, self._files.active_at) > STALL_S:
                self._given_up, self.error = True, f"no answer for {STALL_S} s"
                for batch in (self._main, self._files):
                    batch.abandon(self.error)
                return
            self._thread.join(min(STALL_S, 0.5))

    def _loop(self, every_s: float, followed: Callable[[], bool]) -> None:
        self._log.segment_closed.wait(min(every_s, 2))  # a quick start is then published once, at the launch
        while True:
            self._log.segment_closed.clear()
            last = self._closing
            self._publish(last)
            if last:
                if self.error or self._main.folder_was_gone:
                    self._publish(last)
                return
            for _ in range(SELDOM):
                if self._log.segment_closed.wait(every_s) or followed():
                    break

    def _publish(self, last: bool) -> None:
        errors: list[str] = []

        def gather(uploads: Iterator[Upload]) -> list[Upload]:
            try:
                return list(uploads)
            except Exception as problem:  # the other parts can still go
                errors.append(str(problem) or repr(problem))
                return []

        segments = self._log.segments()
        records = gather(self._record_uploads(last))
        # start.json goes first, so that the start is known, and exit.json last, as it means that all is there.
        first, rest = [*records[:1], *self._log_uploads(segments), *gather(self._curve_uploads())], records[1:]
        try:
            if last:
                if not self._files.wait(0):
                    self._send(first, errors)
                    self._finish(self._files)
                self._send([*first, *gather(self._file_uploads(last, errors)), *rest], errors)
            else:
                self._send([*first, *rest], errors)
                if self._files.wait(0):
                    self._file_errors = self._files.errors
                    self._files = self._batch(gather(self._file_uploads(last, errors)))
                errors += self._files.errors or self._file_errors
            for number, size in segments.items():
                if self._published.get(Path(log_file(number))) == size:
                    self._log.published(number, size)
        except Exception as problem:  # whatever it is, training goes on
            errors.append(str(problem) or repr(problem))
        self._report(errors)
        if self._main.folder_was_gone:
            self.wake()

    def _batch(self, uploads: list[Upload]) -> Batch:
        return Batch(self._folder, self._temporary, uploads, self._published)

    def _send(self, uploads: list[Upload], errors: list[str]) -> None:
        if not self._given_up:
            self._main = self._batch(uploads)
            self._finish(self._main)
            errors += self._main.errors

    def _finish(self, batch: Batch) -> None:
        while not batch.wait(10):
            self._report(batch.errors or [self.error])

    def _report(self, errors: list[str]) -> None:
        error = errors[0] if errors else ""
        if self._given_up:
            return
        if error and not self.error:
            self._log.say(f"warning: cannot write to the artifact folder {self._root}, and will keep trying: {error}")
        elif self.error and not error:
            self._log.say(f"the artifact folder {self._root} can be written again")
        self.error = error

    def _record_uploads(self, last: bool) -> Iterator[Upload]:
        for name, content in self._records().items():
            if last or name != EXIT_FILE:
                yield Upload(Path(name), content, [content])
            if name.startswith("summary.") or (
                name in (VALUES_FILE, LAUNCHER_FILE, PLUGIN_FILE) and self._owns_values()
            ):
                yield Upload(self._root / name, content, [content])
            elif name == PROGRAMME_FILE and self._owns_values():
                yield Upload(self._root.parent.parent / VALUES_FILE, content, [content])

    def _log_uploads(self, segments: dict[int, int]) -> Iterator[Upload]:
        assert self._log.spool
        for number, size in sorted(segments.items()):
            name = log_file(number)
            yield Upload(Path(name), size, _blocks(self._log.spool.absolute() / name, size))

    def _curve_uploads(self) -> Iterator[Upload]:
        spool = self._output.with_name(SPOOL)
        for path in sorted([*spool.rglob("events.*"), *spool.rglob("*.jsonl")]):
            size = path.stat().st_size
            yield Upload(self._curves / path.relative_to(spool), size, _blocks(path, size), grows=True)

    def _file_uploads(self, last: bool, errors: list[str]) -> Iterator[Upload]:
        for path in sorted(self._output.rglob("*")):
            try:
                status = path.lstat()
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    errors.append(str(error))
                continue
            version = (status.st_size, status.st_mtime_ns)
            settled = self._seen.get(path) == version
            self._seen[path] = version
            # Each upload is of the whole file, so a large file that keeps changing is uploaded less often.
            rounds = self._rounds_to_wait.pop(path, status.st_size // _BYTES_A_ROUND)
            if rounds and not (last or settled):
                self._rounds_to_wait[path] = rounds - 1
            elif stat.S_ISREG(status.st_mode):
                destination = FILES_FOLDER / path.relative_to(self._output)
                yield Upload(destination, version, self._masked(path, status.st_size))

    def _masked(self, path: Path, size: int) -> Iterator[bytes]:
        """Text with its secrets masked. Masking would corrupt a binary file, so that stays as it is."""
        try:
            with path.open("rb") as file:
                binary = b"\0" in file.read(8192)
                file.seek(0)
                masked = self._log.redactor.stream()
                while file.tell() < size:
                    block = file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES)  # so that no secret is split
                    if not block:
                        break
                    yield block if binary else masked(block)
        except FileNotFoundError as error:
            raise SourceGone from error


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(min(size, _BLOCK_BYTES)):
            size -= len(block)
            yield block
