"""Builds a torch model of any size in no memory, for code that handles its weights one at a time."""

from collections.abc import Callable
from typing import Any


def build_on_meta(build: Callable[[], Any]) -> Any:
    """Its parameters get no storage. Its buffers, such as RoPE's frequencies, are computed as usual."""
    import torch

    def to_meta(_module: Any, _name: str, weight: Any) -> Any:
        return None if weight.is_meta else _parameter_like(weight, weight.detach().to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return build()


def add_placeholders(model: Any, device: str) -> None:
    """For code that puts its own tensors on the device of the model's, where "meta" would lose them."""
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.is_meta:
                module._parameters[name] = _parameter_like(weight, placeholder(weight, device))


def placeholder(like: Any, device: Any) -> Any:
    """A single zero, seen in that shape."""
    import torch

    return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)


def _parameter_like(weight: Any, data: Any) -> Any:
    import torch

    made = torch.nn.Parameter(data, weight.requires_grad)
    vars(made).update(vars(weight))
    return made
