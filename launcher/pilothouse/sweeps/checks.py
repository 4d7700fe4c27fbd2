"""The golden, resume, reshard and throughput checks, and the golden files. A check with no data fails.

Of Megatron-LM's two golden formats, the older lists every `step_interval`-th value and counts from 0, and the newer
maps steps to values. Only the `lm loss` series is read.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.sweeps.criteria import Tolerance
from pilothouse.sweeps.records import Measurement, read_json, write_file
from pilothouse_pod.telemetry.throughput import figure

Losses = Mapping[int, float]
EXACT = Tolerance()
# Megatron-LM's tolerances for runs that are not deterministic.
GOLDEN_TOLERANCE = Tolerance(0.05)
RESTART_TOLERANCE = Tolerance(0.005, relative=True)
SERIES = "lm loss"
DECIMALS = 5
_SHAPE = '{"lm loss": {"values": {"1": 10.9, "5": 10.8}}}'
# A golden value is rounded to 5 decimals and a logged one to 7 digits, so two equal losses can be half a unit apart.
_ROUNDING = 0.5 * 10**-DECIMALS + 1e-9


@dataclass(frozen=True)
class CaseCheckResult:
    check: str
    passed: bool
    detail: str
    recorded: bool = False  # --record wrote the golden file, so nothing was compared


@dataclass(frozen=True)
class Baseline:
    label: str
    figures: Measurement


def no_data(check: str, why: str) -> CaseCheckResult:
    return CaseCheckResult(check, False, f"no data: {why}")


def check_golden(losses: Losses, golden: Losses, tolerance: Tolerance) -> CaseCheckResult:
    if not golden:
        return no_data("golden", "the golden file has no losses")
    return _compare("golden", losses, golden, tolerance, "the golden file", _ROUNDING)


def check_restart(
    check: str, full: Losses, half: Losses, later: Losses, steps: int, tolerance: Tolerance
) -> CaseCheckResult:
    """`half` ran to the midpoint and saved; `later` was to go on from there, and should agree with `full`."""
    midpoint = steps // 2
    for losses, which in ((full, "uninterrupted run"), (half, "first half"), (later, "restarted run")):
        if not losses:
            return no_data(check, f"the {which} logged no loss")
    if max(half) != midpoint:
        return CaseCheckResult(
            check, False, f"the first half ended at step {max(half)}, not at the midpoint, step {midpoint}"
        )
    # A run that finds no checkpoint starts again, and a deterministic one then repeats every loss.
    if min(later) != midpoint + 1:
        began = f"the restarted run began at step {min(later)}, not {midpoint + 1}"
        return CaseCheckResult(check, False, f"{began}, so it did not start from the midpoint checkpoint")
    missing = [step for step in range(midpoint + 1, steps + 1) if step not in full]
    if missing:
        return no_data(check, f"the uninterrupted run logged no loss at step {missing[0]}")
    expected = {step: full[step] for step in range(midpoint + 1, steps + 1)}
    return _compare(check, later, expected, tolerance, "the uninterrupted run", 0.0)


def _compare(
    check: str, actual: Losses, expected: Losses, tolerance: Tolerance, source: str, slack: float
) -> CaseCheckResult:
    steps = sorted(expected)
    missing = [step for step in steps if step not in actual]
    if missing:
        more = f", or at {len(missing) - 1} later steps of {source}" if len(missing) > 1 else ""
        return no_data(check, f"the run logged no loss at step {missing[0]}{more}")
    gaps = {step: abs(actual[step] - expected[step]) for step in steps}
    allowed = {step: max(slack, tolerance.around(expected[step]) * (1 + 1e-9)) for step in steps}
    wrong = [step for step in steps if not (math.isfinite(gaps[step]) and gaps[step] <= allowed[step])]
    if wrong:
        first = f"step {wrong[0]} has loss {actual[wrong[0]]:.7g} and {source} {expected[wrong[0]]:.7g}"
        return CaseCheckResult(check, False, f"{len(wrong)} of {len(steps)} losses do not match {tolerance}: {first}")
    largest = f"; the largest difference is {max(gaps.values()):.2g}" if tolerance.amount else ""
    return CaseCheckResult(
        check, True, f"{len(steps)} losses of steps {steps[0]} to {steps[-1]} match {tolerance}{largest}"
    )


def check_throughput(measured: Measurement, baseline: Baseline, floor: float) -> CaseCheckResult:
    """Compares tokens per second, or step times if one side has no token count, as a script may not."""
    ours, theirs = measured, baseline.figures
    if ours.tokens_per_s_per_gpu and theirs.tokens_per_s_per_gpu:
        ratio = ours.tokens_per_s_per_gpu / theirs.tokens_per_s_per_gpu
        figures = f"{figure(ours.tokens_per_s_per_gpu)} tokens/s/GPU against {figure(theirs.tokens_per_s_per_gpu)}"
    elif ours.step_time_s and theirs.step_time_s:
        ratio = theirs.step_time_s / ours.step_time_s
        figures = f"{figure(ours.step_time_s)} s a step against {figure(theirs.step_time_s)} s"
    elif ours.step_time_s or ours.tokens_per_s_per_gpu:
        return no_data("throughput", f"the run and {baseline.label} have no figure in common")
    else:
        return no_data("throughput", "the run logged no step times after its warm-up")
    detail = f"{ratio:.1%} of {baseline.label} ({figures}); the floor is {floor * 100:g}%"
    return CaseCheckResult("throughput", ratio >= floor * (1 - 1e-9), detail)


def read_golden(path: Path) -> dict[int, float]:
    """Loss by step. Empty if the file has none, as with Megatron-LM's placeholders and its inference tests."""
    return parse_golden(read_json(path), str(path))


