"""Imports Hugging Face weights. Training builds the recipe's model and takes only the tensors, so they must agree."""

from pathlib import Path
from typing import Any

from nemo.collections.llm import import_ckpt

from pilothouse_pod.records.exit_codes import ConfigError

_SHAPE = (
    *("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "num_moe_experts"),
    "share_embeddings_and_output_weights",
)
_ARITHMETIC = ("rotary_base", "layernorm_epsilon", "qk_l2_norm", "rope_scaling", "scale_factor")


def import_weights(model: Any, source: str, folder: Path) -> None:
    ours, address = model.config, f"hf://{source}"
    try:
        theirs = model.importer(address).config
    except (AttributeError, KeyError) as error:
        raise ConfigError(f"{source} is not of training.model's family ({error}); use weights of that model") from None
    width = "moe_ffn_hidden_size" if ours.num_moe_experts else "ffn_hidden_size"
    if words := _differences(theirs, ours, (*_SHAPE, width)):
        raise ConfigError(
            f"{source} has another shape than training.model: {words}; use weights of that model, "
            "or set those under model.config in workload.arguments"
        )
    scaling = ("rope_scaling_factor",) if getattr(theirs, "rope_scaling", False) else ()
    if words := _differences(theirs, ours, (*_ARITHMETIC, *scaling)):
        print(f"pilothouse: warning: {source} has {words}; training and a whole export follow the recipe", flush=True)
    import_ckpt(model=model, source=address, output_path=folder)


def _differences(theirs: Any, ours: Any, names: tuple[str, ...]) -> str:
    pairs = ((name, getattr(theirs, name, None), getattr(ours, name, None)) for name in names)
    return ", ".join(f"{name}={their} (the recipe has {our})" for name, their, our in pairs if their != our)
