"""What the cases of a matrix compete in: speed, or for a sweep of how they learn, loss."""

import math
import re
from collections.abc import Sequence

from pilothouse.matrix.judging import PASSED, Result

SPEED, LOSS = "speed", "loss"
_OF_LEARNING = re.compile(
    r"(?i)(?<![a-z])(?:min_?)?lr(?![a-z])|learning.?rate|warm.?up|schedule\b|weight.?decay|beta\d|clip.?grad|dropout"
)


def measure_of(results: Sequence[Result], asked: str | None = None) -> str:
    """Unless one is asked for: loss, if cases that train one model equally long differ in how they learn."""
    if asked:
        return asked
    passed = [result for result in results if result.status == PASSED]
    work = [(result.prepared.run.model, max(result.figures.losses, default=0)) for result in passed]
    alike = bool(work) and work.count(work[0]) == len(work)
    if not (alike and passed[0].figures.loss):
        return SPEED
    words = [_words(result) for result in passed]
    differing = set.union(*words) - set.intersection(*words)
    return LOSS if any(_OF_LEARNING.search(word.rpartition("=")[0]) for word in differing) else SPEED


def validated(results: Sequence[Result]) -> bool:
    """Whether validation loss can judge all of them."""
    passed = [result.figures for result in results if result.status == PASSED]
    return bool(passed) and all(figures.final_validation_loss is not None for figures in passed)


def loss_of(result: Result, validation: bool) -> float | None:
    """The last one, which is NaN if the run diverged."""
    losses = result.figures.losses
    last = losses[max(losses)] if losses else None
    return result.figures.final_validation_loss if validation and not math.isnan(last or 0) else last


def _words(result: Result) -> set[str]:
    case = result.prepared.case
    values = {key: case.values.get(key) for key in case.swept}
    return {
        f"{key}={each}" for key, value in values.items() for each in (value if isinstance(value, list) else [value])
    }
