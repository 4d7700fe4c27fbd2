"""Reading an artifact folder, local or in a bucket, finished or still growing.

A file that cannot be read adds a line to `warnings`, and the rest is still read. logs/segments.py reads the pods' logs.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pilothouse.clients.storage import PARALLEL, Storage, StorageError, StoredFile, open_storage
from pilothouse.errors import InputError
from pilothouse_pod.records import artifact_format, data_order, exit_codes, jsonform
from pilothouse_pod.records.artifact_format import EXIT_FILE, FILES_FOLDER, FORMAT, START_FILE, Exit, Start, StartId
from pilothouse_pod.records.data_order import ORDER_FILE, DataOrder
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.records.survey import FORMAT as SURVEY_FORMAT
from pilothouse_pod.records.survey import SURVEY_FILE, Survey

T = TypeVar("T")
R = TypeVar("R")
PODS = "pods"
MAX_RECORD_BYTES = 4 * 2**20  # start.json and exit.json
MAX_SURVEY_BYTES = 64 * 2**20
MAX_ORDER_BYTES = 2**30
_FAR_FUTURE = 1e11


class RunFolder:
    """The folder as one listing of pods/ saw it. Open it again to see what has been added since."""

    def __init__(self, storage: Storage, *, only_first_pods: bool = False) -> None:
        """With `only_first_pods` it lists pod 0 of each stage, which is quick and enough to learn a run's settings."""
        self.storage = storage
        self.location = storage.location
        self.warnings: list[str] = []
        self._files: dict[StartId, dict[str, StoredFile]] = {}
        self._records: dict[str, Any] = {}
        by_folder: dict[tuple[str, ...], dict[str, StoredFile]] = {}
        # Only pods/ is listed: checkpoints beside it may be millions of objects.
        if only_first_pods:
            pods = storage.children(PODS)[0]
            listings = [storage.walk(path) for path in [path for path in pods if path.endswith("-0000")] or pods]
        else:
            listings = [storage.walk_wide(PODS)]
        for entry in itertools.chain(*listings):
            *folder, name = entry.path.split("/", 3)
            by_folder.setdefault(tuple(folder), {})[name] = entry
        for parts, files in by_folder.items():
            start = StartId.of("/".join(parts))
            if start:
                self._files.setdefault(start, {}).update(files)
        self.starts = sorted(self._files)  # oldest first; empty if this is no run folder

    @classmethod
    def open(cls, location: str | Path, *, only_first_pods: bool = False) -> "RunFolder":
        return cls(open_storage(location), only_first_pods=only_first_pods)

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

    def first_start(self, pods: Iterable[StartId]) -> Start | None:
        """The first of these pods' records that can be read. All pods of an attempt hold the same run."""
        return next(filter(None, map(self.start, pods)), None)

    def pod_and_node(self, start: StartId) -> tuple[str, str]:
        """Their names, or empty ones. This is ten times quicker than reading the whole record."""
        entry = self._files[start].get(START_FILE)
        if entry and entry.path not in self._records and entry.size <= MAX_RECORD_BYTES:
            with contextlib.suppress(StorageError, ValueError, RecursionError, TypeError, KeyError):
                data = json.loads(self.storage.read(entry.path))
                if isinstance(data["pod"], str) and isinstance(data["node"], str):
                    return data["pod"], data["node"]
        record = self.start(start)
        return (record.pod, record.node) if record else ("", "")

    def exit(self, start: StartId) -> Exit | None:
        """None while the pod runs, or if it was killed outright."""
        return self._record(Exit, start, EXIT_FILE)

    def follows_training(self, pods: list[StartId]) -> bool:
        """Whether this is an attempt of the export, in a release that trains. It starts once that has succeeded."""
        record = self.first_start(pods) if pods[0].stage == "export" else None
        return bool(record and any(stage.trains for stage in record.run.stages))

    def will_restart(self, start: StartId) -> bool:
        """Whether a failed start's JobSet has a restart left.

        A pod knows how many restarts there were, but not how many of them were free, so its own "no" may be wrong.
        """
        ended, began = self.exit(start), self.start(start)
        if ended and ended.will_restart:
            return True
        if not ended or not began or ended.outcome != "failed":
            return False
        max_restarts = began.run.resilience.max_restarts
        # Counting the free restarts takes a read for each attempt, so first see whether it can matter.
        if not exit_codes.restarts(ended.code, 0, max_restarts=max_restarts):
            return False
        free = self._free_restarts(start, began)
        return free > 0 and exit_codes.restarts(ended.code, began.restart_attempt - free, max_restarts=max_restarts)

    def _free_restarts(self, start: StartId, began: Start) -> int:
        """How many earlier attempts of the same JobSet were interrupted, which costs no restart."""
        earlier = []
        for pods in self.attempts(start.stage) if began.run.has_jobset_for_each_stage else attempts_of(self):
            earlier += [pod for pod in (pods[0], pods[-1]) if pod < start]
        exits = zip(earlier, self.map(self.exit, earlier), strict=True)
        interrupted = [pod for pod, ended in exits if ended and ended.code == exit_codes.INTERRUPTED]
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

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _record(self, kind: type[T], start: StartId, name: str) -> T | None:
        entry = self._files[start].get(name)
        if entry is None:
            return None
        if entry.path not in self._records:
            self._records[entry.path] = self._load(kind, entry)
        record: T | None = self._records[entry.path]
        return record

    def _load(self, kind: type[T], entry: StoredFile) -> T | None:
        url = self.storage.url(entry.path)
        try:
            if entry.size > MAX_RECORD_BYTES:
                raise StorageError(f"{url} is larger than the limit of {MAX_RECORD_BYTES:,} bytes, and is left out")
            stored, redactor = self.storage.read(entry.path), Redactor({})
            data = json.loads(stored, parse_constant=_refuse_constant)
            if redactor.data(stored) != stored:  # an earlier release masked less
                data = redactor.tree(data)
            version = data.get("format") if isinstance(data, dict) else None
            if isinstance(version, int) and version > FORMAT:
                raise InputError(
                    f"{self.location} has artifact format {version}, and this release reads up to {FORMAT}; "
                    "upgrade Pilothouse"
                )
            record = jsonform.load(kind, data)
            if not all(0 <= getattr(record, name, 0) < _FAR_FUTURE for name in ("started_at", "finished_at")):
                raise ValueError("its time is not a valid date")
            return record
        except StorageError as error:
            self.warn(str(error))
        except (ValueError, RecursionError) as error:
            self.warn(f"{url} is cut short or damaged, and is left out ({error})")
        return None


