"""The planner's errors on the measured runs."""

import functools
import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from measured_runs import FOLDER, Measured, grouped, measured, timed
from scipy.stats import spearmanr

from pilothouse.planning.cost.constants import constants_for
from pilothouse.planning.cost.memory import peak_memory, rank_memories
from pilothouse.planning.cost.step_cost import StepWork
from pilothouse.planning.cost.throughput import size_class
from pilothouse.planning.search.suggestions import Suggestion
from pilothouse.planning.search.trials import LayoutTrial, corrected

FOLDS = FOLDER / "folds.json"  # the constants as fitted without a model, or without a source
HELD_OUT: dict[str, Callable[[Measured], str]] = {
    "model": lambda each: each.cells["model"],
    "source": lambda each: each.source,
}
RANGE = 0.9  # the share of unseen runs that estimate.low to .high is made to hold
# The median errors on 53 published runs that the planner had not seen. Only these two figures were kept of them.
UNSEEN_MEDIANS = {("dense",): 0.074, ("moe", "small_moe"): 0.188}


@dataclass(frozen=True)
class Ratio:
    measured: Measured
    value: float  # the measured speed over the estimate, which is the estimated step time over the measured one

    @property
    def size_class(self) -> str:
        assert self.measured.run and self.measured.run.model
        return size_class(self.measured.run.model)


@functools.cache
def _folds() -> dict[str, Any]:
    return dict(json.loads(FOLDS.read_text()))


@functools.cache
def layout_of(each: Measured, held_out: str) -> Suggestion:
    """The run as a search would offer it, by constants that its model or source had no part in. "" holds none out."""
    run = each.run
    assert run and run.model
    table = _folds().get(f"{held_out} {HELD_OUT[held_out](each)}") if held_out else None
    cost = StepWork(run, run.model).cost(constants_for(run, table))
    return Suggestion(run=run, memory=peak_memory(run, run.model), rate=cost.rate, sets=(), cost=cost)


@functools.cache
def speed_ratios(held_out: str) -> list[Ratio]:
    return [Ratio(each, each.rate / layout_of(each, held_out).rate) for each in timed() if not each.only_ranks]


def _weights(ratios: Sequence[Ratio]) -> list[float]:
    """Each sweep weighs once."""
    sweeps = grouped((each.measured for each in ratios), lambda each: each.sweep)
    return [1 / len(sweeps[each.measured.sweep]) for each in ratios]


def _quantile(ratios: Sequence[Ratio], values: Iterable[float], share: float) -> float:
    return float(np.quantile([*values], share, weights=_weights(ratios), method="inverted_cdf"))


def error_at(ratios: Sequence[Ratio], share: float) -> float:
    """The size of error that this share of the runs stays within."""
    return _quantile(ratios, (abs(each.value - 1) for each in ratios), share)


def likely_ranges(without: str = "") -> dict[str, list[float]]:
    """For each class of model: its errors with the source held out, stretched until their median is the unseen runs'.

    A new source may be faster or slower, so each range is even in the logarithm. `without` leaves a source out.
    """
    ratios = [each for each in speed_ratios("source") if each.measured.source != without]

    def width(name: str, share: float) -> float:
        own = [each for each in ratios if each.size_class == name]
        return _quantile(own, (abs(math.log(each.value)) for each in own), share)

    ranges = {}
    for names, unseen in UNSEEN_MEDIANS.items():
        stretch = max(1, math.log1p(unseen) / statistics.mean(width(name, 0.5) for name in names))
        for name in names:
            ranges[name] = [round(math.exp(sign * stretch * width(name, RANGE)), 3) for sign in (-1, 1)]
    return ranges


def share_in_range(ratios: Sequence[Ratio]) -> float:
    """Each run against a range that was drawn without its source."""
    ranges = {source: likely_ranges(source) for source in {each.measured.source for each in ratios}}
    inside = [is_within(each, ranges[each.measured.source]) for each in ratios]
    return float(np.average(inside, weights=_weights(ratios)))


def is_within(ratio: Ratio, ranges: dict[str, list[float]]) -> bool:
    low, high = ranges[ratio.size_class]
    return low <= ratio.value <= high


def unseen_ratios() -> list[Ratio]:
    """Of the runs that had no part in the constants or in the ranges."""
    return [Ratio(each, each.rate / layout_of(each, "").rate) for each in measured("unseen")]


def sweeps(runs: Iterable[Measured], kinds: Sequence[str] = ("layout", "feature")) -> list[list[Measured]]:
    """Those that compare several ways to run one workload."""
    found = grouped((each for each in runs if each.run and each.cells["kind"] in kinds), lambda each: each.sweep)
    return [sweep for sweep in found.values() if len(sweep) > 1]


def ratios_after_a_trial(held_out: str) -> list[Ratio]:
    """Of each MoE run, once the model is corrected by one other run of its sweep."""
    ratios = []
    for sweep in sweeps((each for each in measured("speed") if each.moe), ("layout", "feature", "scale")):
        for trial, other in itertools.permutations(sweep, 2):
            tried = LayoutTrial(layout=layout_of(trial, held_out), rate=trial.rate)
            log_rates, _ = corrected([layout_of(other, held_out)], [tried])
            ratios.append(Ratio(other, other.rate / math.exp(log_rates[0])))
    return ratios


@dataclass(frozen=True)
class Ranking:
    sweep: str
    runs: int
    correlation: float
    regret: float  # what the top pick loses to the fastest


def ranking_of(sweep: Sequence[Measured], held_out: str) -> Ranking:
    pairs = [(layout_of(each, held_out).rate, each.rate) for each in sweep if each.rate]
    pick = max(pairs, key=lambda pair: (pair[0], -pair[1]))[1]
    correlation = float(spearmanr(*zip(*pairs, strict=True)).statistic)
    return Ranking(sweep[0].sweep, len(pairs), correlation, 1 - pick / max(rate for _, rate in pairs))


def mean_correlation(rankings: Iterable[Ranking]) -> float:
    return statistics.mean(each.correlation for each in rankings)


def memory_errors() -> list[tuple[Measured, float]]:
    """As shares of the measured peak. Where the GPU count is not given, the steady allocation is taken as measured."""
    errors = []
    for each in measured("memory"):
        peak = float(each.cells["peak_allocated_bytes"] or 0)
        if each.run and each.run.model and peak:
            ranks, rank = rank_memories(each.run, each.run.model), each.cells["rank"]
            memory = {"0": ranks[0], "last": ranks[-1]}.get(rank) or max(ranks, key=lambda one: one.peak_bytes)
            estimated = float(memory.peak_bytes)
            if not each.cells["gpus"]:
                estimated += float(each.cells["steady_allocated_bytes"]) - memory.steady_bytes
            errors.append((each, estimated / peak - 1))
    return errors
