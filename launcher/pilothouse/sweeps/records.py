"""What a matrix keeps about its runs, in OUT/cases/. This is stored data: later releases must read it.

Verdicts are not kept. They are worked out again from these measurements, so a changed check costs no run.
"""

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError, PilothouseError
from pilothouse.text import read_text
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.whole_file import replacing

FORMAT = 1
MAX_RECORD_BYTES = 256 * 2**20
MAX_JSON_BYTES = 16 * 2**20  # Megatron-LM's largest golden file has 3 MB
STARTED, SUCCEEDED, FAILED = "started", "succeeded", "failed"


@dataclass(frozen=True, kw_only=True)
class Measurement:
    loss: dict[str, float | None] = field(default_factory=dict)  # by step; None where it was not finite
    step_time_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None
    final_validation_loss: float | None = None

    @property
    def losses(self) -> dict[int, float]:
        return {int(step): math.nan if value is None else value for step, value in self.loss.items()}

    @classmethod
    def of_report(cls, report: dict[str, Any]) -> "Measurement":
        """From the JSON of `pilothouse report`, or of a case in results.json."""
        figures = {item.name: report.get(item.name) for item in dataclasses.fields(cls)}
        loss = figures.pop("loss") or {}
        return jsonform.load(cls, {**figures, "loss": {str(step): value for step, value in loss.items()}})


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    phase: str
    release: str
    state: str = STARTED
    reason: str = ""  # why it failed
    cluster: str = ""  # CONTEXT/NAMESPACE for as long as its release may exist
    artifacts: str = ""  # a folder or a gs:// URL; empty if the run has none
    checkpoints: str = ""  # as the pods see it
    started_at: float = 0.0
    finished_at: float = 0.0
    measurement: Measurement | None = None
    unread: str = ""  # why there is no measurement


@dataclass(frozen=True, kw_only=True)
class CaseRecord:
    format: int = FORMAT
    matrix: str
    name: str
    release: str
    fingerprint: str
    runs: tuple[RunRecord, ...] = ()

    def run(self, phase: str) -> RunRecord | None:
        return next((run for run in self.runs if run.phase == phase), None)

    def without(self, phase: str) -> "CaseRecord":
        return dataclasses.replace(self, runs=tuple(run for run in self.runs if run.phase != phase))

    def with_run(self, run: RunRecord) -> "CaseRecord":
        return dataclasses.replace(self, runs=(*self.without(run.phase).runs, run))


def require_format(data: Any, path: Path) -> None:
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format version")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}; upgrade Pilothouse")


class RecordFolder:
    """One file for each case, written before a release is installed and after it is removed."""

    def __init__(self, out: Path, matrix: str) -> None:
        self._folder = out / "cases"
        self.records = {record.name: record for record in map(_read, sorted(self._folder.glob("*.json")))}
        other = next((record.matrix for record in self.records.values() if record.matrix != matrix), None)
        if other:
            raise InputError(f"{out} holds the results of the matrix {other}, not {matrix}; choose another --out")

    def save(self, record: CaseRecord) -> None:
        write_file(self._folder / f"{record.release}.json", jsonform.dump(record).decode())
        self.records[record.name] = record

    def redefine(self, blank: CaseRecord) -> None:
        """For a case whose definition has changed: archives its runs, and restores any of the new definition.

        So running once with an option forgotten loses no results.
        """

        def archived(record: CaseRecord) -> Path:
            return self._folder / "earlier" / record.fingerprint[:16] / f"{record.release}.json"

        old = self.records[blank.name]
        if old.runs:
            write_file(archived(old), jsonform.dump(old).decode())
        self.save(_read(archived(blank)) if archived(blank).exists() else blank)


def _read(path: Path) -> CaseRecord:
    try:
        data = read_json(path, MAX_RECORD_BYTES)
        require_format(data, path)
        record = jsonform.load(CaseRecord, data)
        if record.release != path.stem or not re.fullmatch("[0-9a-f]*", record.fingerprint):
            raise ValueError("its release or its fingerprint is wrong")
        for run in record.runs:
            if run.measurement:
                sum(run.measurement.losses.values())  # raises on a step or a loss that is no number
        return record
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); delete it to run its case again") from error


@contextlib.contextmanager
def open_records(out: Path, matrix: str) -> Iterator[RecordFolder]:
    """Holds the folder's lock, which the system releases however the process ends."""
    try:
        has_results = any((out / name).exists() for name in ("results.json", "junit.xml", "index.html"))
        if has_results and not (out / "cases").is_dir():
            raise InputError(f"{out} holds other results, which this matrix would overwrite; choose another --out")
        (out / "cases").mkdir(parents=True, exist_ok=True)
        lock = (out / "cases" / ".lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}; choose another --out") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another `pilothouse matrix` is using {out}; wait, or choose another --out") from error
        yield RecordFolder(out, matrix)


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> Any:
    """The file's value. An empty file reads as an empty object."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InputError(f"{path} repeats the key {key!r:.40}, which would drop the first; keep one")
            found[key] = value
        return found

    try:
        return json.loads(read_text(path, limit).strip() or "{}", object_pairs_hook=unique)
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be read; check that it is the right file") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise PilothouseError(f"cannot write {path}: {error.strerror}") from error
