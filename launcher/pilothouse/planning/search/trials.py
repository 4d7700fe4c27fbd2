"""Choosing which layout to try next, from the model's estimates and what earlier trials measured.

The model's error is treated as a Gaussian process with three parts: one that all layouts share, one for each part of
the step, and one that similar layouts share. The next trial is the layout with the highest upper confidence bound.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pilothouse.planning.search.suggestions import Suggestion

Array = NDArray[np.float64]
# Standard deviations of the logarithm of the speed.
_SHARED_SD = 0.3
_NOISE_SD = 0.01
_PART_SD = 0.5  # for a part that is the whole step
_LAYOUT_SD = 0.06
_LENGTH_SCALE = 1.5  # layouts this many doublings or switches apart are still alike
_EXPLORATION = 1.0  # the standard deviations that are added to a layout's expected speed
_OUTLIER = 0.4  # a trial whose error is further than this below the others' had a problem of its own, and is clipped
_FAILURE_PENALTY = 0.25  # what a failed trial takes off the same layout's score, and less off similar ones
_OOM_MARGIN = 0.97  # after a trial runs out of memory, layouts must stay below this share of its estimate


@dataclass(frozen=True, kw_only=True)
class LayoutTrial:
    layout: Suggestion
    rate: float = 0.0  # tokens/s/GPU; 0 if it failed
    out_of_memory: bool = False


def memory_limit(trials: Sequence[LayoutTrial], limit: float) -> float:
    """The most that a layout may need by the estimate: less than any that ran out, but as much as any that ran."""
    shares = [(one, one.layout.memory.share) for one in trials if one.layout.memory and one.layout.memory.verdict]
    failed = min((share * _OOM_MARGIN for one, share in shares if one.out_of_memory), default=limit)
    return min(limit, max([failed, *(share for one, share in shares if one.rate)]))


def corrected(layouts: Sequence[Suggestion], trials: Sequence[LayoutTrial]) -> tuple[Array, Array]:
    """For each layout, the logarithm of its expected speed, and the standard deviation of that."""
    prior = np.log([one.rate for one in layouts])
    measured = [one for one in trials if one.rate]
    if not measured:
        return prior, np.zeros(len(layouts))
    seen = [one.layout for one in measured]
    errors = np.log([one.rate / one.layout.rate for one in measured])
    errors = np.maximum(errors, errors.max() - _OUTLIER)
    shift = errors.mean()  # a run on CPUs is slower than the model by orders of magnitude
    across = _covariance(layouts, seen)
    weights = np.linalg.solve(_covariance(seen, seen) + _NOISE_SD**2 * np.eye(len(seen)), across.T).T
    variance = np.diag(_covariance(layouts, layouts)) - (weights * across).sum(axis=1)
    return prior + shift + weights @ (errors - shift), np.sqrt(np.maximum(variance, 0))


def next_trial(untried: Sequence[Suggestion], trials: Sequence[LayoutTrial]) -> Suggestion:
    expected, deviation = corrected(untried, trials)
    score = expected + _EXPLORATION * deviation
    failed = [one.layout for one in trials if not one.rate and not one.out_of_memory]
    if failed:
        score -= _FAILURE_PENALTY * _similarity(untried, failed).max(axis=1)
    return untried[int(np.argmax(score))]


def _covariance(these: Sequence[Suggestion], those: Sequence[Suggestion]) -> Array:
    ours, theirs = _step_shares(these), _step_shares(those)
    return np.asarray(_SHARED_SD**2 + _PART_SD**2 * ours @ theirs.T + _LAYOUT_SD**2 * _similarity(these, those))


def _step_shares(layouts: Sequence[Suggestion]) -> Array:
    return np.array([list(one.cost.shares.values()) for one in layouts if one.cost])


def _similarity(these: Sequence[Suggestion], those: Sequence[Suggestion]) -> Array:
    ours, theirs = (np.array([*map(_position, side)]) for side in (these, those))
    return np.asarray(np.exp(-((ours[:, None] - theirs[None]) ** 2).sum(axis=2) / (2 * _LENGTH_SCALE**2)))


def _position(one: Suggestion) -> list[float]:
    """A layout's coordinates. Using a kind of parallelism at all runs new code, so it counts as one more doubling."""
    layout, tuning = one.run.layout, one.run.tuning
    sizes = [math.log2(size) + 1 if size > 1 else 0.0 for size in (layout.tp, layout.pp, layout.cp, layout.ep)]
    switches = (tuning.fsdp, tuning.graphs, tuning.full_iteration_graph, tuning.dispatcher, tuning.a2a_overlap)
    savings = (tuning.offload_layers, tuning.recompute_layers, tuning.recompute_modules)
    return [*sizes, math.log2(one.run.micro_batch_size), math.log2(layout.vp) / 2, *map(bool, (*switches, *savings))]
