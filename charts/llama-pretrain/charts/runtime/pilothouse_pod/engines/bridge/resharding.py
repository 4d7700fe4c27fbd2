"""Resuming the optimizer under another parallel layout, from an ordinary checkpoint.

Megatron saves each rank's share of Adam's state as it lies in the gradient buckets, which fit only the same layout. Its
reshardable format costs every save a gather of that state into each rank's host memory. So a save only adds a list of
where each weight lies in the buckets, and a resume under another layout reads by that list.
"""

import collections
import dataclasses
import io
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pilothouse_pod.engines.bridge import saving
from pilothouse_pod.records.exit_codes import refuse

_LIST = "pilothouse_places"
_GROUP = "optimizer.distributed.dp_group_idx_"  # and the number of the model-parallel rank


class Piece(NamedTuple):
    """A box of one of the checkpoint's weights, which lies in one stretch of memory."""

    key: str
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    axis: int  # that of its rows. Those before it count layers or experts, and the box has one of each
    start: int  # in a parameter, or in a bucket
    padded: bool = False  # its size depends on the layout, as the vocabulary's does
    bucket: str = ""

    def rows(self, first: int, end: int) -> "Piece":
        """The part that holds those of its rows."""
        axis, corner, shape = self.axis, list(self.corner), list(self.shape)
        corner[axis], shape[axis] = corner[axis] + first, end - first
        return self._replace(corner=tuple(corner), shape=tuple(shape), start=self.start + first * self.row_size)

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def list_places_in_saves() -> None:
    from megatron.core.dist_checkpointing.mapping import ShardedObject
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    describe = DistributedOptimizer.sharded_param_state_dp_reshardable

    def describe_with_places(part: Any, weights: Any, is_loading: bool = False, *more: Any, **keywords: Any) -> Any:
        state = describe(part, weights, is_loading, *more, **keywords)
        if not is_loading:
            try:
                places = list(_places(part, weights, state))
            except Exception:  # a save must not fail for this. Only a change of layout then does
                places = None
            copy = (part.distributed_optimizer_instance_id, 0, part.data_parallel_group.rank())
            key = f"{_GROUP}{part.data_parallel_group_idx}.{_LIST}"
            state[_LIST] = ShardedObject(key, json.dumps(places), (1,), (0,), replica_id=copy)
        return state

    DistributedOptimizer.sharded_param_state_dp_reshardable = describe_with_places


def _places(part: Any, weights: Any, state: Any) -> Iterator[Piece]:
    described = _by_parameter(weights)
    for number, buffer in enumerate(part.buffers):
        (buckets,) = state[number].values()
        for parameter, (start, _, bucket) in buffer.param_index_map.items():
            name = buckets[bucket][0]["exp_avg"].key.removesuffix(".exp_avg")
            for piece in _pieces(described[parameter]):
                yield piece._replace(start=piece.start + start - buffer.buckets[bucket].offset, bucket=name)


def _by_parameter(weights: Any) -> dict[Any, Any]:
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    return {
        each.data: each for each in nested_values(weights) if isinstance(each, ShardedTensor | ShardedTensorFactory)
    }


def _pieces(described: Any) -> list[Piece]:
    """Most parameters are one piece. One that joins gate and up rows is two. Raises ValueError for any other kind."""
    import torch
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    whole = torch.empty(described.data.shape, device="meta")
    if hasattr(described, "build"):
        parts = list(nested_values([dataclasses.replace(described, data=whole).build()]))
    else:
        parts = [dataclasses.replace(described, data=whole, dtype=whole.dtype)]
    pieces = []
    for each in parts:
        if not (each.data.is_contiguous() and (each.data is whole or each.data._base is whole)):
            raise ValueError(f"{each.key} is saved in another order than it is held")
        axis = each.prepend_axis_num
        shape = (1,) * axis + tuple(each.local_shape)
        corner = tuple(map(int, each.global_offset))
        pieces.append(Piece(each.key, corner, shape, axis, each.data.storage_offset(), each.allow_shape_mismatch))
    if sum(piece.size for piece in pieces) != whole.numel():
        raise ValueError(f"{described.key} is not saved as it is held")
    return pieces


def load_optimizer(checkpoint: Path, model: list[Any], optimizer: Any, scheduler: Any, groups: Any) -> None:
    """Call it on every rank, once Bridge has loaded all but the optimizer and its schedule."""
    import torch
    from megatron.core import dist_checkpointing
    from megatron.core.utils import unwrap_model

    common = dist_checkpointing.load_common_state_dict(str(checkpoint))
    metadata = dist_checkpointing.load_content_metadata(preloaded_state_dict=common) | {"dp_cp_group": groups.dp_cp}
    described = _by_parameter([chunk.sharded_state_dict(metadata=metadata) for chunk in unwrap_model(model)])
    try:
        saved = _SavedState(checkpoint)
        for part in saving.sharded_parts(optimizer):
            settings = part.state_dict()
            for group in settings["optimizer"]["param_groups"]:
                group["step"] = saved.steps
            part.load_state_dict(settings)  # which also makes room for the state
            for parameter in part.model_param_gbuf_map:
                share = part._get_model_param_range_map(parameter)["param"]
                state = part._get_main_param_and_optimizer_states(parameter)
                for name in state.keys() - {"step"}:
                    found = saved.share(_pieces(described[parameter]), share.start, share.end, name, state[name].dtype)
                    state[name] = found.to(state[name].device)
                with torch.no_grad():
                    part._set_main_param_and_optimizer_states(parameter, state)
    except ValueError as error:
        sys.exit(refuse(f"{checkpoint} cannot be loaded under another layout ({error}); go back to its own"))
    scheduler.load_state_dict(common["opt_param_scheduler"])


