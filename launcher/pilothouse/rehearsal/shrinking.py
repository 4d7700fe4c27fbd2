"""A model's config.json, made small enough for a CPU without leaving its family.

The vocabulary, RoPE, the size of a head, and the kinds of attention, layer and routing all stay as they are.
"""

import json
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.local.bridge import has_plain_layers
from pilothouse.rehearsal.results import Findings
from pilothouse.values.models import config_of
from pilothouse.values.tables import yaml_table
from pilothouse_pod.engines.bridge.recipes import llama_config
from pilothouse_pod.spec import model_config
from pilothouse_pod.spec.run import Model

Config = dict[str, Any]
LAYERS, HIDDEN, FFN, HEADS, EXPERTS, RANK = 2, 64, 128, 4, 8, 32
_EXPERT_COUNTS = ("num_local_experts", "n_routed_experts", "num_experts")
# The model_type of the catalogue's families. Kimi K2 is a DeepSeek V3 of other sizes.
_TYPES = {
    "deepseek": "deepseek_v3",
    "kimi": "deepseek_v3",
    "qwen": "qwen3_moe",
    "gpt_oss": "gpt_oss",
    "mixtral": "mixtral",
}
_USUAL_COUNT = {"deepseek_v3": "n_routed_experts", "qwen3_moe": "num_experts"}  # the others' is num_local_experts


def require_known_family(model: Model) -> None:
    if not has_plain_layers(model) or not (model.config or model.family in ("llama", *_TYPES)):
        kinds = [kind for kind, family in yaml_table("families.yaml").items() if not family.get("gpuOnly")]
        raise InputError(
            f"{model.name} has layers that need a GPU, so it cannot be rehearsed; the model types that can are "
            f"{', '.join(kinds)}. Try a few steps of it on the cluster"
        )


def real_config(model: Model, token: str | None, findings: Findings) -> Config:
    """The config that the real run builds its model from."""
    if model.config:
        config = model_config.config_of(model)
        return config | {"model_type": _TYPES["kimi"]} if model.family == "kimi" else config
    if model.family == "llama":
        return llama_config(model)
    try:
        published: Config = json.loads(Path(config_of(model.hub_repo, token)).read_bytes())
    except InputError:
        findings.warnings.append(
            f"the config of {model.hub_repo} could not be fetched, so the copy has our table's sizes and the family's "
            "default RoPE"
        )
        return _from_table(model)
    return published | {"model_type": _TYPES[model.family]}


def _from_table(model: Model) -> Config:
    kind = _TYPES[model.family]
    family = yaml_table("families.yaml")[kind]
    config: Config = {key: value for key, value in family["defaults"].items() if key not in _EXPERT_COUNTS}
    config |= {"model_type": kind, "architectures": [f"{family['class']}ForCausalLM"], "norm_topk_prob": True}
    return config | ({"num_nextn_predict_layers": model.mtp_layers} if model.mtp_layers else {})


def shrunk(config: Config, model: Model, *, imports: bool) -> Config:
    """`model` has the real sizes, after any overrides. With `imports`, transformers must be able to make weights."""
    family = yaml_table("families.yaml")[config["model_type"]]
    small = {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}
    small |= {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": FFN}
    small |= {"num_attention_heads": HEADS, "vocab_size": model.vocab}
    if config.get("layer_types"):
        small["layer_types"] = (config["layer_types"] * LAYERS)[:LAYERS]
    if model.kv_lora_rank:
        small |= {
            "num_key_value_heads": HEADS,
            "kv_lora_rank": RANK,
            "q_lora_rank": RANK if model.q_lora_rank else None,
        }
    else:
        shared = model.kv_groups < model.heads
        small |= {"num_key_value_heads": min(model.kv_groups, 2) if shared else HEADS, "head_dim": model.head_dim}
    if model.experts:
        counts = [key for key in _EXPERT_COUNTS if key in config]
        small |= dict.fromkeys(counts or [_USUAL_COUNT.get(config["model_type"], "num_local_experts")], EXPERTS)
        small |= _routing(family["defaults"] | config, model)
    if config.get("num_nextn_predict_layers"):
        small["num_nextn_predict_layers"] = 0 if imports else 1
    return small


def _routing(config: Config, model: Model) -> Config:
    small = {"num_experts_per_tok": min(model.topk, 2)}
    if "moe_intermediate_size" in config:
        small["moe_intermediate_size"] = FFN // 2
    if model.kv_lora_rank:
        small["first_k_dense_replace"] = min(config["first_k_dense_replace"], 1)
        if config["topk_group"] < config["n_group"]:
            small |= {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
        else:
            small |= {"n_group": 1, "topk_group": 1}
    return small
