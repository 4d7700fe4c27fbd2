"""What `update` does to the learning rate: starting the decay now, and seeing that a change makes the rate jump."""

import math
from dataclasses import dataclass

from pilothouse.errors import InputError
from pilothouse_pod.spec.curve import curve_of, rate_at
from pilothouse_pod.spec.lengths import MOST_TOKENS, count_of, share_of
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.settings import SETTINGS

_JUMP = 0.005  # of the rate


@dataclass(frozen=True, kw_only=True)
class Jump:
    step: int
    before: float
    after: float
    is_relative: bool  # to the peak, which is the trainer's own

    def __str__(self) -> str:
        unit = " times its peak" if self.is_relative else ""
        return f"the learning rate of step {self.step} jumps from {self.before:.3g} to {self.after:.3g}{unit}"


def jump(before: Run, after: Run, reached: int | None) -> Jump | None:
    """At the step after `reached`. None also where the values do not tell, as for a new batch size."""
    if not (reached and all(map(_has_our_schedule, (before, after))) and before.step_tokens == after.step_tokens):
        return None
    is_relative = curve_of(before).peak is None
    if is_relative != (curve_of(after).peak is None) or reached >= after.steps:
        return None
    was, now = rate_at(before, reached + 1), rate_at(after, reached + 1)
    if math.isclose(was, now, rel_tol=_JUMP):
        return None
    return Jump(step=reached + 1, before=was, after=now, is_relative=is_relative)


def _has_our_schedule(run: Run) -> bool:
    overridden = any(word.lstrip("+").startswith("scheduler.lr_") for word in run.arguments)
    return bool(run.own_steps) and SETTINGS["decay"].works_on(run.engine) and not overridden


def decay_from(run: Run, step: int, over: str | None) -> dict[str, object]:
    """The values with which the rate stays as it is up to `step`, and then falls for as long as planned, or `over`."""
    curve = curve_of(run)
    if not _has_our_schedule(run):
        raise InputError(
            f"--decay-now needs a run of known length on the bridge or smoke engine, with no override of its "
            f"schedule, and {run.name} is not one; set its length and its schedule with --set"
        )
    if curve.shape == "cosine":
        raise InputError(
            f"{run.name} has a cosine schedule, which has been falling since its warm-up; "
            "to end it sooner with no jump in the rate, use `pilothouse branch` with a shorter length"
        )
    step = max(step, math.ceil(curve.warm), run.origin.step + 1)
    falls = curve.falls if curve.shape == "wsd" else run.steps
    if step >= min(falls, run.steps):
        raise InputError(
            f"{run.name} is at or near step {min(falls, run.steps):.0f}, where its rate begins to fall or it ends, so "
            "there is nothing to bring forward; to change its end, set training.tokens or training.steps"
        )
    steps = _steps_of_decay(run, falls, over)
    length = step + steps - (run.origin.step if run.checkpoint.branch else 0)
    values: dict[str, object] = dict.fromkeys(("training.steps", "training.tokens", "training.epochs"))
    values |= {"training.tokens": str(length * run.step_tokens)} if run.tokens else {"training.steps": length}
    if steps:
        values["training.decay"] = str(steps * run.step_tokens)
    if curve.shape != "wsd":
        values["training.schedule"] = "wsd"
    return values


def _steps_of_decay(run: Run, falls: float, over: str | None) -> int:
    """Those that the run makes itself. None, if the whole decay is the next phase."""
    planned = max(round(run.steps - falls), 0)
    if run.phase.later:
        following = run.phase.later[0]
        if share_of(following.get("decay", "")) != 1 or curve_of(run).shape != "wsd":
            raise InputError(
                f"the phase {following['name']} goes on with the schedule of {run.phase.name}, and would find the "
                f"rate at its floor; first give {following['name']} `decay: 1`, or take it out of phases"
            )
        if over:
            raise InputError(
                f"the decay ends with a later phase, so --over cannot give its length; leave it out, and set "
                f"training.tokens of the phase {following['name']}"
            )
        return planned
    if over is None:
        if not planned:
            raise InputError(f"{run.name} has no decay planned; give its length, as in --over 100B")
        return planned
    if not run.step_tokens <= count_of(over) <= MOST_TOKENS:
        raise InputError(
            f"--over {over:.40} is not a number of tokens from one step's {run.step_tokens:,} up; write 500M or 100B"
        )
    return -(-count_of(over) // run.step_tokens)
