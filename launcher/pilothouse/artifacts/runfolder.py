"""Reading an artifact folder, local or in a bucket, finished or still growing.

A file that cannot be read adds a line to `warnings`, and the rest is still read.
"""

import functools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pilothouse.clients.storage import PARALLEL, Entry, Storage, StorageError, open_storage
from pilothouse.errors import InputError
from pilothouse.files.logs import BLOCK_BYTES, MAX_LINE_BYTES
from pilothouse_pod.formats import artifact_format, exit_codes, jsonform
from pilothouse_pod.formats.artifact_format import (
    EXIT_FILE,
    FORMAT,
    LINE_TIME,
    LOG_FILE,
    START_FILE,
    Exit,
    Start,
    StartId,
)
from pilothouse_pod.logs.steps import without_colour

T = TypeVar("T")
R = TypeVar("R")
PODS = "pods"
MAX_RECORD_BYTES = 4 * 2**20  # start.json and exit.json
_REMOTE_BLOCK_BYTES = 8 * 2**20
_READ_AHEAD = 4
_FAR_FUTURE = 1e11
_TIME_BYTES = len("2026-01-01T00:00:00.000Z ")


class RunFolder:
    """The folder as one listing of pods/ saw it. Open it again to see what has been added since."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.location = storage.location
        self.warnings: list[str] = []
        self._files: dict[StartId, dict[str, Entry]] = {}
        self._records: dict[str, Any] = {}
        ids: dict[tuple[str, ...], StartId | None] = {}
        # Only pods/ is listed: checkpoints beside it may be millions of objects.
        for entry in storage.walk(PODS):
            *folder, name = entry.path.split("/", 3)
            key = tuple(folder)
            if key not in ids:
                ids[key] = StartId.of(entry.path)
            if len(key) == 3 and (start := ids[key]):
                self._files.setdefault(start, {})[name] = entry
        self.starts = sorted(self._files)  # oldest first; empty if this is no run folder

    @classmethod
    def open(cls, location: str | Path) -> "RunFolder":
        return cls(open_storage(location))

    @property
    def stages(self) -> list[str]:
        """The stages that have started, in the order in which they first did."""
        return list(dict.fromkeys(start.stage for start in self.starts))

    def attempts(self, stage: str) -> list[list[StartId]]:
        """A stage's attempts, oldest first, each with its pods by index."""
        return artifact_format.attempts(start for start in self.starts if start.stage == stage)

    def files(self, start: StartId) -> dict[str, Entry]:
        """A start's files, by their path inside its folder."""
        return self._files[start]

    def start(self, start: StartId) -> Start | None:
        """Raises InputError if a newer release wrote it."""
        return self._record(Start, start, START_FILE)

    def exit(self, start: StartId) -> Exit | None:
        """None while the pod runs, or if it was killed outright."""
        return self._record(Exit, start, EXIT_FILE)

    def will_restart(self, start: StartId) -> bool:
        """Whether a failed start's JobSet has a restart left.

        A pod is told how many restarts there were, but not how many of them were free, so its own "no" may be wrong.
        """
        ended, began = self.exit(start), self.start(start)
        if ended and ended.will_restart:
            return True
        if not ended or not began or ended.outcome != "failed":
            return False
        allows = functools.partial(exit_codes.restarts, ended.code, max_restarts=began.run.resilience.max_restarts)
        # Counting the free ones takes a read for each attempt, so first see whether it can matter.
        return allows(0) and (free := self._free_restarts(start, began)) > 0 and allows(began.restart_attempt - free)

    def _free_restarts(self, start: StartId, began: Start) -> int:
        """How many earlier attempts of the same JobSet were interrupted, which costs no restart."""
        attempts = (pods for stage in self.stages for pods in self.attempts(stage))
        witnesses = [pod for pods in attempts for pod in (pods[0], pods[-1]) if pod < start]
        interrupted = [
            pod
            for pod, end in zip(witnesses, self.map(self.exit, witnesses), strict=True)
            if end and end.code == exit_codes.INTERRUPTED
        ]
        free = {
            record.restart_attempt
            for record in self.map(self.start, interrupted)
            if record and record.jobset_uid == began.jobset_uid and record.restart_attempt < began.restart_attempt
        }
        return len(free)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply a function that reads from the folder, in parallel where that helps: `map(folder.exit, starts)`."""
        if not self.storage.remote:
            return [function(item) for item in items]
        with ThreadPoolExecutor(PARALLEL) as pool:
            return list(pool.map(function, items))

    def segments(self, start: StartId) -> list[Entry]:
        found = [(int(m[1]), entry) for name, entry in self._files[start].items() if (m := LOG_FILE.fullmatch(name))]
        return [entry for _, entry in sorted(found)]

    def log_chunks(self, start: StartId, tail_bytes: int | None = None) -> Iterator[bytes]:
        """Runs of whole lines with no colour codes, each line after its time. `tail_bytes` reads only the end."""
        segments = self.segments(start)
        if segments and segments[-1].path.rpartition("/")[2] != artifact_format.log_file(len(segments) - 1):
            self._warn(f"{self.storage.url(start.folder)} lacks some of its log segments")
        skip = max(0, sum(entry.size for entry in segments) - tail_bytes) if tail_bytes is not None else 0
        block = _REMOTE_BLOCK_BYTES if self.storage.remote else BLOCK_BYTES
        parts: list[tuple[Entry, int, int]] = []
        partial = False
        for entry in segments:
            # One byte early, so that dropping the first, partial line never drops a whole one.
            offsets = range(max(0, skip - 1), entry.size, block) if skip < entry.size else ()
            partial = partial or 0 < skip < entry.size
            parts += [(entry, offset, min(block, entry.size - offset)) for offset in offsets]
            skip = max(0, skip - entry.size)
        carry = b""
        for (entry, offset, size), data in zip(parts, self._read_ahead(parts), strict=True):
            if data is None:
                carry, partial = b"", offset + size < entry.size
                continue
            if partial:
                _, newline, data = data.partition(b"\n")
                partial = not newline
            end = data.rfind(b"\n") + 1
            if end:
                yield without_colour(b"".join((carry, memoryview(data)[:end])))
            carry = data[end:] if end else (carry + data)[:MAX_LINE_BYTES]
            if offset + size == entry.size and carry:
                self._warn(f"{self.storage.url(entry.path)} is cut short; its last line is left out")
                carry = b""

    def log_lines(self, start: StartId, tail_bytes: int | None = None) -> Iterator[tuple[float, str]]:
        """The Unix time and the text of each line."""
        at = start.started_at
        for chunk in self.log_chunks(start, tail_bytes):
            for line in chunk.split(b"\n")[:-1]:
                stamped = line_time(line)
                at = stamped or at
                yield at, line[_TIME_BYTES if stamped else 0 :].decode(errors="replace").rstrip("\r")

    def _read_ahead(self, parts: list[tuple[Entry, int, int]]) -> Iterator[bytes | None]:
        if not self.storage.remote or len(parts) < 2:
            yield from map(self._read_part, parts)
            return
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            pending: deque[Future[bytes | None]] = deque()
            for part in parts:
                pending.append(pool.submit(self._read_part, part))
                if len(pending) == _READ_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _read_part(self, part: tuple[Entry, int, int]) -> bytes | None:
        entry, offset, size = part
        try:
            # A segment may have grown since the listing; what was listed is still its beginning.
            return self.storage.read(entry.path, offset, None if size == entry.size else size)[:size]
        except StorageError as error:
            self._warn(str(error))
            return None

    def _record(self, kind: type[T], start: StartId, name: str) -> T | None:
        entry = self._files[start].get(name)
        if entry and entry.path not in self._records:
            self._records[entry.path] = self._load(kind, entry)
        return self._records[entry.path] if entry else None

    def _load(self, kind: type[T], entry: Entry) -> T | None:
        url = self.storage.url(entry.path)
        try:
            if entry.size > MAX_RECORD_BYTES:
                raise StorageError(f"{url} is larger than the limit of {MAX_RECORD_BYTES:,} bytes, and is left out")
            data = json.loads(self.storage.read(entry.path), parse_constant=_refuse)
            version = data.get("format") if isinstance(data, dict) else None
            if isinstance(version, int) and version > FORMAT:
                raise InputError(
                    f"{self.location} has artifact format {version}, and this release reads up to {FORMAT}; "
                    "upgrade Pilothouse"
                )
            record = jsonform.load(kind, data)
            if not all(0 <= getattr(record, name, 0) < _FAR_FUTURE for name in ("started_at", "finished_at")):
                raise ValueError("its time is no date")
            return record
        except StorageError as error:
            self._warn(str(error))
        except (ValueError, RecursionError) as error:
            self._warn(f"{url} is cut short or damaged, and is left out ({error})")
        return None

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


def line_time(chunk: bytes, offset: int = 0) -> float | None:
    """The Unix time of the line at an offset in a chunk of `log_chunks`."""
    stamp = LINE_TIME.match(chunk, chunk.rfind(b"\n", 0, offset) + 1)
    try:
        return datetime.fromisoformat(stamp[0][:-1].decode()).timestamp() if stamp else None
    except ValueError:
        return None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")
