"""Reads and writes safetensors files a tensor at a time, and reads ahead, since a bucket is slow to answer.

The library's writer takes all of a file's tensors at once. Its reader maps the file, which a bucket's mount serves in
small pieces, one after another.
"""

import collections
import contextlib
import itertools
import json
import mmap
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
_REQUEST_BYTES = 2**26
_PROGRESS_EVERY_S = 60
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


def read_bytes(path: Path, offset: int, length: int) -> mmap.mmap:
    """The memory goes back to the system once it is dropped. Raises EOFError if the file is too short."""
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # faults of small pages cost more than the copy does
        memory.madvise(mmap.MADV_HUGEPAGE)

    def read_part(start: int) -> None:
        part = memoryview(memory)[start : start + _REQUEST_BYTES]
        with path.open("rb") as file:
            file.seek(offset + start)
            if file.readinto(part) < len(part):
                raise EOFError(f"{path} is cut short")

    list(_requests.map(read_part, range(0, length, _REQUEST_BYTES)))
    return memory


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
            length = int.from_bytes(read_bytes(path, 0, 8)[:], "little")
            if not 0 < length < path.stat().st_size:
                raise EOFError(f"{path} is cut short, or is no safetensors file")
            for name, entry in json.loads(read_bytes(path, 8, length)[:]).items():
                if name != "__metadata__":
                    self._places[name] = path, 8 + length + entry["data_offsets"][0], entry

    def outline(self, name: str) -> Any:
        """A tensor of that shape and type, with no data."""
        import torch

        entry = self._places[name][2]
        return torch.empty(entry["shape"], dtype=getattr(torch, _TYPES[entry["dtype"]]), device="meta")

    def __getitem__(self, name: str) -> Any:
        import torch

        (path, offset, _), like = self._places[name], self.outline(name)
        if not like.numel():
            return torch.empty_like(like, device="cpu")
        return torch.frombuffer(read_bytes(path, offset, like.nbytes), dtype=like.dtype).view(like.shape)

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
    import torch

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
                file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    assert next(pairs, None) is None, "two weights have one name"
    if len(names) > 1:
        places = {weight: name for name, header in zip(names, headers, strict=True) for weight in header}
        index = {"metadata": {"total_size": sum(like.nbytes for _, like in outline)}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
