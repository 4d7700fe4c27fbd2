"""Reads one whole weight at a time from a checkpoint, whatever layout it was saved under.

Megatron's loader reads the checkpoint's index again at each call, and compares each tensor with every stored chunk.
"""

import collections
import functools
import gc
import io
import itertools
import math
import pickle
import re
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from pilothouse_pod.checkpoints import checksums
from pilothouse_pod.engines.bridge.saved import Saved
from pilothouse_pod.engines.tensor_files import REQUESTS, bytes_of, new_tensor, read_into

_HEAD_BYTES = 2048
_ADDED_AT_ONCE = 2**17  # torch first makes an fp32 copy of what it adds, and this much stays in the cache
_FSDP_PREFIX = re.compile(r"model\.(module\.)*")
_VOCABULARY = re.compile(r"word_embeddings\.weight$|^output_layer\.(weight|bias)$")  # which a trainer may have padded


class WeightError(ValueError):
    """The checkpoint does not hold the model's weight."""


class StoredWeights:
    """`model` is the whole model on one rank, and needs no data. Any thread may read."""

    def __init__(self, saved: Saved, model: Any) -> None:
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        self._saved, self._gated = saved, model.config.gated_linear_unit
        gc.disable()  # a large run's index has millions of objects
        try:
            index = FileSystemReader(saved.path).read_metadata()
        finally:
            gc.enable()
        self.fsdp = not (saved.path / "metadata.json").exists()  # which only Megatron's own format has
        keys = [key for key in index.state_dict_metadata if not key.startswith(("optimizer.", "chained_"))]
        self._keys = {_FSDP_PREFIX.sub("", key, 1) if self.fsdp else key: key for key in keys}
        self._tensors = {key: index.state_dict_metadata[key] for key in keys}
        self._places = {
            (item.fqn, tuple(item.offset or ())): place
            for item, place in index.storage_data.items()
            if item.fqn in self._tensors
        }
        self._sharded = {} if self.fsdp else model.sharded_state_dict()
        self._chunks_at = functools.cache(self._group_chunks)
        self._threads = _threads()

    def read(self, name: str, like: Any) -> Any:
        """The model's parameter or buffer of that name, in the shape and type of `like`."""
        weight = new_tensor(like.shape, like.dtype)
        if self.fsdp:
            for key, part in self._parts_in_fsdp(name, weight).items():
                self._fill(part, key, (0,) * part.ndim, part.shape)
        else:
            weight = self._read_sharded(self._sharded[name], weight)
        if self._saved.interleaved and ".experts." in name and ".linear_fc1." in name:
            return self._deinterleave(weight)
        return weight

    def _read_sharded(self, entry: Any, weight: Any) -> Any:
        from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
        from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

        if not isinstance(entry, ShardedTensorFactory):
            self._fill(weight, entry.key, entry.global_offset, entry.global_shape)
            return weight
        built = entry.build_fn(entry.key, weight, entry.replica_id, None)  # such as gate and up rows, stored apart
        parts = list(nested_values([built]))
        for part in parts:
            self._fill(part.data, part.key, part.global_offset, part.global_shape)
        if all(part.data.untyped_storage().data_ptr() == weight.data_ptr() for part in parts):
            return weight
        return entry.merge_fn(dict_list_map_outplace(lambda part: part.data, built))

    def _parts_in_fsdp(self, name: str, weight: Any) -> dict[str, Any]:
        """FSDP stores each parameter under its own name, and SwiGLU's gate and up rows as NAME_w and NAME_v."""
        if f"{name}_w" in self._keys:
            return dict(zip((f"{name}_w", f"{name}_v"), weight.chunk(2), strict=True))
        ranks = self._saved.get(f"model.{'expert_tensor' if '.experts.' in name else 'tensor_model'}_parallel_size")
        if self._gated and (ranks or 1) > 1 and re.search(r"linear_fc1\.(adapter\.linear_out\.)?(weight|bias)", name):
            raise WeightError(f"{self._saved.path} has the gate and up rows of {name} mixed by tensor parallelism")
        wrapped = ".to_wrap.".join(name.rsplit(".", 1))
        return {wrapped if wrapped in self._keys else name: weight}

    def _deinterleave(self, weight: Any) -> Any:
        """Each of the ranks held blocks of gate and up rows in turn, and saved its first half as gate rows."""
        ranks = self._saved.get("model.expert_tensor_parallel_size") or 1
        as_held = weight.unflatten(0, (2, ranks, -1)).transpose(0, 1).flatten(0, 2)
        return as_held.unflatten(0, (-1, 2, self._saved.interleaved)).transpose(0, 1).flatten(0, 2)

    def _stored(self, key: str) -> Any:
        if key not in self._keys:
            raise WeightError(f"{self._saved.path} has no {key}")
        return self._tensors[self._keys[key]]

    def _fill(self, target: Any, key: str, start: tuple[int, ...], whole: tuple[int, ...]) -> None:
        """From `start` on in a stored tensor of shape `whole`, whose first axes may number layers and experts."""
        stored, axes = tuple(self._stored(key).size), len(start) - target.ndim
        if _VOCABULARY.search(key) and stored[1:] == tuple(whole[1:]):
            target[max(stored[0] - start[0], 0) :] = 0
            target = target[: max(stored[0] - start[0], 0)]
        elif stored != tuple(whole):
            raise WeightError(f"{self._saved.path} has {key} in the shape {stored}, and not {tuple(whole)}")
        box = target[(None,) * axes]

        def copy(chunk: Any) -> int:
            spans = [
                (max(ours, theirs), min(ours + wanted, theirs + length))
                for ours, wanted, theirs, length in zip(start, box.shape, chunk.offsets, chunk.sizes, strict=True)
            ]

            def within(origin: tuple[int, ...]) -> tuple[slice, ...]:
                return tuple(slice(low - zero, high - zero) for (low, high), zero in zip(spans, origin, strict=True))

            count = math.prod(max(high - low, 0) for low, high in spans)
            if count:
                part = box[within(start)]
                direct = part.shape == chunk.sizes and part.is_contiguous()
                data = self._load(key, chunk, part if direct else None)
                if data is not part:
                    part.copy_(data[within(chunk.offsets)])
            return count

        chunks = self._chunks_at(key, axes).get(tuple(start[:axes]), ())
        if sum((self._threads.map if len(chunks) > 1 else map)(copy, chunks)) != box.numel():
            raise WeightError(f"{self._saved.path} lacks a part of {key}")

    def _group_chunks(self, key: str, axes: int) -> dict[tuple[int, ...], list[Any]]:
        groups = collections.defaultdict(list)
        for chunk in self._stored(key).chunks:
            spans = (range(chunk.offsets[axis], chunk.offsets[axis] + chunk.sizes[axis]) for axis in range(axes))
            for position in itertools.product(*spans):
                groups[position].append(chunk)
        return groups

    def _load(self, key: str, chunk: Any, into: Any) -> Any:
        """Returns `into` if the numbers could be read straight into it. torch.load would copy them twice more."""
        import torch

        place = self._places[self._keys[key], tuple(chunk.offsets)]
        path = self._saved.path / place.relative_path
        with path.open("rb") as file:
            file.seek(place.offset)
            head = file.read(min(place.length, _HEAD_BYTES))
            start, dtype = _plain_numbers_in(head, chunk.sizes)
            file.seek(place.offset + start)
            if dtype is None:
                data = file.read(place.length)
                checksums.check(place, [data], path)
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True).reshape(chunk.sizes)
            numbers = into if into is not None and into.dtype == dtype else new_tensor(chunk.sizes, dtype)
            read_into(bytes_of(numbers), file)
            tail = file.read(max(place.length - start - numbers.nbytes, 0))
        checksums.check(place, [head[:start], bytes_of(numbers), tail], path)
        return numbers


