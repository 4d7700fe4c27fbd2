import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from planning_runs import plan, run

from pilothouse.planning.cost import layers
from pilothouse.planning.cost.memory import GIB, Estimator, Memory, peak_memory
from pilothouse.values.tables import yaml_table
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.run import Layout, Model, Tuning
from pilothouse_pod.spec.sizes import resized

PARAMS_8B = 8_030_261_248


def memory(recipe="8b", overrides="", tuning=None, sizes=None, **fields):
    base = resized(run(recipe), **(sizes or {}))
    changed = dataclasses.replace(base, arguments=tuple(overrides.split()), tuning=Tuning(**tuning or {}), **fields)
    return peak_memory(changed, changed.model)


def test_safe_numerics_cost_fp32_gradients_and_two_layers_in_bf16():
    fast, safe = (
        plan("8b", f"precision=fp8_cs recompute.layers=0 numerics={kind}").memory for kind in ("preset", "safe")
    )
    assert safe.gradients == 2 * fast.gradients
    assert 1 < safe.activations / fast.activations < 1 + 2 / 32
    fast, safe = (plan("deepseek", f"numerics={kind}").memory for kind in ("preset", "safe"))
    assert safe.optimizer / fast.optimizer == pytest.approx(12 / 8, rel=0.05)


@pytest.mark.parametrize("name", yaml_table("models.yaml"))
def test_layer_parameters_add_up_to_the_model(name):
    model = jsonform.load(Model, {**yaml_table("models.yaml")[name], "name": name})
    whole = dataclasses.replace(run("8b"), layout=Layout())
    each, dense = layers.parameters(whole, model), layers.dense_layers(whole, model)
    total = model.layers * each.attention + dense * each.mlp + (model.layers - dense) * (each.shared + each.experts)
    total += each.embedding * (1 if model.tied_embeddings else 2)
    assert total == pytest.approx(model.total_params, rel=0.005)


@pytest.mark.parametrize(
    ("overrides", "tuning", "bytes_each"),
    [
        ("", {}, (2, 2, 10 / 8)),
        ("optimizer.use_precision_aware_optimizer=false", {}, (2, 2, 12 / 8)),
        ("optimizer.exp_avg_dtype=torch.bfloat16", {}, (2, 2, 8 / 8)),
        ("optimizer.use_distributed_optimizer=false ddp.use_distributed_optimizer=false", {}, (2, 2, 10)),
        ("mixed_precision.grad_reduce_in_fp32=true", {}, (2, 4, 10 / 8)),
        ("", {"fsdp": True}, (2 / 8, 2 / 8, 10 / 8)),
    ],
)
def test_bytes_of_state_for_each_parameter_on_8_gpus(overrides, tuning, bytes_each):
    found = memory("8b", overrides, tuning)
    state = [size / PARAMS_8B for size in (found.weights, found.gradients, found.optimizer)]
    assert state == pytest.approx(bytes_each, rel=0.001)


def test_a_bf16_layer_keeps_the_tensors_counted_by_hand():
    # Two norms' inputs and outputs, Q, K, V and the attention's output, both halves of the gate, and its product.
    elements = 4 * 4096 + (4096 + 2 * 1024) + 4096 + 3 * 14336
    assert memory("8b", sizes={"cp": 1}).activations == 32 * 8192 * 2 * elements
    assert memory("8b").activations == 32 * (8192 // 2) * 2 * (elements + 4096)  # CP keeps that output twice


def test_lower_precision_needs_less():
    found = [memory("70b", precision=name) for name in ("bf16", "fp8_cs", "nvfp4")]
    assert found[0].activations > found[1].activations > found[2].activations
    assert found[0].weights > 1.7 * found[1].weights


def test_interleaving_holds_more_activations_and_the_same_state():
    plain, interleaved = memory("70b", sizes={"vp": 1}), memory("70b")
    assert interleaved.activations / plain.activations == pytest.approx(1 + 3 / 20)
    assert interleaved.weights == plain.weights


def test_recomputation_and_offload_free_their_layers():
    layer, hidden = memory("8b").activations / 32, 4096 * 4096 * 2
    assert memory("8b", tuning={"recompute_layers": 8}).activations == 24 * layer + 8 * hidden
    assert memory("8b", "model.recompute_method=uniform", {"recompute_layers": 1}).activations == 32 * hidden
    assert memory("8b", tuning={"offload_layers": 9}).activations == 24 * layer


@pytest.mark.parametrize("module", ["core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts"])
def test_each_recomputed_module_saves_activations(module):
    assert memory("deepseek", tuning={"recompute_modules": (module,)}).activations < memory("deepseek").activations


def test_lora_has_next_to_no_gradients_or_optimizer():
    full, lora = memory("8b"), memory("8b", task="lora")
    assert lora.weights == full.weights
    assert lora.gradients + lora.optimizer < 0.01 * full.gradients
    assert lora.activations < full.activations


def test_expert_parallelism_divides_weights_but_not_the_optimizer():
    narrow, wide = memory("oss", sizes={"ep": 8}), memory("oss", sizes={"ep": 64})
    assert narrow.weights > 4 * wide.weights
    assert narrow.optimizer == pytest.approx(wide.optimizer)


@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([(1, 1), (2, 1), (4, 2), (8, 4), (16, 2)]), st.integers(1, 4))
def test_the_peak_is_that_of_the_worst_rank_and_more_gpus_never_raise_it(tp, pipeline, mbs):
    pp, vp = pipeline
    fewer = resized(run("405b"), tp=tp, pp=pp, vp=vp, mbs=mbs, gbs=2048 * mbs, gpus=128)
    more = resized(fewer, gpus=256, gbs=4096 * mbs)
    peak = peak_memory(fewer, fewer.model)
    assert peak.peak_bytes == sum(peak.parts.values())
    assert peak.peak_bytes == max(Estimator(fewer, fewer.model).on_rank(rank).peak_bytes for rank in range(pp))
    assert peak_memory(more, more.model).peak_bytes < peak.peak_bytes


