"""Replaces what needs a GPU in NeMo 2.5: CUDA, NCCL, Transformer Engine and ModelOpt. The rest is real.

It trains in bf16 only, with no FSDP, CUDA graphs or expert tensor parallelism.
"""

import contextlib
import gc
import os
import warnings

FUSIONS = (
    *("apply_rope_fusion", "cross_entropy_loss_fusion", "masked_softmax_fusion", "bias_activation_fusion"),
    *("bias_dropout_fusion", "persist_layer_norm", "gradient_accumulation_fusion", "moe_permute_fusion"),
    "moe_shared_expert_overlap",
)


def nothing(*_, **__):
    return None


def install(writer_only=False):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    warnings.filterwarnings("ignore")
    gc.disable()  # it would add a third to the seconds that importing takes
    import nemo_without_gpu  # noqa: F401

    _cuda()
    if not writer_only:
        _layers()
        _trainer()
        _optimizer()
    gc.freeze()
    gc.enable()


def _cuda():
    import torch
    from megatron.core.tensor_parallel import random

    class Stream:
        __init__ = nothing

        def __getattr__(self, _):
            return lambda *_, **__: self

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            if kwargs and str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return function(*args, **kwargs or {})

    OnCpu().__enter__()
    cuda, type_of = torch.cuda, torch.Tensor.type
    cuda.current_device, cuda.device_count = lambda: torch.device("cpu"), lambda: 1
    cuda.max_memory_reserved = cuda.max_memory_allocated = cuda.memory_allocated = lambda *_: 0
    cuda.get_device_capability = lambda *_: (9, 0)
    cuda.synchronize = cuda.set_device = cuda.empty_cache = nothing
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = Stream
    cuda.stream, cuda.manual_seed = lambda _: contextlib.nullcontext(), torch.manual_seed
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.Tensor.type = lambda t, *a, **k: type_of(t, *a, **k) if a or k else "torch.cuda." + type_of(t).split(".")[-1]
    matmul = torch.matmul  # in bf16 it is many times slower on a CPU without AVX-512
    torch.matmul = torch.Tensor.matmul = lambda left, right: matmul(left.float(), right.float()).to(left.dtype)


def _as_if_from_gpu(tensor, as_numpy=False, **_):
    return tensor.numpy() if as_numpy and hasattr(tensor, "numpy") else tensor


def _layers():
    import nemo_cpu_layers as layers
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer import TransformerConfig, transformer_block
    from megatron.core.transformer.moe import moe_utils, token_dispatcher
    from nemo.collections.llm.gpt.model import base
    from nemo.collections.llm.peft import lora, utils

    gpt_layer_specs.TESpecProvider, moe_utils.te_general_gemm = layers.Layers, None
    gpt_layer_specs.TENorm = transformer_block.LayerNormImpl = layers.Norm
    token_dispatcher.maybe_move_tensor_to_cpu = _as_if_from_gpu
    base.HAVE_TE, utils.HAVE_TE, lora.te = True, False, type("te", (), {"Linear": None})
    check, attributes = TransformerConfig.__post_init__, lora.get_adapter_attributes_from_linear

    def check_unfused(config):
        vars(config).update(dict.fromkeys(FUSIONS, False), use_cpu_initialization=True)
        check(config)

    def adapt(linear):
        linear.adapted = True
        return attributes(linear)

    TransformerConfig.__post_init__, lora.get_adapter_attributes_from_linear = check_unfused, adapt


def _trainer():
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
    from megatron.core.datasets import utils
    from nemo.collections.llm.modelopt.distill import utils as distilling
    from nemo.lightning import nemo_logger
    from nemo.lightning.io import pl
    from nemo.lightning.pytorch.callbacks import ProgressPrinter

    distilling.DistillationModel = ()
    ProgressPrinter.log_megatron_timers = nothing  # rank 0 alone gathers an empty tensor, which puts gloo out of step
    pl._fix_tensors_device = lambda checkpoint: checkpoint
    nemo_logger.lcp = type("absent", (), {"LocalCheckpointCallback": ()})  # of nvidia_resiliency_ext
    _AcceleratorConnector._choose_gpu_accelerator_backend = staticmethod(lambda: "cpu")
    utils.compile_helpers = nothing  # the wheel has the library, and no Makefile


def _optimizer():
    import torch
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    check, state_dict = OptimizerConfig.__post_init__, DistributedOptimizer.state_dict

    def check_for_torch_adam(config):
        config.use_precision_aware_optimizer = False
        check(config)

    def with_state(self):
        """torch's Adam makes its state at the first step, and a resume needs it before."""
        for weight in (weight for group in self.optimizer.param_groups for weight in group["params"]):
            if not self.optimizer.state[weight]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[weight].update(step=torch.tensor(0.0), **moments)
        return state_dict(self)

    OptimizerConfig.__post_init__, DistributedOptimizer.state_dict = check_for_torch_adam, with_state
