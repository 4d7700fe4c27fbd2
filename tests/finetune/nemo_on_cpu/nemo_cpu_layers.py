"""Transformer Engine's layers in plain torch, under its parameter names, which NeMo's converters map."""

import torch
from megatron.core import parallel_state
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


def _normalise(x, weight, config):
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), config.layernorm_epsilon).to(x.dtype)


def _scale(size, config):
    weight = torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype))
    weight.sequence_parallel = config.sequence_parallel
    return weight


class Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.config, self.weight = config, _scale(hidden_size, config)

    def forward(self, x):
        return _normalise(x, self.weight, self.config)


class NormLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **rest):
        super().__init__(input_size, output_size, config=config, **rest)
        self.layer_norm_weight = _scale(input_size, config)

    def forward(self, x):
        """An adapter takes the normalised input, which the real layer returns when LoRA asks."""
        normalised = _normalise(x, self.layer_norm_weight, self.config)
        output, bias = super().forward(normalised)
        return ((output, normalised) if getattr(self, "adapted", False) else output), bias


class GroupedLinear(torch.nn.Module):
    """Experts may be spread over ranks, but each is whole."""

    def __init__(self, experts, input_size, output_size, *, config, init_method, **_):
        super().__init__()
        assert config.expert_tensor_parallel_size == 1
        for expert in range(experts):
            weight = torch.nn.Parameter(init_method(torch.empty(output_size, input_size, dtype=config.params_dtype)))
            weight.allreduce = config.expert_model_parallel_size == 1
            self.register_parameter(f"weight{expert}", weight)

    def forward(self, x, counts):
        return torch.cat([part @ w.T for part, w in zip(x.split(counts), self.parameters(), strict=True)]), None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        """As TEGroupedLinear of Megatron Core 0.14: one tensor, with an axis for the expert."""
        weights, shards = list(self.parameters()), {}
        first = parallel_state.get_expert_model_parallel_rank() * len(weights)
        total = parallel_state.get_expert_model_parallel_world_size() * len(weights)
        for n, weight in enumerate(weights):
            offsets = (*sharded_offsets, (len(sharded_offsets), first + n, total))
            (shard,) = make_sharded_tensors_for_checkpoint({"weight": weight}, prefix, {}, offsets).values()
            shard.replica_id = (*shard.replica_id[:2], parallel_state.get_expert_data_parallel_rank())
            shards[f"{prefix}weight{n}"] = shard
        return shards


class Attention(DotProductAttention):
    def forward(self, query, key, value, _mask, packed_seq_params=None, **_):
        """Each packed example attends to itself, causally."""
        allowed = torch.ones(len(query), len(query), dtype=torch.bool).tril()
        if packed := packed_seq_params:
            query, key, value = (part.unsqueeze(1) for part in (query, key, value))
            example = torch.bucketize(torch.arange(len(query)), packed.cu_seqlens_q.long(), right=True)
            allowed &= example[:, None] == example[None, :]
        parts = (part.permute(1, 2, 0, 3).float() for part in (query, key, value))
        out = torch.nn.functional.scaled_dot_product_attention(*parts, attn_mask=allowed, enable_gqa=True)
        out = out.permute(2, 0, 1, 3).to(query.dtype)
        return out.squeeze(1) if packed else out.flatten(2)


class Layers(LocalSpecProvider):
    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormLinear

    def layer_norm(self, **_):
        return Norm

    def core_attention(self):
        return Attention

    def grouped_mlp_modules(self, grouped, legacy):
        if grouped:
            return TEGroupedMLP, MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
        return super().grouped_mlp_modules(grouped, legacy)
