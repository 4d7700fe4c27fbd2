"""The trainer's loss on each token of a few sequences, by a forward pass that leaves the training as it was.

It has the shapes of a training step, which tuned kernels and the pipeline's buffers are built for, and otherwise
follows Bridge's validation. Every rank must call it.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pilothouse_pod.engines.bridge import saving
from pilothouse_pod.records.proof import SEQUENCES, TOKENS

Tokens = tuple[tuple[int, ...], ...]
# With any of these a token's loss is random, or depends on the rest of the batch.
_NOT_REPEATABLE = (
    "moe_router_force_load_balancing",
    "moe_input_jitter_eps",
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
)


def obstacle(model: Any) -> str:
    """The setting of the model's configuration with which it cannot be scored, if any."""
    if is_recorded(model):
        return "model.cuda_graph_impl"
    return next((f"model.{name}" for name in _NOT_REPEATABLE if getattr(model, name, None)), "")


def is_recorded(model: Any) -> bool:
    """Whether CUDA graphs would record our forward pass too."""
    return model.cuda_graph_impl not in ("none", "transformer_engine")


def group_size(config: Any, model: list[Any]) -> int:
    """The schedule of a virtual pipeline takes micro batches in whole groups."""
    from megatron.core.utils import get_model_config

    virtual = config.model.virtual_pipeline_model_parallel_size
    return int(get_model_config(model[0]).microbatch_group_size_per_vp_stage) if virtual else 1


def first_sequences(data: Any) -> Tokens:
    """The beginnings of the next sequences of this rank's data, which training then reads as usual.

    None are found in a kind of data that we do not know.
    """
    data = data[0] if isinstance(data, list) else data
    if not hasattr(data, "iterable"):
        return ()
    batches = list(itertools.islice(data.iterable, SEQUENCES))
    data.iterable = itertools.chain(batches, data.iterable)
    rows = [row for batch in batches if isinstance(batch, Mapping) for row in batch.get("tokens", ())]
    return tuple(tuple(row[: TOKENS + 1].tolist()) for row in rows[:SEQUENCES])


def gather_weights(config: Any, model: list[Any], optimizer: Any) -> None:
    """After a step, the model gets its new weights only as the next one needs them.

    This is not the save's own way to fetch them, since that is what the scores are to test.
    """
    if config.ddp.use_megatron_fsdp or not config.ddp.overlap_param_gather:
        return
    if config.ddp.reuse_grad_buf_for_mxfp8_param_ag:
        saving.stage_weights(model, optimizer)
    for chunk in model:
        chunk.start_param_sync(force_sync=True)
    if config.ddp.reuse_grad_buf_for_mxfp8_param_ag:
        saving.gather_again_next_time(model)


def score(config: Any, model: list[Any], groups: Any, sequences: Tokens) -> tuple[tuple[float, ...], ...]:
    import torch

    device, length, size = torch.cuda.current_device(), config.model.seq_length, config.train.micro_batch_size
    group = group_size(config, model)
    count = -(-len(sequences) // (size * group)) * group
    # Each row is filled by repeating its sequence. What follows a token does not change its loss.
    rows = itertools.islice(itertools.cycle(sequences), count * size)
    tokens = torch.stack(
        [torch.tensor(row, device=device).repeat(length // len(row) + 1)[: length + 1] for row in rows]
    )
    positions = positions_of_this_rank(length, groups.cp).to(device)
    scored = positions < TOKENS
    losses = torch.zeros(len(tokens), TOKENS, device=device)

    def forward(batches: Iterator[int], chunk: Any) -> tuple[Any, Any]:
        first = next(batches)
        batch = tokens[first : first + size]

        def keep_losses(logits: Any) -> tuple[Any, dict[str, Any]]:
            if scored.any():
                labels = batch[:, positions[scored] + 1]
                found = token_losses(logits[:, scored], labels, config.model.vocab_size, groups.tp)
                losses[first : first + size, positions[scored]] = found
            return torch.zeros((), device=device), {}

        places = positions.repeat(size, 1)
        return chunk(input_ids=batch[:, positions], position_ids=places, attention_mask=None), keep_losses

    run_forward(config, model, groups, forward, range(0, len(tokens), size))
    if groups.dp.rank() or groups.tp.rank():  # they hold copies
        losses.zero_()
    torch.distributed.all_reduce(losses)
    found = zip(losses.tolist(), sequences, strict=False)
    return tuple(tuple(round(loss, 5) for loss in row[: min(len(sequence) - 1, length)]) for row, sequence in found)


def run_forward(
    config: Any,
    model: list[Any],
    groups: Any,
    forward: Any,
    micro_batches: Sequence[Any],
    shape: tuple[int, int] | None = None,
) -> None:
    """Through the pipeline, with no gradients. `forward` is a step function of Megatron's.

    `shape` is a micro batch's rows and their length, if those are not training's.
    """
    import torch
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
    from megatron.core.utils import get_model_config

    batches, virtual = [iter(micro_batches) for _ in model], config.model.virtual_pipeline_model_parallel_size
    size, length = shape or (config.train.micro_batch_size, config.model.seq_length)
    with torch.no_grad(), _evaluating(model):
        get_forward_backward_func(pp_size=groups.pp.size(), vp_size=virtual)(
            forward_step_func=forward,
            data_iterator=batches if len(model) > 1 else batches[0],
            model=model,
            num_microbatches=len(micro_batches),
            seq_length=length,
            micro_batch_size=size,
            forward_only=True,
            p2p_communicator=P2PCommunicator(pp_group=groups.pp, config=get_model_config(model[0])),
            pg_collection=groups,
        )


def positions_of_this_rank(length: int, context: Any) -> Any:
    """Context parallelism gives each rank two parts of a sequence, one from either end."""
    import torch

    if context.size() == 1:
        return torch.arange(length)
    parts = torch.arange(length).view(2 * context.size(), -1)
    return parts[[context.rank(), -1 - context.rank()]].flatten()


def token_losses(logits: Any, labels: Any, vocabulary: int, tensor_group: Any) -> Any:
    """Without the vocabulary's padding, which depends on the layout, and which an export does not have."""
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    logits = logits.float()
    logits[..., max(vocabulary - tensor_group.rank() * logits.shape[-1], 0) :] = -float("inf")
    return vocab_parallel_cross_entropy(logits, labels)


@contextlib.contextmanager
def _evaluating(model: Sequence[Any]) -> Iterator[None]:
    # Before the first step, the hooks would gather weights from a buffer that does not hold them yet.
    hooked = [chunk for chunk in model if getattr(chunk, "remove_forward_pre_hook_handles", None)]
    # Muon's clipping acts on the largest attention logit since the last step.
    watching = [each for chunk in model for each in chunk.modules() if hasattr(each, "current_max_attn_logits")]
    largest = [each.current_max_attn_logits for each in watching]
    for chunk in hooked:
        chunk.disable_forward_pre_hook(param_sync=False)
    for chunk in model:
        chunk.eval()
    yield
    for chunk in model:
        chunk.train()
    for chunk in hooked:
        chunk.enable_forward_pre_hook()
    for each, logits in zip(watching, largest, strict=True):
        each.current_max_attn_logits = logits
