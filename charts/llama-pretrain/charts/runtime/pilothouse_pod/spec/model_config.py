"""Whether the trainer would build the very model that the user's config.json describes.

The chart has read the sizes from it, since the number of GPUs follows from them.
"""

import json
import re
from typing import Any

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import Model

Config = dict[str, Any]
# The quantisation that the import can undo, by model class without "ForCausalLM". For any other class or method, the
# bridge would take the stored numbers without their scales.
IMPORTABLE_QUANTISATION = {
    "DeepseekV3": "fp8",
    "DeepseekV4": "fp8",
    "MiMoV2Flash": "fp8",
    "MiniMaxM2": "fp8",
    "GptOss": "mxfp4",
}
# Bridge reads these in any family, and so would build what transformers cannot load.
_OF_SOME_FAMILIES = (
    *("num_local_experts", "n_routed_experts", "num_experts", "moe_intermediate_size", "n_shared_experts"),
    *("first_k_dense_replace", "n_group", "q_lora_rank", "kv_lora_rank", "num_nextn_predict_layers", "use_qk_norm"),
    "mtp_num_hidden_layers",
)
_LLAMA3_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
TEXT_MODEL_OF = "text_model_of"  # the key in which --model leaves the class of the multimodal model that it was given
_WITH_YARN = ("llama", "qwen", "mixtral", "gpt_oss", "deepseek", "kimi")  # of the families in data/models.yaml
_SCALING_KEY = re.compile(r"model\.(.*(rotary_scaling|original_max_pos).*|(rope_scal|position_emb|seq_len_interp).*)")
_OWN_TRAINER = "change it, or bring your own trainer with training.engine=custom"


def config_of(model: Model) -> Config:
    """NaN and Infinity count as null, as they do in the chart."""
    return dict(json.loads(model.config, parse_constant=lambda _: None))


def class_of(config: Config) -> str:
    """Without ForCausalLM."""
    return str(config["architectures"][0]).removesuffix("ForCausalLM")


def check_model_config(draft: Draft) -> None:
    model, family = draft.run.model, draft.allocation.family
    if not (model and model.config and engine_of(draft.run).built_in):
        return
    config = family.get("defaults", {}) | config_of(model)
    if family:
        _check_features(draft, config, family)
        _check_layer_types(draft, config, family, model)
        _check_repeated_sizes(draft, config, model)
        _check_rope(draft, config, family, model)
        _check_routing(draft, config, model)
    whole = config.get(TEXT_MODEL_OF)
    if whole and draft.allocation.imports:
        draft.refuse(multimodal_weights(f"the model is the text part of a {whole!s:.60}"))
    elif whole:
        draft.notice(f"only the text model of this {whole!s:.60} is sized and trained")
    quantised = config.get("quantization_config")
    method = quantised.get("quant_method") if isinstance(quantised, dict) else None
    if method and draft.allocation.imports and method != IMPORTABLE_QUANTISATION.get(class_of(config)):
        draft.refuse(
            f"the model's config says that its weights are quantised by {method!s:.40}, which the import cannot undo; "
            "use the original weights and their config"
        )


def has_own_yarn(model: Model) -> bool:
    if not model.config:
        return model.family in ("gpt_oss", "deepseek", "kimi")
    config = config_of(model)
    is_left_out = not (config.get("rope_scaling") or config.get("rope_parameters"))
    return '"yarn"' in model.config or (model.family == "gpt_oss" and is_left_out)


def check_asked_rope(draft: Draft) -> None:
    """training.rope, for the families in which the tests compare it with transformers."""
    run, model, rope = draft.run, draft.run.model, draft.run.rope
    asked = [key for key in draft.given if key.startswith("rope.")]
    if not (asked and model and engine_of(run).has_script):
        return
    is_known = not (model.gpu_only or model.unsized) and (model.config or model.family in _WITH_YARN)
    if not is_known or (rope.yarn_factor and model.config and "yarn" not in draft.allocation.family["rope"]):
        draft.refuse(
            f"training.{'rope.yarnFactor' if is_known else asked[0]} does not work for {model.name}; "
            "unset it, and give a config.json with the new RoPE as training.modelConfig"
        )
    if "rope.base" in asked and rope.base <= 1:
        draft.refuse(f"training.rope.base={rope.base:g} must be above 1; usual ones are from 10000 to 10000000")
    if "rope.yarnFactor" in asked and rope.yarn_factor < 1:
        draft.refuse(f"training.rope.yarnFactor={rope.yarn_factor:g} must be 1 or more; give new length / old length")
    elif rope.yarn_factor > 1 and not rope.original_length:
        draft.refuse(
            "training.rope.yarnFactor needs training.rope.originalLength; "
            "set that to the sequence length at which the model was trained before any scaling"
        )
    elif rope.original_length and not rope.yarn_factor:
        draft.refuse("training.rope.originalLength goes with training.rope.yarnFactor; set both or neither")
    for key in assignments(run.arguments):
        if (rope.base and key == "model.rotary_base") or (rope.yarn_factor and _SCALING_KEY.fullmatch(key)):
            draft.refuse(f"training.rope and the override {key} both change RoPE; keep one of the two")