def parse_golden(data: Any, source: str) -> dict[int, float]:
    if not isinstance(data, dict):
        raise InputError(f"{source} is not a golden file, which looks like {_SHAPE}")
    if SERIES not in data:
        return {}
    series = data[SERIES]
    values = series.get("values") if isinstance(series, dict) else None
    if isinstance(values, list):
        first = _whole_number(series.get("start_step"), 0, "start_step", source) or 1
        interval = _whole_number(series.get("step_interval"), 1, "step_interval", source)
        by_step = {first + index * interval: value for index, value in enumerate(values)}
    elif isinstance(values, dict):
        by_step = {_whole_number(step, 1, "the step", source): value for step, value in values.items()}
    else:
        raise InputError(f'{source}: "{SERIES}" has no "values" list or map; a golden file looks like {_SHAPE}')
    losses = {step: _loss(by_step[step], step, source) for step in sorted(by_step)}
    # Megatron-LM writes "nan" for a step that its run did not log.
    return {step: loss for step, loss in losses.items() if not math.isnan(loss)}


def _whole_number(value: Any, least: int, what: str, source: str) -> int:
    number = _number(value)
    if number is None or not number.is_integer() or number < least:
        raise InputError(f"{source}: {what} {value!r:.40} is not a whole number of {least} or more; correct it")
    return int(number)


def _loss(value: Any, step: int, source: str) -> float:
    number = _number(value)
    if number is None or math.isinf(number):
        raise InputError(f"{source}: the loss {value!r:.40} of step {step} is not a number such as 10.9; correct it")
    return number


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def write_golden(path: Path, losses: Mapping[int, float]) -> None:
    """Write the newer format, which Megatron-LM's own tests can read."""
    steps = sorted(losses)
    series = {
        "start_step": steps[0],
        "end_step": steps[-1],
        "step_interval": math.gcd(*(step - steps[0] for step in steps)) or 1,
        "values": {str(step): round(losses[step], DECIMALS) for step in steps},
    }
    write_file(path, json.dumps({SERIES: series}, indent=4) + "\n")
