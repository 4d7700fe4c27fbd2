"""The families whose layers need a GPU: the real Megatron-Bridge's settings, against the shape that we size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from model_configs import GPU_ONLY, REAL, written
from real_bridge import python_path

from pilothouse.paths import RUNTIME
from pilothouse.values.rendering import resolve_many
from pilothouse_pod.telemetry.throughput import flops_per_token

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
LENGTH = 1024  # no window is shorter, so it does not matter that Bridge counts one in every layer of a Gemma
CONFIGS = GPU_ONLY | {"Kimi-K2": REAL["Kimi-K2"]}
# Bridge 0.5.1 gives a dense Gemma 4 experts, for which `plan` refuses its image.
BUILT = [name for name in CONFIGS if name != "Gemma-4-31B"]
# Bridge counts every Mamba layer as twice the hidden size, and Gemma 4's global heads as wide as the others.
MISCOUNTED = ("Nemotron-3-Nano", "Gemma-4-26B")


@pytest.fixture(scope="module")
def runs():
    common = {"parallelism": {"tp": 1}, "sequenceLength": LENGTH}
    values = [
        {"training": common | {"modelConfig": json.dumps(each)}, "checks": {"layout": False}}
        for each in CONFIGS.values()
    ]
    return dict(zip(CONFIGS, resolve_many(list(map(json.dumps, values))), strict=True))


@pytest.fixture(scope="module")
def providers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("providers")
    for name, config in CONFIGS.items():
        written(folder / name, config)
    env = {"PYTHONPATH": f"{python_path()}:{RUNTIME.parent}", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    env |= dict.fromkeys(("HF_HOME", "MEGATRON_CONFIG_LOCK_DIR"), str(folder))
    program = [sys.executable, Path(__file__).with_name("providers_on_bridge.py"), folder, str(LENGTH)]
    subprocess.run(program, env=os.environ | env, stdin=subprocess.DEVNULL, check=True)
    return {name: json.loads((folder / name / "provider.json").read_text()) for name in CONFIGS}


def settings_of(model):
    """The model that we size, in Megatron's words."""
    found = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "vocab_size": model.vocab,
        "gated_linear_unit": model.gated_mlp,
        "share_embeddings_and_output_weights": model.tied_embeddings,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "attention_output_gate": bool(model.attention_interval),
    }
    if model.moe_layers < model.layers:
        found["ffn_hidden_size"] = model.ffn
    if model.experts:
        found |= {"num_moe_experts": model.experts, "moe_router_topk": model.topk}
        found |= {"moe_ffn_hidden_size": model.expert_ffn, "moe_latent_size": model.expert_latent or None}
        found["moe_shared_expert_intermediate_size"] = model.shared_expert_ffn
    elif not model.layer_pattern:  # where only the pattern says whether there are any
        found["num_moe_experts"] = None
    if model.kv_lora_rank:
        found |= {"q_lora_rank": model.q_lora_rank, "kv_lora_rank": model.kv_lora_rank, "v_head_dim": model.v_head_dim}
        found |= {"qk_head_dim": model.qk_nope_dim, "qk_pos_emb_head_dim": model.qk_rope_dim}
        found["moe_layer_freq"] = [0] * (model.layers - model.moe_layers) + [1] * model.moe_layers
    else:
        found |= {"num_query_groups": model.kv_groups, "kv_channels": model.head_dim}
    if model.index_heads:
        found |= {"dsa_indexer_n_heads": model.index_heads, "dsa_indexer_head_dim": model.index_dim}
    if model.attention_interval:
        found |= {"linear_attention_freq": model.attention_interval, "linear_conv_kernel_dim": model.conv_width}
        found |= {"linear_num_value_heads": model.linear_heads, "linear_value_head_dim": model.linear_head_dim}
        found |= {"linear_num_key_heads": model.linear_groups, "linear_key_head_dim": model.linear_key_dim}
        found["rotary_percent"] = 0.25
    if model.layer_pattern:
        found |= {"mamba_num_heads": model.linear_heads, "mamba_head_dim": model.linear_head_dim}
        found |= {"mamba_num_groups": model.linear_groups, "mamba_state_dim": model.linear_key_dim}
    if model.global_head_dim:
        found |= {"global_head_dim": model.global_head_dim, "num_global_key_value_heads": model.global_kv_groups}
    if model.family in ("gemma3", "gemma4"):
        found |= {"window_size": model.window, "interleaved_attn_pattern": [5, 1], "cp_comm_type": "a2a"}
    return found


@pytest.mark.parametrize("name", BUILT)
def test_the_trainer_has_the_shape_that_we_size(name, runs, providers):
    model, provider = runs[name].model, providers[name]
    wanted = settings_of(model)
    assert {key: provider[key] for key in wanted} == wanted
    assert (provider["mtp_num_layers"] or 0) == model.mtp_layers
    pattern = provider.get("hybrid_layer_pattern", "").rstrip("/")
    assert pattern == model.layer_pattern + "/*E" * (model.mtp_layers if model.layer_pattern else 0)


@pytest.mark.parametrize("name", [name for name in BUILT if name not in MISCOUNTED])
def test_the_flops_are_those_that_the_trainer_counts(name, runs, providers):
    assert flops_per_token(runs[name]) == pytest.approx(providers[name]["flops_per_token"], rel=0.005)


def test_the_default_image_is_refused_for_a_dense_gemma_4_because_it_would_add_experts(runs, providers):
    run = runs["Gemma-4-31B"]
    assert (run.model.experts, providers["Gemma-4-31B"]["num_moe_experts"]) == (0, 128)
    assert "family" in run.problem_rules
