"""Writing a batch of files to the artifact folder, as an errand.

A bucket mount uploads a file only when it is closed, so each is written whole and renamed into place. The mount also
asks the bucket about every folder of every path that it is given, so a batch enters the start's folder once.
"""

import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.formats.whole_file import replacing
from pilothouse_pod.node.errand import Errand

STALL_S = 600  # without a byte written, and a second more for each MiB of a file, which closing it may have to send


@dataclass(frozen=True)
class Upload:
    destination: Path  # absolute, or relative to the start's folder
    version: object
    blocks: Iterable[bytes]  # read only in the errand's fork, so a generator can serve more than one batch


class SourceGone(Exception):
    """The trainer has deleted a file since it was listed."""


@dataclass(frozen=True)
class _News:
    written: int = 0  # of the file under way
    done: int | None = None  # an index into the uploads
    error: str = ""
    made_folder: bool = False


class Batch:
    def __init__(self, folder: Path, temporary: str, uploads: Iterable[Upload], there: dict[Path, object]) -> None:
        """`there` has the version at each destination, and is kept up to date. If none is new, nothing is done."""
        self.errors: list[str] = []
        self.folder_was_gone = False
        self.active_at = time.monotonic()
        self._uploads = [each for each in uploads if there.get(each.destination) != each.version]
        self._there, self._written = there, 0
        work = functools.partial(_write, folder, temporary, self._uploads)
        self._errand = Errand(work, self._hear, self.errors.append) if self._uploads else None

    def wait(self, timeout_s: float) -> bool:
        """Whether it is over. One that has stalled is killed, but is over only once it has died, so none pile up."""
        if not self._errand or self._errand.wait(timeout_s):
            return True
        if time.monotonic() - self.active_at > STALL_S + self._written / 2**20:
            self.abandon(f"no answer for {STALL_S} s")
        return False

    def abandon(self, reason: str) -> None:
        self.errors[:] = [reason]
        if self._errand:
            self._errand.abandon()

    def _hear(self, news: _News) -> None:
        self.active_at, self._written = time.monotonic(), news.written
        if news.error:
            self.errors.append(news.error)
        if news.made_folder:
            self.folder_was_gone = bool(self._there)
            self._there.clear()
        if news.done is not None:
            self._there[self._uploads[news.done].destination] = self._uploads[news.done].version


def _write(folder: Path, temporary_name: str, uploads: Sequence[Upload], tell: Callable[[_News], None]) -> None:
    try:
        os.chdir(folder)
    except FileNotFoundError:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        tell(_News(made_folder=True))
    made = {Path(), *folder.parents}
    for index, each in enumerate(uploads):
        try:
            if each.destination.parent not in made:
                each.destination.parent.mkdir(parents=True, exist_ok=True)
                made.add(each.destination.parent)
            with replacing(each.destination, temporary_name) as temporary, temporary.open("wb") as file:
                written = 0
                for block in each.blocks:
                    written += file.write(block)
                    tell(_News(written=written))
        except SourceGone:
            continue
        except OSError as error:  # one file must not hold back the rest
            tell(_News(error=str(error)))
        else:
            tell(_News(done=index))
