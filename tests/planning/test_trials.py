"""The choice of the next trial."""

import dataclasses
import functools
import math

import pytest
from planning_runs import run

from pilothouse.planning.search.suggestions import suggest
from pilothouse.planning.search.trials import LayoutTrial, corrected, memory_limit, next_trial


@functools.cache
def layouts():
    return suggest(run("70b"), {}, 20)


def five_trials(truth):
    done = [LayoutTrial(layout=layouts()[0], rate=truth(layouts()[0]))]
    while len(done) < 5:
        chosen = next_trial([one for one in layouts() if all(one is not each.layout for each in done)], done)
        done.append(LayoutTrial(layout=chosen, rate=truth(chosen)))
    return done


def test_one_trial_corrects_every_estimate_and_leaves_doubt_about_the_others():
    first = layouts()[0]
    expected, doubt = corrected(layouts(), [LayoutTrial(layout=first, rate=first.rate / 1000)])
    assert [*map(math.exp, expected)] == pytest.approx([one.rate / 1000 for one in layouts()])
    assert doubt[0] < 0.02 < doubt[1:].min()


def test_on_a_cluster_where_the_models_favourites_are_slow_it_finds_what_the_model_alone_would_not():
    def truth(one):
        return one.rate * (0.7 if one.run.tuning.fsdp == layouts()[0].run.tuning.fsdp else 1)

    best = max(map(truth, layouts()))
    assert truth(layouts()[0]) < 0.8 * best
    assert max(each.rate for each in five_trials(truth)) > 0.98 * best


def test_trials_are_varied_even_where_the_model_is_right():
    assert len({each.layout.run.layout.tp for each in five_trials(lambda one: one.rate)}) > 1


def test_a_failure_steers_away_from_layouts_like_it():
    first, other = layouts()[0], layouts()[4]
    twin = dataclasses.replace(first, rate=first.rate * 0.999)
    assert next_trial([other, twin], []) is twin
    assert next_trial([other, twin], [LayoutTrial(layout=first)]) is other


def test_running_out_of_memory_lowers_the_limit_but_not_below_what_has_run():
    small, large = (pick(layouts(), key=lambda one: one.memory.share) for pick in (min, max))
    assert small.memory.share < memory_limit([LayoutTrial(layout=large, out_of_memory=True)], 1) < large.memory.share
    assert (
        memory_limit([LayoutTrial(layout=small, out_of_memory=True), LayoutTrial(layout=large, rate=1)], 1)
        == large.memory.share
    )
    assert memory_limit([LayoutTrial(layout=small)], 0.98) == 0.98
