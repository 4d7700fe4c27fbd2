"""`--min-ratio`: whether a run is fast enough to accept the cluster that it ran on."""

import math
from dataclasses import dataclass

from pilothouse.errors import InputError
from pilothouse.report.history import FAILED, INTERRUPTED, RUNNING
from pilothouse.report.model import RunReport


@dataclass(frozen=True)
class RatioCheck:
    min_ratio: float
    passed: bool
    reason: str


def parse_ratio(text: str) -> float:
    """0.95 or 95%."""
    word = text.strip()
    try:
        ratio = float(word.removesuffix("%").replace(",", ".")) / (100 if word.endswith("%") else 1)
    except ValueError:
        ratio = math.nan
    if not 0 < ratio <= 5:
        raise InputError(f"--min-ratio {text} is not a share of the published figure; write it as 0.95 or 95%")
    return ratio


def accept(report: RunReport, min_ratio: float) -> RatioCheck:
    obstacle, ratio = _obstacle(report), report.ratio
    if obstacle or ratio is None:
        return RatioCheck(min_ratio, False, f"Not accepted: the ratio cannot be judged, because {obstacle}.")
    so_far = " so far" if report.status == RUNNING else ""
    if ratio < min_ratio:
        return RatioCheck(min_ratio, False, f"Not accepted: the ratio{so_far}, {ratio:.4f}, is below {min_ratio:g}.")
    sustained = report.sustained_ratio or ratio
    if sustained < min_ratio:
        both = (
            f"the ratio{so_far} is {ratio:.4f} at the median step, but sustained over all steps it is {sustained:.4f}"
        )
        return RatioCheck(min_ratio, False, f"Not accepted: {both}, which is below {min_ratio:g}.")
    return RatioCheck(min_ratio, True, f"Accepted: the ratio{so_far}, {ratio:.4f}, is at least {min_ratio:g}.")


def _obstacle(report: RunReport) -> str:
    """Why the run's ratio says nothing about the cluster. Empty if it does."""
    checks = (
        (report.phases, "each phase of a programme has its own speed (name one phase)"),
        (report.status == FAILED or report.history.failure, "the run failed"),
        (report.status == INTERRUPTED, "the run was interrupted"),
        (report.history.silent_s, "the run has stopped writing without ending"),
        (report.speed.step_time_s is None, "the run has no step after its warm-up"),
        (report.speed.tokens_per_s_per_gpu is None, "the run's settings are unknown (give --recipe)"),
        (report.published is None, "NVIDIA has published no figure for this model, system and precision"),
        (report.ratio is None, "the model's shape was changed"),
        ((report.speed.mfu or 0) > 1, "the figures exceed the GPU's peak"),
        (
            math.isnan(report.final_loss or 0),
            "the last loss is NaN, and a run that has diverged may run at another speed",
        ),
    )
    return next((reason for applies, reason in checks if applies), "")
