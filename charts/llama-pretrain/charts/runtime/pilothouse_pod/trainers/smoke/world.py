"""This rank's place among the others."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pilothouse_pod.trainers.smoke.config import Config, ConfigError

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

    def ask_first_rank(self, question: Callable[[], T]) -> T:
        """Gives every rank the answer, or the refusal, of rank 0."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = question()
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
    torch.set_num_threads(
        len(os.sched_getaffinity(0)) if config.hf_config and os.environ.get("WORLD_SIZE", "1") == "1" else 1
    )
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
