"""The model of a step, and the estimate, range and budget that follow from it."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from planning_runs import plan, run

from pilothouse.planning.cost.budget import budget_of, spare_nodes
from pilothouse.planning.cost.constants import fitted, release_of
from pilothouse.planning.cost.operators import Operators
from pilothouse.planning.cost.step_cost import step_cost
from pilothouse.planning.forecast import forecast_for
from pilothouse.planning.options import options_of
from pilothouse.planning.pipeline import Schedule
from pilothouse_pod.spec.sizes import resized
from pilothouse_pod.telemetry.throughput import flops_per_token


def cost(one, **tuning):
    one = dataclasses.replace(one, tuning=dataclasses.replace(one.tuning, **tuning))
    return step_cost(one, one.model)


def estimate(recipe, words=""):
    return forecast_for(plan(recipe, words)).estimate


@pytest.mark.parametrize("recipe", ["405b", "8b", "qwen", "oss"])
def test_the_operators_add_up_to_the_models_flops(recipe):
    one = resized(run(recipe), tp=1, cp=1)
    model, each = one.model, Operators(one, one.model, options_of(one, one.model))
    operators = each.layer(moe=bool(model.experts)) * model.layers + each.head()
    products = sum(p.rows * p.inputs * p.outputs * p.weights for o in operators if (p := o.product))
    scores = sum(s.queries * s.keys * s.width for o in operators if (s := o.scores))
    assert 6 * (products + scores) / each.tokens == pytest.approx(flops_per_token(one), rel=0.005)


@given(st.integers(2, 8), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_even_stages_idle_for_the_textbook_bubble(pp, vp, groups, overlap):
    schedule = Schedule(pp=pp, vp=vp, microbatches=groups * pp, group=pp, a2a_overlap=overlap)
    assert schedule.idle_s([(1, 2)] * (pp * vp), 0) == pytest.approx(3 * (pp - 1))


@given(st.integers(2, 5), st.integers(2, 3), st.integers(0, 3), st.integers(0, 20))
def test_no_batch_that_the_rules_allow_locks_the_schedule(pp, vp, wider, more):
    group = pp + wider
    count = group + more + (pp - more % group if 0 < more % group < pp else 0)
    assert Schedule(pp=pp, vp=vp, microbatches=count, group=group).idle_s([(1, 2)] * (pp * vp), 0.1) > 0


def test_a_slow_last_stage_waits_only_for_the_others_first_and_last_pass():
    schedule = Schedule(pp=3, vp=1, microbatches=30, group=3)
    assert schedule.idle_s([(1, 2), (1, 2), (5, 10)], 0.5) == pytest.approx(2 * 3 + 4 * 0.5)


def test_a_published_run_is_quoted_at_its_published_speed():
    found = estimate("405b")
    assert (found.quoted, found.tokens_per_s_per_gpu) == (True, 783)
    assert (found.tflops_per_gpu, found.step_time_s) == pytest.approx((1976, 62.8), rel=0.001)


@pytest.mark.parametrize(
    ("recipe", "change"),
    [
        ("405b", "gbs=768"),
        ("405b", "mode=train data.allowMock=true"),
        ("405b", "numerics=safe"),
        ("405b", "configSource=library"),
        ("405b", "@model.hidden_dropout=0.1"),
        ("405b", "/workload.image=nvcr.io/nvidia/nemo:27.02"),
        ("qwen", "cudaGraphs=transformer_engine"),
        ("qwen", "moe.overlap=false"),
        ("405b", "/platform=a3mega precision=fp8_cs"),  # whose network is half a DGX's
    ],
)
def test_any_other_run_gets_the_models_figure_and_the_published_one_beside_it(recipe, change):
    found = estimate(recipe, change)
    assert (found.quoted, found.tokens_per_s_per_gpu) == (False, found.cost.rate)
    assert found.anchor and found.low < found.tokens_per_s_per_gpu < found.high


def test_a_known_regression_is_not_quoted_and_lies_within_the_range():
    found = estimate("oss", "precision=fp8_mx")
    assert (found.quoted, found.low, found.anchor.tokens_per_s_per_gpu) == (False, 18304, 18304)
    assert found.tokens_per_s_per_gpu > 25000


@pytest.mark.parametrize(
    ("recipe", "change"),
    [("405b", "precision=bf16"), ("70b", "seq=1024"), ("70b", "@model.num_layers=40"), ("8b", "engine=nemo2 gpus=16")],
)
def test_an_estimate_needs_no_published_run(recipe, change):
    found = estimate(recipe, change)
    assert found.anchor is None and 0.1 < found.tflops_per_gpu / run(recipe, change).platform.peak_tflops["bf16"] < 1


@pytest.mark.parametrize(
    ("recipe", "change", "why"),
    [
        ("smoke", "", "smoke engine"),
        ("8b", "/platform=local", "no GPU whose speed"),
        ("405b", "gpus=100", "parallel sizes"),
    ],
)
def test_without_an_estimate_the_plan_says_why(recipe, change, why):
    forecast = forecast_for(plan(recipe, change))
    assert forecast.estimate is None and why in forecast.estimate_note


def test_graphs_save_the_hosts_time_and_a_whole_iterations_saves_the_most():
    one = run("qwen", "mbs=1")
    none, layers = cost(one, graphs=""), cost(one, graphs="transformer_engine", graph_scope=("attn", "moe_router"))
    assert none.host_s > layers.host_s > 10 * cost(one).host_s


def test_train_mode_is_slower_than_the_benchmark_and_less_sure_for_experts():
    benchmark, train = (estimate("oss", words) for words in ("gbs=1024", "gbs=1024 mode=train data.allowMock=true"))
    assert train.tokens_per_s_per_gpu < 0.95 * benchmark.tokens_per_s_per_gpu
    assert train.low / train.tokens_per_s_per_gpu < benchmark.low / benchmark.tokens_per_s_per_gpu


def test_offload_over_pcie_outlasts_the_layer_and_over_nvlink_hardly_does():
    slowdowns = [
        cost(one, offload_layers=40).total_s / cost(one, offload_layers=0).total_s
        for one in (run("70b-fsdp"), run("70b-fsdp", "/platform=a4"))
    ]
    assert 1 < slowdowns[0] < 1.05 and slowdowns[1] > 1.4


def test_more_gpus_and_more_tp_each_cost_something():
    assert cost(resized(run("405b"), gpus=4096)).rate < 0.995 * cost(run("405b")).rate
    assert cost(resized(run("70b"), tp=8)).rate < 0.8 * cost(run("70b")).rate


def test_a_smaller_batch_pays_for_its_bubble():
    # 16 microbatches through 16 ranks of 8 stages idle for 15/8 of one, and for every send, with no other to turn to.
    even = 15 / 8 / (16 + 15 / 8)
    assert even < cost(run("405b", "gbs=64")).shares["bubble"] < 2.2 * even


@pytest.mark.parametrize(("recipe", "size"), [("70b", {"tp": 8}), ("oss", {"ep": 64})])
def test_communication_costs_more_off_nvlink(recipe, size):
    together = resized(run(recipe), **size)
    assert cost(dataclasses.replace(together, slice_size=1)).communication_s > 2 * cost(together).communication_s


@pytest.mark.parametrize(
    ("tag", "release"), [("26.06.01", "26.06"), ("25.09", "25.11"), ("27.02", "26.08"), ("own", "26.08")]
)
def test_an_image_takes_the_factor_of_the_nearest_release(tag, release):
    assert release_of(dataclasses.replace(run("8b"), image=f"nemo:{tag}"), fitted()) == release


@pytest.mark.parametrize(
    ("recipe", "change", "spares"),
    [
        ("405b", "", 8),
        ("70b", "gpus=8", 0),
        ("8b", "gpus=1024", 4),
        ("8b", "", 0),
        ("8b", "gpus=1024 /capacity.type=spot", 0),
    ],
)
def test_spares_are_the_rest_of_nearly_full_racks_or_one_node_in_32(recipe, change, spares):
    assert spare_nodes(run(recipe, change)) == spares


def test_a_budget_pays_for_faults_saves_and_spares():
    words = "mode=train data.allowMock=true tokens=1T"
    forecast = forecast_for(plan("405b", words), tokens=10**12, price=10)
    budget = forecast.budget(forecast.plan.run, forecast.estimate)
    assert budget.goodput == forecast.checkpoints.goodput < 0.995
    assert budget.cost_usd == pytest.approx(10 * forecast.estimate.gpu_hours(10**12) / budget.goodput * 288 / 256)


def test_a_short_recipe_is_not_charged_its_own_save_interval_over_many_tokens():
    words = "mode=train data.allowMock=true checkpoint.async=false"
    short, found = run("405b", words), estimate("405b", words)
    assert budget_of(short, found, None, 1).goodput < 0.9 < 0.97 < budget_of(short, found, 10**12, 1).goodput
