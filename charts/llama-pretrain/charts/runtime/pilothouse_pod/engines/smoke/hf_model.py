"""The smoke trainer's weights, to and from those of a Hugging Face Llama."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pilothouse_pod.engines import hf_folder
from pilothouse_pod.engines.smoke.config import Config
from pilothouse_pod.engines.smoke.model import LORA_RANK
from pilothouse_pod.records.exit_codes import ConfigError

# Each of our projections, and the Hugging Face ones that are fused in it.
_PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp_out": ("mlp.down_proj",),
}


def _renamed(config: Config) -> dict[str, str]:
    names = {"embedding": "model.embed_tokens", "norm": "model.norm"}
    if not config.tied:
        names["head"] = "lm_head"
    for n in range(config.layers):
        names[f"layers.{n}.attention_norm"] = f"model.layers.{n}.input_layernorm"
        names[f"layers.{n}.mlp_norm"] = f"model.layers.{n}.post_attention_layernorm"
    return {f"model.{ours}.weight": f"{theirs}.weight" for ours, theirs in names.items()}


def _fused(config: Config) -> Iterator[tuple[str, list[str], int, list[int]]]:
    """Our name, theirs, and how their rows interleave: the number of blocks, and each one's rows in a block."""
    size = config.head_size
    rows = {"qkv": (config.groups, [config.heads // config.groups * size, size, size]), "gate_up": (config.ffn, [1, 1])}
    for n in range(config.layers):
        for ours, theirs in _PROJECTIONS.items():
            blocks, sizes = rows.get(ours, (1, [config.hidden]))
            yield f"model.layers.{n}.{ours}", [f"model.layers.{n}.{name}" for name in theirs], blocks, sizes


def _split(weight: Tensor, blocks: int, sizes: list[int]) -> list[Tensor]:
    return [part.flatten(0, 1) for part in weight.unflatten(0, (blocks, -1)).split(sizes, dim=1)]


def load(config: Config, source: str, into: Mapping[str, Tensor]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    files = sorted(hf_folder.folder_of(source, "model*.safetensors").glob("model*.safetensors"))
    way_out = "give the weights of the model in training.modelConfig"
    try:
        theirs = {name: weight for file in files for name, weight in load_file(file).items()}
        ours = {name: theirs[other] for name, other in _renamed(config).items()}
        for name, others, blocks, _ in _fused(config):
            parts = [theirs[f"{other}.weight"].unflatten(0, (blocks, -1)) for other in others]
            ours[f"{name}.base.weight"] = torch.cat(parts, dim=1).flatten(0, 1)
    except KeyError as error:
        raise ConfigError(f"{source} has no {error} in a model*.safetensors file; {way_out}") from None
    except (RuntimeError, SafetensorError) as error:
        raise ConfigError(f"{source} is damaged or of another shape ({error}); {way_out}") from None
    if f"model.layers.{config.layers}.input_layernorm.weight" in theirs:
        raise ConfigError(f"{source} has more than {config.layers} layers; {way_out}")
    for name, weight in into.items():
        if weight.shape != ours[name].shape:
            raise ConfigError(f"{source} has {[*ours[name].shape]} for {name}, and not {[*weight.shape]}; {way_out}")
        weight.copy_(ours[name])


def write_model(config: Config, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Writes fp32, as it was trained: a few small steps would be lost in bf16. An adapter is merged in."""

    def theirs() -> Iterator[tuple[str, Tensor]]:
        yield from ((other, weights[name]) for name, other in _renamed(config).items())
        for name, others, blocks, sizes in _fused(config):
            weight = weights[f"{name}.base.weight"]
            if f"{name}.lora_in.weight" in weights:
                weight = weight + weights[f"{name}.lora_out.weight"] @ weights[f"{name}.lora_in.weight"]
            yield from zip((f"{other}.weight" for other in others), _split(weight, blocks, sizes), strict=True)

    converted = list(theirs())
    hf_folder.write_model(folder, _hf_config(config), converted, converted)


def write_adapter(config: Config, weights: Mapping[str, Tensor], folder: Path, base: str) -> None:
    from safetensors.torch import save_file

    theirs = {}
    for name, others, blocks, sizes in _fused(config):
        for other, out in zip(others, _split(weights[f"{name}.lora_out.weight"], blocks, sizes), strict=True):
            theirs[f"base_model.model.{other}.lora_A.weight"] = weights[f"{name}.lora_in.weight"].clone()
            theirs[f"base_model.model.{other}.lora_B.weight"] = out.contiguous().clone()
    save_file(theirs, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    targets = [name.rpartition(".")[2] for names in _PROJECTIONS.values() for name in names]
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": LORA_RANK, "lora_alpha": LORA_RANK}
    settings |= {"target_modules": targets, "base_model_name_or_path": base}
    hf_folder.write_json(folder / "adapter_config.json", settings)


def _hf_config(config: Config) -> dict[str, Any]:
    given = json.loads(Path(config.hf_config).read_bytes()) if config.hf_config else {}
    made_up = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": config.epsilon}
    shape = {
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden,
        "intermediate_size": config.ffn,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.groups,
        "vocab_size": config.vocab,
    }
    return {**(given or made_up), **shape}
