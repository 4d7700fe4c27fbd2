import dataclasses
import re

import pytest
from planning_runs import plan, request, run

from pilothouse.errors import InputError
from pilothouse.planning.plan import make_plan, plan_for
from pilothouse.values.rendering import render
from pilothouse_pod.spec.run import Tuning

# Rules that the chart and the planner both check: the recipe, the change, and what both must say. None: it is valid.
SHARED_CASES = [
    ("405b", "", None),
    ("405b", "gpus=100", "tp=4 x pp=16 x cp=1 = 64 does not divide workload.gpus=100"),
    ("8b", "gpus=10", "workload.gpus=10 does not fill 8-GPU nodes"),
    ("8b", "gpus=2", None),
    ("405b", "gbs=1540", "size 1540 is not a multiple of micro batch 1 x dp=4 x pp=16 (for interleaving) = 64"),
    ("405b", "gbs=1540 vp=1", None),
    ("8b", "gbs=130", "the global batch size 130 is not a multiple of micro batch 1 x dp=4 = 4"),
    ("8b", "gpus=24 tp=3", "tp=3 does not divide the 32 attention heads"),
    ("8b", "gpus=32 tp=16", None),
    ("8b", "engine=nemo2 gpus=32 tp=16", "tp=16 does not divide the 8 key-value groups"),
    ("8b", "seq=8190", "2 x cp=2 does not divide the sequence length 8190"),
    ("8b", "vp=2", "vp=2 needs pp above 1"),
    ("8b", "ep=2", "ep=2 needs experts"),
    ("70b", "vp=3", "pp=4 x vp=3 does not divide the 80 layers"),
    ("405b", "gpus=252 pp=63 vp=2 gbs=63", "does not divide the 128 layers (embedding and loss included)"),
    ("70b", "@model.num_layers=30", "pp=4 x vp=5 does not divide the 30 layers"),
    ("70b", "@model.pipeline_model_parallel_size=16", None),
    ("deepseek", "vp=8", "pp=4 x vp=8 does not divide the 61 layers"),
    ("deepseek", "gpus=128", "etp=1 x ep=64 x pp=4 = 256 does not divide workload.gpus=128"),
    ("oss", "gpus=48 ep=48 gbs=192", "ep=48 does not divide the 128 experts"),
    ("oss", "tp=8", None),  # EP need not divide DP
    ("smoke", "tp=8 gpus=8", "tp=8 does not divide the 4 key-value groups"),
    ("smoke", "pp=3 gpus=6", "pp=3 x vp=1 does not divide the 4 layers"),
    ("405b", "slice=12", "the slice size 12 does not divide the 64 pods"),
    ("405b", "slice=32", "the slice size 32 is more than the 18 nodes of a rack"),
]


@pytest.mark.parametrize(("recipe", "change", "words"), SHARED_CASES)
def test_chart_and_planner_agree_and_the_problem_is_reported_once(recipe, change, words):
    found = plan(recipe, change)
    for problems in (found.run.problems, found.layout_problems):
        assert [words in problem for problem in problems] == ([True] if words else []), problems


def test_plain_helm_refuses_what_the_plan_reports():
    with pytest.raises(InputError, match=r"does not divide workload\.gpus=100"):
        render(request("405b", "gpus=100"))


@pytest.mark.parametrize(
    ("recipe", "change", "advice"),
    [
        ("405b", "gpus=100", "set workload.gpus to 64 or 128"),
        ("405b", "gbs=1540", "set training.globalBatchSize to 1536 or 1600"),
        ("70b", "vp=3", "training.parallelism.vp to 2 or 4"),
        ("8b", "gpus=24 tp=3", "set training.parallelism.tp to 2 or 4"),
        ("8b", "seq=8190", "set training.sequenceLength to 8188 or 8192"),
        ("deepseek", "gpus=128", "set workload.gpus to 256, or training.parallelism.ep to 32"),
    ],
)
def test_the_nearest_values_are_named_and_each_one_works(recipe, change, advice):
    (problem,) = plan(recipe, change).layout_problems
    assert advice in problem
    for key, values in re.findall(r"([\w.]+) to (\d+(?: or \d+)?)", problem):
        for value in values.split(" or "):
            assert plan_for(request(recipe, change).with_set(f"{key}={value}")).layout_problems == ()


def test_advice_names_the_override_that_would_beat_a_value():
    (problem,) = plan("70b", "@model.virtual_pipeline_model_parallel_size=3").problems
    assert "model.virtual_pipeline_model_parallel_size to 2 or 4" in problem


def test_the_layout_string_that_is_proposed_works():
    (problem,) = plan("deepseek", "vp=8").layout_problems
    proposed = re.search(r"--set '(.*)'", problem)[1]
    assert plan_for(request("deepseek", "vp=8").with_set(proposed)).layout_problems == ()


