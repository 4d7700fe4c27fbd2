"""Reading an artifact folder, local or in a bucket, finished or still growing.

A file that cannot be read adds a line to `warnings`, and the rest is still read.
"""

import functools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pilothouse.clients.log_files import BLOCK_BYTES, MAX_LINE_BYTES
from pilothouse.clients.storage import PARALLEL, Storage, StorageError, StoredFile, open_storage
from pilothouse.errors import InputError
from pilothouse_pod.records import artifact_format, exit_codes, jsonform
from pilothouse_pod.records.artifact_format import (
    ECHO,
    EXIT_FILE,
    FILES_FOLDER,
    FORMAT,
    LINE_TIME,
    LOG_FILE,
    START_FILE,
    Exit,
    Failure,
    Start,
    StartId,
)
from pilothouse_pod.records.survey import FORMAT as SURVEY_FORMAT
from pilothouse_pod.records.survey import SURVEY_FILE, Survey
from pilothouse_pod.telemetry.steps import without_colour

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
        self._files: dict[StartId, dict[str, StoredFile]] = {}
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

    def files(self, start: StartId) -> dict[str, StoredFile]:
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

    def segments(self, start: StartId) -> list[StoredFile]:
        found = [(int(m[1]), entry) for name, entry in self._files[start].items() if (m := LOG_FILE.fullmatch(name))]
        return [entry for _, entry in sorted(found)]

    def log_chunks(self, start: StartId, tail_bytes: int | None = None) -> Iterator[bytes]:
        """Runs of whole lines with no colour codes, each line after its time. `tail_bytes` reads only the end."""
        segments = self.segments(start)
        if segments and segments[-1].path.rpartition("/")[2] != artifact_format.log_file(len(segments) - 1):
            self._warn(f"{self.storage.url(start.folder)} lacks some of its log segments")
        skip = max(0, sum(entry.size for entry in segments) - tail_bytes) if tail_bytes is not None else 0
        block = _REMOTE_BLOCK_BYTES if self.storage.remote else BLOCK_BYTES
        parts: list[tuple[StoredFile, int, int]] = []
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

    def _read_ahead(self, parts: list[tuple[StoredFile, int, int]]) -> Iterator[bytes | None]:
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

    def _read_part(self, part: tuple[StoredFile, int, int]) -> bytes | None:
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

    def _load(self, kind: type[T], entry: StoredFile) -> T | None:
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


MAX_BYTES = 64 * 2**20


def read_survey(folder: RunFolder, first_pod: StartId) -> Survey | None:
    """None if there is none. One that cannot be read adds to the folder's warnings."""
    if not (entry := folder.files(first_pod).get(f"{FILES_FOLDER}/{SURVEY_FILE}")):
        return None
    try:
        if entry.size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        survey = jsonform.load(Survey, json.loads(folder.storage.read(entry.path)))
        if survey.format > SURVEY_FORMAT:
            raise ValueError(f"it has format {survey.format}; upgrade Pilothouse")
        figures = (value for trial in survey.trials for value in trial.figures.values())
        if not all(type(value) in (int, float) and 0 < value < 1e15 for value in figures):
            raise ValueError("one of its figures is no speed")
        return survey
    except (StorageError, ValueError, RecursionError) as error:
        folder.warnings.append(f"{folder.storage.url(entry.path)} is left out: {error}")
        return None


ASK_EACH_POD = 16  # the largest attempt whose pods' records are all read, if pod 0 has no list of them
_NAMED = 4
_BLAME_S = 3600  # a restart may return to the node before it is moved


@dataclass(frozen=True, kw_only=True)
class Swap:
    attempt: int  # the first without those nodes, as an index into those given
    left: tuple[str, ...]
    joined: tuple[str, ...]
    failure: Failure | None  # if one of them was blamed

    @property
    def words(self) -> str:
        what = f"The run lost {_named(self.left)}" + f" and took {_named(self.joined)}" * bool(self.joined)
        if failure := self.failure:
            return f"{what}, after {failure.cause} on {failure.node}: {failure.summary}"
        return f"{what}. No failure was blamed on it: suspect an outage, maintenance, a quarantine or a preemption."


def _named(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - _NAMED} more" * (len(nodes) > _NAMED)
    return f"node{'s' * (len(nodes) > 1)} {', '.join(nodes[:_NAMED])}{more}"


def swaps(folder: RunFolder, attempts: Sequence[Sequence[StartId]], verdicts: Sequence[Failure | None]) -> list[Swap]:
    """`verdicts` go with the attempts. A node has left once a later attempt is known to be whole without it."""
    found, held, blamed = [], set[str](), dict[str, Failure]()
    rosters = folder.map(lambda pods: _nodes(folder, pods), attempts) if len(attempts) > 1 else []
    for index, (nodes, whole) in enumerate(rosters):
        if whole:
            if left := sorted(held - nodes):
                failure = max((blamed[node] for node in left if node in blamed), key=lambda f: f.at, default=None)
                found.append(Swap(attempt=index, left=tuple(left), joined=tuple(sorted(nodes - held)), failure=failure))
            held, began = set(nodes), min(attempts[index]).started_at
            blamed = {node: failure for node, failure in blamed.items() if began - failure.at < _BLAME_S}
        elif not held:
            held = set(nodes)
        # The first pod reports a hang wherever it is.
        if (verdict := verdicts[index]) and verdict.node and verdict.kind != ECHO and verdict.cause != "hang":
            held.add(verdict.node)
            blamed[verdict.node] = verdict
    return found


def _nodes(folder: RunFolder, pods: Sequence[StartId]) -> tuple[set[str], bool]:
    """Those that are known, and whether that is all. Only training counts."""
    first = folder.start(pods[0])
    if not first or not first.run.stages or first.stage != first.run.training_stage.name:
        return set(), False
    nodes, size = list(first.nodes or [first.node]), first.run.training_stage.nodes
    if len(nodes) < size and len(pods) <= ASK_EACH_POD:
        nodes = max(nodes, [start.node for start in map(folder.start, pods) if start], key=len)
    return set(filter(None, nodes)), len(nodes) >= size
