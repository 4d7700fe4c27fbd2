"""CUDA and NCCL, replaced by the CPU and gloo."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from pilothouse.local.standins import nothing

# The first asserts it, and the second only then seeds the generator that a new adapter draws from.
_TOLD_THAT_CUDA_IS_THERE = ("initialize_megatron", "temporary_distributed_context")


class _Stream:
    """An event too."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _Stream if name == "record_event" else nothing


def install() -> None:
    import torch

    _replace_the_device(torch)
    _keep_positions_on_the_cpu(torch)
    _replace_tensor_methods(torch)
    _replace_nccl(torch.distributed)


def install_in_bridge() -> None:
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.models.mla_provider import MLAModelProvider

    def on_cpu(finalize: Callable[[Any], None]) -> Callable[[Any], None]:
        def finalize_on_cpu(model: Any) -> None:
            model.use_cpu_initialization = True
            finalize(model)

        return finalize_on_cpu

    for provider in (GPTModelProvider, MLAModelProvider):
        provider.finalize = on_cpu(provider.finalize)
    _copy_what_is_saved()


def _copy_what_is_saved() -> None:
    """A background save relies on its copy from the GPU. Without one, training would change what is being written."""
    try:
        from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync
    except ImportError:  # from Core 0.21 only NVRx saves in the background
        return
    prepare = FileSystemWriterAsync.prepare_write_data

    def prepare_and_copy(writer: Any, *arguments: Any, **keywords: Any) -> None:
        prepare(writer, *arguments, **keywords)
        for *_, (_, tensors) in writer.write_buckets:
            tensors[:] = [(item, tensor.clone()) for item, tensor in tensors]

    FileSystemWriterAsync.prepare_write_data = prepare_and_copy


def _replace_the_device(torch: Any) -> None:
    from megatron.core.tensor_parallel import random
    from torch.overrides import TorchFunctionMode

    class OnCpu(TorchFunctionMode):
        def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if kwargs and str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            if kwargs and kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            return function(*args, **kwargs or {})

    OnCpu().__enter__()  # type: ignore[no-untyped-call]
    cuda = torch.cuda
    cuda.is_available = lambda: sys._getframe(1).f_code.co_name in _TOLD_THAT_CUDA_IS_THERE
    cuda.current_device, cuda.device_count, cuda.memory_stats = lambda: torch.device("cpu"), lambda: 1, lambda *_: {}
    cuda.synchronize = cuda.set_device = cuda.empty_cache = nothing
    cuda.is_current_stream_capturing = lambda: False
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Stream
    cuda.stream, cuda.manual_seed = lambda _: contextlib.nullcontext(), torch.manual_seed
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def _keep_positions_on_the_cpu(torch: Any) -> None:
    """Core 0.21 builds a device from the current one's number, which a torch function mode cannot intercept."""
    from megatron.core.models.common.embeddings import rotary_pos_embedding

    class WithOneDevice:
        def __getattr__(self, name: str) -> Any:
            return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)

    rotary_pos_embedding.torch = WithOneDevice()


def _replace_tensor_methods(torch: Any) -> None:
    type_of, matmul = torch.Tensor.type, torch.matmul

    def type_on_cuda(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments or keywords:
            return type_of(tensor, *arguments, **keywords)
        return "torch.cuda." + type_of(tensor).split(".")[-1]

    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = type_on_cuda
    # In bf16 it is many times slower on a CPU without AVX-512.
    torch.matmul = torch.Tensor.matmul = lambda left, right: matmul(left.float(), right.float()).to(left.dtype)


def _replace_nccl(distributed: Any) -> None:
    exchange, barrier, initialise = distributed.all_to_all_single, distributed.barrier, distributed.init_process_group

    def exchange_by_lists(
        output: Any, tensor: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **rest: Any
    ) -> Any:
        """Megatron turns the sizes into arrays only as it takes them off a GPU."""
        sizes = (
            each if each is None else [int(size) for size in each] for each in (output_split_sizes, input_split_sizes)
        )
        return exchange(output, tensor, *sizes, **rest)

    distributed.all_to_all_single = exchange_by_lists
    distributed.barrier = lambda group=None, **_: barrier(group)
    distributed.init_process_group = lambda backend=None, device_id=None, **rest: initialise("gloo", **rest)
