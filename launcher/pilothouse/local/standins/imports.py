"""Lets Megatron-Bridge be imported without its GPU-only packages.

A missing package becomes an inert stand-in only where Megatron imports it unguarded, so its own fallbacks still work.
"""

import abc
import builtins
import dis
import logging
import sys
import typing
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any

# Modules that come with, or fail without, another package than their first name says.
_PACKAGES = {"megatron.energon": "megatron.energon", "torch.utils.tensorboard": "tensorboard"}


class _Anything(abc.ABCMeta):
    def __getattr__(cls, name: str) -> Any:
        if name == "__version__":
            return "0.0.0"
        if name.startswith("_"):
            raise AttributeError(name)
        return _Anything(name, (_Inert,), {})

    def __getitem__(cls, _: object) -> Any:
        return cls


class _Inert(metaclass=_Anything):
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *arguments: Any, **_: Any) -> Any:  # as a decorator it changes nothing
        return arguments[0] if arguments else self


def _in_try(frame: FrameType) -> bool:
    """The table's entries with `lasti` are for `with` blocks and for the handlers themselves."""
    entries = vars(dis.Bytecode(frame.f_code))["exception_entries"]
    return any(entry.start <= frame.f_lasti < entry.end and not entry.lasti for entry in entries)


def forgive_missing_packages() -> None:
    import torch  # noqa: F401  (before imports are intercepted)
    import typing_extensions

    warnings.filterwarnings("ignore")  # hundreds of lines about the fallbacks
    # It logs a traceback for each, which would be taken for the cause of a later failure.
    logging.getLogger("megatron.bridge.utils.import_utils").disabled = True
    vars(typing).setdefault("override", typing_extensions.override)  # new in Python 3.12
    real_import = builtins.__import__

    def forgiving_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> Any:
        try:
            return real_import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            caller = sys._getframe(1)
            path = caller.f_code.co_filename
            package = next((of for start, of in _PACKAGES.items() if name.startswith(start)), name.partition(".")[0])
            upstream = caller.f_code.co_name == "<module>" and ("/megatron/" in path or "/scripts/performance/" in path)
            missing = not level and package != "megatron" and (error.name or "").startswith(package)
            if not (upstream and missing) or _in_try(caller):
                raise
            return _Anything(package, (_Inert,), {})

    builtins.__import__ = forgiving_import
    _forgive_mocked_bases()
    # From 0.8.0 the recipes make an image decoder of Energon's as they are imported, and it looks inside itself.
    decoder: Any = _Anything("safe_decoder", (_Inert,), {})
    sys.modules["megatron.bridge.diffusion.data.common.safe_decoder"] = decoder


def _forgive_mocked_bases() -> None:
    """Without Transformer Engine, Core's subclasses of its layers are mocks. Bridge 0.8.0 gives some of them mixins."""
    from unittest import mock

    build = builtins.__build_class__

    def forgiving_build(body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
        if len(bases) > 1:
            bases = tuple(_Inert if isinstance(base, mock.Mock) else base for base in bases)
        return build(body, name, *bases, **keywords)

    vars(builtins)["__build_class__"] = forgiving_build
