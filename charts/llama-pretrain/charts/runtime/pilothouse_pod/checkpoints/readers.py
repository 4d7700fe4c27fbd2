"""How an export, or another run, tells a checkpoint's own run not to prune it yet.

A reader keeps rewriting a file in the checkpoint folder's records. One that dies is forgotten after a while, which is
long enough for its pod to restart. A run that has to wait for longer takes a hold (holding.py).
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.records import checkpoint_records
from pilothouse_pod.records.checkpoint_files import SET_ASIDE
from pilothouse_pod.records.whole_file import write_whole

RENEW_S = 60.0
FORGOTTEN_S = 30 * 60


@dataclass(frozen=True)
class MountedRecords:
    """As `holds.Records` asks for."""

    folder: Path

    def names(self) -> list[str]:
        return os.listdir(self.folder) if self.folder.is_dir() else []

    def read(self, name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return b""

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.folder / name, content)

    def delete(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def reading(checkpoint: Path) -> Iterator[None]:
    """Does nothing for a folder that no run prunes, or that cannot be written."""
    mark = records_of(checkpoint).folder / f"reading-{checkpoint.name}-{os.urandom(4).hex()}"
    done = threading.Event()

    def renew() -> None:
        with contextlib.suppress(OSError):
            mark.write_text(f"{time.time():.0f}\n")

    def keep_renewing() -> None:
        while not done.wait(RENEW_S):
            renew()

    renew()
    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError):
            mark.unlink()


def is_being_read(checkpoint: Path) -> bool:
    """It also removes the marks of readers that are gone."""
    found = False
    for mark in records_of(checkpoint).folder.glob("reading-*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - mark.stat().st_mtime > FORGOTTEN_S:
                mark.unlink()
            elif mark.name.rpartition("-")[0] == f"reading-{checkpoint.name}":
                found = True
    return found


def records_of(checkpoint: Path) -> MountedRecords:
    folder = checkpoint.parent
    return MountedRecords((folder.parent if folder.name == SET_ASIDE else folder) / checkpoint_records.FOLDER)
