import dataclasses

import pytest
from planning_runs import plan, request, run

from pilothouse.planning.cost.step_cost import step_cost
from pilothouse.planning.forecast import outlook_for
from pilothouse.planning.plan import plan_for
from pilothouse.planning.resizing import resized
from pilothouse.planning.search.suggestions import MAX_SHARE, suggest


def effect(one):
    return one.gpus, one.layout, one.tuning, one.global_batch_size, one.micro_batch_size, one.slice_size


@pytest.mark.parametrize(
    ("recipe", "change"),
    [
        ("405b", "gpus=128"),
        ("70b", "gpus=12 seq=32768"),  # only with recomputation
        ("70b", "gpus=24 tp=3 sequence=false"),
        ("70b-fsdp", "gpus=16"),
        ("70b", "task=sft gpus=8"),  # recomputation, which the preset's graphs exclude
        ("deepseek", "gpus=128 layout=Et*61mL etp=2"),
        ("8b", "engine=nemo2 gpus=16"),
        ("8b", "engine=nemo2 model=deepseek_v3 task=sft gpus=512"),
        ("smoke", "gpus=8"),
    ],
)
def test_the_flags_of_a_suggestion_render_to_that_very_layout(recipe, change):
    found = suggest(run(recipe, change), {}, 3)
    assert found
    assert [one.rate for one in found] == sorted((one.rate for one in found), reverse=True)
    for one in found:
        checked = plan_for(request(recipe, change).with_set(*one.sets))
        assert (checked.problems, checked.run.problems) == ((), ())
        assert effect(checked.run) == effect(one.run)
        assert checked.memory == one.memory
        assert one.memory.verdict is None or one.memory.share <= MAX_SHARE


def test_recomputation_is_the_least_that_fits():
    best = next(one for one in suggest(run("405b", "gpus=64"), {}, 10) if one.run.tuning.recompute_layers)
    fewer = f"training.recompute.layers={best.run.tuning.recompute_layers - 1}"
    assert plan_for(request("405b", "gpus=64").with_set(*best.sets, fewer)).memory.share > MAX_SHARE


def test_a_batch_that_the_user_chose_is_kept():
    assert {one.run.global_batch_size for one in suggest(run("405b", "gbs=1540"), {}, 5)} == {1540}


def test_a_size_set_by_an_override_is_kept_because_no_flag_could_change_it():
    found = suggest(run("70b", "@model.pipeline_model_parallel_size=16"), {}, 5)
    assert {one.run.layout.pp for one in found} == {16}
    assert not any("parallelism.pp" in item for one in found for item in one.sets)


def test_without_a_memory_model_only_the_runs_own_sizes_are_suggested():
    base = run("oss", "model=qwen3_next_80b_a3b")
    assert [(one.run.layout, one.memory) for one in suggest(base, {}, 5)] == [(base.layout, None)]


def test_a_published_run_is_estimated_at_its_published_speed():
    estimate = outlook_for(plan("405b")).estimate
    assert estimate.tokens_per_s_per_gpu == pytest.approx(783)
    assert (estimate.tflops_per_gpu, estimate.step_time_s) == pytest.approx((1976, 62.8), rel=0.001)


def test_a_smaller_batch_pays_for_its_bubble():
    # 16 microbatches through 16 ranks of 8 stages idle for 15/8 of one; 384 idle for as long.
    bubble = (1 + 15 / 8 / 384) / (1 + 15 / 8 / 16)
    estimate = outlook_for(plan("405b", "gbs=64")).estimate
    assert estimate.tokens_per_s_per_gpu == pytest.approx(783 * bubble, rel=0.01)


@pytest.mark.parametrize(("recipe", "size"), [("70b", {"tp": 8}), ("oss", {"ep": 64})])
def test_communication_costs_more_off_nvlink(recipe, size):
    together = resized(run(recipe), **size)
    apart = dataclasses.replace(together, slice_size=1)
    assert step_cost(apart, apart.model).communication_s > 2 * step_cost(together, together.model).communication_s


@pytest.mark.parametrize(
    ("recipe", "change", "why"),
    [
        ("405b", "precision=bf16", "published no run of llama31_405b pretrain in bf16 on GB200"),
        ("405b", "gpus=8192", "within 16x"),
        ("70b", "seq=1024", "4x of this sequence length"),
        ("70b", "@model.num_layers=40", "change the shape"),
        ("8b", "engine=nemo2 gpus=16", "nemo2 engine"),
    ],
)
def test_there_is_no_estimate_where_no_published_run_is_near(recipe, change, why):
    outlook = outlook_for(plan(recipe, change), suggestions=1)
    assert (outlook.estimate, outlook.suggestions[0][1]) == (None, None)
    assert why in outlook.estimate_note
