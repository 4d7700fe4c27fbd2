"""Replaces what needs a GPU in Megatron-Bridge: CUDA, NCCL, Transformer Engine and ModelOpt. The rest is real.

It trains in bf16 only, with no FSDP or CUDA graphs.
"""

import contextlib
import functools
import importlib
import itertools
import os
import sys
import types
from unittest import mock

import gpu_imports

FUSIONS = (
    *("apply_rope_fusion", "cross_entropy_loss_fusion", "masked_softmax_fusion", "bias_activation_fusion"),
    *("bias_dropout_fusion", "persist_layer_norm", "gradient_accumulation_fusion"),
    *("moe_permute_fusion", "moe_shared_expert_overlap"),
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
    for name in os.environ.get("PILOTHOUSE_TEST_VARIANTS", "").split():
        VARIANTS[name]()


def install_for_writer():
    """A process that writes checkpoints needs no model, and so not the seconds that importing Bridge takes."""
    gpu_imports.install("megatron.core")
    _cuda()


def _cuda():
    import torch
    from megatron.core.tensor_parallel import random

    class Stream:
        __init__ = nothing

        def __getattr__(self, name):
            return Stream if name == "record_event" else nothing

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            if kwargs and str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return function(*args, **kwargs or {})

    OnCpu().__enter__()
    cuda, distributed, type_of = torch.cuda, torch.distributed, torch.Tensor.type
    # The first asserts it, and the second only then seeds the generator that a new adapter draws from.
    cuda.is_available = lambda: (
        sys._getframe(1).f_code.co_name in ("initialize_megatron", "temporary_distributed_context")
    )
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
    exchange = distributed.all_to_all_single

    def exchange_by_lists(output, tensor, output_split_sizes=None, input_split_sizes=None, **rest):
        """Megatron turns the sizes into arrays only as it takes them off a GPU."""
        sizes = (
            each if each is None else [int(size) for size in each] for each in (output_split_sizes, input_split_sizes)
        )
        return exchange(output, tensor, *sizes, **rest)

    distributed.all_to_all_single = exchange_by_lists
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
    from megatron.bridge.models.mla_provider import MLAModelProvider
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from torch.nn import functional

    def attend(self, query, key, value, _mask, packed_seq_params=None, **_):
        """Only Transformer Engine takes packed examples. Here each attends to itself, causally."""
        allowed = torch.ones(len(query), len(query), dtype=torch.bool).tril()
        if window := self.scale_mask_softmax.window_size:
            allowed = allowed.triu(-window[0])
        if packed := packed_seq_params:
            query, key, value = (part.unsqueeze(1) for part in (query, key, value))
            ends = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
            example = torch.bucketize(torch.arange(len(query)), ends.long(), right=True)
            allowed &= example[:, None] == example[None, :]
        dtype, mask = query.dtype, allowed
        query, key, value = (part.permute(1, 2, 0, 3).float() for part in (query, key, value))
        if (sinks := self.softmax_offset) is not None:  # one more position, with that score and no value
            key, value = (functional.pad(part, (0, 0, 0, 1)) for part in (key, value))
            scores = torch.where(allowed, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(allowed), 1)], dim=-1)
        out = functional.scaled_dot_product_attention(
            query, key, value, mask, scale=self.softmax_scale, enable_gqa=True
        )
        out = out.permute(2, 0, 1, 3).to(dtype)
        return out.squeeze(1) if packed else out.flatten(2)

    create = DotProductAttention.__init__

    def create_for_any_width(self, *arguments, k_channels=None, v_channels=None, **keywords):
        create(self, *arguments, **keywords)

    def unfused(finalize):
        def finalize_unfused(model):
            model.transformer_layer_spec, model.transformer_impl = gpt_provider.local_layer_spec, "local"
            if model.multi_latent_attention:
                model.transformer_layer_spec = functools.partial(
                    specs.get_gpt_decoder_block_spec, use_transformer_engine=False, normalization=model.normalization
                )
            model.use_cpu_initialization = True
            vars(model).update(dict.fromkeys(FUSIONS, False))
            finalize(model)

        return finalize_unfused

    DotProductAttention.__init__, DotProductAttention.forward = create_for_any_width, attend
    for provider in (gpt_provider.GPTModelProvider, MLAModelProvider):
        provider.finalize = unfused(provider.finalize)
    # An expert that is not grouped adds its bias in place, which autograd forbids on the result of this function.
    reduce = layers.reduce_from_tensor_model_parallel_region
    layers.reduce_from_tensor_model_parallel_region = lambda *a, **k: reduce(*a, **k).clone()
    prediction = specs.get_gpt_mtp_block_spec
    specs.get_gpt_mtp_block_spec = lambda model, spec, use_transformer_engine, **k: prediction(model, spec, False, **k)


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

    load, set_state = DistributedOptimizer.load_state_dict, DistributedOptimizer._set_main_param_and_optimizer_states

    def load_with_a_count_for_each(self, saved):
        """Core gives all weights one count of steps, which torch's Adam would raise once for each."""
        load(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = torch.tensor(float(saved["optimizer"]["param_groups"][0]["step"]))

    DistributedOptimizer.load_state_dict = load_with_a_count_for_each
    DistributedOptimizer._set_main_param_and_optimizer_states = lambda self, weight, tensors: set_state(
        self, weight, {"step": torch.tensor(0.0)} | tensors
    )
    OptimizerConfig.finalize, DistributedOptimizer.state_dict = finalize_for_torch_adam, with_state


def _context_parallelism():
    """Transformer Engine gives each rank two parts of each example, one from either end. Here all attend to all."""
    import torch
    from megatron.bridge.training import gpt_step
    from megatron.core import parallel_state, utils
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from torch.distributed.nn.functional import all_reduce

    def share(ends, _length, ranks, rank):
        parts = [torch.arange(start, end).view(2 * ranks, -1) for start, end in itertools.pairwise(ends.tolist())]
        return torch.cat([each[[rank, 2 * ranks - 1 - rank]].flatten() for each in parts])

    attend, create, partition = (
        DotProductAttention.forward,
        DotProductAttention.__init__,
        gpt_step._partition_packed_batch_for_cp,
    )

    def attend_across_ranks(self, query, key, value, mask, packed_seq_params=None, **rest):
        if (ranks := self.config.context_parallel_size) == 1:
            return attend(self, query, key, value, mask, packed_seq_params, **rest)
        mine = share(packed_seq_params.cu_seqlens_q, None, ranks, parallel_state.get_context_parallel_rank())
        spread = (
            part.new_zeros(ranks * len(part), *part.shape[1:]).index_copy(0, mine, part) for part in (query, key, value)
        )
        whole = [all_reduce(part, group=parallel_state.get_context_parallel_group()) for part in spread]
        return attend(self, *whole, mask, packed_seq_params, **rest)[mine]

    def create_for_any_ranks(self, config, *arguments, **keywords):
        with mock.patch.object(config, "context_parallel_size", 1):
            create(self, config, *arguments, **keywords)

    def partition_without_the_engine(*arguments, **keywords):
        engine = types.SimpleNamespace(thd_get_partitioned_indices=share)
        with mock.patch.dict(sys.modules, transformer_engine_torch=engine), mock.patch.object(utils, "tex", engine):
            return partition(*arguments, **keywords)

    DotProductAttention.__init__, DotProductAttention.forward = create_for_any_ranks, attend_across_ranks
    gpt_step._partition_packed_batch_for_cp, gpt_step.is_te_min_version = partition_without_the_engine, lambda *_: True


def _as_mxfp8():
    """No such kernel runs. The decoder's matrices only count as MXFP8 in Core's buffers, which work as on a GPU."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    def is_quantised(weight):
        return weight.dim() == 2 and not getattr(weight, "is_embedding_or_output_parameter", False)

    buffers.is_float8tensor = buffers.is_mxfp8tensor = is_quantised
    setup = importlib.import_module("megatron.bridge.training.setup")
    build = setup._build_distributed_model

    def build_with_a_shared_buffer(config, *arguments, **keywords):
        config.ddp.fp8_param_gather = True
        config.ddp.reuse_grad_buf_for_mxfp8_param_ag = config.optimizer.reuse_grad_buf_for_mxfp8_param_ag = True
        return build(config, *arguments, **keywords)

    setup._build_distributed_model = build_with_a_shared_buffer


def _without_repaired_saves():
    """It then saves as Pilothouse did before it had them."""
    from pilothouse_pod.engines.bridge import saving

    saving.repair_saves = saving.gather_true_weights = nothing


VARIANTS = {"cp": _context_parallelism, "mxfp8": _as_mxfp8, "unrepaired": _without_repaired_saves}
