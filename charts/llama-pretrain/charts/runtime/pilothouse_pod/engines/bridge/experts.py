"""Repairs to how Megatron Core trains a model with experts. Each names the release of Core that fixes it."""

import inspect
import re
import sys
import types
from typing import Any

from pilothouse_pod.engines.bridge import overriding
from pilothouse_pod.records.exit_codes import refuse

_EXPERT_WEIGHT = re.compile(r"\.experts\.linear_fc[12]\.(weight|bias)\d+$")


def repair_experts(config: Any, scored_share: float) -> None:
    """Call it once the configuration is final. `scored_share` is the share of the tokens that carry loss."""
    model = config.model
    model.register_pre_wrap_hook(_fix_modules)
    _widen_the_routers_bias()
    if model.calculate_per_token_loss:
        _weigh_balancing_losses(model, scored_share)
    if model.moe_token_dispatcher_type == "flex" and model.moe_flex_dispatcher_backend == "hybridep":
        _wait_for_late_ranks()


def _fix_modules(chunks: list[Any]) -> list[Any]:
    for chunk in chunks:
        for name, weight in chunk.named_parameters():
            # 0.19: without this, the gradient's norm counts only the experts of TP's first rank.
            if _EXPERT_WEIGHT.search(name):
                weight.tensor_model_parallel = True
            if name.endswith("linear_q_proj.layer_norm_weight"):  # only 0.19 builds this weight
                way_out = "use the 26.06.01 image, or give the config a q_lora_rank"
                sys.exit(refuse(f"without q_lora_rank, this image adds a norm that the model lacks; {way_out}"))
        for module in chunk.modules():
            # 0.21: without this, the counts become bf16 with the model, and stop growing as micro batches add up.
            if getattr(module, "local_tokens_per_expert", None) is not None:
                module.local_tokens_per_expert = module.local_tokens_per_expert.long()
    return chunks


def _widen_the_routers_bias() -> None:
    """0.20: an fp32 router would read the bytes of GPT-OSS's bf16 bias as fp32."""
    from megatron.core.transformer.moe import router

    score = router.router_gating_linear

    def score_with_wide_bias(tokens: Any, weight: Any, bias: Any, dtype: Any) -> Any:
        return score(tokens, weight, None if bias is None else bias.to(dtype), dtype)

    router.router_gating_linear = score_with_wide_bias


def _weigh_balancing_losses(model: Any, scored_share: float) -> None:
    """With a per-token loss, Core multiplies the balancing losses by all tokens, and divides by the scored ones.

    Until 0.19 it also counts only one rank's part of a sequence.
    """
    from megatron.core import package_info
    from megatron.core.transformer.moe import router

    parts = model.tensor_model_parallel_size * model.context_parallel_size if package_info.MINOR < 19 else 1
    attach = router.MoEAuxLossAutoScaler.apply
    router.MoEAuxLossAutoScaler = types.SimpleNamespace(apply=lambda to, loss: attach(to, loss * parts * scored_share))


def _wait_for_late_ranks() -> None:
    """0.21: HybridEP's own gather gives up after about 20 s, and goes on with the late rank's earlier routing."""
    from megatron.core.transformer.moe import fused_a2a

    buffer = getattr(fused_a2a, "HybridEPBuffer", None)
    if buffer and "enable_custom_allgather" in inspect.signature(buffer.__init__).parameters:
        overriding.change_default(buffer, enable_custom_allgather=False)
