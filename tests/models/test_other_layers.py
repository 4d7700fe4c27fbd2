"""Plans for the families with Gated DeltaNet, Mamba, sparse attention or Gemma's layers."""

import dataclasses
import functools
import json

import pytest
from model_configs import GPU_ONLY, written

from pilothouse.errors import InputError
from pilothouse.planning.cost import layers
from pilothouse.planning.cost.memory import DOES_NOT_FIT, peak_memory
from pilothouse.planning.cost.operators import Operators
from pilothouse.planning.cost.step_cost import step_cost
from pilothouse.planning.options import options_of
from pilothouse.planning.plan import make_plan
from pilothouse.planning.rules.size_rules import breaches
from pilothouse.rehearsal.shrinking import require_known_family
from pilothouse.values.rendering import resolve_many
from pilothouse_pod.spec.sizes import resized
from pilothouse_pod.telemetry.throughput import flops_per_token
from support.commands import chart, cli

NEWER = "workload.image=nvcr.io/nvidia/nemo:26.08"
TUNES = "training.task=sft,training.weights=harbour/model"


@functools.cache
def runs():
    """On 16 H200s, which the model of speed takes for H100s."""
    training = {"parallelism": {"tp": 1}, "sequenceLength": 4096, "globalBatchSize": 16, "numerics": "preset"}
    common = {"platform": "a3ultra", "workload": {"gpus": 16}, "checks": {"layout": False}}
    values = [common | {"training": training | {"modelConfig": json.dumps(each)}} for each in GPU_ONLY.values()]
    return dict(zip(GPU_ONLY, resolve_many(list(map(json.dumps, values))), strict=True))


def tuned(run, **tuning):
    return dataclasses.replace(run, tuning=dataclasses.replace(run.tuning, **tuning))


@pytest.mark.parametrize("name", GPU_ONLY)
def test_the_weights_in_memory_are_those_that_are_counted(name):
    run = runs()[name]
    model = dataclasses.replace(run.model, mtp_layers=0)
    options = options_of(run, model)
    held = layers.RankParameters(run, model, options, layers.chunks_for(run, model, options))
    # Megatron also holds value weights where Gemma 4 uses the keys.
    assert held.trained == pytest.approx(model.total_params, rel=0.005 if model.global_head_dim else 0.0002)


@pytest.mark.parametrize("name", [name for name in GPU_ONLY if name not in ("GLM-5", "Gemma-2-9B")])
def test_fused_operators_add_up_to_the_models_flops(name):
    model = dataclasses.replace(runs()[name].model, mtp_layers=0)
    run = dataclasses.replace(runs()[name], model=model)
    each = Operators(run, model, options_of(run, model))
    operators = each.layer(moe=False) * (model.layers - model.moe_layers) + each.head()
    operators += each.layer(moe=True) * model.moe_layers if model.experts else []
    products = sum(o.share * p.rows * p.inputs * p.outputs * p.weights for o in operators if (p := o.product))
    scores = sum(o.share * s.queries * s.keys * s.width for o in operators if (s := o.scores))
    assert 6 * (products + scores) / each.tokens == pytest.approx(flops_per_token(run), rel=0.015)


@pytest.mark.parametrize(("name", "quadratic"), [("GLM-5", True), ("Gemma-2-9B", True), ("Qwen3.5-27B", False)])
def test_only_unfused_attention_keeps_the_square_of_the_length(name, quadratic):
    short, long = (peak_memory(resized(runs()[name], seq=seq), runs()[name].model) for seq in (4096, 8192))
    assert (long.activations / short.activations > 2.5) == quadratic


def test_a_stage_holds_the_experts_that_the_pattern_gives_it():
    run = resized(runs()["Nemotron-3-Nano"], pp=4)
    chunks = layers.chunks_for(run, run.model, options_of(run, run.model))
    assert [(chunk.dense, chunk.moe) for chunk in chunks] == [(8, 5), (7, 6), (7, 6), (7, 6)]


