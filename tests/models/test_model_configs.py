"""What the chart makes of a config.json, with the command and with plain Helm."""

import json
import subprocess

import pytest
from model_configs import GPU_ONLY, LINEAR, LLAMA3, REAL, UNSIZED, YARN, tiny, written

from pilothouse.paths import CHART
from pilothouse.values.rendering import Rendered
from support.commands import chart, cli, refusal

LAYOUT = "training.parallelism.tp=1"


def given(config):
    return {"training.modelConfig": config if isinstance(config, str) else json.dumps(config)}


def helm(path, *sets):
    words = ["helm", "template", "own", CHART, "--set-file", f"training.modelConfig={path}"]
    return subprocess.run([*words, *(f"--set={each}" for each in sets)], capture_output=True, text=True)


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def test_plain_helm_asks_for_a_layout_and_takes_the_one_that_the_command_names(tmp_path):
    path = written(tmp_path, REAL["Mixtral-8x22B"])
    asked = helm(path)
    assert asked.returncode == 1
    assert "this run needs a layout" in asked.stderr

    planned = cli("plan", "--model", path, "--json")
    rendered = Rendered(helm(path, planned.err.partition("with Helm, add --set ")[2].split()[0]).stdout)
    run = rendered.run
    assert (run.gpus, run.layout.ep, run.config_source) == (planned.json["gpus"], 8, "library")
    assert run.model.total_params == planned.json["parameters"]
    (holder,) = (each for each in rendered.of_kind("ConfigMap") if "config.json" in each.get("data", ()))
    assert json.loads(holder["data"]["config.json"]) == REAL["Mixtral-8x22B"]


