"""`plan`'s count of parameters, against transformers and the Hub."""

import json

import pytest
from model_configs import GPU_ONLY, REAL, for_transformers, written

from pilothouse.values.rendering import resolve_many
from pilothouse.values.tables import yaml_table
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.run import Model
from support.commands import cli

pytestmark = pytest.mark.slow
# safetensors.total in the Hub's API, as other projects quote it.
HUB = {"Qwen2.5-72B": 72_706_203_648, "Qwen3-32B": 32_762_123_264, "Qwen3-235B": 235_093_634_560}
HUB |= {"GPT-OSS-120B": 116_829_156_672, "Nemotron-3-Nano": 31_577_937_344}
HUB |= {"Gemma-7B": 8_537_680_896, "Gemma-2-9B": 9_241_705_984}
PUBLISHED = REAL | GPU_ONLY
_SIZES = ("architectures", "model_type", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
# Without these, some families are refused or not sized.
_NEEDED = (
    "first_k_dense_replace",
    "hidden_act",
    "hidden_size_per_layer_input",
    "attention_k_eq_v",
    "num_global_key_value_heads",
)
# With the sizes alone, the rest is left to each family's defaults.
BARE = {
    f"bare {config['model_type']}": {key: config[key] for key in (*_SIZES, *_NEEDED) if key in config}
    | {"num_hidden_layers": 6}
    for config in PUBLISHED.values()
}
BARE["bare nemotron_h"]["hybrid_override_pattern"] = "M-M*EM"
CONFIGS = PUBLISHED | BARE


def resolved(texts):
    training = [{"modelConfig": text, "parallelism": {"tp": 1}} for text in texts]
    runs = resolve_many([json.dumps({"training": each, "checks": {"layout": False}}) for each in training])
    return [run.model for run in runs]


@pytest.fixture(scope="module")
def models():
    return dict(zip(CONFIGS, resolved(map(json.dumps, CONFIGS.values())), strict=True))


def test_every_family_is_counted():
    assert {config["model_type"] for config in PUBLISHED.values()} == set(yaml_table("families.yaml"))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_count_is_that_of_transformers(models, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**for_transformers(CONFIGS[name])))
    assert models[name].total_params == model.num_parameters()


def test_a_config_that_transformers_has_saved_again_counts_the_same(models):
    """It spells out every default, and renames some keys."""
    from transformers import AutoConfig

    saved = resolved(AutoConfig.for_model(**for_transformers(config)).to_json_string() for config in PUBLISHED.values())
    assert [model.total_params for model in saved] == [models[name].total_params for name in PUBLISHED]


@pytest.mark.parametrize("name", HUB)
def test_the_count_is_that_of_the_hub(models, name):
    assert models[name].total_params == HUB[name]


def test_the_catalogue_counts_gpt_oss_as_its_config_does(models):
    assert yaml_table("models.yaml")["gpt_oss_120b"]["totalParams"] == models["GPT-OSS-120B"].total_params


def test_the_catalogue_gives_qwen3_next_the_layers_that_its_config_does(models):
    listed, own = (
        jsonform.load(Model, yaml_table("models.yaml")["qwen3_next_80b_a3b"] | {"name": ""}),
        models["Qwen3-Next-80B"],
    )
    assert (listed.linear_layers, listed.linear_widths, listed.linear_key_dim) == (
        36,
        own.linear_widths,
        own.linear_key_dim,
    )


def test_plan_prints_the_count_and_what_it_leaves_out(tmp_path):
    text = cli("plan", "--model", written(tmp_path, REAL["DeepSeek-V3"])).out
    assert "671,026,404,352 parameters, 37,552,282,624 active for each token" in text
    assert "multi-token prediction is trained too, and is not in this count" in text
