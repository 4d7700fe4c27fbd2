"""Each family on the real Megatron-Bridge, against transformers. One process does all, as importing Bridge is slow.

By default each family and each kind of RoPE scaling runs once. `make test-all` runs every pair.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from model_configs import LINEAR, LLAMA3, YARN, tiny
from real_bridge import python_path

from pilothouse.paths import RUNTIME
from pilothouse.values.rendering import resolve_many
from pilothouse.values.tables import yaml_table
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.bridge import rope
from pilothouse_pod.engines.bridge.recipes import lora_targets
from pilothouse_pod.engines.command import PodFacts

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
ROPES = {"default": None, "llama3": LLAMA3, "linear": LINEAR, "yarn": YARN}
DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
CODE = {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.LlamaForCausalLM"}}
KIMI_CODE = {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.DeepseekV3ForCausalLM"}}
# What the weights are called with Transformer Engine, which groups the experts and takes a norm into the next layer.
FUSED_NAMES = {
    "decoder.layers.1.self_attention.linear_qkv.layer_norm_weight": "model.layers.1.input_layernorm.weight",
    "decoder.layers.1.mlp.experts.linear_fc2.weight3": "model.layers.1.block_sparse_moe.experts.3.w2.weight",
    "decoder.layers.1.mlp.experts.linear_fc1.weight3": {
        "gate": "model.layers.1.block_sparse_moe.experts.3.w1.weight",
        "up": "model.layers.1.block_sparse_moe.experts.3.w3.weight",
    },
}
BUILT = {
    "llama": {"config": tiny("llama", rope_scaling=LLAMA3, tie_word_embeddings=True, rope_theta=5e5), "claims": CODE},
    "trusted": {"config": tiny("llama", torch_dtype="float16"), "claims": CODE, "trusted": True},
    "mistral": {
        "config": tiny("mistral", rope_scaling=LINEAR, attention_dropout=0.1),
        "settings": {"attention_dropout": 0.1, "cp_comm_type": "a2a"},
    },
    "mixtral": {"config": tiny("mixtral", sliding_window=8, head_dim=None), "names": list(FUSED_NAMES)},
    "qwen2": {"config": tiny("qwen2", rope_scaling=YARN)},
    "qwen3": {"config": tiny("qwen3", tie_word_embeddings=True)},
    "qwen3_moe": {"config": tiny("qwen3_moe", router_aux_loss_coef=0.01), "settings": {"moe_aux_loss_coeff": 0.01}},
    "deepseek_v3": {"config": tiny("deepseek_v3", rope_scaling=DEEPSEEK_YARN)},
    "kimi_k2": {"config": tiny("kimi_k2", rope_scaling=DEEPSEEK_YARN | {"beta_fast": 1}), "claims": KIMI_CODE},
    "gpt_oss": {"config": tiny("gpt_oss", rope_scaling=YARN | {"truncate": False}, intermediate_size=64)},
    "gpt_oss-mxfp4": {"config": tiny("gpt_oss", intermediate_size=64), "quantised": {"quant_method": "mxfp4"}},
    "deepseek_v3-fp8": {
        "config": tiny("deepseek_v3", intermediate_size=160),
        "quantised": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
}
EVERY_PAIR = {
    f"{family}-{rope}": {"config": tiny(family, rope_parameters=ROPES[rope] or {"rope_type": rope})}
    for family, row in yaml_table("families.yaml").items()
    if not row.get("gpuOnly") and family != "kimi_k2"
    for rope in ("default", *row["rope"])
} | {
    "llama-yarn-scaled": {"config": tiny("llama", rope_scaling=YARN | {"mscale": 0.7, "mscale_all_dim": 1.3})},
    "qwen3_moe-normalised": {"config": tiny("qwen3_moe", norm_topk_prob=True, tie_word_embeddings=True)},
    "qwen3_moe-one": {"config": tiny("qwen3_moe", num_experts_per_tok=1)},
    "deepseek_v3-plain": {"config": tiny("deepseek_v3", q_lora_rank=None, n_group=1, topk_group=1)},
    "deepseek_v3-unshared": {"config": tiny("deepseek_v3", n_shared_experts=0, first_k_dense_replace=0)},
    "gpt_oss-published": {"config": tiny("gpt_oss")},
}
TIMES_8, EIGHT = {"yarnFactor": 8, "originalLength": 32}, YARN | {"factor": 8.0, "original_max_position_embeddings": 32}
OTHER_ROPE = {  # the model, training.rope, and what a config would say for that
    "rope-llama3": (
        tiny("llama", rope_scaling=LLAMA3),
        TIMES_8 | {"base": 5e5},
        {"rope_scaling": EIGHT, "rope_theta": 5e5},
    ),
    "rope-off": (tiny("llama", rope_scaling=LINEAR), {"yarnFactor": 1}, {"rope_scaling": None}),
    "rope-base": (tiny("mistral"), {"base": 500}, {"rope_theta": 500}),
    "rope-newer-form": (
        tiny("qwen3_moe", rope_parameters={"rope_type": "default", "rope_theta": 300}),
        TIMES_8 | {"base": 900},
        {"rope_parameters": EIGHT | {"rope_theta": 900}},
    ),
    "rope-own-yarn": (
        tiny("qwen2", rope_scaling=YARN | {"beta_fast": 2}),
        TIMES_8,
        {"rope_scaling": EIGHT | {"beta_fast": 2}},
    ),
    "rope-mixtral": (tiny("mixtral"), TIMES_8, {"rope_scaling": EIGHT}),
    "rope-gpt_oss": (tiny("gpt_oss"), TIMES_8, {"rope_scaling": EIGHT | {"truncate": False}}),
    "rope-gpt_oss-off": (tiny("gpt_oss"), {"yarnFactor": 1}, {"rope_parameters": {"rope_type": "default"}}),
    "rope-latent": (tiny("deepseek_v3"), TIMES_8, {"rope_scaling": DEEPSEEK_YARN | EIGHT}),
    "rope-latent-off": (
        tiny("deepseek_v3", rope_scaling=DEEPSEEK_YARN),
        {"yarnFactor": 1, "base": 500},
        {"rope_scaling": None, "rope_theta": 500},
    ),
}
REFUSED = {
    "absent-weights": (
        {"claims": {"num_hidden_layers": 3}},
        "lacks 6 of the weights in its config, such as model.layers.2",
    ),
    "other-shape": ({"claims": {"intermediate_size": 128}}, "and its config gives ("),
    "pickled": ({"pickled": True}, "has no .safetensors files"),
    "quantised": ({"claims": {"quantization_config": {"quant_method": "fp8"}}}, "is quantised by fp8"),
    "other-rope": (
        {"claims": {"rope_scaling": LINEAR}, "trains": {"rope_scaling": LINEAR | {"factor": 2.0}}},
        "factor=4.0",
    ),
    "untrusted": ({"claims": CODE | {"model_type": "own"}}, "or training.trustRemoteCode if it has code"),
}


@pytest.fixture(scope="module")
def built(pytestconfig):
    return BUILT | EVERY_PAIR if pytestconfig.option.thorough else BUILT


@pytest.fixture(scope="module")
def models(built):
    training = [{"modelConfig": json.dumps(case["config"]), "parallelism": {"tp": 1}} for case in built.values()]
    runs = resolve_many([json.dumps({"training": each}) for each in training])
    return {name: run.model for name, run in zip(built, runs, strict=True)}


def cases_of_other_rope():
    given = [{"modelConfig": json.dumps(config), "rope": asked} for config, asked, _ in OTHER_ROPE.values()]
    runs = resolve_many([json.dumps({"training": each | {"parallelism": {"tp": 1}}}) for each in given])
    for (name, (config, _, meant)), run in zip(OTHER_ROPE.items(), runs, strict=True):
        argv = trainer_command(run, (), PodFacts()).argv
        words = [word for word in argv if word.partition("=")[0].removeprefix("model.") in rope.FIELDS]
        yield name, {"config": config, "words": words, "meant": meant}


@pytest.fixture(scope="module")
def results(tmp_path_factory, built, models):
    folder = tmp_path_factory.mktemp("families")
    cases = {name: case | {"targets": lora_targets(models[name], 1)} for name, case in built.items()}
    cases |= {name: case | {"config": tiny("llama")} for name, (case, _) in REFUSED.items()}
    cases |= cases_of_other_rope()
    for name, case in cases.items():
        (folder / name).mkdir()
        (folder / name / "case.json").write_text(json.dumps(case))
    env = {"PYTHONPATH": f"{python_path()}:{RUNTIME.parent}", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    env |= dict.fromkeys(("HF_HOME", "MEGATRON_CONFIG_LOCK_DIR"), str(folder))
    program = [sys.executable, Path(__file__).with_name("families_on_bridge.py"), folder]
    subprocess.run(program, env=os.environ | env, stdin=subprocess.DEVNULL, check=True)
    return {name: json.loads((folder / name / "result.json").read_text()) for name in cases}


@pytest.fixture(params=[*BUILT, *(pytest.param(name, marks=pytest.mark.thorough) for name in EVERY_PAIR)])
def name(request, results):
    result = results[request.param]
    assert "parameters" in result, result.get("crash") or result["said"]
    return request.param


def test_the_trainer_builds_the_model_that_transformers_does(name, results, models):
    assert results[name]["trainer_error"] < 1e-5
    assert results[name]["parameters"] == models[name].total_params
    assert results[name]["settings"] == (BUILT | EVERY_PAIR)[name].get("settings", {})


def test_an_imports_proof_has_the_losses_that_the_trainer_gives(name, results):
    assert results[name]["proof_error"] < 1e-3


def test_import_then_export_gives_the_original(name, results):
    assert (results[name]["changed_weights"], results[name]["export_error"]) == ([], 0)
    assert results[name]["exported"] == ["config.json", "model.safetensors"]  # with no note of an unexpressed setting


def test_every_lora_target_is_a_layer(name, results, models):
    assert results[name]["adapted"] == sorted(lora_targets(models[name], 1))


@pytest.mark.parametrize("case", OTHER_ROPE)
def test_another_rope_is_trained_and_exported_as_transformers_computes_it(results, case):
    found = results[case]
    assert max(found.get("trainer", 1), found.get("export", 1)) < 1e-5, found
    assert found["old"] > 1e-3 and not found["unexpressed"]


def test_mixtrals_weights_are_found_under_the_names_that_they_have_on_a_gpu(results):
    assert results["mixtral"]["mapped"] == list(FUSED_NAMES.values())


def test_remote_code_runs_only_if_it_is_trusted(results):
    assert [name for name, result in results.items() if result["code_ran"]] == ["trusted"]


@pytest.mark.parametrize("case", REFUSED)
def test_weights_that_would_give_another_model_are_refused(results, case):
    assert results[case].get("exit") == 42, results[case]
    assert REFUSED[case][1] in results[case]["said"]
