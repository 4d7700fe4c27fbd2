import dataclasses

import pytest
from planning_runs import plan, request, run

from pilothouse.planning.forecast import forecast_for
from pilothouse.planning.plan import plan_for
from pilothouse.planning.search.bounds import Bounds
from pilothouse.planning.search.suggestions import MAX_SHARE, confirmed, effect_of, suggest


def effect(one):
    return *effect_of(one), one.slice_size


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
        ("oss", "/platform=a3mega"),
        ("qwen", "gpus=16 mode=train data.allowMock=true"),
        ("8b", "/platform=a4x engine=nemo2 seq=65536 recompute.modules={mlp}"),
    ],
)
def test_the_flags_of_a_suggestion_render_to_that_very_layout(recipe, change):
    found = suggest(run(recipe, change), {}, 3)
    assert found
    assert [one.rate for one in found] == sorted((one.rate for one in found), reverse=True)
    assert confirmed(request(recipe, change), iter(found), 3) == found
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


def test_what_the_chart_refuses_or_resolves_otherwise_is_never_suggested():
    good, other, third = suggest(run("70b"), {}, 3)
    refused = dataclasses.replace(other, values=other.values | {"training.parallelism.tp": 3})
    drifted = dataclasses.replace(third, values=third.values | {"training.globalBatchSize": 512})
    assert confirmed(request("70b"), iter([refused, drifted, good]), 2) == [good]


@pytest.mark.parametrize(("recipe", "change"), [("70b", "gpus=16"), ("qwen", ""), ("8b", "")])
def test_the_search_finds_what_trying_every_size_finds(recipe, change, monkeypatch):
    pruned = suggest(run(recipe, change), {}, 4)
    monkeypatch.setattr(Bounds, "best_rate", lambda self, *, fsdp, pp, **sizes: 0 if fsdp and pp > 1 else 1e12)
    assert [one.rate for one in suggest(run(recipe, change), {}, 4)] == pytest.approx(
        [o.rate for o in pruned], rel=0.01
    )


def test_it_tries_each_kind_of_tuning_unless_it_is_cautious():
    def switches(recipe, change, **options):
        tunings = [one.run.tuning for one in suggest(run(recipe, change), {}, 15, **options)]
        return {name for tuning in tunings for name, value in vars(tuning).items() if value}

    assert switches("405b", "") >= {"fsdp", "offload_layers", "graphs"}
    assert switches("oss", "/platform=a4") >= {"dispatcher", "a2a_overlap", "graphs", "recompute_modules"}
    cautious = switches("405b", "", cautious=True) | switches("oss", "/platform=a4", cautious=True)
    assert cautious <= {"recompute_layers", "recompute_modules"}


def test_no_suggestion_offloads_more_than_a_node_holds():
    found = suggest(run("405b", "gpus=64 precision=bf16"), {}, 20) + suggest(run("70b-fsdp", "seq=32768"), {}, 20)
    offloaded = [one.memory.offloaded * 4 for one in found if one.run.tuning.offload_layers]
    assert offloaded and max(offloaded) <= 0.8 * 884 * 2**30


def test_a3_mega_gets_no_dispatcher_that_would_need_rdma():
    found = [one.run for one in suggest(run("oss", "/platform=a3mega"), {}, 30)]
    assert {bool(one.tuning.dispatcher) for one in found if one.layout.ep > 8} == {False}


def test_suggestions_within_3_percent_of_the_one_that_leads_them_share_its_rank():
    forecast = forecast_for(plan("70b"), suggestions=1)
    ((one, estimate),) = forecast.suggestions
    found = tuple((dataclasses.replace(one, rate=rate), estimate) for rate in (100, 98, 96, 94, 80))
    assert dataclasses.replace(forecast, suggestions=found).ranks == [1, 1, 3, 3, 5]


def test_an_override_that_leaves_a_rank_no_expert_gets_no_suggestion():
    assert suggest(run("qwen", "@model.expert_model_parallel_size=512"), {}, 1) == []