def attempts_of(folder: RunFolder) -> list[list[StartId]]:
    """The attempts of all stages, oldest first."""
    attempts = []
    for stage in folder.stages:
        attempts += folder.attempts(stage)
    return sorted(attempts, key=min)


def read_survey(folder: RunFolder, first_pod: StartId) -> Survey | None:
    """The probe's measurements, if the pod stored any. A file that cannot be read adds to the folder's warnings."""
    entry = folder.files(first_pod).get(f"{FILES_FOLDER}/{SURVEY_FILE}")
    if entry is None:
        return None
    try:
        if entry.size > MAX_SURVEY_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_SURVEY_BYTES:,} bytes")
        survey = jsonform.load(Survey, json.loads(folder.storage.read(entry.path)))
        if survey.format > SURVEY_FORMAT:
            raise ValueError(f"it has format {survey.format}; upgrade Pilothouse")
        for trial in survey.trials:
            if not all(type(value) in (int, float) and 0 < value < 1e15 for value in trial.figures.values()):
                raise ValueError("one of its figures is not a valid speed")
        return survey
    except (StorageError, ValueError, RecursionError) as error:
        folder.warn(f"{folder.storage.url(entry.path)} is left out: {error}")
        return None


def read_data_order(folder: RunFolder, attempts: Iterable[list[StartId]]) -> DataOrder | None:
    """That of the newest of these attempts of training that has stored one. It covers the earlier steps too."""
    for pods in reversed(list(attempts)):
        if entry := folder.files(pods[0]).get(f"{FILES_FOLDER}/{ORDER_FILE}"):
            try:
                if entry.size > MAX_ORDER_BYTES:
                    raise ValueError(f"it is larger than the limit of {MAX_ORDER_BYTES:,} bytes")
                return data_order.parse(folder.storage.read(entry.path))
            except (StorageError, ValueError, RecursionError) as error:
                folder.warn(f"{folder.storage.url(entry.path)} is left out: {error}")
                return None
    return None


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")
