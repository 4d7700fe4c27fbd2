"""The four checks, as pure functions of what was measured. A check with no data fails."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pilothouse.matrix.criteria import Tolerance
from pilothouse.matrix.golden import DECIMALS
from pilothouse.matrix.records import Measurement
from pilothouse_pod.speed.figures import figure

Losses = Mapping[int, float]
EXACT = Tolerance()
# Upstream's allowances for runs that are not deterministic.
GOLDEN_TOLERANCE = Tolerance(0.05)
RESTART_TOLERANCE = Tolerance(0.005, relative=True)
# A golden value is rounded to 5 decimals and a logged one to 7 digits, so two equal losses can be half a unit apart.
_ROUNDING = 0.5 * 10**-DECIMALS + 1e-9


@dataclass(frozen=True)
class Verdict:
    check: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Baseline:
    label: str
    figures: Measurement


def no_data(check: str, why: str) -> Verdict:
    return Verdict(check, False, f"no data: {why}")


def check_golden(losses: Losses, golden: Losses, tolerance: Tolerance) -> Verdict:
    if not golden:
        return no_data("golden", "the golden file has no losses")
    return _compare("golden", losses, golden, tolerance, "the golden file", _ROUNDING)


def check_restart(check: str, full: Losses, half: Losses, later: Losses, steps: int, tolerance: Tolerance) -> Verdict:
    """`half` ran to the midpoint and saved; `later` was to go on from there, and should agree with `full`."""
    midpoint = steps // 2
    for losses, which in ((full, "uninterrupted run"), (half, "first half"), (later, "restarted run")):
        if not losses:
            return no_data(check, f"the {which} logged no loss")
    if max(half) != midpoint:
        return Verdict(check, False, f"the first half ended at step {max(half)}, not at the midpoint, step {midpoint}")
    # A run that finds no checkpoint starts again, and a deterministic one then repeats every loss.
    if min(later) != midpoint + 1:
        began = f"the restarted run began at step {min(later)}, not {midpoint + 1}"
        return Verdict(check, False, f"{began}, so it did not start from the midpoint checkpoint")
    if missing := [step for step in range(midpoint + 1, steps + 1) if step not in full]:
        return no_data(check, f"the uninterrupted run logged no loss at step {missing[0]}")
    expected = {step: full[step] for step in range(midpoint + 1, steps + 1)}
    return _compare(check, later, expected, tolerance, "the uninterrupted run", 0.0)


def _compare(check: str, actual: Losses, expected: Losses, tolerance: Tolerance, source: str, slack: float) -> Verdict:
    steps = sorted(expected)
    if missing := [step for step in steps if step not in actual]:
        more = f", or at {len(missing) - 1} later steps of {source}" if len(missing) > 1 else ""
        return no_data(check, f"the run logged no loss at step {missing[0]}{more}")
    gaps = {step: abs(actual[step] - expected[step]) for step in steps}
    allowed = {step: max(slack, tolerance.around(expected[step]) * (1 + 1e-9)) for step in steps}
    if wrong := [step for step in steps if not (math.isfinite(gaps[step]) and gaps[step] <= allowed[step])]:
        first = f"step {wrong[0]} has loss {actual[wrong[0]]:.7g} and {source} {expected[wrong[0]]:.7g}"
        return Verdict(check, False, f"{len(wrong)} of {len(steps)} losses do not match {tolerance}: {first}")
    largest = f"; the largest difference is {max(gaps.values()):.2g}" if tolerance.amount else ""
    return Verdict(check, True, f"{len(steps)} losses of steps {steps[0]} to {steps[-1]} match {tolerance}{largest}")


def check_throughput(measured: Measurement, baseline: Baseline, floor: float) -> Verdict:
    """By tokens, or by step time where one side does not know its tokens, as with a script that names no model."""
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
    return Verdict("throughput", ratio >= floor * (1 - 1e-9), detail)
