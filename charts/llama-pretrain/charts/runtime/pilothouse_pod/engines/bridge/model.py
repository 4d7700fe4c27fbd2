"""A model from its Hugging Face config, through Megatron-Bridge's AutoBridge."""

import functools
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from pilothouse_pod.engines.hf_folder import folder_of
from pilothouse_pod.engines.hf_losses import register_kimi
from pilothouse_pod.engines.weightless import add_placeholders, build_on_meta
from pilothouse_pod.records.exit_codes import refuse

_PLAIN_ATTENTION = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss")


def open_bridge(source: str, code: str | None = None) -> Any:
    """`code` is the repository whose Python may run; with None, none does."""
    from megatron.bridge import AutoBridge

    from pilothouse_pod.engines.bridge import mixtral

    mixtral.register()
    register_kimi()
    if code and code != source:  # transformers looks for it beside the config
        folder = tempfile.mkdtemp(prefix="pilothouse-model-")
        for path in (*folder_of(code).glob("*.py"), folder_of(source) / "config.json"):
            shutil.copyfile(path, Path(folder, path.name))
        source = folder
    try:
        return AutoBridge.from_hf_pretrained(source, trust_remote_code=code is not None, **_built_in_class(source))
    except (OSError, ValueError) as error:
        why = " ".join(str(error.__cause__ or error).strip("✗ \n").split("\n\n")[0].split())
        way_out = "try a newer workload.image"
        if code is None:
            way_out += ", or training.trustRemoteCode if it has code"
        sys.exit(refuse(f"Megatron-Bridge cannot build {source} ({why:.300}); {way_out}"))


def _built_in_class(source: str) -> dict[str, Any]:
    """Bridge does not know LlamaForCausalLM and its like if auto_map names a copy of one, so that entry is left out."""
    from transformers import PretrainedConfig

    config, _ = PretrainedConfig.get_config_dict(source)
    classes = dict(config.get("auto_map") or {})
    named = str(classes.pop("AutoModelForCausalLM", "")).rpartition(".")[2]
    if config.get("model_type") in _PLAIN_ATTENTION and [named] == config.get("architectures"):
        return {"auto_map": classes}
    return {}


def provider_of(bridge: Any) -> Any:
    """The model's provider, with what the bridges of v0.5.1 leave out. tests/models compares it with transformers."""
    import torch

    provider, config = bridge.to_megatron_provider(load_weights=False), bridge.hf_pretrained.config
    # The config's type is only that of its files, and Megatron would build an fp16 or fp32 model from it.
    provider.fp16, provider.bf16, provider.params_dtype = False, True, torch.bfloat16
    if config.model_type in ("deepseek_v3", "kimi_k2", "glm_moe_dsa"):
        provider.moe_shared_expert_intermediate_size = provider.moe_shared_expert_intermediate_size or None
        provider.moe_shared_expert_overlap = bool(config.n_shared_experts)
    if config.model_type in (*_PLAIN_ATTENTION, "gemma3_text", "gemma4_text") and provider.window_size:
        provider.cp_comm_type = "a2a"  # Transformer Engine's ring attention has no windows
    if config.model_type not in _PLAIN_ATTENTION:
        return provider
    _set_rope(provider, config.rope_scaling or {})
    provider.kv_channels = provider.kv_channels or config.hidden_size // config.num_attention_heads
    provider.attention_dropout = config.attention_dropout
    if config.model_type == "qwen3_moe":
        provider.moe_router_pre_softmax = not config.norm_topk_prob
        provider.moe_aux_loss_coeff = config.router_aux_loss_coef
    return provider


def _set_rope(provider: Any, rope: dict[str, Any]) -> None:
    """Bridge ignores linear scaling, gives every GPT-OSS the same YaRN, and lacks transformers' defaults for it."""
    kind = rope.get("rope_type", rope.get("type"))
    provider.position_embedding_type = "yarn" if kind == "yarn" else "rope"
    provider.seq_len_interpolation_factor = rope["factor"] if kind == "linear" else None
    provider.yarn_rotary_scaling_factor = rope["factor"] if kind == "yarn" else None
    if kind == "yarn":
        provider.yarn_original_max_position_embeddings = rope["original_max_position_embeddings"]
        provider.yarn_beta_fast = rope.get("beta_fast") or 32.0
        provider.yarn_beta_slow = rope.get("beta_slow") or 1.0
        provider.yarn_mscale = rope.get("mscale") or None
        provider.yarn_mscale_all_dim = rope.get("mscale_all_dim") or None
        provider.yarn_correction_range_round_to_int = rope.get("truncate", True)


def model_without_weights(provider: Any) -> list[Any]:
    """The whole model on one rank, in Megatron's wrapper for bf16. Each weight is a placeholder on the CPU."""
    provider.perform_initialization = False
    provider.finalize()
    # Transformer Engine would initialise every weight that it is told to put on the CPU.
    build = functools.partial(provider.provide_distributed_model, wrap_with_ddp=False, init_model_with_meta_device=True)
    chunks: list[Any] = build_on_meta(build)
    add_placeholders(chunks[0], "cpu")
    provider.init_model_with_meta_device, provider.use_cpu_initialization = False, True
    return chunks
