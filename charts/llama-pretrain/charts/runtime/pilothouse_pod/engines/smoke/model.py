"""One pipeline stage of a small Llama. Parameter names are checkpoint keys: renaming one breaks stored runs."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pilothouse_pod.engines.smoke.config import Config

LORA_RANK = 8


class Projection(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False)
        self.adapted = config.task == "lora"
        if self.adapted:
            self.lora_in = nn.Linear(inputs, LORA_RANK, bias=False)
            self.lora_out = nn.Linear(LORA_RANK, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.base(x)
        if self.adapted:
            y = y + self.lora_out(self.lora_in(x))
        return y


class _Rope(NamedTuple):
    frequencies: Tensor
    scale: float = 1.0


def _rope(config: Config) -> _Rope:
    described, size = config.described, config.head_size
    if not (described.get("rope_scaling") or described.get("rope_parameters")):  # importing transformers takes seconds
        return _Rope(float(described.get("rope_theta", 10_000)) ** (-torch.arange(0, size, 2) / size))
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    theirs = LlamaRotaryEmbedding(LlamaConfig.from_dict(described | {"head_dim": size}))
    return _Rope(theirs.inv_freq, theirs.attention_scaling)


def _rotate(x: Tensor, rope: _Rope) -> Tensor:
    """RoPE over (..., position, head size). It depends on distances alone, so packed examples need no positions."""
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * rope.frequencies.to(x.device)
    cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Block(nn.Module):
    """Fused outputs are interleaved (by query group; gate with value), so that any TP shard is self-contained."""

    def __init__(self, config: Config, rope: _Rope | None = None) -> None:
        super().__init__()
        self.head_size, self.rope = config.head_size, rope or _rope(config)
        self.queries_per_group = config.heads // config.groups
        self.attention_norm = nn.RMSNorm(config.hidden, eps=config.epsilon)
        self.qkv = Projection(config, config.hidden, (config.heads + 2 * config.groups) * config.head_size)
        self.attention_out = Projection(config, config.heads * config.head_size, config.hidden)
        self.mlp_norm = nn.RMSNorm(config.hidden, eps=config.epsilon)
        self.gate_up = Projection(config, config.hidden, 2 * config.ffn)
        self.mlp_out = Projection(config, config.ffn, config.hidden)

    def _attend(self, qkv: Tensor, examples: Tensor | None) -> Tensor:
        # Spelled out because the fused GPU kernels have a non-deterministic backward pass.
        batch, length, _ = qkv.shape
        heads = qkv.view(batch, length, -1, self.queries_per_group + 2, self.head_size).permute(0, 2, 3, 1, 4)
        rotated = _rotate(heads[:, :, :-1], self.rope)
        queries, keys, values = rotated[:, :, :-1], rotated[:, :, -1:], heads[:, :, -1:]
        future = torch.full((length, length), -torch.inf, device=qkv.device).triu(1)
        if examples is not None:
            future = future.masked_fill(
                examples[:, None, None, :, None] != examples[:, None, None, None, :], -torch.inf
            )
        weights = (queries @ keys.mT * self.head_size**-0.5 + future).softmax(dim=-1)
        mixed: Tensor = weights @ values
        return mixed.permute(0, 3, 1, 2, 4).reshape(batch, length, -1)

    def forward(self, x: Tensor, examples: Tensor | None = None) -> Tensor:
        x = x + self.attention_out(self._attend(self.qkv(self.attention_norm(x)), examples))
        gate, value = self.gate_up(self.mlp_norm(x)).unflatten(-1, (-1, 2)).unbind(-1)
        out: Tensor = x + self.mlp_out(nn.functional.silu(gate) * value)
        return out


class Llama(nn.Module):
    def __init__(self, config: Config, stage: int) -> None:
        super().__init__()
        self.bf16 = config.precision == "bf16"
        count, rope, last = config.layers // config.pp, _rope(config), stage == config.pp - 1
        self.embedding = nn.Embedding(config.vocab, config.hidden) if stage == 0 else None
        # Keyed by the layer's number in the whole model, so that names are the same under any PP.
        self.layers = nn.ModuleDict({str(stage * count + index): Block(config, rope) for index in range(count)})
        self.norm = nn.RMSNorm(config.hidden, eps=config.epsilon) if last else None
        self.head = nn.Linear(config.hidden, config.vocab, bias=False) if last and not config.tied else None
        for name, parameter in self.named_parameters():
            _initialise(name, parameter, config)
            parameter.requires_grad_(config.task != "lora" or is_adapter(name))

    def forward(self, x: Tensor, examples: Tensor | None = None) -> Tensor:
        """`examples` numbers each position's example in a pack, so that it attends to no other."""
        # The residual stream stays in fp32 under autocast, so stages exchange one dtype.
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            if self.embedding is not None:
                x = self.embedding(x)
            for layer in self.layers.values():
                x = layer(x, examples)
            if self.norm is not None and self.head is not None:
                x = self.head(self.norm(x))
            elif self.norm is not None and self.embedding is not None:
                x = self.norm(x) @ self.embedding.weight.T
        return x.float()


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def _initialise(name: str, parameter: Tensor, config: Config) -> None:
    """Each weight has its own generator, so its values do not depend on what else this rank holds."""
    if ".lora_out." in name:
        nn.init.zeros_(parameter)  # a fresh adapter leaves the base model's output unchanged
    elif parameter.ndim == 2:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{config.seed}/{name}".encode()))
        std = 1.0 if name.startswith("embedding.") else 0.5 * parameter.shape[1] ** -0.5
        if config.hf_config and not is_adapter(name):
            std = config.described.get("initializer_range", 0.02)
        nn.init.normal_(parameter, std=std, generator=generator)