def multimodal_weights(what: str) -> str:
    return (
        f"{what}, and the import cannot read multimodal weights; save the text model alone, as docs/train/models.md "
        "shows, and give that folder to --model"
    )


def _check_features(draft: Draft, config: Config, family: Config) -> None:
    kind = config["model_type"]
    if class_of(config) != family["class"]:
        draft.refuse(
            f"training.modelConfig has model_type={kind}, whose class is {family['class']}ForCausalLM, and its "
            f"architectures name {config['architectures'][0]:.60}; make them agree"
        )
    for key, only in sorted({"hidden_act": "silu", "partial_rotary_factor": 1, **family.get("needs", {})}.items()):
        if config.get(key) not in (None, "") and not _same(config[key], only):
            draft.refuse(
                f"training.modelConfig has {key}={_shown(config[key])}, and the trainer builds a {kind} only with "
                f"{_shown(only)}; {_OWN_TRAINER}"
            )
    for key in ("rope_theta", "rms_norm_eps"):
        if key in config and not (_is_number(config[key]) and config[key] > 0):
            draft.refuse(f"training.modelConfig needs {key} as a number above 0, and has {_shown(config[key])}")
    own = {*family.get("defaults", ()), *(["use_qk_norm"] if family.get("qkNorm") else [])}
    own.update(*(keys.split() for keys in family.get("keys", {}).values()))
    for key in _OF_SOME_FAMILIES:
        if config.get(key) and re.sub("^(num_local|n_routed)_", "num_", key) not in own:
            draft.refuse(
                f"training.modelConfig has {key}={_shown(config[key])}, which is no setting of a {kind}; "
                "remove it, or correct model_type"
            )


def _check_layer_types(draft: Draft, config: Config, family: Config, model: Model) -> None:
    windows, layers = family.get("windows", 1), len(model.layer_pattern) or config["num_hidden_layers"]
    period = model.attention_interval or (1 if windows == "all" else windows)
    other = "linear_attention" if model.attention_interval else "sliding_attention"
    built = [other if number % period else "full_attention" for number in range(1, layers + 1)]
    if config.get("layer_types") and (windows == "all" or config["layer_types"] != built):
        kinds = f"have full attention once in {period}, after {other}" if period > 1 else "are all alike"
        draft.refuse(
            f"training.modelConfig has layer_types that the trainer would ignore: the {layers} layers of a "
            f"{config['model_type']} {kinds}; remove the key"
        )
    elif model.global_head_dim and layers % period:
        draft.refuse(
            f"training.modelConfig has {layers} layers, and the trainer would leave a window on the last, which "
            f"transformers takes off; use a multiple of {period}"
        )


def _check_repeated_sizes(draft: Draft, config: Config, model: Model) -> None:
    """Where two keys say the same thing, Bridge may read one and transformers the other."""
    given, same = config_of(model), {}
    if model.layer_pattern:
        same = {"num_hidden_layers": len(model.layer_pattern), "hybrid_override_pattern": model.layer_pattern}
    elif model.attention_interval:
        same = {"full_attention_interval": model.attention_interval}
    elif model.index_heads:
        layers = config["num_hidden_layers"]
        dense = min(config["first_k_dense_replace"], layers)
        given["mlp_layer_types"] = given.get("mlp_layer_types") or (["dense"] * 3 + ["sparse"] * layers)[:layers]
        same = {"mlp_layer_types": ["dense"] * dense + ["sparse"] * (layers - dense), "head_dim": model.qk_rope_dim}
        same |= {"indexer_types": ["full"] * layers, "index_topk_pattern": "F" * layers}
    for key, value in same.items():
        if given.get(key) not in (None, value):
            draft.refuse(
                f"training.modelConfig gives {key}={_shown(given[key])}, and by its other keys the trainer would "
                f"build {_shown(value)}; make them agree"
            )
    if model.linear_groups and model.linear_heads % model.linear_groups:
        draft.refuse(
            f"training.modelConfig has {model.linear_heads} heads in a linear layer, which its {model.linear_groups} "
            "key heads or groups do not divide; change either"
        )