class _SavedState:
    def __init__(self, checkpoint: Path) -> None:
        import torch
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        self._reader = FileSystemReader(checkpoint)
        self._index: Any = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._index, False)
        # There is a list for each model-parallel rank, too many for every rank to open.
        found: list[Any] = [self._lists() if torch.distributed.get_rank() == 0 else None]
        torch.distributed.broadcast_object_list(found, src=0)
        self.steps, lists = found[0]
        self._pieces: dict[str, dict[tuple[int, ...], Piece]] = collections.defaultdict(dict)  # copies count once
        for prefix, text in lists:
            places = json.loads(text)
            if places is None:
                raise ValueError("it does not say where some weights' state lies")
            for key, corner, shape, axis, start, padded, bucket in places:
                piece = Piece(key, tuple(corner), tuple(shape), axis, start, padded, prefix + bucket)
                self._pieces[key][piece.corner] = piece

    def _lists(self) -> tuple[int, list[tuple[str, str]]]:
        """The count of Adam's steps, and each list with what its optimizer's keys begin with."""
        keys = self._index.state_dict_metadata
        lists = [(key.partition(_GROUP)[0], self._object(key)) for key in keys if f".{_LIST}/" in key]
        settings = [self._object(key) for key in keys if f"{_GROUP}0.optimizer/" in key]
        return max(int(group.get("step", 0)) for each in settings for group in each["param_groups"]), lists

    def share(self, pieces: list[Piece], start: int, end: int, name: str, dtype: Any) -> Any:
        """From `start` to `end` of a flattened parameter's state of that name."""
        import torch

        found = torch.zeros(end - start, dtype=dtype)
        for piece in pieces:
            first, last = max(start, piece.start), min(end, piece.start + piece.size)
            if first < last:
                rows = piece.rows((first - piece.start) // piece.row_size, -((piece.start - last) // piece.row_size))
                values = self._box(rows, name, dtype).flatten()
                found[first - start : last - start] = values[first - rows.start : last - rows.start]
        return found

    def _box(self, wanted: Piece, name: str, dtype: Any) -> Any:
        import torch

        box, filled = torch.zeros(wanted.shape, dtype=dtype), 0
        for piece in self._pieces[wanted.key].values():
            sides = zip(wanted.corner, wanted.shape, piece.corner, piece.shape, strict=True)
            overlap = [range(max(at, other), min(at + size, other + more)) for at, size, other, more in sides]
            if all(overlap):
                along, top = overlap[piece.axis], piece.corner[piece.axis]
                rows = piece.rows(along.start - top, along.stop - top)
                values = self._stretch(f"{rows.bucket}.{name}", rows.start, rows.size, dtype).view(rows.shape)
                box[_within(wanted, overlap)] = values[_within(rows, overlap)]
                filled += math.prod(map(len, overlap))
        if filled != wanted.size and not wanted.padded:
            raise ValueError(f"it has {filled:,} of the {wanted.size:,} values wanted of {wanted.key}")
        return box

    def _stretch(self, key: str, start: int, size: int, dtype: Any) -> Any:
        import torch
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        stored = self._index.state_dict_metadata.get(key)
        if not stored or stored.properties.dtype != dtype:
            raise ValueError(f"it has no {key} of type {dtype}")
        values = torch.empty(size, dtype=dtype)
        chunk = ChunkStorageMetadata(torch.Size([start]), torch.Size([size]))
        self._read(create_read_items_for_chunk_list(key, stored, [chunk]), _Target(values))
        return values

    def _object(self, key: str) -> Any:
        import torch
        from torch.distributed.checkpoint.planner_helpers import _create_read_items

        target = _Target(None)
        self._read(_create_read_items(key, self._index.state_dict_metadata[key], None), target)
        (value,) = torch.load(target.content, weights_only=False)  # as Megatron loads it
        return value

    def _read(self, items: Any, target: Any) -> None:
        from torch.distributed.checkpoint.planner import LoadPlan

        self._reader.read_data(LoadPlan(items), target).wait()


def _within(piece: Piece, box: list[range]) -> tuple[slice, ...]:
    return tuple(slice(side.start - at, side.stop - at) for side, at in zip(box, piece.corner, strict=True))


class _Target:
    """What torch's reader needs of a planner."""

    def __init__(self, values: Any) -> None:
        self._values, self.content = values, io.BytesIO()

    def resolve_tensor(self, item: Any) -> Any:
        return self._values.narrow(0, item.dest_offsets[0], item.lengths[0])

    def commit_tensor(self, item: Any, tensor: Any) -> None:
        pass

    def load_bytes(self, item: Any, content: io.BytesIO) -> None:
        self.content = content
