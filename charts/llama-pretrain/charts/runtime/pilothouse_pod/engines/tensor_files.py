"""Reads and writes safetensors files a tensor at a time, and reads ahead, since a bucket is slow to answer.

The library's writer takes all of a file's tensors at once. Its reader maps the file, which a bucket's mount serves in
small pieces, one after another.
"""

import collections
import contextlib
import ctypes
import io
import itertools
import json
import math
import mmap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pilothouse_pod.records.log_lines import say

T = TypeVar("T")
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
REQUESTS = 16  # that wait for storage at once
_REQUEST_BYTES, _BLOCK_BYTES = 2**26, 2**25
_PROGRESS_EVERY_S = 60
_SAMPLED_RUNS, _RUN_LENGTH = 4, 64
_M_MMAP_THRESHOLD = -3
_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_requests = ThreadPoolExecutor(REQUESTS)


class _Memory:
    """Hands out parts of large blocks, each of which goes back to the system once all its parts are dropped.

    They can have huge pages. Filling new memory by small pages takes several times as long as reading into it.
    """

    def __init__(self) -> None:
        self._lock, self._left = threading.Lock(), memoryview(b"")

    def take(self, length: int) -> memoryview:
        with self._lock:
            if length > len(self._left):
                block = mmap.mmap(-1, max(length, _BLOCK_BYTES), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):
                    block.madvise(mmap.MADV_HUGEPAGE)
                if length > _BLOCK_BYTES // 2:
                    return memoryview(block)[:length]
                self._left = memoryview(block)
            part, self._left = self._left[:length], self._left[length + -length % 64 :]
        return part


_memory = _Memory()


def return_freed_memory() -> None:
    """Otherwise glibc keeps freed blocks of up to 32 MiB, the size of an expert, in heaps that grow with each layer."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def new_tensor(shape: Sequence[int], dtype: Any) -> Any:
    """Its numbers are not set."""
    import torch

    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_memory.take(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def bytes_of(tensor: Any) -> memoryview:
    """The memory of a contiguous tensor."""
    import torch

    return memoryview(tensor.view(-1).view(torch.uint8).numpy())


def read_into(memory: memoryview, file: io.BufferedReader) -> None:
    """As `readinto`, but by several requests at once if it is large. Raises EOFError if the file is too short."""
    offset = file.tell()

    def read_part(start: int) -> int:
        with open(file.name, "rb") as own:
            own.seek(offset + start)
            return own.readinto(memory[start : start + _REQUEST_BYTES])

    starts = range(0, len(memory), _REQUEST_BYTES)
    count = sum(_requests.map(read_part, starts)) if len(starts) > 1 else file.readinto(memory)
    if count < len(memory):
        raise EOFError(f"{file.name} is cut short")
    file.seek(offset + count)


def in_threads(jobs: Sequence[tuple[int, Callable[[], T]]], at_once: int) -> Iterator[T]:
    """The results in order. Each job has its size in bytes, and those under way hold `at_once` times the largest."""
    sizes = [size for size, _ in jobs]
    pending: collections.deque[Future[T]] = collections.deque()
    budget, held, started, done, said_at = at_once * max(sizes, default=0), 0, 0, 0, time.monotonic()
    with ThreadPoolExecutor(REQUESTS) as threads:
        for size in sizes:
            while started < len(jobs) and held + sizes[started] <= budget:
                pending.append(threads.submit(jobs[started][1]))
                held, started = held + sizes[started], started + 1
            yield pending.popleft().result()
            held, done = held - size, done + size
            if time.monotonic() - said_at > _PROGRESS_EVERY_S:
                say(f"converted {done / 1e9:,.1f} of {sum(sizes) / 1e9:,.1f} GB")
                said_at = time.monotonic()


class TensorFiles(Mapping[str, Any]):
    """The weights in a Hugging Face folder. Each is read when it is asked for, from any thread."""

    def __init__(self, folder: Path) -> None:
        paths = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
        if (folder / INDEX).is_file():
            paths = [folder / name for name in set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())]
        self._places: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for path in paths:
            if not path.exists():
                raise EOFError(f"{path} is missing, although {INDEX} names it")
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                if not 0 < length <= path.stat().st_size - 8:
                    raise EOFError(f"{path} is cut short, or is no safetensors file")
                header = json.loads(file.read(length))
            for name, entry in header.items():
                if name != "__metadata__":
                    self._places[name] = path, 8 + length + entry["data_offsets"][0], entry

    def outline(self, name: str) -> Any:
        """A tensor of that shape and type, with no data."""
        import torch

        entry = self._places[name][2]
        return torch.empty(entry["shape"], dtype=getattr(torch, _TYPES[entry["dtype"]]), device="meta")

    def __getitem__(self, name: str) -> Any:
        (path, offset, _), like = self._places[name], self.outline(name)
        tensor = new_tensor(like.shape, like.dtype)
        with path.open("rb") as file:
            file.seek(offset)
            read_into(bytes_of(tensor), file)
        return tensor

    def samples(self) -> Iterator[tuple[str, Any]]:
        """Each weight's name, and a few short runs of its numbers from first to last, in fp32."""
        import torch

        def sample(name: str) -> Any:
            (path, offset, _), like = self._places[name], self.outline(name)
            runs = torch.empty(_SAMPLED_RUNS, min(like.numel(), _RUN_LENGTH), dtype=like.dtype)
            with path.open("rb") as file:
                for n, run in enumerate(runs):
                    file.seek(offset + (like.numel() - len(run)) * n // (len(runs) - 1) * like.itemsize)
                    file.readinto(bytes_of(run))
            return runs.float()

        return zip(self, _requests.map(sample, self), strict=True)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def write_tensors(folder: Path, outline: Sequence[tuple[str, Any]], weights: Iterable[tuple[str, Any]]) -> None:
    """`outline` has the same tensors in the same order, and needs no data.

    A file's header comes first, and a bucket's mount uploads as it goes only if a file is written from front to back.
    """
    codes = {f"torch.{name}": code for code, name in _TYPES.items()}
    headers: list[dict[str, Any]] = [{}]
    size = 0
    for name, like in outline:
        if size and (size + like.nbytes > SHARD_BYTES or size % like.itemsize):  # the format allows no padding
            headers.append({})
            size = 0
        span = [size, size + like.nbytes]
        headers[-1][name] = {"dtype": codes[str(like.dtype)], "shape": list(like.shape), "data_offsets": span}
        size += like.nbytes
    names = [f"model-{n + 1:05}-of-{len(headers):05}.safetensors" for n in range(len(headers))]
    pairs = zip(outline, weights, strict=True)
    for file_name, header in zip(names if len(names) > 1 else ["model.safetensors"], headers, strict=True):
        text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file_name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for (expected, like), (name, tensor) in itertools.islice(pairs, len(header)):
                assert (name, tensor.shape, tensor.dtype) == (expected, like.shape, like.dtype), name
                file.write(bytes_of(tensor.detach().cpu().contiguous()))
    assert next(pairs, None) is None, "two weights have one name"
    if len(names) > 1:
        places = {weight: name for name, header in zip(names, headers, strict=True) for weight in header}
        index = {"metadata": {"total_size": sum(like.nbytes for _, like in outline)}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
