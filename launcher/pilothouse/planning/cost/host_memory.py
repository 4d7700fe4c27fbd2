"""What a run pins in a node's own memory."""

from dataclasses import dataclass

from pilothouse.planning.cost.links import machine_of
from pilothouse.planning.cost.memory import GIB, Memory
from pilothouse_pod.formats.run import Run

TIGHT_SHARE = 0.8  # the rest is for the trainer's processes, the data loaders and the bucket mounts


@dataclass(frozen=True, kw_only=True)
class HostMemory:
    offloaded_bytes: int
    checkpoint_bytes: int  # a save in the background copies the state here first
    capacity_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.offloaded_bytes + self.checkpoint_bytes

    @property
    def tight(self) -> bool:
        return self.needed_bytes > TIGHT_SHARE * self.capacity_bytes


def host_memory(run: Run, memory: Memory | None) -> HostMemory | None:
    if not (memory and run.platform.accelerator):
        return None
    return HostMemory(
        offloaded_bytes=memory.offloaded * run.gpus_per_node,
        checkpoint_bytes=run.checkpoint.cost.bytes // run.nodes * run.checkpoint.async_save,
        capacity_bytes=machine_of(run)["hostMemoryGb"] * GIB,
    )
