"""The planner resizes runs without Helm. A render must give the same run from the same sizes."""

import json
import random

import pytest
import yaml
from planning_runs import RECIPES, plan, request

from pilothouse.clients.request import Request
from pilothouse.values.rendering import render, resolve_many
from pilothouse_pod.spec.sizes import resized, value_key

SIZES = {"gpus": (16, 64, 128, 288, 576), "tp": (1, 2, 4), "pp": (1, 2, 4, 8), "vp": (1, 2, 4), "mbs": (1, 2)}
SLICE = {"tasSettings": {"topologyRequest": {"kueue.x-k8s.io/podset-slice-size": "16"}}}
COMPARED = ("gpus", "nodes", "gpus_per_node", "slice_size", "global_batch_size", "micro_batch_size", "layout")


def merged(*trees):
    result = {}
    for tree in trees:
        for key, value in tree.items():
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def values(recipe, extra, *changes):
    given = [yaml.safe_load(text) for text in request(recipe).documents]
    sizes = {value_key(name): size for change in changes for name, size in change.items()}
    own = Request(name="x").with_values({"checks.layout": False, "artifacts.bucket": "runs", **sizes}).documents[0]
    return json.dumps(merged(*given, extra, json.loads(own)))


def test_a_resized_run_is_the_run_that_the_chart_resolves():
    dice = random.Random(14)

    def sizes(recipe):
        names = [name for name in SIZES if (recipe, name) != ("smoke", "vp")]
        return {name: dice.choice(SIZES[name]) for name in dice.sample(names, dice.randint(1, 3))}

    cases = [("70b", {}, {"pp": 1}, {"pp": 4, "tp": 2}), ("405b", SLICE, {}, {"gpus": 320})]
    cases += [
        (recipe, {}, first, sizes(recipe))
        for recipe in RECIPES
        for first in [{}] * 6 + [sizes(recipe) for _ in range(4)]
    ]
    runs = resolve_many([values(*case[:length]) for case in cases for length in (3, 4)])
    for case, before, after in zip(cases, runs[::2], runs[1::2], strict=True):
        ours = resized(before, **case[-1])
        assert [getattr(ours, name) for name in COMPARED] == [getattr(after, name) for name in COMPARED], case
        # The chart has made its checks on sizes of its own.
        divides = after.gpus % (after.layout.tp * after.layout.pp * after.layout.cp) == 0
        assert ("replica" not in after.problem_rules) == divides, case
        if divides:
            step = after.micro_batch_size * after.dp * (after.layout.pp if after.layout.vp > 1 else 1)
            assert ("batch" in after.problem_rules) == bool(after.global_batch_size % step), case


@pytest.mark.parametrize("words", ["@model.num_layers=78", "@model.num_layers=80"])
def test_the_plan_and_the_chart_agree_on_slots_for_the_embedding_and_the_loss(words):
    words += "".join(f" @model.account_for_{part}_in_pipeline_split=true" for part in ("embedding", "loss"))
    problems = render(request("70b", words).with_set("checks.layout=false")).run.problem_rules
    assert (problems, bool(plan("70b", words).layout_problems)) == (
        ((), False) if "78" in words else (("layers",), True)
    )
