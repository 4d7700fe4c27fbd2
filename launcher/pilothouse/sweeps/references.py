"""What the checks compare with: golden files and baselines. They are read before anything runs."""

import math
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.planning.cost.published import published_for
from pilothouse.sweeps.checks import Baseline, read_golden, write_golden
from pilothouse.sweeps.criteria import PUBLISHED
from pilothouse.sweeps.records import MAX_RECORD_BYTES, Measurement, read_json, require_format
from pilothouse_pod.spec.run import Run


class NoData(Exception):
    """The input is well formed and has nothing to compare with. The check fails."""


def measure(location: str) -> Measurement:
    from pilothouse.report.build import report_for

    return Measurement.of_report(report_for(location).to_json())


class References:
    """Reads each file once. With `record`, the first case to name a golden file writes it and the others compare."""

    def __init__(self, out: Path, record: bool) -> None:
        self._out, self._record = out, record
        self._golden: dict[Path, dict[int, float]] = {}
        self._recorders: dict[Path, str] = {}
        self._stored: dict[str, Any] = {}

    def is_recorded_by(self, path: Path, case: str) -> bool:
        """Whether this case writes the golden file, instead of being compared with it."""
        return self._record and self._recorders.get(path, case) == case

    def record(self, path: Path, case: str, losses: dict[int, float]) -> None:
        if path not in self._recorders:
            write_golden(path, losses)
            self._recorders[path], self._golden[path] = case, read_golden(path)

    def golden(self, path: Path) -> dict[int, float]:
        if path not in self._golden:
            if not _exists(path):
                raise NoData(f"there is no golden file {path}; write it with --record")
            self._golden[path] = read_golden(path)
        if not self._golden[path]:
            raise NoData(f'{path} has no "lm loss" values; write them with --record')
        return self._golden[path]

    def require_replaceable(self, path: Path) -> None:
        """A typing mistake in check.golden must not overwrite some other file."""
        data = read_json(path) if _exists(path) else {}
        has_series = isinstance(data, dict) and any(
            isinstance(each, dict) and "values" in each for each in data.values()
        )
        if data != {} and not has_series:
            raise InputError(f"--record would overwrite {path}, which is not a golden file; choose another path")

    def baseline(self, location: str, case: str, run: Run) -> Baseline:
        if location == PUBLISHED:
            return _published(run)
        if location not in self._stored:
            self._stored[location] = self._read(location)
        stored = self._stored[location]
        if isinstance(stored, dict):
            if case not in stored:
                raise NoData(f"{location} has no case {case} that ran to its end")
            stored = stored[case]
        if not any(0 < (value or 0) < math.inf for value in (stored.tokens_per_s_per_gpu, stored.step_time_s)):
            raise NoData(f"{location} has no throughput")
        return Baseline("the stored run", stored)

    def _read(self, location: str) -> Measurement | dict[str, Measurement]:
        if location.startswith("gs://"):
            return measure(location)
        path = Path(location)
        if not _exists(path):
            raise NoData(f"there is no baseline {path}")
        if (path / "results.json").exists():
            path /= "results.json"
        if path == self._out / "results.json":
            raise InputError(f"the baseline {path} is this run's own result, so it could never fail; copy it elsewhere")
        if path.is_dir():
            return measure(location)
        data = read_json(path, MAX_RECORD_BYTES)
        try:
            if "cases" in data:
                require_format(data, path)
            elif isinstance(data, dict):
                return _figures(data)
            cases = data["cases"] if isinstance(data, dict) else data
            return {case["name"]: _figures(case) for case in cases if case["completed"]}
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(
                f"{path} is not a baseline; give a results.json, a report's JSON or a run folder"
            ) from error


def _figures(data: dict[str, Any]) -> Measurement:
    numbers = {key: float(data[key]) for key in ("tokens_per_s_per_gpu", "step_time_s") if data.get(key) is not None}
    if not all(0 <= number < math.inf for number in numbers.values()):
        raise ValueError("a figure is negative or not finite")
    return Measurement.of_report(numbers)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _published(run: Run) -> Baseline:
    found = published_for(run)
    if not found:
        raise NoData("NVIDIA publishes no figure for this model, task, platform and precision; use a stored run")
    if not found.same_model:
        raise NoData("overrides change the model's shape, so NVIDIA's figure does not apply; use a stored run")
    figures = Measurement(tokens_per_s_per_gpu=found.row.tokens_per_s_per_gpu)
    return Baseline(f"NVIDIA's published figure for {found.label()}", figures)