class MeanWeights:
    """The mean of several checkpoints' weights, summed in fp32. Each may have been saved under a layout of its own."""

    def __init__(self, checkpoints: Sequence[Saved], model: Any) -> None:
        shared = SimpleNamespace(config=model.config, sharded_state_dict=functools.cache(model.sharded_state_dict))
        self._checkpoints = [StoredWeights(saved, shared) for saved in checkpoints]

    def read(self, name: str, like: Any) -> Any:
        """It holds the sum and one checkpoint's weight, however many there are."""
        import torch

        total = new_tensor(like.shape, torch.float32).zero_()
        for stored in self._checkpoints:
            weight = stored.read(name, total if stored.fsdp else like).reshape(-1)  # FSDP saves them in fp32
            for start in range(0, total.numel(), _ADDED_AT_ONCE):
                total.view(-1)[start : start + _ADDED_AT_ONCE].add_(weight[start : start + _ADDED_AT_ONCE])
            del weight
        return new_tensor(like.shape, like.dtype).copy_(total.div_(len(self._checkpoints)))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    import torch

    # Each of them would otherwise copy with a thread for every core.
    return ThreadPoolExecutor(REQUESTS, initializer=torch.set_num_threads, initargs=(1,))


class _TensorDescription(pickle.Unpickler):
    """Gives the arguments from which torch would rebuild a plain tensor, and runs nothing."""

    def find_class(self, module: str, name: str) -> Any:
        return {"_rebuild_tensor_v2": lambda *arguments: arguments, "OrderedDict": dict}.get(name, name)

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _plain_numbers_in(head: bytes, shape: tuple[int, ...]) -> tuple[int, Any]:
    """Where they start and their type, or (0, None) unless they lie in order.

    A chunk is a file of torch.save: a zip archive, not compressed, with the tensor's pickle and then its storage.
    """
    import torch

    def content_of(name: bytes) -> int:
        header = head.rindex(b"PK\3\4", 0, head.index(name))  # its 30 bytes end with the lengths of two more fields
        return header + 30 + int(sum(struct.unpack_from("<HH", head, header + 26)))

    try:
        described = _TensorDescription(io.BytesIO(head[content_of(b"/data.pkl") :])).load()
        (_, kind, *_), offset, sizes, strides, *_ = described
        in_order = all(size == 1 or strides[n] == math.prod(sizes[n + 1 :]) for n, size in enumerate(sizes))
        if in_order and not offset and math.prod(sizes) == math.prod(shape):
            return content_of(b"/data/0"), {"BFloat16Storage": torch.bfloat16, "FloatStorage": torch.float32}[kind]
    except Exception:  # another kind of tensor, or damage, which the checksum will show
        pass
    return 0, None
