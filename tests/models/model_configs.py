"""Hugging Face configs, written from the models' published figures, and tiny ones of the same families."""

import copy
import json

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LINEAR = {"type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}  # in the form that Qwen documents
_CLASSES = {"kimi_k2": "DeepseekV3", "qwen3_5_text": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5Moe"}


def config(kind, layers, hidden, ffn, heads, groups, vocab, positions=32768, **more):
    name = _CLASSES.get(kind) or kind.removesuffix("_text").title().replace("_", "")
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        **({"intermediate_size": ffn} if ffn else {}),
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
        **more,
    }


def _experts(key, count, chosen, ffn=None):
    return {key: count, "num_experts_per_tok": chosen, **({"moe_intermediate_size": ffn} if ffn else {})}


_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK = {**_experts("n_routed_experts", 256, 8, 2048), **_LATENT, "n_shared_experts": 1, "first_k_dense_replace": 3}
_QWEN3_MOE = {**_experts("num_experts", 128, 8, 1536), "head_dim": 128, "norm_topk_prob": True, "use_qk_norm": True}
_GPT_OSS = {**_experts("num_local_experts", 128, 4), "head_dim": 64, "sliding_window": 128}
REAL = {
    "SmolLM2-135M": config("llama", 30, 576, 1536, 9, 3, 49152, 8192, tie_word_embeddings=True),
    "Llama-3.1-8B": config("llama", 32, 4096, 14336, 32, 8, 128256, 131072, rope_scaling=LLAMA3),
    "Llama-3.3-70B": config("llama", 80, 8192, 28672, 64, 8, 128256, 131072, rope_scaling=LLAMA3),
    "Mistral-7B": config("mistral", 32, 4096, 14336, 32, 8, 32000, sliding_window=4096),
    "Mistral-Nemo": config("mistral", 40, 5120, 14336, 32, 8, 131072, head_dim=128, sliding_window=None),
    "Mixtral-8x22B": config("mixtral", 56, 6144, 16384, 48, 8, 32000, 65536, **_experts("num_local_experts", 8, 2)),
    "Qwen2.5-72B": config("qwen2", 80, 8192, 29568, 64, 8, 152064, sliding_window=131072, use_sliding_window=False),
    "Qwen3-32B": config("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128),
    "Qwen3-235B": config("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, 40960, **_QWEN3_MOE),
    "DeepSeek-V3": config("deepseek_v3", 61, 7168, 18432, 128, 128, 129280, num_nextn_predict_layers=1, **_DEEPSEEK),
    "GPT-OSS-120B": config("gpt_oss", 36, 2880, 2880, 64, 8, 201088, 131072, **_GPT_OSS),
}
_KIMI = {**_DEEPSEEK, "n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
REAL["Kimi-K2"] = config("kimi_k2", 61, 7168, 18432, 64, 64, 163840, 131072, **_KIMI)

_GLM = {**_DEEPSEEK, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "head_dim": 64}
_GLM |= {"index_n_heads": 32, "index_head_dim": 128, "num_nextn_predict_layers": 1, "indexer_rope_interleave": True}
_NEXT = {**_experts("num_experts", 512, 10, 512), "shared_expert_intermediate_size": 512, "partial_rotary_factor": 0.25}
_QWEN3_5 = {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN3_5_MOE = {**_QWEN3_5, **_experts("num_experts", 512, 10, 1024), "shared_expert_intermediate_size": 1024}
_NANO = {
    **_experts("n_routed_experts", 128, 6, 1856),
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "moe_shared_expert_intermediate_size": 3712,
    "mamba_num_heads": 64,
}
_SUPER = {
    **_experts("n_routed_experts", 512, 22, 2688),
    "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
    "moe_shared_expert_intermediate_size": 5376,
    "moe_latent_size": 1024,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
}
_NEMOTRON_H = {"hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-"}
_GEMMA3 = {"head_dim": 128, "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
_GEMMA4_MOE = {
    **_GEMMA4,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
# Megatron has their layers only for a GPU.
GPU_ONLY = {
    "GLM-5": config("glm_moe_dsa", 78, 6144, 12288, 64, 64, 154880, 202752, **_GLM),
    "Qwen3-Next-80B": config("qwen3_next", 48, 2048, 5120, 16, 2, 151936, 262144, **_NEXT),
    "Qwen3.5-27B": config("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, linear_num_value_heads=48, **_QWEN3_5),
    "Qwen3.5-397B": config(
        "qwen3_5_moe_text", 60, 4096, None, 32, 2, 248320, linear_num_value_heads=64, **_QWEN3_5_MOE
    ),
    "Nemotron-3-Nano": config("nemotron_h", 52, 2688, 1856, 32, 2, 131072, 262144, **_NANO),
    "Nemotron-3-Super": config("nemotron_h", 88, 4096, 2688, 32, 2, 131072, 262144, **_SUPER),
    "Nemotron-H-8B": config("nemotron_h", 52, 4096, 21504, 32, 8, 131072, 8192, **_NEMOTRON_H),
    "Gemma-7B": config("gemma", 28, 3072, 24576, 16, 16, 256000, 8192, hidden_act="gelu"),
    "Gemma-2-9B": config("gemma2", 42, 3584, 14336, 16, 8, 256000, 8192),
    "Gemma-3-27B": config("gemma3_text", 62, 5376, 21504, 32, 16, 262208, **_GEMMA3),
    "Gemma-4-31B": config("gemma4_text", 60, 5376, 21504, 32, 16, 262144, num_global_key_value_heads=4, **_GEMMA4),
    "Gemma-4-26B": config("gemma4_text", 30, 2816, 2112, 16, 8, 262144, num_global_key_value_heads=2, **_GEMMA4_MOE),
}
UNSIZED = config("olmoe", 16, 2048, 1024, 16, 16, 50304, 4096)

_SMALL = {
    "mistral": {"sliding_window": 8, "head_dim": 32},
    "mixtral": {**_experts("num_local_experts", 4, 2), "head_dim": 16},  # transformers cannot scale by YaRN without it
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _experts("num_experts", 4, 2, 48),
    "deepseek_v3": {
        **_experts("n_routed_experts", 8, 4, 48),
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 16,
        "v_head_dim": 12,
    },
    "gpt_oss": {**_experts("num_local_experts", 4, 2), "head_dim": 16, "sliding_window": 8},
}
_SMALL["kimi_k2"] = _SMALL["deepseek_v3"] | {"n_group": 1, "topk_group": 1}


def tiny(kind, **more):
    return config(kind, 2, 64, 96, 4, 2, 256, 256) | _SMALL.get(kind, {}) | more


def for_transformers(content):
    """A copy, since transformers changes what it is given. It knows Kimi K2 only as a DeepSeek V3."""
    return copy.deepcopy(content) | ({"model_type": "deepseek_v3"} if content["model_type"] == "kimi_k2" else {})


def written(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content, indent=2))
    return folder / "config.json"