def _check_rope(draft: Draft, config: Config, family: Config, model: Model) -> None:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if isinstance(rope, dict) and family.get("windows") == 6 and "sliding_attention" in rope:  # Gemma 3 and 4 have two
        _check_rope(draft, config | {"rope_scaling": rope["sliding_attention"], "rope_parameters": None}, {}, model)
        rope = rope.get("full_attention") or {}
    if not isinstance(rope, dict) or (rope.get("factor") and not (rope.get("rope_type") or rope.get("type"))):
        draft.refuse(
            f"training.modelConfig has the RoPE scaling {_shown(rope)}, which names no kind; "
            'write it as {"rope_type": "linear", "factor": 4.0}'
        )
        return
    kind, factor = str(rope.get("rope_type") or rope.get("type") or "default"), rope.get("factor")
    kinds = family.get("rope", [])
    if kind not in ("default", *kinds):
        draft.refuse(
            f"training.modelConfig scales RoPE by {kind:.40}, which the trainer cannot build in a "
            f"{config['model_type']}; use {', '.join([*kinds, 'or none']) if kinds else 'none'}"
        )
        return
    if "proportional" in kinds:  # Gemma 4's, which is the only kind that its full attention has
        if rope and (kind != "proportional" or factor not in (None, 1) or "partial_rotary_factor" not in rope):
            draft.refuse(
                f"training.modelConfig has {_shown(rope)} for full attention; the trainer builds only proportional "
                "RoPE there, so give that, with partial_rotary_factor and no factor"
            )
        return
    if kind != "default" and not (_is_number(factor) and float(factor or 0) >= 1):
        draft.refuse(
            f"training.modelConfig scales RoPE by {kind} with factor={_shown(factor)}; give a number of 1 or more"
        )
        return
    fixed: Config = {"partial_rotary_factor": family.get("needs", {}).get("partial_rotary_factor", 1)}
    if engine_of(draft.run).megatron and kind == "llama3":
        fixed |= _LLAMA3_ROPE
        rope = dict.fromkeys(_LLAMA3_ROPE) | rope  # transformers needs all three, so one that is absent is wrong too
    elif engine_of(draft.run).megatron and kind == "yarn":
        fixed |= {"attention_factor": None} if rope.get("attention_factor") else {}
        fixed |= {"truncate": True} if model.kv_lora_rank else {}
    for key, only in sorted(fixed.items()):
        if key in rope and not _same(rope[key], only):
            draft.refuse(
                f"training.modelConfig has {key}={_shown(rope[key])} in its RoPE settings, and the trainer builds a "
                f"{config['model_type']} only with {_shown(only)}; {_OWN_TRAINER}"
            )


def _check_routing(draft: Draft, config: Config, model: Model) -> None:
    if model.experts and model.topk == 1 and config.get("norm_topk_prob") is not False:
        draft.refuse(
            "training.modelConfig has num_experts_per_tok=1, and with a weight that is always 1 the router cannot "
            "learn; use 2 or more"
        )
    elif model.experts and (model.kv_lora_rank or model.layer_pattern):
        groups, chosen = config.get("n_group", 0), config.get("topk_group", 0)
        if not (_is_number(groups) and _is_number(chosen) and 1 <= chosen <= groups) or model.experts % groups:
            draft.refuse(
                f"training.modelConfig has n_group={_shown(groups)} and topk_group={_shown(chosen)}; the first must "
                f"be a number that divides its {model.experts} experts, and the second a number from 1 to the first"
            )
        elif chosen < groups and model.topk // chosen != 2:
            draft.refuse(
                f"training.modelConfig has num_experts_per_tok={model.topk} and topk_group={chosen}; Megatron ranks "
                "the groups as transformers does only if the first is twice the second, so change either, "
                "or set topk_group to n_group"
            )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _same(value: Any, wanted: Any) -> bool:
    """As in JSON, where 1.0 is 1 and true is not."""
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)


def _shown(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))[:60]