def test_a_config_saved_on_windows_reads_the_same_in_helm(tmp_path):
    clean = written(tmp_path, REAL["Qwen3-32B"])
    (tmp_path / "windows.json").write_bytes(clean.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    first, second = (Rendered(helm(path, LAYOUT).stdout).run.model for path in (clean, tmp_path / "windows.json"))
    assert first == second


def changed(name, **changes):
    return GPU_ONLY[name] | changes


REFUSED = {
    "a path": ("config.json", "is not the text of a config.json; use --set-file"),
    "an empty file": ("", "training.modelConfig is empty"),
    "too long": (tiny("llama", notes="x" * 100_000), "the limit is 100,000"),
    "binary": ('{\0"\0a', "binary or UTF-16"),
    "a trailing comma": ('{"model_type": "llama",}', "is not valid JSON"),
    "a code fence": ("```json\n{}\n```", "is not a JSON object: it starts with ```json"),
    "a base as text": (tiny("llama", rope_theta="1e6"), 'needs rope_theta as a number above 0, and has "1e6"'),
    "no type": (without(tiny("llama"), "model_type"), "has no model_type"),
    "a type that is no text": (tiny("llama") | {"model_type": True}, "has no model_type"),
    "an encoder": (tiny("llama", architectures=["BertModel"]), "only text decoders"),
    "another class": (tiny("llama", architectures=["Qwen2ForCausalLM"]), "whose class is LlamaForCausalLM"),
    "a size absent": (without(tiny("llama"), "hidden_size"), "needs hidden_size as a whole number"),
    "a size as text": (
        tiny("llama", vocab_size="256"),
        'needs vocab_size as a whole number from 1 to 100000000, and has "',
    ),
    "a size with a point": (tiny("llama", hidden_size=64.0), "and has 64.0"),
    "no groups": (tiny("llama", num_key_value_heads=0), "needs num_key_value_heads as a whole number from 1"),
    "no window": (tiny("gpt_oss", sliding_window=None), "needs sliding_window as a whole number"),
    "a switch as text": (tiny("llama", tie_word_embeddings="true"), "true or false without quotes"),
    "uneven heads": (tiny("llama", hidden_size=66), "hidden_size=66, which its 4 attention heads do not divide"),
    "uneven groups": (tiny("llama", num_key_value_heads=3), "num_key_value_heads=3 does not divide"),
    "too large": (tiny("llama", hidden_size=10**8, intermediate_size=10**8), "over 100 trillion"),
    "an activation": (tiny("llama", hidden_act="gelu"), 'hidden_act="gelu", and the trainer builds a llama only with'),
    "a bias": (tiny("qwen3", attention_bias=True), "attention_bias=true"),
    "a window": (tiny("qwen2", use_sliding_window=True), "use_sliding_window=true"),
    "dense layers": (tiny("qwen3_moe", mlp_only_layers=[0]), "mlp_only_layers=[0]"),
    "jitter": (tiny("mixtral", router_jitter_noise=0.01), "router_jitter_noise=0.01"),
    "plain weights": (tiny("deepseek_v3", norm_topk_prob=False), "norm_topk_prob=false"),
    "experts in a dense family": (tiny("llama", num_local_experts=4), "no setting of a llama"),
    "other layers": (tiny("gpt_oss", layer_types=["full_attention"] * 2), "full attention once in 2"),
    "mixed layers": (tiny("mistral", layer_types=["full_attention", "sliding_attention"]), "are all alike"),
    "too few experts": (tiny("mixtral", num_experts_per_tok=5), "from 1 to its 4 experts"),
    "one expert a token": (tiny("mixtral", num_experts_per_tok=1), "the router cannot learn"),
    "uneven expert groups": (tiny("deepseek_v3", n_group=3), "n_group=3"),
    "other group scores": (tiny("deepseek_v3", num_experts_per_tok=2), "only if the first is twice the second"),
    "rope as a word": (tiny("llama", rope_scaling="yarn"), "names no kind"),
    "rope of no kind": (tiny("llama", rope_scaling={"factor": 2}), "names no kind"),
    "dynamic rope": (tiny("llama", rope_scaling={"type": "dynamic", "factor": 2}), "use llama3, linear, yarn, or none"),
    "yarn in mistral": (tiny("mistral", rope_scaling=YARN), "scales RoPE by yarn"),
    "llama3 in qwen": (tiny("qwen3", rope_parameters=LLAMA3), "scales RoPE by llama3"),
    "linear in deepseek": (tiny("deepseek_v3", rope_scaling=LINEAR), "scales RoPE by linear"),
    "no factor": (tiny("llama", rope_scaling={"type": "linear"}), "factor=null; give a number"),
    "other llama3": (tiny("llama", rope_scaling=LLAMA3 | {"high_freq_factor": 2}), "high_freq_factor=2"),
    "half a llama3": (tiny("llama", rope_scaling=without(LLAMA3, "low_freq_factor")), "low_freq_factor=null"),
    "yarn's own scale": (tiny("qwen2", rope_scaling=YARN | {"attention_factor": 1.5}), "attention_factor=1.5"),
    "unrounded yarn": (tiny("deepseek_v3", rope_scaling=YARN | {"truncate": False}), "truncate=false"),
    "partial rope": (tiny("qwen2", rope_parameters={"partial_rotary_factor": 0.5}), "partial_rotary_factor=0.5"),
    "yarn in DeltaNet": (changed("Qwen3-Next-80B", rope_scaling=YARN), "scales RoPE by yarn"),
    "uneven DeltaNet": (
        changed("Qwen3.5-27B", layer_types=["linear_attention", *["full_attention"] * 63]),
        "once in 2",
    ),
    "two intervals": (
        changed("Qwen3.5-27B", layer_types=["linear_attention", "full_attention"] * 32, full_attention_interval=4),
        "full_attention_interval=4",
    ),
    "uneven value heads": (changed("Qwen3.5-27B", linear_num_value_heads=40), "40 heads in a linear layer"),
    "no pattern": (without(GPU_ONLY["Nemotron-3-Nano"], "hybrid_override_pattern"), "needs hybrid_override_pattern"),
    "a short pattern": (changed("Nemotron-3-Nano", hybrid_override_pattern="ME*"), "num_hidden_layers=52"),
    "another convolution": (changed("Nemotron-3-Nano", conv_kernel=3), "conv_kernel=3"),
    "two counts of dense layers": (changed("GLM-5", first_k_dense_replace=1), "mlp_layer_types"),
    "shared indexers": (changed("GLM-5", indexer_types=["full", "shared"] * 39), "indexer_types"),
    "capped logits": (changed("Gemma-3-27B", final_logit_softcapping=30.0), "final_logit_softcapping=30.0"),
    "other windows": (changed("Gemma-3-27B", sliding_window_pattern=4), "sliding_window_pattern=4"),
    "scaled windows": (
        changed("Gemma-3-27B", rope_scaling=None, rope_parameters={"sliding_attention": LINEAR}),
        "scales RoPE by linear",
    ),
    "a last window": (changed("Gemma-4-31B", num_hidden_layers=8), "use a multiple of 6"),
    "values of their own": (changed("Gemma-4-31B", attention_k_eq_v=False), "attention_k_eq_v=false"),
    "plain rope in Gemma 4": (
        changed("Gemma-4-31B", rope_parameters={"sliding_attention": {}, "full_attention": {"rope_type": "default"}}),
        "only proportional",
    ),
    "a whole Gemma": (
        {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": {"a": 1}},
        "--model takes the text model",
    ),
}


@pytest.mark.parametrize(("config", "words"), REFUSED.values(), ids=REFUSED)
def test_a_config_that_the_trainer_would_not_follow_is_refused(config, words):
    assert words in refusal(LAYOUT, values=given(config))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("training.engine=nemo2", "the nemo2 engine builds only its own recipes"),
        ("training.variant=v1", "training.modelConfig has none; unset it"),
        ("training.configSource=script", "run_script.py runs only NVIDIA's presets"),
        ("platform=a3ultra,training.precision=nvfp4", "do not train in nvfp4"),
        ("training.task=sft,artifacts.bucket=runs,training.data.tokenizer=a/b", "needs weights to start from"),
    ],
)
def test_a_setting_that_does_not_go_with_a_config_is_refused(setting, words):
    assert words in refusal(LAYOUT, setting, values=given(tiny("llama")))


