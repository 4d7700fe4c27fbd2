"""Replaces what needs a GPU in Megatron-Bridge: CUDA, NCCL, Transformer Engine and ModelOpt. The rest is real.

It trains in bf16 only, with no FSDP or CUDA graphs, and a resume is not bit-exact.
"""

import contextlib
import importlib
import os
import sys
import types

import gpu_imports

FUSIONS = (
    *("apply_rope_fusion", "cross_entropy_loss_fusion", "masked_softmax_fusion", "bias_activation_fusion"),
    *("bias_dropout_fusion", "persist_layer_norm", "gradient_accumulation_fusion"),
)


def nothing(*_, **__):
    return None


def install():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    gpu_imports.install()
    _cuda()
    _absent_packages()
    _model()
    _optimizer()


def install_for_writer():
    """A process that writes checkpoints needs no model, and so not the seconds that importing Bridge takes."""
    gpu_imports.install("megatron.core")
    _cuda()


def _cuda():
    import torch
    from megatron.core.tensor_parallel import random

    class Stream:
        __init__ = nothing

        def __getattr__(self, _):
            return nothing

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            if kwargs and str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return function(*args, **kwargs or {})

    OnCpu().__enter__()
    cuda, distributed, type_of = torch.cuda, torch.distributed, torch.Tensor.type
    cuda.is_available = lambda: sys._getframe(1).f_code.co_name == "initialize_megatron"  # which asserts it
    cuda.current_device, cuda.device_count, cuda.memory_stats = lambda: torch.device("cpu"), lambda: 1, lambda *_: {}
    cuda.synchronize = cuda.set_device = cuda.empty_cache = nothing
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = Stream
    cuda.stream, cuda.manual_seed = lambda _: contextlib.nullcontext(), torch.manual_seed
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = lambda t, *a, **k: type_of(t, *a, **k) if a or k else "torch.cuda." + type_of(t).split(".")[-1]
    matmul = torch.matmul  # in bf16 it is many times slower on a CPU without AVX-512
    torch.matmul = torch.Tensor.matmul = lambda left, right: matmul(left.float(), right.float()).to(left.dtype)
    barrier, initialise = distributed.barrier, distributed.init_process_group
    distributed.barrier = lambda group=None, **_: barrier(group)
    distributed.init_process_group = lambda backend=None, device_id=None, **rest: initialise("gloo", **rest)


def _absent_packages():
    from megatron.bridge.training import eval as evaluation
    from megatron.bridge.training import initialize, setup, train
    from megatron.core.datasets import utils

    utils.compile_helpers = initialize.compile_helpers = nothing  # the wheel has the library, and no Makefile
    setup.set_jit_fusion_options = nothing
    for module in (train, evaluation):
        module.get_tensor_shapes_adjust_fn_for_distillation = nothing
    for name in ("lora", "lora_layers", "utils"):
        importlib.import_module(f"megatron.bridge.peft.{name}").HAVE_TE = False
    absent = types.ModuleType("no_modelopt")
    absent.has_modelopt_state = absent.load_modelopt_state = absent.is_quantized = lambda *_, **__: False
    for name in ("megatron.bridge.training.post_training.checkpointing", "modelopt.torch.quantization.utils"):
        sys.modules[name] = absent
    # This pyarrow has a type that `datasets` cannot pickle for its fingerprints, and nothing here is cached by them.
    importlib.import_module("datasets.arrow_dataset").generate_fingerprint = lambda _: os.urandom(8).hex()


def _model():
    import torch
    from megatron.bridge.models import gpt_provider
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    def attend(_self, query, key, value, _mask, packed_seq_params=None, **_):
        """Only Transformer Engine takes packed examples. Here each attends to itself, causally."""
        allowed = torch.ones(len(query), len(query), dtype=torch.bool).tril()
        if packed := packed_seq_params:
            query, key, value = (part.unsqueeze(1) for part in (query, key, value))
            ends = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
            example = torch.bucketize(torch.arange(len(query)), ends.long(), right=True)
            allowed &= example[:, None] == example[None, :]
        parts = (part.permute(1, 2, 0, 3).float() for part in (query, key, value))
        out = torch.nn.functional.scaled_dot_product_attention(*parts, attn_mask=allowed, enable_gqa=True)
        out = out.permute(2, 0, 1, 3).to(query.dtype)
        return out.squeeze(1) if packed else out.flatten(2)

    finalize = gpt_provider.GPTModelProvider.finalize

    def finalize_unfused(model):
        model.transformer_layer_spec, model.transformer_impl = gpt_provider.local_layer_spec, "local"
        model.use_cpu_initialization = True
        vars(model).update(dict.fromkeys(FUSIONS, False))
        finalize(model)

    DotProductAttention.forward, gpt_provider.GPTModelProvider.finalize = attend, finalize_unfused


def _optimizer():
    import torch
    from megatron.bridge.training.config import OptimizerConfig
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    finalize, state_dict = OptimizerConfig.finalize, DistributedOptimizer.state_dict

    def finalize_for_torch_adam(config):
        config.use_precision_aware_optimizer = False
        finalize(config)

    def with_state(self):
        """torch's Adam makes its state at the first step, and a resume needs it before."""
        for weight in (weight for group in self.optimizer.param_groups for weight in group["params"]):
            if not self.optimizer.state[weight]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[weight].update(step=torch.tensor(0.0), **moments)
        return state_dict(self)

    OptimizerConfig.finalize, DistributedOptimizer.state_dict = finalize_for_torch_adam, with_state
