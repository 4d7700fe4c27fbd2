"""Builds a stock NeMo recipe and applies overrides to it. `trainer.callbacks.NAME` is the callback of that class."""

import importlib
import inspect
import re
from collections.abc import Iterable
from typing import Any

import fiddle
import nemo_run
import torch
from fiddle.experimental.dataclasses import convert_dataclasses_to_configs

from pilothouse_pod.engines.nemo2.words import NemoObject
from pilothouse_pod.records.exit_codes import ConfigError
from pilothouse_pod.records.formatting import did_you_mean

_DDP, _PACKING = NemoObject("DistributedDataParallelConfig"), NemoObject("PackedSequenceSpecs")
_ENOUGH_NODES = 12  # some recipes assert it, for a layout that we replace


def stock_recipe(name: str, task: str) -> Any:
    module = importlib.import_module(f"nemo.collections.llm.recipes.{name}")
    factory = module.pretrain_recipe if task == "pretrain" else module.finetune_recipe
    fast = {"performance_mode": True} if "performance_mode" in inspect.signature(factory).parameters else {}
    if task == "pretrain":
        recipe = factory(**fast)
    else:
        scheme = "lora" if task == "lora" else "none"
        recipe = factory(peft_scheme=scheme, packed_sequence=True, num_nodes=_ENOUGH_NODES, **fast)
        if not isinstance(
            recipe.data.packed_sequence_specs, fiddle.Buildable
        ):  # as in recipes with no performance mode
            recipe.data.packed_sequence_specs = _configure(_PACKING)
            recipe.data.dataset_kwargs = {"pad_to_max_length": True}
    if not isinstance(recipe.trainer.strategy.ddp, fiddle.Buildable):  # "megatron", which stands for the defaults
        recipe.trainer.strategy.ddp = _configure(_DDP)
    return recipe


def apply(recipe: Any, settings: Iterable[tuple[str, object]]) -> None:
    floor = recipe.optim.lr_scheduler.min_lr
    for key, value in settings:
        try:
            _assign(recipe, re.findall(r"\w+", key), _configure(value))
        except ConfigError as error:
            raise ConfigError(f"the override {key} would not take effect: {error}") from None
        if key == "optim.lr_scheduler" and isinstance(value, NemoObject):  # another curve, between the same rates
            recipe.optim.lr_scheduler.min_lr = floor
    for callback in _named(recipe.trainer.callbacks, "FLOPsMeasurementCallback"):
        callback.model_config, callback.data_config = recipe.model.config, recipe.data


def _configure(value: object) -> Any:
    if isinstance(value, str) and re.fullmatch(r"torch\.b?float\d\d", value):
        return getattr(torch, value.removeprefix("torch."))
    if not isinstance(value, NemoObject):
        return value
    part = getattr(importlib.import_module(value.module), value.name, None)
    if part is None:
        raise ConfigError(f"{value.module} has no {value.name}")
    if value.name.startswith("userbuffers_"):
        return fiddle.cast(nemo_run.Config, convert_dataclasses_to_configs(part))
    return part() if value.name.startswith("bf16_") else nemo_run.Config(part)


def _named(callbacks: list[Any], name: str) -> list[Any]:
    return [callback for callback in callbacks if fiddle.get_callable(callback).__name__ == name]


def _assign(node: Any, path: list[str], value: object) -> None:
    name, *rest = path
    if isinstance(node, list) and name.isdigit():
        if int(name) >= len(node):
            raise ConfigError(f"the list has only {len(node)} items")
        if not rest:
            node[int(name)] = value
        children = [node[int(name)]]
    elif isinstance(node, list) and all(isinstance(item, fiddle.Buildable) for item in node):
        children = _named(node, name)  # some recipes add a callback twice
        if not rest and not isinstance(value, bool):
            raise ConfigError("a callback is True or False; set its fields one by one")
        if not rest and not value:
            node[:] = [item for item in node if all(item is not child for child in children)]
        elif not children:
            children = [_configure(NemoObject(name))]
            node += children
    elif isinstance(node, dict) and not rest:
        node[name] = value
    elif isinstance(node, fiddle.Buildable):
        _check_field(fiddle.get_callable(node), name)
        if not rest:
            setattr(node, name, value)
        children = [getattr(node, name, None)]
    else:
        raise ConfigError(f"what comes before {name} is {node!r}, which has no fields")
    if rest:
        for child in children:
            _assign(child, rest, value)


def _check_field(target: Any, name: str) -> None:
    """Fiddle lets any name through to a class that takes **kwargs, and MegatronStrategy then drops it."""
    fields: set[str] = set()
    parts = inspect.getmro(target) if inspect.isclass(target) else [target]
    for part in parts:
        parameters = inspect.signature(part.__init__ if inspect.isclass(part) else part).parameters.values()
        fields |= {item.name for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)}
        if all(item.kind != item.VAR_KEYWORD for item in parameters):
            break
    if name not in fields and target.__name__ != "WandbLogger":  # which hands the rest to wandb.init
        problem, advice = f"{target.__name__} has no field {name}", did_you_mean(name, fields)
        raise ConfigError(f"{problem}; {advice}" if advice else problem)
