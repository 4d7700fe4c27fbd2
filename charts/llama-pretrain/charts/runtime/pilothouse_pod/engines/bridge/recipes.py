"""What Megatron-Bridge's recipes know about a model: its Hugging Face config, extra settings and LoRA targets."""

from typing import Any

from pilothouse_pod.spec.run import Model

# From v0.6.0 the recipe asks for this commit and not for main. Source: recipes/qwen/h100/qwen3_moe.py
PINNED_REVISIONS = {"Qwen/Qwen3-30B-A3B": "ad44e777bcd18fa416d9da3bd8f70d33ebb85d39"}


# What the library's own recipe for a model sets beyond its config. Source: Megatron-Bridge v0.5.1, recipes/
RECIPE_SETTINGS: dict[str, dict[str, object]] = {
    "deepseek_v3": {"model.init_method_std": 0.006},
    "qwen3_next_80b_a3b": {
        "model.mtp_num_layers": 1,
        "scheduler.no_weight_decay_cond_type": "qwen3_next",
        "optimizer.apply_wd_to_qk_layernorm": True,  # which v0.6.0 reads in its place
    },
}


def lora_targets(model: Model, tp: int) -> list[str]:
    """Every linear layer, except in a model with experts, where it is those of attention."""
    queries = ["linear_q_down_proj", "linear_q_up_proj"] if model.q_lora_rank else ["linear_q_proj"]
    inputs = [*queries, "linear_kv_down_proj", "linear_kv_up_proj"] if model.kv_lora_rank else ["linear_qkv"]
    if tp > 1:  # until 0.8.0, an adapter on these joins the features of different tokens
        inputs = [name for name in inputs if not name.endswith("_down_proj")]
    return [*inputs, "linear_proj", *(() if model.experts else ("linear_fc1", "linear_fc2"))]


def llama_config(model: Model) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_groups,
        "vocab_size": model.vocab,
        "max_position_embeddings": model.max_positions,
        "tie_word_embeddings": model.tied_embeddings,
        # The same for every Llama 3 and 3.1 model.
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "torch_dtype": "bfloat16",
    }
    if model.rope_scaling:
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": float(model.rope_scaling),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return config
