"""Choosing which layout to try next, from the model's estimates and what earlier trials measured.

The model's error is taken for a Gaussian process with three parts: one that all layouts share, one for each part of
the step, and one that similar layouts share. The next trial is the layout that could well be the fastest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pilothouse.planning.search.suggestions import Suggestion

Array = NDArray[np.float64]
# Standard deviations of the logarithm of the speed.
_SHARED, _NOISE = 0.3, 0.01
_OF_A_PART = 0.5  # for a part that is the whole step
_OF_A_LAYOUT = 0.06
_REACH = 1.5  # layouts this many doublings or switches apart are still alike
_HOPE = 1.0  # standard deviations that a layout is credited with
_WILD = 0.4  # a trial further than this from the others tells of its own trouble, and not of the model's
_DISTRUST = 0.25  # what a failed trial takes off the very same layout
_CLEARANCE = 0.97  # after running out of memory, of the estimate at which it did


@dataclass(frozen=True, kw_only=True)
class LayoutTrial:
    layout: Suggestion
    rate: float = 0.0  # tokens/s/GPU; 0 if it failed
    out_of_memory: bool = False


def memory_limit(trials: Sequence[LayoutTrial], limit: float) -> float:
    """The most that a layout may need by the estimate: less than any that ran out, but as much as any that ran."""
    shares = [(one, one.layout.memory.share) for one in trials if one.layout.memory and one.layout.memory.verdict]
    failed = min((share * _CLEARANCE for one, share in shares if one.out_of_memory), default=limit)
    return min(limit, max([failed, *(share for one, share in shares if one.rate)]))


def corrected(layouts: Sequence[Suggestion], trials: Sequence[LayoutTrial]) -> tuple[Array, Array]:
    """For each layout, the logarithm of its expected speed, and how unsure that is."""
    prior, measured = np.log([one.rate for one in layouts]), [one for one in trials if one.rate]
    if not measured:
        return prior, np.zeros(len(layouts))
    seen = [one.layout for one in measured]
    errors = np.log([one.rate / one.layout.rate for one in measured])
    errors = np.maximum(errors, errors.max() - _WILD)
    shift = errors.mean()  # a run on CPUs is slower than the model by orders of magnitude
    across = _covariance(layouts, seen)
    weights = np.linalg.solve(_covariance(seen, seen) + _NOISE**2 * np.eye(len(seen)), across.T).T
    variance = np.diag(_covariance(layouts, layouts)) - (weights * across).sum(axis=1)
    return prior + shift + weights @ (errors - shift), np.sqrt(np.maximum(variance, 0))


def next_trial(untried: Sequence[Suggestion], trials: Sequence[LayoutTrial]) -> Suggestion:
    expected, doubt = corrected(untried, trials)
    score = expected + _HOPE * doubt
    if failed := [one.layout for one in trials if not one.rate and not one.out_of_memory]:
        score -= _DISTRUST * _likeness(untried, failed).max(axis=1)
    return untried[int(np.argmax(score))]


def _covariance(these: Sequence[Suggestion], those: Sequence[Suggestion]) -> Array:
    ours, theirs = (np.array([[*one.cost.shares.values()] for one in side if one.cost]) for side in (these, those))
    return np.asarray(_SHARED**2 + _OF_A_PART**2 * ours @ theirs.T + _OF_A_LAYOUT**2 * _likeness(these, those))


def _likeness(these: Sequence[Suggestion], those: Sequence[Suggestion]) -> Array:
    ours, theirs = (np.array([*map(_position, side)]) for side in (these, those))
    return np.asarray(np.exp(-((ours[:, None] - theirs[None]) ** 2).sum(axis=2) / (2 * _REACH**2)))


def _position(one: Suggestion) -> list[float]:
    """Having a kind of parallelism at all brings code of its own, and so counts as one more doubling."""
    layout, tuning = one.run.layout, one.run.tuning
    sizes = [math.log2(size) + (size > 1) for size in (layout.tp, layout.pp, layout.cp, layout.ep)]
    switches = (tuning.fsdp, tuning.graphs, tuning.full_iteration_graph, tuning.dispatcher, tuning.a2a_overlap)
    savings = (tuning.offload_layers, tuning.recompute_layers, tuning.recompute_modules)
    return [*sizes, math.log2(one.run.micro_batch_size), math.log2(layout.vp) / 2, *map(bool, (*switches, *savings))]
