"""This rank's place among the others, and how the model is spread over them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from pilothouse_pod.engines.smoke.config import Config
from pilothouse_pod.engines.smoke.data import IGNORED
from pilothouse_pod.engines.smoke.model import Llama
from pilothouse_pod.records.exit_codes import ConfigError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class World:
    rank: int
    size: int
    device: torch.device
    mesh: DeviceMesh

    def total(self, *values: float) -> list[float]:
        """Sums each value over all ranks."""
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def barrier(self) -> None:
        # Reading the result blocks the host under NCCL as well as gloo.
        self.total(0)

    def run_on_first_rank(self, action: Callable[[], T]) -> T:
        """Calls `action` on rank 0 alone, and gives every rank its result or its ConfigError."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except ConfigError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], ConfigError):
            raise outcome[0]
        return cast(T, outcome[0])


def join(config: Config, *, alone: bool) -> World:
    """Joins the ranks that torchrun started, or forms a group of one on a CPU."""
    # Ranks share cores, and the order of a sum must not depend on how many there are.
    # A real model, alone on the machine, takes them all.
    takes_all_cores = config.hf_config and os.environ.get("WORLD_SIZE", "1") == "1"
    torch.set_num_threads(len(os.sched_getaffinity(0)) if takes_all_cores else 1)
    timeout = timedelta(minutes=config.timeout_minutes)
    device = torch.device("cpu")
    if alone:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    elif torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=timeout)
    else:
        dist.init_process_group("gloo", timeout=timeout)
    size = dist.get_world_size()
    # Megatron's order: TP varies fastest and PP slowest, which puts the last rank on the last stage.
    ranks = torch.arange(size).view(config.pp, -1, config.tp)
    # init_device_mesh would give these groups torch's default timeout instead of ours.
    split: Any = dist.new_subgroups_by_enumeration
    groups = [split(ranks.movedim(axis, -1).flatten(0, 1).tolist(), timeout=timeout)[0] for axis in range(3)]
    mesh = DeviceMesh.from_group(groups, device.type, mesh=ranks, mesh_dim_names=("pp", "dp", "tp"))
    return World(rank=dist.get_rank(), size=size, device=device, mesh=mesh)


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
