"""What this machine has to train on."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import psutil

from pilothouse_pod.spec.run import Run

_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # the second is that of Windows' Linux subsystem
_LIST_GPUS = (
    "import torch; print([torch.cuda.get_device_properties(n).total_memory for n in range(torch.cuda.device_count())])"
)


@dataclass(frozen=True, kw_only=True)
class Machine:
    memory_bytes: int
    gpu_bytes: tuple[int, ...] = ()  # the memory of each GPU that torch can use
    has_driver: bool = False  # which may be too old for torch, so that it counts GPUs that it cannot use
    has_transformer_engine: bool = False

    def trains_on_gpus(self, run: Run) -> bool:
        """NCCL needs a GPU for each rank. With fewer, all ranks use the CPUs."""
        return run.gpus <= len(self.gpu_bytes)

    def visible_gpus(self, run: Run, pod: int) -> str:
        """CUDA_VISIBLE_DEVICES for one of the run's pods."""
        if not self.trains_on_gpus(run):
            return ""
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = given.split(",") if given else [str(number) for number in range(len(self.gpu_bytes))]
        return ",".join(names[pod * run.gpus_per_node : (pod + 1) * run.gpus_per_node])


@functools.cache
def this_machine() -> Machine:
    has_driver = any(map(os.path.exists, _DRIVERS))
    return Machine(
        memory_bytes=psutil.virtual_memory().total,
        gpu_bytes=_gpus() if has_driver else (),
        has_driver=has_driver,
        has_transformer_engine=importlib.util.find_spec("transformer_engine") is not None,
    )


def _gpus() -> tuple[int, ...]:
    """Asked in a child, so that this process, which forks the pods, never starts CUDA."""
    try:
        asked = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True, timeout=120)
        return tuple(json.loads(asked.stdout.strip().rpartition("\n")[2]))
    except (subprocess.TimeoutExpired, ValueError):
        return ()