@pytest.mark.parametrize(("gib", "verdict"), [(89, "fits"), (91, "tight"), (109, "tight"), (111, "does not fit")])
def test_verdicts_on_100_usable_gib(gib, verdict):
    parts = dict.fromkeys(("gradients", "optimizer", "activations", "logits", "overhead"), 0)
    assert Memory(pipeline_rank=0, weights=gib * GIB, capacity_bytes=104 * GIB, **parts).verdict == verdict


def test_only_does_not_fit_makes_a_plan_invalid_and_it_is_no_layout_problem():
    tight, over = plan("405b"), plan("405b", "gpus=64")
    assert (tight.memory.verdict, tight.valid) == ("tight", True)
    assert not tight.warnings  # NVIDIA has run this very preset
    assert "memory is tight" in plan("405b", "gpus=256 tp=4").warnings[0]
    assert (over.valid, over.layout_problems) == (False, ())
    assert "does not fit in memory" in over.problems[0]


def test_slack_can_make_a_run_tight_but_never_keeps_it_from_starting():
    parts = dict.fromkeys(("gradients", "optimizer", "activations", "logits", "overhead"), 0)
    found = [
        Memory(pipeline_rank=0, weights=gib * GIB, capacity_bytes=104 * GIB, **parts, **{extra: 5 * GIB}).verdict
        for gib, extra in ((88, "slack"), (108, "slack"), (108, "graph_pool"))
    ]
    assert found == ["tight", "tight", "does not fit"]


def test_a_whole_iterations_graph_has_a_pool_and_for_experts_a_warning():
    # 277 GB were reserved with VP2, and VP8 ran out of memory while it was captured.
    two, eight = (plan("qwen", f"/platform=a4x-max model=qwen3_235b_a22b vp={vp}") for vp in (2, 8))
    assert (two.memory.reserved_bytes, two.memory.verdict) == (pytest.approx(277e9, rel=0.02), "tight")
    assert "CUDA graph" in eight.warnings[0]
    assert not plan("qwen").warnings and not plan("qwen", "cudaGraphs=transformer_engine").memory.graph_pool


def graphed(scope, dispatcher="hybridep", **more):
    """The bytes that these layer graphs add to Qwen3 30B: 48 layers, and 4 sequences of 4,096 tokens at a time."""
    tuning = {"graphs": "transformer_engine", "graph_scope": tuple(scope.split()), "dispatcher": dispatcher}
    with_graphs, without = (memory("qwen", tuning=each, **more) for each in (tuning, {"dispatcher": dispatcher}))
    return with_graphs.peak_bytes - without.peak_bytes


def test_a_graph_of_attention_keeps_a_mask_for_each_layer():
    assert graphed("attn moe_router") - graphed("moe_router") == pytest.approx(48 * 4 * 4096**2, rel=0.05)


def test_a_graph_that_sorts_for_the_plain_all_to_all_keeps_each_token_eight_times():
    copies = 48 * 4 * 4096 * 8 * 2048 * 2
    assert graphed("moe_router moe_preprocess", "") - graphed("moe_router", "") == pytest.approx(copies)
    assert graphed("moe_router moe_preprocess") == graphed("moe_router")


def test_the_optimizers_step_cannot_borrow_a_whole_iterations_pool():
    def step_bytes(graphs):
        casting, plain = (
            memory("qwen", f"optimizer.use_precision_aware_optimizer=false {each}", {"graphs": graphs})
            for each in ("mixed_precision.grad_reduce_in_fp32=false", "mixed_precision.grad_reduce_in_fp32=true")
        )
        return casting.reserved_bytes - casting.peak_bytes - casting.slack - plain.graph_pool

    assert (step_bytes(""), step_bytes("full_iteration")) == (0, pytest.approx(4 * 30.5e9 / 8, rel=0.01))


@pytest.mark.parametrize(("layers", "warned", "refused"), [(40, False, False), (60, True, False), (79, False, True)])
def test_offload_must_fit_in_the_nodes_own_memory(layers, warned, refused):
    found = plan("70b-fsdp", f"offloadLayers={layers}")
    assert found.host.offloaded_bytes == pytest.approx(4 * layers * 3.89e9, rel=0.01)
    said = [any("nodes' own memory" in text for text in texts) for texts in (found.warnings, found.problems)]
    assert (said, found.layout_problems) == ([warned, refused], ())


def test_a_save_that_would_fill_the_hosts_memory_only_warns():
    found = plan("405b", "mode=train data.allowMock=true checkpoint.async=true gpus=16 pp=4 vp=1 gbs=16")
    assert found.host.checkpoint_bytes > found.host.capacity_bytes
    assert any("checkpoint.async=false" in text for text in found.warnings)
    assert not any("nodes' own" in text for text in found.problems)


def test_plain_adam_is_asked_for_by_an_override():
    tuned, plain = plan("8b").memory, plan("8b", "@optimizer.use_precision_aware_optimizer=false").memory
    assert plain.optimizer / tuned.optimizer == pytest.approx(12 / 10)