def test_absurd_sizes_are_problems_like_any_other():
    problems = plan("405b", "tp=999999999 pp=999999998 cp=77777777").problems
    assert "pilothouse plan --suggest" in problems[0]
    assert "at most 10000 layers" in problems[-1]


def test_every_problem_is_reported_at_once():
    problems = plan("70b", "gpus=100 tp=3 vp=3 offloadLayers=4").problems
    for problem, words in zip(problems, ("workload.gpus=100", "heads", "80 layers", "offloading"), strict=True):
        assert words in problem


@pytest.mark.parametrize(
    ("recipe", "change", "words"),
    [
        ("oss", "etp=2 ep=32", "have biases, which rules out etp=2"),
        ("oss", "tp=2 sequence=false", "needs sequence parallelism"),
        ("8b", "sequence=true", "sequence parallelism needs tp above 1"),
        ("405b", "seq=8190", "tp=4 must divide the 8190 tokens"),
        ("70b", "@model.ffn_hidden_size=28671", "tp=2 does not divide the MLP width"),
        (
            "70b",
            "@model.num_query_groups=6",
            "do not divide the 64 attention heads; set model.num_query_groups to 4 or 8",
        ),
        ("oss", "ep=2 @model.num_moe_experts=2", "there are only 2"),
        ("deepseek", "layout=Et*16|t*16|t*16|t*13mL", "has 4 stages and not pp=4 x vp=4"),
        ("405b", "pp=2 vp=1 layout=Et*63|t*63L", "add model.account_for_embedding_in_pipeline_split=false and"),
        ("70b", "task=sft precision=bf16 mbs=2 gbs=64", "needs a micro batch of 1"),
        ("8b", "task=sft cp=2 @model.calculate_per_token_loss=false", "needs per-token loss"),
        ("8b", "task=sft cp=2 @ddp.average_in_collective=true", "cannot average in the collective"),
        ("70b-fsdp", "$CUDA_DEVICE_MAX_CONNECTIONS=1", "CUDA_DEVICE_MAX_CONNECTIONS=1"),
        ("70b-fsdp", "checkpoint.interval=5 @checkpoint.ckpt_format=torch_dist", "needs fsdp_dtensor checkpoints"),
        ("oss", "precision=fp8_mx cudaGraphs=false offloadLayers=2", "add training.recompute.layers=0"),
        ("qwen", "offloadLayers=2", "paged stash"),
        ("8b", "task=sft @comm_overlap.tp_comm_overlap=false", "no comm_overlap section"),
        ("8b", "engine=nemo2 userBuffers=true $PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "PyTorch 2.11"),
        ("8b", "engine=nemo2 @model.config.cpu_offloading=True @model.config.cpu_offloading_num_layers=32", "fewer"),
    ],
)
def test_rules_that_only_the_planner_checks(recipe, change, words):
    found = plan(recipe, change)
    assert [words in problem for problem in found.layout_problems] == [True], found.layout_problems
    assert not found.valid


TE = {"graphs": "transformer_engine", "graph_scope": ("attn",)}
FIRST, LAST = "model.num_layers_in_first_pipeline_stage", "model.num_layers_in_last_pipeline_stage"


@pytest.mark.parametrize(
    ("recipe", "tuning", "overrides", "words"),
    [
        ("70b", {"offload_layers": 4}, "", "needs pp=1"),
        ("8b", {}, "model.cpu_offloading=true", "needs a number of layers"),
        ("8b", {"offload_layers": 32}, "", "offloadLayers to 31 or less"),
        ("8b", {"offload_layers": 4, "recompute_modules": ("mlp",)}, "", "excludes recomputation"),
        ("8b", {"offload_layers": 4, **TE}, "", "only CUDA graphs of the full iteration"),
        ("8b", {"offload_layers": 4, "graphs": "full_iteration"}, "", None),
        ("8b", {"recompute_layers": 2, **TE}, "", "full recomputation allows only"),
        ("8b", {"recompute_layers": 2, "graphs": "local", "graph_scope": ("full_iteration",)}, "", None),
        ("8b", {"recompute_modules": ("mlp",), **TE}, "", None),
        ("8b", {"recompute_layers": 2}, "model.recompute_granularity=selective", "takes no layer count"),
        ("8b", {}, "model.recompute_granularity=full", "needs a number of layers"),
        ("8b", {"recompute_modules": ("moe_act",)}, "", "moe_act needs grouped GEMM"),
        ("oss", {"recompute_modules": ("moe_act",)}, "model.moe_grouped_gemm=false", "moe_act needs grouped GEMM"),
        ("8b", {"recompute_modules": ("mla_up_proj",)}, "", "needs latent attention"),
        ("8b", {"graphs": "transformer_engine", "graph_scope": ("moe_router",)}, "", "has no MoE layer"),
        ("oss", {"graphs": "transformer_engine", "graph_scope": ("mlp",)}, "", "has no dense mlp"),
        ("oss", {"graphs": "transformer_engine", "graph_scope": ("moe_preprocess",)}, "", "needs moe_router"),
        ("oss", {"a2a_overlap": True, "recompute_layers": 1}, "", "not to be recomputed"),
        ("oss", {"a2a_overlap": True}, "model.mtp_num_layers=2", "at most one MTP layer"),
        ("oss", {"dispatcher": "deepep"}, "", "no DeepEP for GB200"),
        ("8b", {}, "comm_overlap.defer_embedding_wgrad_compute=true", "need pp above 1"),
        ("70b", {}, "comm_overlap.defer_embedding_wgrad_compute=true", "need a limit"),
        ("70b", {}, "comm_overlap.defer_embedding_wgrad_compute=true comm_overlap.wgrad_deferral_limit=8", None),
        ("8b", {"fsdp": True}, "dist.use_tp_pp_dp_mapping=true", "default rank order"),
        ("8b", {"fsdp": True}, "dist.use_torch_fsdp2=true", "excludes Megatron FSDP"),
        ("70b", {}, "dist.use_torch_fsdp2=True", "needs pp=1 and ep=1"),
        ("70b", {}, "checkpoint.ckpt_format=fsdp_dtensor", "need Megatron FSDP"),
        ("70b", {}, f"{FIRST}=15 {LAST}=15", None),
        ("70b", {}, f"{FIRST}=15 {LAST}=16", "leave 49 of the 80 layers for 2"),
        ("70b", {}, f"{FIRST}=14", "vp=5 does not divide a pipeline stage of 14 layers"),
        ("70b", {}, f"{FIRST}=0", "needs at least 1"),
        ("70b", {}, f"{FIRST}=20 model.account_for_loss_in_pipeline_split=true", "cannot be used while"),
        ("deepseek", {}, f"{LAST}=4", "a pipeline layout excludes"),
        ("deepseek", {}, "model.mtp_num_layers=null", "has 1 MTP layers (m) and not 0"),
        ("70b", {}, "+model.account_for_loss_in_pipeline_split=true", "81 layers (loss included)"),
        ("70b", {}, "model.microbatch_group_size_per_vp_stage=6", "no last group smaller than pp"),
        ("70b", {}, "model.microbatch_group_size_per_vp_stage=7", None),
        ("70b", {}, f"{FIRST}=four", "must be a whole number"),
    ],
)
def test_features_and_overrides_that_exclude_each_other(recipe, tuning, overrides, words):
    changed = dataclasses.replace(run(recipe), tuning=Tuning(**tuning), arguments=tuple(overrides.split()))
    problems = make_plan(changed).layout_problems
    assert [words in problem for problem in problems] == ([True] if words else []), problems


@pytest.mark.parametrize(("change", "words"), [("ep=1", "ep above 1"), ("pp=2 ep=4", "vp above 1 when pp=2")])
def test_all_to_all_overlap_needs_experts_to_be_spread_and_interleaved(change, words):
    assert any(words in problem for problem in plan("qwen", change).layout_problems)


@pytest.mark.parametrize("tuning", [{"recompute_modules": ("mlp",)}, {"recompute_layers": 1}, {"offload_layers": 1}])
def test_core_0_14_allows_no_graphs_with_recomputation_or_offload(tuning):
    old = dataclasses.replace(run("8b"), engine="nemo2", tuning=Tuning(graphs="full_iteration", **tuning))
    (problem,) = make_plan(old).layout_problems
    assert "no CUDA graphs in Megatron Core 0.14" in problem


@pytest.mark.parametrize(("last", "valid"), [(12, True), (13, False)])
def test_the_chart_leaves_an_uneven_split_to_the_plan(last, valid):
    found = plan("70b", f"gpus=48 pp=6 vp=1 @{FIRST}=12 @{LAST}={last}")
    assert (found.valid, found.run.problems) == (valid, ())


def test_an_override_that_is_filled_in_later_is_named_as_unchecked():
    found = make_plan(dataclasses.replace(run("70b"), arguments=(f"{FIRST}=${{NNODES}}",)))
    assert found.valid
    assert any("leaves it out" in warning for warning in found.warnings)


def test_a_chart_problem_that_the_planner_does_not_know_is_kept():
    assert make_plan(dataclasses.replace(run("70b"), problems=("something new",))).problems == ("something new",)
