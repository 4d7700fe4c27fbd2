"""A case's `check.*` keys: what it must show to pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.sweeps.cases import Case
from pilothouse.sweeps.keys import RESHARD_SIZES, is_check, setting_names
from pilothouse.text import at_home
from pilothouse.values.flags import FALSE, TRUE
from pilothouse_pod.records.formatting import did_you_mean

PUBLISHED = "published"
DEFAULT_FLOOR = 0.95
# A script reads these itself. With a recipe they mean the same as in Megatron-LM.
UPSTREAM_KEYS = {
    "ckpt_resume": "check.resume",
    **{f"reshard_{size}_size": f"check.reshard.{size}" for size in ("tp", "pp", "ep")},
}
NONDETERMINISTIC = "allow_nondeterministic"


@dataclass(frozen=True)
class Tolerance:
    amount: float = 0.0
    relative: bool = False

    def around(self, expected: float) -> float:
        return self.amount * abs(expected) if self.relative else self.amount

    def __str__(self) -> str:
        if not self.amount:
            return "exactly"
        return f"within {self.amount * 100:g}%" if self.relative else f"within {self.amount:g}"


@dataclass(frozen=True, kw_only=True)
class Criteria:
    golden: Path | None = None
    resume: bool = False
    reshard: dict[str, int] = field(default_factory=dict)
    baseline: str = ""  # PUBLISHED, a gs:// URL or a path
    floor: float = DEFAULT_FLOOR
    tolerance: Tolerance | None = None  # None: exact if the run is deterministic, else the check's default
    nondeterministic: bool = False

    @property
    def restarts(self) -> bool:
        return self.resume or bool(self.reshard)

    @property
    def names(self) -> list[str]:
        asked = {"golden": self.golden, "resume": self.resume, "reshard": self.reshard, "throughput": self.baseline}
        return [name for name, value in asked.items() if value]


def criteria_of(case: Case, folder: Path) -> Criteria:
    """Paths are relative to `folder`, the matrix file's."""
    given = {ours: case.values.get(theirs) for theirs, ours in UPSTREAM_KEYS.items() if case.recipe}
    given |= {key: value for key, value in case.values.items() if is_check(key)}
    given = {key: value for key, value in given.items() if value is not None and value != ""}
    _refuse_unknown(given)
    golden = _location(given, "check.golden", f"golden/{case.name}.json")
    baseline = _location(given, "check.throughput", PUBLISHED)
    if golden.startswith("gs://"):
        raise InputError(f"check.golden={golden} is in a bucket; keep golden files beside the matrix")
    is_path = baseline and baseline != PUBLISHED and not baseline.startswith("gs://")
    reshard_keys = {size: f"check.reshard.{size}" for size in RESHARD_SIZES}
    criteria = Criteria(
        golden=_path(folder, golden) if golden else None,
        resume=_switch("check.resume", given.get("check.resume")),
        reshard={size: whole_number(key, given[key]) for size, key in reshard_keys.items() if key in given},
        baseline=str(_path(folder, baseline)) if is_path else baseline,
        floor=_floor(given.get("check.floor", DEFAULT_FLOOR)),
        tolerance=_tolerance(given["check.tolerance"]) if "check.tolerance" in given else None,
        nondeterministic=_switch(NONDETERMINISTIC, case.values.get(NONDETERMINISTIC)),
    )
    if criteria.restarts and case.script:
        raise InputError("check.resume and check.reshard need a recipe; a script has to restart and compare by itself")
    # These two are refused only in a row. In `spec` they are defaults for the rows that have the check.
    if "check.floor" in case.swept and "check.floor" in given and not baseline:
        raise InputError("check.floor has nothing to be relative to; set check.throughput")
    if "check.tolerance" in case.swept and criteria.tolerance and not (golden or criteria.restarts):
        raise InputError("check.tolerance has no losses to compare; set check.golden, check.resume or check.reshard")
    return criteria


def _refuse_unknown(given: Mapping[str, Any]) -> None:
    known = [key for key in setting_names() if is_check(key)]
    for key, value in given.items():
        if key == "check.reshard" and value:
            raise InputError(
                f"check.reshard={value!r:.40} names no layout; write the new sizes, as in {{tp: 1, pp: 4}}"
            )
        if key not in (*known, "check.reshard"):
            raise InputError(f"{key} is not a check; " + (did_you_mean(key, known) or f"use {', '.join(known)}"))


def _path(folder: Path, text: str) -> Path:
    try:
        return (folder / at_home(text.replace("\\", "/"))).resolve()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{text!r:.80} is not a path: {error}") from error


def _switch(key: str, value: Any) -> bool:
    word = str(value or False).strip().lower()
    if word not in (*TRUE, *FALSE):
        raise InputError(f"{key}={value!r:.40} is neither true nor false; write one of them")
    return word in TRUE


def _location(given: Mapping[str, Any], key: str, usual: str) -> str:
    """A location, where true stands for the usual one."""
    value = given.get(key, False)
    word = str(value).strip()
    if word.lower() in (*TRUE, *FALSE):
        return usual if word.lower() in TRUE else ""
    if not isinstance(value, str):
        raise InputError(f"{key}={value!r:.40} is not a path; write a path, or true for {usual}")
    return PUBLISHED if word.lower() == PUBLISHED else word


def whole_number(key: str, value: Any) -> int:
    number, percent = _number(value)
    if percent or not (number >= 1 and number.is_integer()):
        raise InputError(f"{key}={value!r:.40} is not a whole number of 1 or more; correct it")
    return int(number)


def _number(value: Any) -> tuple[float, bool]:
    """The number, or NaN, and whether it was a percentage."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return math.nan, False
    return (number / 100, True) if text.endswith("%") else (number, False)


def _floor(value: Any) -> float:
    number, percent = _number(value)
    if not 0 < number <= (100 if percent else 10):
        raise InputError(f"check.floor={value!r:.40} is not a share of the baseline; write it as 0.95 or 95%")
    return number


def _tolerance(value: Any) -> Tolerance:
    number, percent = (0.0, False) if str(value).lower() == "exact" else _number(value)
    if not 0 <= number < math.inf:
        raise InputError(f"check.tolerance={value!r:.40} is not a tolerance; write 0.05, 0.5% or exact")
    return Tolerance(number, percent)
