"""Puts the stand-ins that this machine needs in place, when a process first imports Megatron."""

import gc
import importlib
import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from pilothouse.local.standins import crash, imports, no_cuda, no_transformer_engine, nothing, torch_adam


class _MegatronFinder(importlib.abc.MetaPathFinder):
    """Core alone is enough for a process that writes checkpoints, and importing Bridge takes seconds."""

    def __init__(self) -> None:
        self.forgiving = False
        self.has_cuda: bool | None = None

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "argument_parser":  # NVIDIA's run_script.py imports it before Megatron, and it imports NeMo Run
            self._before_importing()
        if name not in ("megatron.core", "megatron.bridge"):
            return None
        spec = PathFinder.find_spec(name, path)
        if not spec or not spec.loader:
            return spec
        execute = spec.loader.exec_module

        def execute_with_standins(module: ModuleType) -> None:
            if name == "megatron.core" and "megatron.bridge" in sys.modules:
                return execute(module)
            gc.disable()  # it would add a third to the seconds that importing takes
            try:
                self._before_importing()
                execute(module)
                self._after_importing(name)
            finally:
                gc.freeze()
                gc.enable()
            return None

        vars(spec.loader)["exec_module"] = execute_with_standins
        return spec

    def _before_importing(self) -> None:
        if not self.forgiving:
            self.forgiving = True
            if not _installed("transformer_engine"):  # compiling takes minutes, and a C++ compiler
                os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
            imports.forgive_missing_packages()

    def _after_importing(self, name: str) -> None:
        import torch

        if name == "megatron.bridge":
            importlib.import_module("megatron.bridge.training.pretrain")
        if self.has_cuda is None:
            # Counting devices does not start CUDA, which would break the children of a process that forks.
            self.has_cuda = torch.cuda.device_count() > 0
            if not self.has_cuda:
                no_cuda.install()
        if name == "megatron.bridge":
            _install_in_bridge(self.has_cuda)


def activate() -> None:
    if not any(isinstance(finder, _MegatronFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _MegatronFinder())


def _install_in_bridge(has_cuda: bool) -> None:
    if not has_cuda:
        no_cuda.install_in_bridge()
    if not (has_cuda and _installed("transformer_engine")):
        no_transformer_engine.install()
    torch_adam.install_if_used()
    if not _installed("modelopt"):
        _without_modelopt()
    _repair_packages()
    crash.install_if_asked()


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _without_modelopt() -> None:
    from megatron.bridge.training import eval as evaluation
    from megatron.bridge.training import train

    for module in (train, evaluation):
        module.get_tensor_shapes_adjust_fn_for_distillation = nothing
    absent = ModuleType("no_modelopt")
    answers = ("has_modelopt_state", "load_modelopt_state", "is_quantized")
    vars(absent).update(dict.fromkeys(answers, lambda *_, **__: False))
    for name in ("megatron.bridge.training.post_training.checkpointing", "modelopt.torch.quantization.utils"):
        sys.modules[name] = absent


def _repair_packages() -> None:
    """For wheels that were installed outside the image that they were made for."""
    from megatron.bridge.training import initialize
    from megatron.core.datasets import utils

    if not os.path.exists(os.path.join(os.path.dirname(utils.__file__), "Makefile")):  # the wheel has the library
        utils.compile_helpers = initialize.compile_helpers = nothing
    if _installed("datasets"):
        # pyarrow 27 has a type that `datasets` cannot pickle for its fingerprints, and nothing here is cached by them.
        vars(importlib.import_module("datasets.arrow_dataset"))["generate_fingerprint"] = lambda _: os.urandom(8).hex()
