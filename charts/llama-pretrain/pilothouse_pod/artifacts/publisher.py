"""What a pod copies to the artifact folder, and when. A slow, failing or frozen bucket holds nothing up."""

import contextlib
import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from pilothouse_pod.artifacts.pod_log import PodLog
from pilothouse_pod.artifacts.uploads import News, SourceGone, Upload, upload
from pilothouse_pod.formats.artifact_format import EXIT_FILE, FILES_FOLDER, StartId, log_file
from pilothouse_pod.node.errand import Errand

STALL_S = 30  # at exit, give up after this long without a byte written
ROUND_STALL_S = 600  # before that, give up only the round; closing a large file may take minutes
SELDOM = 8  # a pod that nobody follows publishes once in this many periods
_BYTES_A_ROUND = 16 * 2**20  # of a file that keeps changing, on average
_BLOCK_BYTES = 2**20


class Publisher:
    def __init__(
        self, root: Path, start: StartId, log: PodLog, output: Path, records: Callable[[], dict[str, bytes]]
    ) -> None:
        """`records` gives the start's JSON and summary files as they are now."""
        self.error = ""
        self._root, self._folder = root.absolute(), root.absolute() / start.folder
        self._temporary = f".{start.pod}.part"
        self._log, self._output, self._records = log, output.absolute(), records
        self._done: dict[Path, object] = {}  # destination -> the version that is there
        self._seen: dict[Path, object] = {}
        self._held_back: Counter[Path] = Counter()  # for how many rounds
        self._errand: Errand[News] | None = None
        self._closing = self._given_up = False
        self._active_at = time.monotonic()

    def start(self, every_s: float, followed: Callable[[], bool] = lambda: True) -> None:
        self._thread = threading.Thread(target=self._loop, args=(every_s, followed), daemon=True)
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
            self._given_up = True
            if self._errand:
                self._errand.abandon()

    def _loop(self, every_s: float, followed: Callable[[], bool]) -> None:
        self._log.segment_closed.wait(min(every_s, 2))  # a quick start then costs one round, at the launch
        while True:
            self._log.segment_closed.clear()
            last = self._closing
            self._publish(last)
            if last:
                if self.error:
                    self._publish(last)
                return
            for _ in range(SELDOM):
                if self._log.segment_closed.wait(every_s) or followed():
                    break

    def _publish(self, last: bool) -> None:
        errors: list[str] = []
        try:
            if not self._given_up and self._round(last, errors):
                self._round(last, errors)
        except Exception as problem:  # whatever it is, training goes on
            errors.append(str(problem) or repr(problem))
        if not self._given_up:
            self._report(errors[0] if errors else "")

    def _report(self, error: str) -> None:
        if error and not self.error:
            self._log.say(f"warning: cannot write to the artifact folder {self._root}, and will keep trying: {error}")
        elif self.error and not error:
            self._log.say(f"the artifact folder {self._root} can be written again")
        self.error = error

    def _round(self, last: bool, errors: list[str]) -> bool:
        """Returns whether the folder had vanished. With nothing new it does not touch the mount."""
        segments = self._log.segments()
        uploads = [each for each in self._files(segments, last) if self._done.get(each.destination) != each.version]
        vanished = False

        def hear(news: News) -> None:
            nonlocal vanished
            self._active_at = time.monotonic()
            errors.extend(filter(None, [news.error]))
            if news.made_folder:
                vanished, self._done = bool(self._done), {}
            if news.done is not None:
                self._done[uploads[news.done].destination] = uploads[news.done].version

        if uploads:
            began, work = time.monotonic(), functools.partial(upload, self._folder, self._temporary, uploads)
            self._errand = Errand(work, hear, errors.append)
            while not self._errand.wait(ROUND_STALL_S / 10):  # one that cannot die is waited for, so none pile up
                if time.monotonic() - max(began, self._active_at) > ROUND_STALL_S:
                    errors[:] = [f"no answer for {ROUND_STALL_S} s"]
                    self._report(errors[0])
                    self._errand.abandon()
        for number, size in segments.items():
            if self._done.get(Path(log_file(number))) == size:
                self._log.published(number, size)
        return vanished

    def _files(self, segments: dict[int, int], last: bool) -> Iterator[Upload]:
        """start.json first, so that the start is known, and exit.json only after all that it vouches for."""
        assert self._log.spool
        start, *records = (
            Upload(destination, content, functools.partial(list, [content]))
            for name, content in self._records().items()
            for destination in [Path(name), *[self._root / name] * name.startswith("summary.")]
            if last or name != EXIT_FILE
        )
        yield start
        for number, size in sorted(segments.items()):
            name = log_file(number)
            yield Upload(Path(name), size, functools.partial(_blocks, self._log.spool.absolute() / name, size))
        for path in sorted(self._output.rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                if not path.is_symlink() and path.is_file():
                    yield from self._output_file(path, last)
        yield from records

    def _output_file(self, path: Path, last: bool) -> Iterator[Upload]:
        """Each upload is of the whole file, so the larger one that keeps changing is, the longer it waits."""
        status = path.stat()
        version = (status.st_size, status.st_mtime_ns)
        settled, self._seen[path] = self._seen.get(path) == version, version
        if last or settled or self._held_back[path] >= status.st_size // _BYTES_A_ROUND:
            del self._held_back[path]
            destination = FILES_FOLDER / path.relative_to(self._output)
            yield Upload(destination, version, functools.partial(self._masked, path, status.st_size))
        else:
            self._held_back[path] += 1

    def _masked(self, path: Path, size: int) -> Iterator[bytes]:
        """Text with its secrets masked. Masking would corrupt a binary file, so that stays as it is."""
        try:
            with path.open("rb") as file:
                binary = b"\0" in file.read(8192)
                file.seek(0)
                while file.tell() < size and (block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES)):
                    yield block if binary else self._log.redactor.data(block)
        except FileNotFoundError as error:
            raise SourceGone from error


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size and (block := file.read(min(size, _BLOCK_BYTES))):
            size -= len(block)
            yield block
