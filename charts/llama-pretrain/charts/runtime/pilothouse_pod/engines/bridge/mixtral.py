"""Tells AutoBridge about Mixtral, which v0.5.1 and v0.6.0 have no bridge for. It can go once the images have one."""

import functools
from typing import Any

_MEGATRON, _HF = "decoder.layers.*", "model.layers.*"
_RENAMED = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    f"{_MEGATRON}.self_attention.linear_qkv.layer_norm_weight": f"{_HF}.input_layernorm.weight",
    f"{_MEGATRON}.self_attention.linear_proj.weight": f"{_HF}.self_attn.o_proj.weight",
    f"{_MEGATRON}.pre_mlp_layernorm.weight": f"{_HF}.post_attention_layernorm.weight",
    f"{_MEGATRON}.mlp.router.weight": f"{_HF}.block_sparse_moe.gate.weight",
}


@functools.cache
def register() -> None:
    from megatron.bridge import AutoBridge
    from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
    from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge
    from megatron.bridge.models.conversion.param_mapping import AutoMapping, GatedMLPMapping, QKVMapping
    from megatron.core.models.gpt.gpt_model import GPTModel
    from transformers import MixtralForCausalLM

    if "MixtralForCausalLM" in AutoBridge.list_supported_models():
        return

    class MixtralBridge(MegatronModelBridge):  # type: ignore[misc]
        def provider_bridge(self, source: Any) -> Any:
            provider, window = super().provider_bridge(source), source.config.sliding_window
            provider.normalization, provider.gated_linear_unit = "RMSNorm", True
            provider.add_bias_linear, provider.add_qkv_bias, provider.hidden_dropout = False, False, 0.0
            provider.moe_router_load_balancing_type, provider.moe_router_pre_softmax = "aux_loss", False
            provider.moe_grouped_gemm, provider.moe_token_dispatcher_type = True, "alltoall"
            provider.window_size = (window - 1, 0) if window else None
            return provider

        def mapping_registry(self) -> Any:
            attention = {part: f"{_HF}.self_attn.{part}_proj.weight" for part in "qkv"}
            gate, down, up = (f"{_HF}.block_sparse_moe.experts.*.w{n}.weight" for n in (1, 2, 3))
            mappings = [
                AutoMapping(megatron_param=megatron_name, hf_param=hf_name)
                for megatron_name, hf_name in _RENAMED.items()
            ]
            mappings.append(QKVMapping(f"{_MEGATRON}.self_attention.linear_qkv.weight", **attention))
            # Grouped experts number their weights, and others their modules.
            for form in ("linear_fc{}.weight*", "local_experts.*.linear_fc{}.weight"):
                first, second = (f"{_MEGATRON}.mlp.experts.{form.format(n)}" for n in (1, 2))
                mappings += [GatedMLPMapping(first, gate=gate, up=up), AutoMapping(second, down)]
            return MegatronMappingRegistry(*mappings)

    MegatronModelBridge.register_bridge(source=MixtralForCausalLM, target=GPTModel, model_type="mixtral")(MixtralBridge)
