"""Transformer Engine's layers and fused kernels, replaced by Megatron's plain ones. They train in bf16 only."""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

from pilothouse.local.standins import attention, nothing

FUSIONS = (
    *("apply_rope_fusion", "cross_entropy_loss_fusion", "masked_softmax_fusion", "bias_activation_fusion"),
    *("bias_dropout_fusion", "persist_layer_norm", "gradient_accumulation_fusion"),
    *("moe_permute_fusion", "moe_router_fusion", "moe_shared_expert_overlap"),
)


def install() -> None:
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.models.mla_provider import MLAModelProvider
    from megatron.bridge.training import setup
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.tensor_parallel import layers

    attention.install()
    _follow_interleaved_experts()
    _norms_for_sequence_parallelism()
    setup.set_jit_fusion_options = nothing
    for name in ("lora", "lora_layers", "utils"):
        vars(importlib.import_module(f"megatron.bridge.peft.{name}"))["HAVE_TE"] = False
    for provider in (GPTModelProvider, MLAModelProvider):
        provider.finalize = _with_plain_layers(provider.finalize)
    # An expert that is not grouped adds its bias in place, which autograd forbids on the result of this function.
    reduce = layers.reduce_from_tensor_model_parallel_region
    layers.reduce_from_tensor_model_parallel_region = lambda *a, **k: reduce(*a, **k).clone()
    prediction = specs.get_gpt_mtp_block_spec
    specs.get_gpt_mtp_block_spec = lambda model, spec, use_transformer_engine, **k: prediction(model, spec, False, **k)


def _norms_for_sequence_parallelism() -> None:
    """torch's norms lack only the mark by which Megatron sums their gradients over the parts of a sequence."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    create = WrappedTorchNorm.__new__

    def create_and_mark(kind: Any, config: Any, *arguments: Any, **keywords: Any) -> Any:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = create(kind, plain, *arguments, **keywords)
        for weight in norm.parameters():
            weight.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = create_and_mark


def _with_plain_layers(finalize: Callable[[Any], None]) -> Callable[[Any], None]:
    from megatron.bridge.models import gpt_provider
    from megatron.core.models.gpt import gpt_layer_specs as specs

    def finalize_with_plain_layers(model: Any) -> None:
        model.transformer_layer_spec, model.transformer_impl = gpt_provider.local_layer_spec, "local"
        if model.multi_latent_attention:
            model.transformer_layer_spec = functools.partial(
                specs.get_gpt_decoder_block_spec, use_transformer_engine=False, normalization=model.normalization
            )
        vars(model).update(dict.fromkeys(FUSIONS, False))
        finalize(model)

    return finalize_with_plain_layers


def _follow_interleaved_experts() -> None:
    """Bridge interleaves the gate and up rows of any experts, and only the grouped ones know to put them back."""
    from megatron.core.transformer.moe.experts import SequentialMLP

    create = SequentialMLP.__init__

    def in_order(layer: Any, _inputs: Any, outputs: tuple[Any, Any]) -> tuple[Any, ...]:
        blocks = (-1, 2, layer.config.moe_mlp_glu_interleave_size)
        return tuple(
            each if each is None else each.unflatten(-1, blocks).transpose(-3, -2).flatten(-3) for each in outputs
        )

    def create_following(experts: Any, *arguments: Any, **keywords: Any) -> None:
        create(experts, *arguments, **keywords)
        if getattr(experts.config, "moe_mlp_glu_interleave_size", None):
            for expert in experts.local_experts:
                expert.linear_fc1.register_forward_hook(in_order)

    SequentialMLP.__init__ = create_following
