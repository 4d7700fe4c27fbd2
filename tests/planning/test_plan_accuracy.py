"""The planner against runs that others measured, by constants that never saw the run's model."""

import dataclasses
import statistics

import fitting
import plan_accuracy
import pytest
import scoring
from measured_runs import measured, timed

from pilothouse.planning.cost.constants import constants_for, fitted
from pilothouse.planning.cost.step_cost import StepWork

pytestmark = pytest.mark.slow


def test_the_accuracy_page_is_up_to_date():
    assert plan_accuracy.PAGE.read_text() == plan_accuracy.page(), "run make fit, or for the page alone make generate"


@pytest.mark.parametrize(("moe", "median", "most"), [(False, 0.05, 0.12), (True, 0.08, 0.25)])
def test_step_times_of_held_out_models(moe, median, most):
    ratios = [each for each in scoring.speed_ratios("model") if each.measured.moe == moe]
    assert len(ratios) > 100
    assert scoring.error_at(ratios, 0.5) <= median and scoring.error_at(ratios, 0.9) <= most


def test_sweeps_are_ranked_and_the_range_holds_most_runs():
    rankings = [scoring.ranking_of(sweep, "model") for sweep in scoring.sweeps(measured("speed"))]
    assert scoring.mean_correlation(rankings) >= 0.8 and max(each.regret for each in rankings) <= 0.05
    assert 0.85 <= scoring.share_in_range(scoring.speed_ratios("source")) <= 0.97


def test_the_ranges_follow_from_the_held_out_errors_and_hold_runs_that_did_not_set_them():
    ranges, unseen = fitted()["range"], scoring.unseen_ratios()
    assert ranges == scoring.likely_ranges(), "run make fit"
    assert ranges["dense"][1] < ranges["moe"][1] < ranges["small_moe"][1] and ranges["small_moe"][0] < 1 / 1.4
    assert not {each.measured.sweep for each in unseen} & {each.sweep for each in timed()}
    assert statistics.mean(scoring.is_within(each, ranges) for each in unseen) >= 0.9


def test_measured_peaks():
    errors = [error for _, error in scoring.memory_errors()]
    assert len(errors) == 31
    assert statistics.median(map(abs, errors)) < 0.03 and -0.06 < min(errors) < 0 < max(errors) < 0.16


def test_every_fitted_run_has_constants_that_were_fitted_without_it():
    for kind in scoring.HELD_OUT:
        assert all(scoring.layout_of(each, kind).rate != scoring.layout_of(each, "").rate for each in timed()[::10])


def test_the_fit_finds_a_slower_gpu_and_is_not_moved_by_a_wild_run():
    runs = [each for each in timed() if each.source == "simumax"][::2]
    slow = {**fitted(), "gpus": {"b200": fitted()["gpus"]["b200"] | {"bf16": 0.35}}}

    def made_up(each, factor):
        rate = StepWork(each.run, each.run.model).cost(constants_for(each.run, slow)).rate * factor
        return dataclasses.replace(each, cells=each.cells | {"tokens_per_s_per_gpu": str(rate)})

    table = fitting.fit([made_up(each, 0.2 if index == 3 else 1) for index, each in enumerate(runs)])
    assert table["gpus"]["b200"]["bf16"] == pytest.approx(0.35, rel=0.06)