# Source: NVIDIA-NeMo/Megatron-Bridge@067f987df, skills/nemo-mbridge-perf-activation-recompute/SKILL.md, on H100s.
@pytest.mark.parametrize(
    ("modules", "peak_bytes", "rate"),
    [
        (("moe",), 64.653e9, 12461),
        (("moe", "layernorm"), 63.639e9, 12089),
        ((), None, None),
        (("moe_act",), None, None),
    ],
)
def test_nemotron_3_nano_is_near_nvidias_measurements(modules, peak_bytes, rate):
    run = resized(runs()["Nemotron-3-Nano"], seq=8192, ep=8)
    run = tuned(
        run,
        recompute_modules=modules,
        dispatcher="hybridep",
        graphs="transformer_engine",
        graph_scope=("attn", "mamba"),
    )
    memory = peak_memory(run, run.model)
    if peak_bytes is None:  # it ran out of memory
        assert dataclasses.replace(memory, capacity_bytes=80 * 2**30).share > 1
    else:
        assert memory.peak_bytes == pytest.approx(peak_bytes, rel=0.05)
        assert step_cost(run, run.model).rate == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize(
    ("name", "sizes", "rule"),
    [
        ("Qwen3-Next-80B", {"gpus": 32, "gbs": 32, "tp": 8, "cp": 4}, "linear heads"),
        ("Nemotron-3-Super", {"tp": 16}, "linear heads"),
        ("Nemotron-3-Nano", {"gpus": 24, "cp": 3, "seq": 6144}, "linear heads"),
        ("Nemotron-3-Nano", {"pp": 2, "vp": 2}, "mamba"),
        ("GLM-5", {"cp": 2}, "unfused"),
        ("Gemma-4-31B", {"pp": 2}, "one stage"),
        ("Gemma-4-26B", {"cp": 4}, "window"),
    ],
)
def test_sizes_that_the_layers_cannot_take_break_a_rule(name, sizes, rule):
    assert not list(breaches(runs()[name]))
    assert [breach.rule for breach in breaches(resized(runs()[name], **sizes))] == [rule]


@pytest.mark.parametrize(
    ("name", "tuning", "setting"),
    [
        ("Nemotron-3-Nano", {"offload_layers": 2}, "training.offloadLayers"),
        ("Nemotron-3-Nano", {"a2a_overlap": True}, "training.moe.overlap"),
        ("Gemma-4-26B", {"recompute_modules": ("layernorm",)}, "training.recompute.modules"),
        ("Qwen3-Next-80B", {"graphs": "transformer_engine", "graph_scope": ("mamba",)}, "training.cudaGraphScope"),
    ],
)
def test_tuning_that_the_layers_cannot_take_is_a_problem(name, tuning, setting):
    (problem,) = make_plan(tuned(resized(runs()[name], ep=8), **tuning)).layout_problems
    assert setting in problem


@pytest.mark.parametrize(
    ("name", "sets", "refused"),
    [
        ("Gemma-2-9B", "training.sequenceLength=8192", True),
        ("Gemma-2-9B", "training.sequenceLength=4096", False),
        ("Gemma-2-9B", f"training.sequenceLength=8192,{NEWER}", False),
        ("Gemma-2-9B", f"{TUNES},{NEWER}", True),
        ("Gemma-4-26B", "training.task=pretrain", True),
        ("Gemma-4-26B", NEWER, False),
        ("GLM-5", "training.task=pretrain", False),
        ("GLM-5", "training.weights=harbour/model", True),
        ("GLM-5", f"{TUNES},{NEWER}", False),
    ],
)
def test_an_image_that_would_build_another_model_is_a_problem(name, sets, refused):
    values = {"training.modelConfig": json.dumps(GPU_ONLY[name]), "training.parallelism.tp": 1}
    run = chart(sets, "checks.layout=false,artifacts.bucket=runs", values=values).run
    assert ("family" in run.problem_rules) == refused


@pytest.mark.parametrize(
    ("name", "key", "value"), [("Gemma-4-31B", "hidden_size_per_layer_input", 256), ("GLM-5", "index_topk_freq", 4)]
)
def test_a_variant_with_layers_that_we_do_not_count_is_not_sized(name, key, value):
    values = {"training.modelConfig": json.dumps(GPU_ONLY[name] | {key: value}), "training.parallelism.tp": 1}
    run = chart(NEWER, values=values).run
    assert run.model.unsized and any(key in notice for notice in run.notices)


@pytest.mark.parametrize("name", GPU_ONLY)
def test_a_rehearsal_is_refused(name):
    with pytest.raises(InputError, match="kimi_k2"):
        require_known_family(runs()[name].model)


@pytest.fixture
def multimodal(tmp_path):
    """As Gemma 3 4B is published, with most sizes left to the defaults."""
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    whole = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": [1, 106]}
    return written(tmp_path, whole | {"text_config": text | {"sliding_window": 1024}, "vision_config": {}})


def test_a_multimodal_config_is_planned_as_its_text_model(multimodal):
    plan = cli("plan", "--model", multimodal, "--tokens", "1T", "--json").json
    assert (plan["valid"], plan["parameters"]) == (True, 3_880_263_168)  # as transformers counts it
    assert plan["memory"]["verdict"] != DOES_NOT_FIT and plan["estimate"]
    assert any("Gemma3ForConditionalGeneration" in notice for notice in plan["notices"])


def test_multimodal_weights_are_refused_before_they_queue(multimodal):
    refused = cli("plan", "--model", multimodal, "-tp", 1, "--set", f"{TUNES},artifacts.bucket=runs")
    assert (refused.code, "cannot read multimodal weights" in refused.err) == (2, True)
