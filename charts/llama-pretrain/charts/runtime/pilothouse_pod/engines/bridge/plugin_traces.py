"""Finds a plugin's code in the model, so that the proof of a checkpoint can allow for it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from pilothouse_pod.engines.bridge import plugin_errors
from pilothouse_pod.records.proof import Agreement, Proof, compare

_MODEL_CODE = ("megatron.core", "megatron.bridge.models", "transformer_engine", "torch.nn")


def scored(digest: str, blank: Proof, score: Callable[[], Any], model: Sequence[Any], provider: Any) -> Proof:
    """`blank` with the model's losses, and with what the plugin of that digest has to do with them. On every rank."""
    import torch

    if not digest:
        return replace(blank, losses=score())
    hooks = _hooks_in(model)
    anywhere = torch.tensor([len(hooks), _is_built_in(model, provider)], device=torch.cuda.current_device())
    torch.distributed.all_reduce(anywhere)
    with plugin_errors.reporting():
        with _without(hooks):
            losses = score()
        hooked = bool(anywhere[0]) and compare(losses, score()).agreement is not Agreement.SAME
    return replace(blank, losses=losses, plugin=digest if anywhere[1] else "", hooked=hooked)


def _is_the_plugins(thing: Any) -> bool:
    """It goes by types alone, as libraries hold objects that import something when they are asked for an attribute."""
    kind = type(thing)
    if kind is functools.partial:
        return _is_the_plugins(thing.func)
    if kind in (MethodType, staticmethod, classmethod):
        return _is_the_plugins(thing.__func__)
    if kind is FunctionType:  # whose __module__ a decorator may have copied
        return plugin_errors.is_own(thing.__code__.co_filename)
    name = vars(thing if issubclass(kind, type) else kind).get("__module__")
    return type(name) is str and plugin_errors.is_own(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))


def _hooks_in(model: Sequence[Any]) -> list[dict[Any, Any]]:
    """The tables of its modules that hold a hook of the plugin's, or a method that it has put on one module."""
    modules = [module for chunk in model for module in chunk.modules()]
    tables = [table for each in modules for table in (each._forward_hooks, each._forward_pre_hooks)]
    tables += [vars(each) for each in modules if _is_the_plugins(vars(each).get("forward"))]
    return [table for table in tables if any(map(_is_the_plugins, table.values()))]


@contextlib.contextmanager
def _without(tables: Sequence[dict[Any, Any]]) -> Iterator[None]:
    """A resumed run has none of these hooks yet when it is scored, and an export never has."""
    saved = [dict(table) for table in tables]
    for table, entries in zip(tables, saved, strict=True):
        for key, value in entries.items():
            if _is_the_plugins(value) and (isinstance(key, int) or key == "forward"):
                del table[key]
    yield
    for table, entries in zip(tables, saved, strict=True):
        for key, value in entries.items():  # in their old order, but not those of Megatron's that it has replaced since
            if key in table or _is_the_plugins(value):
                table[key] = table.pop(key, value)


def _is_built_in(model: Sequence[Any], provider: Any) -> bool:
    """Whether it has replaced a part of the model or of the libraries, which cannot be taken out again."""
    found = [*vars(provider).values(), *(module for chunk in model for module in chunk.modules())]
    for name, library in list(sys.modules.items()):
        for each in list(getattr(library, "__dict__", {}).values()) if name.startswith(_MODEL_CODE) else ():
            found += [each, *vars(each).values()] if issubclass(type(each), type) else [each]
    return any(map(_is_the_plugins, found))