def test_the_custom_engine_takes_what_our_trainer_would_not_build():
    config = REAL["Llama-3.1-8B"] | {"hidden_act": "gelu", "rope_scaling": {"type": "dynamic"}}
    values = given(config) | {"workload_launcher": "true", "workload.gpus": 4}
    assert chart("training.engine=custom", values=values).run.model.total_params == 8_030_261_248


def test_an_unsized_family_runs_with_a_given_layout_and_no_estimate(tmp_path):
    path = written(tmp_path, UNSIZED | {"time_step_limit": [0.0, float("inf")]})
    refused = cli("plan", "--model", path)
    assert (refused.code, "we cannot size a model of type olmoe; set training.parallelism" in refused.err) == (2, True)
    plan = cli("plan", "--model", path, "--set", "training.parallelism.tp=2", "--json").json
    assert (plan["valid"], plan["parameters"], plan["estimate"]) == (True, None, None)
    assert plan["memory"]["note"] == "we cannot size a model of type olmoe"


def test_deepseek_without_its_prediction_layer_still_splits_over_a_pipeline():
    config = without(REAL["DeepSeek-V3"], "num_nextn_predict_layers")
    run = chart("training.parallelism.pp=4,training.parallelism.ep=64", values=given(config)).run
    assert run.layout.stages == "Et*16|t*16|t*16|t*13L"


def own(config, *sets):
    values = {"training.modelConfig": json.dumps(config), "training.parallelism.tp": 1, "artifacts.bucket": "logs"}
    return {"values": values | dict(word.split("=") for word in sets)}


@pytest.mark.parametrize(
    ("name", "image", "way_out"),
    [
        ("Phi3", "nvcr.io/nvidia/nemo:26.08", "choose another model"),
        ("Exaone4", "nvcr.io/nvidia/nemo:26.06.01", "set workload.image to NeMo 26.08"),
        ("Exaone4", "nvcr.io/nvidia/nemo:26.08", None),
        ("Olmoe", "nvcr.io/nvidia/nemo:26.08", None),
        ("Phi3", "example.com/ours:1", None),
    ],
)
def test_a_class_that_the_image_lacks_is_refused_before_it_queues(name, image, way_out):
    options = own(
        tiny("llama") | {"model_type": name.lower(), "architectures": [f"{name}ForCausalLM"]}, f"workload.image={image}"
    )
    assert way_out in refusal(**options) if way_out else chart(**options).run.model.unsized


@pytest.mark.parametrize(
    ("family", "method", "sets", "refused"),
    [
        ("qwen3", "fp8", ["training.weights=org/name"], True),
        ("deepseek_v3", "awq", ["training.weights=org/name"], True),
        ("deepseek_v3", "fp8", ["training.weights=org/name"], False),
        ("gpt_oss", "mxfp4", ["training.weights=org/name"], False),
        ("qwen3", "fp8", [], False),
    ],
)
def test_weights_that_the_import_cannot_unquantise_are_refused_before_they_queue(family, method, sets, refused):
    options = own(tiny(family, quantization_config={"quant_method": method}), *sets)
    assert f"quantised by {method}" in refusal(**options) if refused else chart(**options).run.model.config
