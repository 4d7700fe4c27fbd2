"""What a checkpoint says about itself: its model's architecture, and which of the faults in `saving.py` it has.

Bridge builds the recipe's model and takes only the tensors, so it would silently load another model's weights.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pilothouse_pod.checkpoints.store import newest_of_megatron
from pilothouse_pod.engines.bridge.saving import LAYOUT_MARK, MARK

HOLDS_GRADIENTS = "holds gradients in place of weights, by a fault of Megatron-Bridge 0.5 in MXFP8"
_ARCHITECTURE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
    *("normalization", "layernorm_epsilon", "qk_layernorm", "gated_linear_unit", "add_bias_linear", "add_qkv_bias"),
    *("position_embedding_type", "rotary_base", "rope_scaling", "rope_scaling_factor"),
    *("share_embeddings_and_output_weights", "num_moe_experts", "moe_router_topk", "window_size"),
    *("seq_len_interpolation_factor", "yarn_rotary_scaling_factor", "rotary_scaling_factor"),
)
# These too change what the weights compute, and a config.json may give them.
ARITHMETIC = (
    *("vocab_size", "softmax_scale", "rotary_percent", "window_attn_skip_freq", "activation_func_clamp_value"),
    *("moe_router_pre_softmax", "moe_router_score_function", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_group_topk", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "yarn_original_max_position_embeddings"),
    *("yarn_beta_fast", "yarn_beta_slow", "yarn_mscale", "yarn_mscale_all_dim", "yarn_correction_range_round_to_int"),
)


@dataclass(frozen=True)
class Saved:
    path: Path
    config: dict[str, Any]  # its run_config.yaml

    def get(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return (self.config.get(section) or {}).get(name)

    @property
    def holds_gradients(self) -> bool:
        borrowed = self.get("ddp.reuse_grad_buf_for_mxfp8_param_ag") and self.get("ddp.overlap_param_gather")
        fixed_upstream = "also_save_hf_checkpoint" in self.config.get(
            "checkpoint", {}
        )  # a setting that came with 0.6.0
        return bool(borrowed and not (fixed_upstream or self.get("ddp.use_megatron_fsdp") or self._repaired))

    @property
    def interleaved(self) -> int:
        """The size of the blocks in which its experts' gate and up rows alternate, or 0."""
        size = self.get("model.moe_mlp_glu_interleave_size")
        unaffected = self.get("ddp.use_megatron_fsdp") or self.config.get("peft")
        return int(size) if size and not (unaffected or self._repaired) else 0

    @property
    def reshardable(self) -> bool:
        """Whether it has Megatron's format for loading under any layout."""
        return bool(self.get("checkpoint.dist_ckpt_optim_fully_reshardable"))

    @property
    def may_be_shifted(self) -> bool:
        """Whether its optimizer's state may be stored under the wrong weights."""
        return self.reshardable and not self._repaired

    @property
    def layout(self) -> str:
        """The one that it was saved under, if `resharding.py` is needed and able to load it under another."""
        in_buckets = self.get("ddp.use_distributed_optimizer") and self.get("checkpoint.save_optim")
        if self.get("ddp.use_megatron_fsdp") or self.reshardable:
            return ""
        return str(self._marks.get(LAYOUT_MARK, "")) if in_buckets else ""

    @property
    def _repaired(self) -> bool:
        return MARK in self._marks

    @functools.cached_property
    def _marks(self) -> dict[str, Any]:
        from megatron.core.dist_checkpointing import load_content_metadata

        return load_content_metadata(str(self.path)) or {}


def saved_in(folder: str | None) -> Saved | None:
    """The checkpoint that Megatron would load from there, if there is one that says what it holds."""
    if not folder:
        return None
    file = newest_of_megatron(Path(folder)) / "run_config.yaml"
    if not file.is_file():
        return None
    return Saved(file.parent, yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def fields_of(model: Any, *more: str) -> dict[str, Any]:
    """The model's architecture as a checkpoint's run_config.yaml has it, with lists for tuples."""
    values = {name: getattr(model, name) for name in (*_ARCHITECTURE, *more) if hasattr(model, name)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def computes_alike(model: Any, saved: Saved) -> bool:
    """Whether the same weights should give the same loss in this model as in the checkpoint's."""
    theirs = saved.config.get("model", {})
    return all(theirs.get(name, value) == value for name, value in fields_of(model, *ARITHMETIC).items())


def differences(weights: str, theirs: Mapping[str, Any], ours: Mapping[str, Any], given: Collection[str]) -> list[str]:
    """At most one problem. A field in `given` is overridden on purpose, as rotary_base may be for a longer context."""
    names = [name for name in ours if theirs.get(name) not in (None, ours[name]) and f"model.{name}" not in given]
    if not theirs.get("rope_scaling"):  # the factor then has no effect
        names = [name for name in names if name != "rope_scaling_factor"]
    if not names:
        return []
    words = " ".join(f"model.{name}={_as_override(theirs[name])}" for name in names)
    own = ", ".join(str(ours[name]) for name in names)
    return [
        f"{weights} has another architecture than the model to train: {words}, against {own}; "
        "use weights of that model, add those overrides to workload.arguments, or change RoPE with training.rope"
    ]


def _as_override(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def checkpoint_differences(model: Any, saved: Saved, given: Collection[str], *more: str) -> list[str]:
    return differences(str(saved.path), saved.config.get("model", {}), fields_of(model, *more), given)
