"""What one rank of the probe measures. Units are TFLOP/s and GB/s."""

import hashlib
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from pilothouse_pod.records.survey import CPU, Gpu


@dataclass(frozen=True, kw_only=True)
class WorkSizes:
    matrix: int
    dtype: torch.dtype
    copied_bytes: int
    gathered_bytes: int
    calls: int  # between two readings of the clock
    seconds: float  # of matmuls. A GPU takes about a second to settle at its power limit


# The pass marks are for all-gathers of 2 to 8 GB.
ON_GPU = WorkSizes(matrix=8192, dtype=torch.bfloat16, copied_bytes=2**30, gathered_bytes=2**32, calls=20, seconds=2)
ON_CPU = WorkSizes(matrix=128, dtype=torch.float32, copied_bytes=2**18, gathered_bytes=2**21, calls=1, seconds=0.2)
_GATHERS = 5
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13


class Bench:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._sizes = ON_GPU if self._on_gpu else ON_CPU

    def gpu(self, seconds: float = 0) -> Gpu:
        """Matmul and memory speed over the second half of the time, and whether every result was the same."""
        sizes = self._sizes
        generator = torch.Generator(self._device).manual_seed(0)
        shape = (2, sizes.matrix, sizes.matrix)
        left, right = torch.randn(shape, generator=generator, device=self._device, dtype=sizes.dtype)
        matmul_s, product, repeats = self._repeat(lambda: torch.matmul(left, right), seconds or sizes.seconds)
        source = torch.arange(sizes.copied_bytes // 4, device=self._device, dtype=torch.int32)
        target = torch.empty_like(source)
        copy_s, _, copies = self._repeat(lambda: target.copy_(source), sizes.seconds / 4)
        row_sums = product.view(torch.int16).sum(dim=1, dtype=torch.int64).tolist()
        return Gpu(
            name=torch.cuda.get_device_name(self._device) if self._on_gpu else CPU,
            figures={"matmul": 2 * sizes.matrix**3 / matmul_s / 1e12, "memory": 2 * source.nbytes / copy_s / 1e9},
            digest=hashlib.sha256(str(row_sums).encode()).hexdigest()[:16],
            repeats=repeats and copies and torch.equal(target, source),
        )

    def _repeat(self, work: Callable[[], torch.Tensor], seconds: float) -> tuple[float, torch.Tensor, bool]:
        """The median time of a call, its first result, and whether all results were equal."""
        first, same = work().clone(), True
        self._synchronize()
        times: deque[float] = deque(maxlen=10_000)
        end = time.monotonic() + seconds
        while True:
            left_s = end - time.monotonic()
            if left_s <= 0 and times:
                break
            began = time.perf_counter()
            results = [work() for _ in range(self._sizes.calls)]
            self._synchronize()
            if left_s < seconds / 2:
                times.append((time.perf_counter() - began) / len(results))
            same = same and all(torch.equal(result, first) for result in results)
        return statistics.median(times), first, same

    def bus_bandwidth(self) -> float:
        """Of an all-gather among all ranks, as nccl-tests counts it."""
        size, count = dist.get_world_size(), self._sizes.gathered_bytes // 4 // dist.get_world_size()
        own = torch.full((count,), dist.get_rank() + 1, device=self._device, dtype=torch.int32)
        whole = torch.empty(size * count, device=self._device, dtype=torch.int32)
        times = []
        for _ in range(1 + _GATHERS):  # the first connects
            whole.zero_()
            self._slowest([0.0])
            began = time.perf_counter()
            _all_gather(whole, own)
            self._synchronize()
            times.append(time.perf_counter() - began)
        for rank, part in enumerate(whole.view(size, count)):
            if not bool((part == rank + 1).all()):
                raise ValueError(f"the data of rank {rank} arrived changed")
        times = self._slowest(times[1:])
        seconds = statistics.median(times) if self._on_gpu else min(times)  # CPU ranks also wait for a core
        return whole.nbytes * (size - 1) / size / seconds / 1e9

    def _slowest(self, times: list[float]) -> list[float]:
        """The largest of each time over all ranks. It is also a barrier."""
        tensor = torch.tensor(times, device=self._device)
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
        return tensor.tolist()

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
