"""What only Transformer Engine's attention can do, in plain torch: packed examples, and context parallelism."""

import itertools
import sys
import types
from typing import Any


def install() -> None:
    from unittest import mock

    from megatron.bridge.training import gpt_step
    from megatron.core import utils
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    create, partition = DotProductAttention.__init__, gpt_step._partition_packed_batch_for_cp

    def create_for_any_width_and_ranks(
        self: Any, config: Any, *arguments: Any, k_channels: Any = None, v_channels: Any = None, **keywords: Any
    ) -> None:
        with mock.patch.object(config, "context_parallel_size", 1):
            create(self, config, *arguments, **keywords)

    def partition_without_the_engine(*arguments: Any, **keywords: Any) -> Any:
        engine = types.SimpleNamespace(thd_get_partitioned_indices=_share)
        with (
            mock.patch.dict(sys.modules, transformer_engine_torch=engine),
            mock.patch.object(utils, "tex", engine, create=True),
            mock.patch.object(gpt_step, "is_te_min_version", lambda *_: True, create=True),
        ):
            return partition(*arguments, **keywords)

    DotProductAttention.__init__, DotProductAttention.forward = create_for_any_width_and_ranks, _attend_across_ranks
    gpt_step._partition_packed_batch_for_cp = partition_without_the_engine


def _share(ends: Any, _length: int, ranks: int, rank: int) -> Any:
    """The positions that a rank holds: of each example's 2 x `ranks` parts, one from either end."""
    import torch

    parts = [torch.arange(start, end).view(2 * ranks, -1) for start, end in itertools.pairwise(ends.tolist())]
    return torch.cat([each[[rank, 2 * ranks - 1 - rank]].flatten() for each in parts]).to(ends.device)


def _attend_across_ranks(
    self: Any, query: Any, key: Any, value: Any, _mask: Any = None, packed_seq_params: Any = None, **_: Any
) -> Any:
    """Under context parallelism each rank gathers the whole sequence, and keeps its own share of the result."""
    import torch
    from megatron.core import parallel_state
    from torch.distributed.nn.functional import all_reduce

    ends = None
    if packed_seq_params:
        padded = packed_seq_params.cu_seqlens_q_padded
        ends = packed_seq_params.cu_seqlens_q if padded is None else padded
    ranks = self.config.context_parallel_size
    if ranks == 1:
        return _attend(self, query, key, value, ends)
    length = ranks * len(query)
    bounds = torch.tensor([0, length]) if ends is None else ends
    mine = _share(bounds, length, ranks, parallel_state.get_context_parallel_rank()).to(query.device)
    spread = (part.new_zeros(length, *part.shape[1:]).index_copy(0, mine, part) for part in (query, key, value))
    query, key, value = (all_reduce(part, group=parallel_state.get_context_parallel_group()) for part in spread)
    return _attend(self, query, key, value, ends)[mine]


def _attend(layer: Any, query: Any, key: Any, value: Any, ends: Any) -> Any:
    """Causal attention. With the `ends` of packed examples, each attends only to itself."""
    import torch
    from torch.nn import functional

    allowed = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).tril()
    window, sinks = layer.scale_mask_softmax.window_size, layer.softmax_offset
    if window:
        allowed = allowed.triu(-window[0])
    if ends is not None:
        query, key, value = (part.unsqueeze(1) for part in (query, key, value))
        positions = torch.arange(len(query), device=query.device)
        example = torch.bucketize(positions, ends.to(positions), right=True)
        allowed &= example[:, None] == example[None, :]
    dtype, mask = query.dtype, allowed
    query, key, value = (part.permute(1, 2, 0, 3).float() for part in (query, key, value))
    if sinks is not None:  # one more position, with that score and no value
        key, value = (functional.pad(part, (0, 0, 0, 1)) for part in (key, value))
        scores = torch.where(allowed, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(allowed), 1)], dim=-1)
    out = functional.scaled_dot_product_attention(query, key, value, mask, scale=layer.softmax_scale, enable_gqa=True)
    out = out.permute(2, 0, 1, 3).to(dtype)
    return out.flatten(2) if ends is None else out.squeeze(1)
