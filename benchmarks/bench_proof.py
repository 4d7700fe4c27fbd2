"""The gaps that rounding and faults make in a checkpoint's proof, on SmolLM2-135M.

The low precisions are simulated: the weights and inputs of the decoder's matrices are rounded as their recipes do it.
"""

import copy
from collections.abc import Callable
from typing import Any

from harness import Figure

from pilothouse_pod.records.proof import SEQUENCES, TOKENS, compare
from support import ROOT

MODEL = ROOT / ".tools/smollm2"


def measure() -> list[Figure]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(MODEL)((ROOT / "docs/operate/survive.md").read_text()).input_ids
    tokens = torch.tensor(text[: SEQUENCES * (TOKENS + 1)]).view(SEQUENCES, -1)

    def losses(scored: Any) -> Any:
        logits = scored(input_ids=tokens[:, :-1]).logits.float().transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none").tolist()

    def rounded(rounding: Callable[[Any], Any]) -> Any:
        changed = copy.deepcopy(model)
        for layer in changed.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(rounding(layer.weight))
                layer.register_forward_pre_hook(lambda _, inputs: rounding(inputs[0]))
        return changed

    def interleaved(layers: slice) -> Any:
        changed = copy.deepcopy(model)
        for layer in changed.model.layers[layers]:
            gate, up = layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight
            mixed = torch.stack([gate.unflatten(0, (-1, 32)), up.unflatten(0, (-1, 32))], dim=1).flatten(0, 2)
            gate[:], up[:] = mixed.chunk(2)
        return changed

    exact = losses(model)
    cases: dict[str, tuple[Callable[[], Any], float | None]] = {
        "bf16": (lambda: copy.deepcopy(model).bfloat16(), 5),
        "FP8, one scale for a tensor": (lambda: rounded(_fp8), 15),
        "MXFP8": (lambda: rounded(_mxfp8), 15),
        "NVFP4": (lambda: rounded(_nvfp4), 40),
        "gate and up rows interleaved in one layer": (lambda: interleaved(slice(15, 16)), None),
        "gate and up rows interleaved in all layers": (lambda: interleaved(slice(None)), None),
    }
    found = {name: (compare(exact, losses(make())), limit) for name, (make, limit) in cases.items()}
    return [Figure(f"Gap from {name}", 100 * each.gap, "%", limit, str(each)) for name, (each, limit) in found.items()]


def _e4m3(values: Any, scale: Any) -> Any:
    import torch

    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def _fp8(values: Any) -> Any:
    return _e4m3(values, values.abs().max() / 448)


def _mxfp8(values: Any) -> Any:
    blocks = values.unflatten(-1, (-1, 32))
    return _e4m3(blocks, 2 ** (blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil()).flatten(-2)


def _nvfp4(values: Any) -> Any:
    blocks = values.unflatten(-1, (-1, 16))
    scale = _fp8(blocks.abs().amax(-1, keepdim=True) / 6).clamp(min=1e-30)
    scaled = (blocks / scale).clamp(-6, 6)
    spacing = 2 ** scaled.abs().clamp(min=1).log2().floor() / 2
    return ((scaled / spacing).round() * spacing * scale).flatten(-2)
