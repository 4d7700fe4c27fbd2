"""Lengths as users write them, and those of the later phases that share a run's schedule."""

import math
import re
from typing import NamedTuple

from pilothouse_pod.spec.allocation import Draft

MOST_TOKENS = 10**15
_TOKENS = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?)(?:(e\+?[0-9]{1,2})|([kmbt]))?")
_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


class Stretch(NamedTuple):
    """A phase on a schedule, in the steps of the run that is being resolved."""

    name: str
    first: float  # the steps done before it
    last: float
    decay: str


def count_of(text: str) -> int:
    """500M, 1.5t, 2e12 or 1,000,000. 0 for anything else."""
    number = _TOKENS.fullmatch(re.sub("[_ ]|,(?=[0-9]{3})", "", text.lower()))
    if not number:
        return 0
    digits, exponent, unit = number.groups()
    return int(round(float(digits + (exponent or "")) * _UNITS.get(unit, 1), 3))


def share_of(text: str) -> float:
    """0.2, 1 or 20%. 0 for anything else."""
    number = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+) ?(%?)", text.strip())
    share = float(number[1]) / (100 if number[2] else 1) if number else 0
    return share if share <= 1 else 0


def stretches(draft: Draft) -> list[Stretch]:
    """The run's own, and then those of the phases that go on with its schedule. The run's steps must be known."""
    run = draft.run
    found, step_tokens = [Stretch(run.phase.name, run.origin.step, run.steps, run.decay)], run.step_tokens
    for later in run.phase.later:
        length = int(later.get("sequenceLength", run.preset.seq if run.preset else run.sequence_length))
        batch = int(later.get("globalBatchSize", 0)) or max(round(step_tokens / length), 1)
        step_tokens = batch * length
        steps = int(later.get("steps", 0)) or -(-count_of(later.get("tokens", "")) // step_tokens)
        if "epochs" in later and run.epochs:  # of the same conversations
            sequences = run.own_steps * run.global_batch_size / run.epochs
            steps = math.ceil(round(float(later["epochs"]) * (draft.known.sequences or sequences) / batch, 6))
        first = found[-1].last
        last = first + steps * step_tokens / run.step_tokens
        found.append(Stretch(later["name"], first, last, later.get("decay", "")))
    return found


def scheduled_steps(draft: Draft) -> int:
    """From the run's start to the end of its schedule, or for a plain resume from step 0."""
    run = draft.run
    end = math.ceil(stretches(draft)[-1].last) if run.steps and run.step_tokens else run.steps
    return max(end - run.origin.step, 0) if run.starts_anew else end
