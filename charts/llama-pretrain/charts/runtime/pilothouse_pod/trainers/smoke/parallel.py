"""Spreads the model over the ranks."""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from pilothouse_pod.trainers.smoke.config import Config
from pilothouse_pod.trainers.smoke.data import IGNORED
from pilothouse_pod.trainers.smoke.model import Llama
from pilothouse_pod.trainers.smoke.world import World


def build_model(config: Config, world: World) -> nn.Module:
    model = Llama(config, world.mesh.get_local_rank("pp")).to(world.device)
    if config.tp > 1:
        for block in model.layers.values():
            parallelize_module(block, world.mesh["tp"], _tensor_parallel_plan(config))
    if world.mesh["dp"].size() > 1:
        fully_shard(model, mesh=world.mesh["dp"], reshard_after_forward=False)
    return model


def _tensor_parallel_plan(config: Config) -> dict[str, ParallelStyle]:
    plan: dict[str, ParallelStyle] = {}
    for widening, narrowing in (("qkv", "attention_out"), ("gate_up", "mlp_out")):
        plan[f"{widening}.base"] = ColwiseParallel()
        plan[f"{narrowing}.base"] = RowwiseParallel()
        if config.task == "lora":
            # The other half of each adapter meets no sharded activations.
            plan[f"{widening}.lora_out"] = ColwiseParallel()
            plan[f"{narrowing}.lora_in"] = RowwiseParallel()
    return plan


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    # Summed, because packed microbatches hold different numbers of answer tokens.
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")


def build_schedule(config: Config, world: World, model: nn.Module) -> ScheduleGPipe:
    """GPipe, because 1F1B refuses fewer microbatches than stages. With one stage it only accumulates gradients."""
    index = world.mesh.get_local_rank("pp")
    first, last = index == 0, index == config.pp - 1
    size = (config.micro_batch, config.seq_length)

    def activations(width: int) -> Tensor:
        return torch.empty(*size, width, device=world.device, requires_grad=True)

    stage = PipelineStage(
        model,
        index,
        config.pp,
        world.device,
        input_args=torch.zeros(size, dtype=torch.long, device=world.device) if first else activations(config.hidden),
        output_args=activations(config.vocab if last else config.hidden),
        group=world.mesh.get_group("pp"),
    )
    microbatches = config.global_batch // (world.mesh["dp"].size() * config.micro_batch)
    return ScheduleGPipe(stage, microbatches, loss_fn=_summed_loss, scale_grads=False)
