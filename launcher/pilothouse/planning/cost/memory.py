"""Peak memory of one GPU, on the pipeline rank that needs the most. docs/plan.md derives it."""

from dataclasses import dataclass, replace

from pilothouse.planning import pipeline
from pilothouse.planning.cost import layers
from pilothouse.planning.options import Options, options_of
from pilothouse_pod.formats.run import Model, Run

GIB = 2**30
PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "overhead")
FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"
RESERVED_BYTES = 4 * GIB  # the CUDA context and NCCL's buffers, which PyTorch's allocator never sees
MARGIN = 0.10  # within this share of the limit, on either side, the estimate cannot tell
_LORA_RANK = 16


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes that PyTorch has allocated at the peak."""

    pipeline_rank: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    overhead: int
    capacity_bytes: int

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in PARTS}

    @property
    def peak_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.overhead

    @property
    def usable_bytes(self) -> int:
        return self.capacity_bytes - RESERVED_BYTES

    @property
    def share(self) -> float:
        return self.peak_bytes / self.usable_bytes

    @property
    def verdict(self) -> str | None:
        if not self.capacity_bytes:
            return None
        return FITS if self.share <= 1 - MARGIN else TIGHT if self.share <= 1 + MARGIN else DOES_NOT_FIT


def peak_memory(run: Run, model: Model) -> Memory:
    """The run must keep the size rules."""
    estimator = Estimator(run, model)
    # Of two ranks with the same layers, the earlier holds more microbatches.
    first_of_kind = {estimator.chunks[rank :: run.layout.pp]: rank for rank in reversed(range(run.layout.pp))}
    return max(map(estimator.on_rank, sorted(first_of_kind.values())), key=lambda memory: memory.peak_bytes)


@dataclass(frozen=True)
class _State:
    weights: float
    gradients: float
    optimizer: float
    buffers: float  # FSDP's gathered weights and unreduced gradients
    step: float  # needed only during the optimizer's step


class Estimator:
    def __init__(self, run: Run, model: Model) -> None:
        self._run, self._model = run, model
        self._options = options = options_of(run, model)
        self._parameters = layers.parameters(run, model)
        self._activations = layers.Activations(run, model, options)
        self.chunks = pipeline.chunks_of(
            model, pipeline.split(model, run.layout, options), layers.dense_layers(run, model)
        )
        self._schedule = pipeline.Schedule(
            pp=run.layout.pp,
            vp=run.layout.vp,
            microbatches=max(1, run.global_batch_size // (run.micro_batch_size * run.dp)),
            group=options.microbatch_group,
            a2a_overlap=options.a2a_overlap,
        )
        self._dense, self._moe = (
            self._activations.layer(moe=moe, recomputed=options.recompute_modules) for moe in (False, True)
        )
        self._plain_excess = 0.0  # what a layer that stays in BF16 keeps beyond a quantized one
        if options.plain_ends:
            moe, in_bf16 = bool(model.experts), layers.Activations(replace(run, precision="bf16"), model, options)
            plain = in_bf16.layer(moe=moe, recomputed=options.recompute_modules)
            self._plain_excess = plain - (self._moe if moe else self._dense)

    def on_rank(self, rank: int) -> Memory:
        chunks, options = self.chunks[rank :: self._run.layout.pp], self._options
        state = self._state(chunks)
        activations = self._schedule.peak(rank, [self._kept(chunk) for chunk in chunks])
        heads = sum(chunk.loss + chunk.mtp for chunk in chunks)
        waiting = min(options.deferred_embedding_grads, self._schedule.microbatches) if chunks[-1].loss else 0
        logits = max(heads, waiting) * self._activations.logits()
        # The backward pass of a layer holds gradients about the size of all its activations, recomputed ones included.
        has_moe = bool(self._model.experts) and any(chunk.moe or chunk.mtp for chunk in chunks)
        working = self._activations.layer(moe=has_moe) + has_moe * self._activations.dispatch_buffers()
        # The optimizer's step comes when the activations are gone, so only its excess raises the peak.
        overhead = state.buffers + max(working, state.step - activations - logits)
        return Memory(
            pipeline_rank=rank,
            weights=round(state.weights),
            gradients=round(state.gradients),
            optimizer=round(state.optimizer),
            activations=round(activations),
            logits=round(logits),
            overhead=round(overhead),
            # The "GB" on a data sheet is close to what the driver reports in GiB.
            capacity_bytes=self._run.platform.memory_gb * GIB,
        )

    def _kept(self, chunk: pipeline.Chunk) -> float:
        """Activations that one microbatch leaves in one virtual stage."""
        options, count, hidden = self._options, chunk.dense + chunk.moe, self._activations.hidden
        each = (chunk.dense * self._dense + chunk.moe * self._moe + self._ends(chunk) * self._plain_excess) / max(
            count, 1
        )
        # An MTP layer is a layer whose input is made of two normed hidden states.
        mtp = chunk.mtp * ((self._moe if self._model.experts else self._dense) + 4 * hidden)
        if options.recompute == "full" and options.recompute_method == "uniform":
            size = max(options.recompute_layers, 1)
            return (-(-count // size) + chunk.mtp) * hidden + (min(size, count) - 1) * each * (count > 0)
        if options.recompute == "full":
            recomputed = min(options.recompute_layers, count)
            return recomputed * hidden + (count - recomputed) * each + mtp
        # One offloaded layer is always on its way.
        return (count - max(0, min(options.offload_layers, count) - 1)) * each + mtp

    def _ends(self, chunk: pipeline.Chunk) -> int:
        """How many of its layers stay in BF16."""
        return min(chunk.embedding + chunk.loss, chunk.dense + chunk.moe) * self._options.plain_ends

    def _state(self, chunks: tuple[pipeline.Chunk, ...]) -> _State:
        run, model, options, each = self._run, self._model, self._options, self._parameters
        mtp = sum(chunk.mtp for chunk in chunks)
        dense = sum(chunk.dense for chunk in chunks) + (0 if model.experts else mtp)
        moe = sum(chunk.moe for chunk in chunks) + (mtp if model.experts else 0)
        # A rank with an MTP layer needs the embedding too.
        has_input, has_output = chunks[0].embedding or mtp > 0, chunks[-1].loss
        tables = each.embedding * ((has_input or has_output) if model.tied_embeddings else has_input + has_output)
        linear = (dense + moe) * each.attention + dense * each.mlp + moe * each.shared
        linear += mtp * 2 * model.hidden**2 / run.layout.tp
        experts = moe * each.experts

        # Experts have data-parallel groups of their own.
        copies = max(1, run.dp * run.layout.cp // options.optimizer_instances)
        expert_copies = max(1, run.gpus // (run.layout.etp * run.layout.ep * run.layout.pp))
        plain = 4 if run.precision == "fp32" else 2
        weight = _weight_bytes(run, options)
        ends = sum(map(self._ends, chunks)) / max(dense + moe, 1)
        weight += ends * (plain - weight)
        sharded_weights = options.fsdp or options.torch_fsdp2
        if sharded_weights:
            weights = (linear * weight + tables * plain) / copies + experts * weight / expert_copies
        else:
            weights = (linear + experts) * weight + tables * plain

        if run.task == "lora":
            trained = shard = (dense + moe) * _LORA_RANK * 2.5 * model.hidden / run.layout.tp  # on the QKV projection
        else:
            trained, shard = linear + tables + experts, (linear + tables) / copies + experts / expert_copies
        owned = shard if options.distributed_optimizer or sharded_weights else trained
        # FSDP holds two units whole: the one at work and the one on its way.
        unit = max(each.attention + (each.shared + each.experts if moe else each.mlp), tables and each.embedding)
        return _State(
            weights=weights,
            gradients=(shard if sharded_weights else trained) * options.grad_bytes,
            optimizer=owned * _optimizer_bytes(run, options),
            buffers=2 * unit * (weight + options.grad_bytes) if sharded_weights else 0,
            # Plain Adam steps on an FP32 copy of BF16 gradients.
            step=0 if options.precision_aware or options.grad_bytes == 4 else 4 * owned,
        )


def _weight_bytes(run: Run, options: Options) -> float:
    """For one parameter of a linear layer."""
    operand = layers.OPERAND_BYTES[run.precision]
    if run.precision in ("fp32", "bf16"):
        return operand
    # The backward pass reads a weight by columns. That takes a second copy, unless the whole tensor has one scale
    # and the GPU can transpose FP8 as it reads, which Hopper cannot. FSDP makes Hopper's copy afresh each time.
    one_scale = run.precision in ("fp8_cs", "fp8_ds")
    copies = 1 if one_scale and (not run.platform.is_hopper or options.fsdp) else 2
    return copies * operand + (0 if options.quantized_params else 2)


def _optimizer_bytes(run: Run, options: Options) -> int:
    """For one parameter: the FP32 master weight, and the moments."""
    if run.precision == "fp32":
        return 8
    # The precision-aware optimizer keeps only the 16 bits that a BF16 weight lacks.
    master = 2 if options.precision_aware and run.precision == "bf16" else 4
    return master + (4 if options.muon else options.moment_bytes)
