"""The schedule of the learning rate, where a run goes on from another, has later phases, or says where it decays.

Megatron's scheduler gives the rates in training. `rate_on` has its formulas, to find where a branch begins.
"""

import contextlib
import math
from dataclasses import replace

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.laws import TINY_RATE
from pilothouse_pod.spec.lengths import MOST_TOKENS, Stretch, count_of, share_of, stretches
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import OPTIMIZER, Curve, Run
from pilothouse_pod.spec.settings import SETTINGS

_JUMP = 0.002  # of the rate; rounding to whole steps gives less
_OVERRIDES = ("scheduler.lr_warmup", "scheduler.lr_decay", "scheduler.lr_wsd_decay_iters")


def warmup_steps(run: Run) -> int:
    """By default below the number of steps, which Megatron's scheduler insists on."""
    if run.warmup_steps is not None:
        return run.warmup_steps
    if engine_of(run).synthetic:
        return 2
    if run.mode == "train":
        return min(max(run.steps // 100, 1), 2000, run.steps - 1)
    return min(10, run.steps // 5)


def peak_of(run: Run) -> float | None:
    """None if only the trainer knows. An override beats the value."""
    by_default = TINY_RATE if engine_of(run).synthetic and run.model and not run.model.config else None
    return _overridden(run, "optimizer.lr", by_default if run.learning_rate is None else run.learning_rate)


def floor_of(run: Run) -> float:
    floor = _overridden(run, "optimizer.min_lr", run.min_learning_rate)
    if floor is not None:
        return floor
    return (peak_of(run) or 0) / 10 if run.task == "pretrain" and engine_of(run).megatron else 0.0


def _overridden(run: Run, key: str, otherwise: float | None) -> float | None:
    with contextlib.suppress(KeyError, ValueError):
        return float(assignments(run.arguments)[key])
    return otherwise


def curve_of(run: Run) -> Curve:
    if run.curve:
        return run.curve
    shape, warm = run.schedule or engine_of(run).default_schedule, warmup_steps(run)
    falls = run.steps - max(run.steps // 10, 1) if shape == "wsd" else warm
    return Curve(shape=shape, peak=peak_of(run), floor=floor_of(run), warm=warm, falls=falls, end=run.steps)


def rate_on(curve: Curve, done: float) -> float:
    """Of the step after these. A share of the peak, if that is the trainer's."""
    peak = 1.0 if curve.peak is None else curve.peak
    if done < curve.warm:
        return peak * (done - curve.begin) / (curve.warm - curve.begin)
    if curve.shape == "constant" or done <= curve.falls:
        return peak
    left = max(curve.end - done, 0) / (curve.end - curve.falls) if curve.end > curve.falls else 0.0
    left = (1 - math.cos(math.pi * left)) / 2 if curve.shape == "cosine" else left
    return curve.floor + (peak - curve.floor) * left


def rate_at(run: Run, step: int) -> float:
    return rate_on(curve_of(run), step - 1)


def resolve_shape(draft: Draft) -> None:
    run, inherited = draft.run, draft.run.origin.curve if draft.run.follows_schedule else None
    for text in filter(None, (run.decay, run.phase.decay)):
        if not (share_of(text) or 1 < count_of(text) <= MOST_TOKENS):
            draft.refuse(f"training.decay={text} is no share above 0 and no number of tokens; write 0.2, 1 or 100B")
    if run.decay and run.schedule not in ("", "wsd"):
        draft.refuse(f"training.decay says where wsd falls, and training.schedule is {run.schedule}; set that to wsd")
    elif not run.schedule and inherited and not run.decay:
        draft.set(schedule="" if inherited.shape == engine_of(run).default_schedule else inherited.shape)
    elif not run.schedule and (run.decay or run.phase.decay or any("decay" in each for each in run.phase.later)):
        draft.set(schedule="wsd")


def resolve_curve(draft: Draft) -> None:
    run = draft.run
    is_asked = run.starts_anew or run.decay or run.phase.decay or run.phase.later
    if not (is_asked or run.origin.step) or not (run.own_steps and SETTINGS["decay"].works_on(run.engine)):
        return
    if overrides := [key for key in assignments(run.arguments) if key.startswith(_OVERRIDES)]:
        if is_asked:
            draft.refuse(
                f"the override {overrides[0]} would break the schedule of a phase, a branch or training.decay; "
                "use training.schedule, .warmupSteps and .decay"
            )
        return
    start, plain = run.origin.step, curve_of(run)
    before = _in_own_steps(run) if run.follows_schedule or run.decay else None
    if before:
        curve = replace(plain, begin=before.begin, warm=before.warm)
    else:
        begin = start if run.checkpoint.inherit == OPTIMIZER else 0
        curve = replace(plain, begin=begin, warm=begin + plain.warm)
    if before and _ends_with_its_parent(run, curve):
        curve = replace(before, peak=curve.peak, floor=curve.floor)
    elif before and start >= before.warm and run.follows_schedule and _has_own_rate(run, before):
        curve = _with_decay(draft, replace(curve, begin=start, warm=start), None)
    else:
        curve = _with_decay(draft, curve, before)
    if before and ((run.follows_schedule and "learningRate" not in run.asked) or curve.peak == before.peak):
        curve = _without_jump(draft, curve, before)
    draft.set(curve=curve)
    if (
        before
        and curve.peak is not None
        and start >= curve.warm
        and rate_on(curve, start) <= curve.floor < (before.peak or 0)
    ):
        ended = f"the schedule that it inherits has ended by step {start}"
        way_out = "to warm up again, inherit only the optimizer or the weights"
        if curve.floor:
            draft.notice(f"{ended}, so its rate stays at {curve.floor:g}; {way_out}")
        else:
            draft.refuse(f"{ended}, at a rate of 0, so it would learn nothing; {way_out}")


def _has_own_rate(run: Run, before: Curve) -> bool:
    """It then begins at that rate, wherever its parent's curve had got to."""
    return "learningRate" in run.asked and run.learning_rate != before.peak


def _ends_with_its_parent(run: Run, curve: Curve) -> bool:
    """Such a branch stays on its parent's curve, which may run on through later phases, unless it asks for another."""
    origin = run.origin
    if run.phase.name or run.decay or not (run.follows_schedule and origin.curve and origin.curve.shape == curve.shape):
        return False
    return abs((origin.last - origin.step) * origin.batch * origin.length / run.step_tokens - run.own_steps) < 1


def _in_own_steps(run: Run) -> Curve | None:
    origin, curve = run.origin, run.origin.curve
    if not curve or run.checkpoint.inherit == OPTIMIZER:
        return None

    def place(steps: float) -> float:
        return origin.step + (steps - origin.step) * origin.batch * origin.length / run.step_tokens

    places = {name: place(getattr(curve, name)) for name in ("begin", "warm", "falls", "end")}
    return replace(curve, **places)  # type: ignore[arg-type]


def _with_decay(draft: Draft, curve: Curve, before: Curve | None) -> Curve:
    run, line = draft.run, stretches(draft)
    start, named = run.origin.step, [each for each in line if each.decay]
    if curve.shape != "wsd":
        curve = replace(curve, falls=curve.warm, end=line[-1].last)
    elif named:
        curve = replace(curve, falls=_start_of_decay(draft, named[0]), end=named[-1].last)
        for each in line[line.index(named[0]) + 1 : line.index(named[-1]) + 1]:
            if share_of(each.decay) != 1:
                draft.refuse(
                    f"one schedule has one decay, which would run from the phase {named[0].name} to {named[-1].name}; "
                    f"give {each.name} `decay: 1`, or `inherit: optimizer` for a schedule of its own"
                )
    else:
        first = start if run.starts_anew and not run.phase.name else curve.begin
        whole = Stretch("", first, line[-1].last, run.phase.decay)
        curve = replace(curve, falls=_start_of_decay(draft, whole), end=whole.last)

    has_begun = before and before.shape == curve.shape and before.falls < start  # its decay
    if before and has_begun and (abs(before.end - curve.end) < 1 or (before.end <= start and not named)):
        return replace(curve, falls=before.falls, end=before.end)
    if before and not run.phase.name and start < curve.warm:
        return _from_within_warmup(draft, curve)
    if curve.shape != "wsd":
        return curve
    is_under_way = not (before or named) and run.origin.curve and run.origin.curve.falls < start  # in a plain resume
    return replace(curve, falls=max(curve.falls, curve.warm, 0 if is_under_way and not run.starts_anew else start))


def _from_within_warmup(draft: Draft, curve: Curve) -> Curve:
    """The warm-up goes on at its slope, and ends early if a decay begins before its end."""
    if curve.shape != "wsd":
        return replace(curve, end=max(curve.end, curve.warm + 1))
    falls = max(curve.falls, draft.run.origin.step)
    if falls >= curve.warm or curve.peak is None:
        return replace(curve, falls=max(falls, curve.warm))
    return _with_peak(draft, replace(curve, warm=falls, falls=falls), rate_on(curve, falls), falls)


def _start_of_decay(draft: Draft, stretch: Stretch) -> float:
    steps, text = stretch.last - stretch.first, stretch.decay
    if share_of(text) == 1:
        return stretch.first
    length: float = -(-count_of(text) // draft.run.step_tokens)
    if not text or share_of(text):
        length = round(share_of(text) * steps) if text else steps // 10
    run = draft.run
    has_unknown_start = run.phase.name and not stretch.name and run.follows_schedule and not run.origin.curve
    if text and not share_of(text) and 1 < count_of(text) < run.step_tokens:
        draft.refuse(
            f"training.decay={text} counts tokens, and one step has {run.step_tokens:,}; write a share such as 0.2, "
            "or tokens such as 100B"
        )
    elif length > math.ceil(steps) and not has_unknown_start:
        of = f"the phase {stretch.name}" if stretch.name else "the run"
        draft.refuse(f"training.decay={text} is longer than {of}; shorten it, or write 1 to decay from the start")
    return stretch.last - min(max(length, 1), steps)


def _without_jump(draft: Draft, curve: Curve, before: Curve) -> Curve:
    """If the new curve does not pass through the rate that was reached, it begins there."""
    start = draft.run.origin.step
    if not (curve.peak and before.peak) or start < before.warm:
        return curve
    reached = rate_on(before, start) * curve.peak / before.peak
    if math.isclose(rate_on(curve, start), reached, rel_tol=_JUMP):
        return curve
    return _with_peak(draft, replace(curve, begin=start, warm=start, falls=max(curve.falls, start)), reached, start)


def _with_peak(draft: Draft, curve: Curve, peak: float, step: float) -> Curve:
    if "optimizer.lr" in assignments(draft.run.arguments):
        draft.refuse(f"the override optimizer.lr would make the rate jump at step {step:.0f}; remove it")
    floor = min(curve.floor, peak)
    draft.set(learning_rate=peak, min_learning_rate=floor)
    draft.explain("learningRate", f"the rate that the schedule reaches at step {step:.0f}")
    return replace(curve, peak=peak, floor=floor)
