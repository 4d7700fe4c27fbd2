"""Hugging Face configs, written from the models' published figures, and tiny ones of the same families."""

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


def config(kind, layers, hidden, ffn, heads, groups, vocab, positions=32768, **more):
    return {
        "architectures": [f"{kind.title().replace('_', '')}ForCausalLM"],
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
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
UNSIZED = config("gemma2", 42, 3584, 14336, 16, 8, 256000, 8192, head_dim=256)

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


def tiny(kind, **more):
    return config(kind, 2, 64, 96, 4, 2, 256, 256) | _SMALL.get(kind, {}) | more


def written(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content, indent=2))
    return folder / "config.json"
