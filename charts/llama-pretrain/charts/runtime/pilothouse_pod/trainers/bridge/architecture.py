"""Whether weights belong to the model that will train. Bridge builds the recipe's model and takes only the tensors."""

from collections.abc import Collection, Mapping
from typing import Any

from pilothouse_pod.trainers.bridge.saved import Saved

FIELDS = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
    *("normalization", "layernorm_epsilon", "qk_layernorm", "gated_linear_unit", "add_bias_linear", "add_qkv_bias"),
    *("position_embedding_type", "rotary_base", "rope_scaling", "rope_scaling_factor"),
    *("share_embeddings_and_output_weights", "num_moe_experts", "moe_router_topk", "window_size"),
    *("seq_len_interpolation_factor", "yarn_rotary_scaling_factor", "rotary_scaling_factor"),
)


def fields_of(model: Any, *more: str) -> dict[str, Any]:
    """As a checkpoint's run_config.yaml has them, which knows no tuples."""
    values = {name: getattr(model, name) for name in (*FIELDS, *more) if hasattr(model, name)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def differences(weights: str, theirs: Mapping[str, Any], ours: Mapping[str, Any], given: Collection[str]) -> list[str]:
    """One sentence or none. An overridden field differs on purpose, as rotary_base may for a longer context."""
    names = [name for name in ours if theirs.get(name) not in (None, ours[name]) and f"model.{name}" not in given]
    if not theirs.get("rope_scaling"):  # the factor then has no effect
        names = [name for name in names if name != "rope_scaling_factor"]
    if not names:
        return []
    words = " ".join(
        f"model.{name}={str(theirs[name]).lower() if isinstance(theirs[name], bool) else theirs[name]}"
        for name in names
    )
    own = ", ".join(str(ours[name]) for name in names)
    return [
        f"{weights} has another architecture than the model to train: {words}, against {own}; "
        "use weights of that model, or add those overrides to workload.arguments"
    ]


def checkpoint_differences(model: Any, saved: Saved, given: Collection[str], *more: str) -> list[str]:
    return differences(str(saved.path), saved.config.get("model", {}), fields_of(model, *more), given)
