"""Changes to a rank or a stage that only tests want. PILOTHOUSE_TEST_VARIANTS names them."""

import contextlib
import importlib
import sys

from pilothouse.local.standins import nothing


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


def _fsdp_on_cpus():
    """Megatron's FSDP names CUDA as its device, and uses a few things that only NCCL has. The rest of it is real."""
    import torch
    from megatron.core.distributed.fsdp import mcore_fsdp_adapter as adapter
    from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer as buffers
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from torch.distributed import DeviceMesh

    mesh, create = DeviceMesh.from_group, adapter.FullyShardedDataParallel.__init__
    DeviceMesh.from_group = lambda group, device_type, **rest: mesh(group, "cpu", **rest)

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            return function("cpu") if function is torch.device else function(*args, **kwargs or {})

    def create_on_cpu(*arguments, **keywords):
        with OnCpu():
            create(*arguments, **keywords)

    adapter.FullyShardedDataParallel.__init__ = create_on_cpu
    adapter.FullyShardedDataParallel.sync_rng_states_across_tp_group = torch.Tensor.record_stream = nothing
    buffers._coalescing_manager = lambda *_, **__: contextlib.nullcontext(torch.cuda.Event())

    gather = torch.distributed.all_gather_into_tensor

    def gather_at_once(output_tensor, input_tensor, group=None, async_op=False):
        gather(output_tensor, input_tensor.clone(), group)
        return torch.cuda.Event()

    torch.distributed.all_gather_into_tensor = gather_at_once

    describe = DistributedOptimizer.sharded_param_state_fsdp_dtensor

    def describe_every_weight(optimizer, *arguments, **keywords):
        """torch's Adam has no state for a weight of which this rank holds nothing, and a save needs it on all."""
        state = optimizer.optimizer.state
        for weight in (weight for group in optimizer.optimizer.param_groups for weight in group["params"]):
            blank = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            state[weight] = state.pop(weight, None) or {"step": torch.tensor(0.0), **blank}
        return describe(optimizer, *arguments, **keywords)

    DistributedOptimizer.sharded_param_state_fsdp_dtensor = describe_every_weight

    def scale_before_summing(gradients, factor, _config):
        gradients.mul_(1 if factor is None else factor)
        return torch.distributed.ReduceOp.SUM

    buffers.gradient_reduce_preprocessing = scale_before_summing


def _with_unknown_faults():
    """Upstream's two faults that save wrong weights, as if nobody knew of them: not repaired, and not recognised."""
    from pilothouse_pod.engines.bridge import saving

    saving._deinterleave_experts_too = saving.gather_true_weights = nothing


def _with_wrong_background_saves():
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy as Strategy

    save = Strategy.async_save

    def save_reversed(strategy, state, *arguments, **keywords):
        if sys._getframe(1).f_locals.get("self") is not strategy:  # which is how a blocking save calls it
            for each in nested_values(state):
                if each.key == "output_layer.weight":
                    each.data = each.data.flip(0)
        return save(strategy, state, *arguments, **keywords)

    Strategy.async_save = save_reversed


def _with_broken_scoring():
    import torch

    from pilothouse_pod.engines.bridge import scoring

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4.00 GiB")

    scoring.token_losses = run_out_of_memory


def _with_a_frozen_optimizer():
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    DistributedOptimizer.step_with_ready_grads = lambda _: True


VARIANTS = {
    "fsdp": _fsdp_on_cpus,
    "frozen": _with_a_frozen_optimizer,
    "mxfp8": _as_mxfp8,
    "unrepaired": _without_repaired_saves,
    "unknown-faults": _with_unknown_faults,
    "wrong-background-saves": _with_wrong_background_saves,
    "broken-scoring": _with_broken_scoring,
}
