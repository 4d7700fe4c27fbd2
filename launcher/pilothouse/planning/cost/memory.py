"""Peak memory of one GPU on each pipeline rank, and of its node. docs/reference/plan-model.md derives it."""

from dataclasses import dataclass, replace

from pilothouse.planning import pipeline
from pilothouse.planning.cost import layers
from pilothouse.planning.cost.graph_memory import GraphMemory
from pilothouse.planning.cost.links import machine_of
from pilothouse.planning.cost.operators import OPERAND_BYTES
from pilothouse.planning.options import Options, options_of
from pilothouse_pod.spec.run import Model, Run

GIB = 2**30
PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "overhead")
FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"
RESERVED_BYTES = 4 * GIB  # the CUDA context and NCCL's buffers, which PyTorch's allocator never sees
MARGIN = 0.10  # within this share of the limit, on either side, the estimate cannot tell
_SLACK = 0.05  # what the allocator holds beyond its peak: 3 to 8% in the measured runs
_POOL = 0.12  # a whole iteration's graph, beside its activations. From one report: 277 GB for Qwen3 235B on GB300
_TIGHT_HOST_SHARE = 0.8  # the rest of a node's memory is for the trainer's processes, data loaders and bucket mounts


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The fields named in PARTS are the bytes that PyTorch has allocated at the peak."""

    pipeline_rank: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    overhead: int
    capacity_bytes: int
    slack: int = 0  # reserved by the allocator, and not in use
    graph_pool: int = 0  # reserved for CUDA graphs, beyond the peak
    steady_bytes: int = 0  # allocated between two steps
    offloaded: int = 0  # activations in the host's memory

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in PARTS}

    @property
    def peak_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.overhead

    @property
    def reserved_bytes(self) -> int:
        return self.peak_bytes + self.slack + self.graph_pool

    @property
    def usable_bytes(self) -> int:
        return self.capacity_bytes - RESERVED_BYTES

    @property
    def share(self) -> float:
        return self.reserved_bytes / self.usable_bytes

    @property
    def verdict(self) -> str | None:
        """The allocator gives its slack back before it fails, so that alone makes a run no more than tight."""
        if not self.capacity_bytes:
            return None
        if self.reserved_bytes - self.slack > (1 + MARGIN) * self.usable_bytes:
            return DOES_NOT_FIT
        return FITS if self.share <= 1 - MARGIN else TIGHT


def peak_memory(run: Run, model: Model) -> Memory:
    """That of the fullest pipeline rank. The run must satisfy the size rules."""
    estimator = Estimator(run, model)
    # Of two ranks with the same layers, the earlier holds more microbatches.
    first_of_kind = {estimator.chunks[rank :: run.layout.pp]: rank for rank in reversed(range(run.layout.pp))}
    return max(map(estimator.on_rank, sorted(first_of_kind.values())), key=lambda memory: memory.reserved_bytes)


def rank_memories(run: Run, model: Model) -> tuple[Memory, ...]:
    return tuple(map(Estimator(run, model).on_rank, range(run.layout.pp)))


@dataclass(frozen=True)
class _State:
    weights: float
    gradients: float
    optimizer: float
    buffers: float  # FSDP's gathered units, or else the dummies for gradients that are added straight to the main ones
    step: float  # needed only during the optimizer's step


class Estimator:
    def __init__(self, run: Run, model: Model) -> None:
        self._run, self._model = run, model
        self._options = options = options_of(run, model)
        self._activations = layers.Activations(run, model, options)
        self.chunks = layers.chunks_for(run, model, options)
        self._schedule = pipeline.schedule_of(run, options)
        # The bytes that one layer of each kind keeps for its backward pass.
        self._dense = self._activations.layer(moe=False, recomputed=options.recompute_modules)
        self._moe = self._activations.layer(moe=True, recomputed=options.recompute_modules)
        self._graphs = GraphMemory(run, model, options, self._activations) if options.graphs else None
        self._plain_excess = 0.0  # what a layer that stays in BF16 keeps beyond a quantized one
        if options.plain_ends:
            moe = bool(model.experts)
            in_bf16 = layers.Activations(replace(run, precision="bf16"), model, options)
            plain = in_bf16.layer(moe=moe, recomputed=options.recompute_modules)
            self._plain_excess = plain - (self._moe if moe else self._dense)

    def on_rank(self, rank: int) -> Memory:
        run, options, sizes = self._run, self._options, self._activations
        chunks = self.chunks[rank :: run.layout.pp]
        params = layers.RankParameters(run, self._model, options, chunks)
        state = self._state(chunks, params)
        activations = self._schedule.peak(rank, [self._kept(chunk) for chunk in chunks])
        heads = sum(chunk.loss + chunk.mtp for chunk in chunks)
        waiting = min(options.deferred_embedding_grads, self._schedule.microbatches) if chunks[-1].loss else 0
        logits = max(heads, waiting) * sizes.logits()
        # The peak comes in the output layer's backward pass, in a layer's once the logits are gone, or in the
        # optimizer's step, when the activations are gone too.
        in_head = 0.0
        in_layer = self._backward_bytes(bool(params.moe_layers))
        if heads:
            weight_gradient = 0 if run.trains_adapter else params.per_layer.embedding * sizes.operators.plain_bytes
            in_head = 4 * sizes.gathered + weight_gradient
            in_layer -= sizes.logits()
        for_graphs, pooled = self._graph_bytes(rank, chunks, params)
        in_pass = max(in_head, in_layer)
        passing = max(in_pass, state.step - activations - logits)
        # A graph's pool stays reserved during the optimizer's step, which so cannot use that memory.
        if options.graphs == "iteration":
            # This pool also shares no block with the eager steps before it, nor fills gaps as they do.
            pool = max(for_graphs, _POOL * (activations + logits)) + in_pass + state.step - passing
            overhead = state.buffers + passing
        else:
            pool = max(in_pass, state.step - max(activations + logits - pooled, 0)) - passing
            overhead = state.buffers + for_graphs + passing
        peak = state.weights + state.gradients + state.optimizer + activations + logits + overhead
        return Memory(
            pipeline_rank=rank,
            weights=round(state.weights),
            gradients=round(state.gradients),
            optimizer=round(state.optimizer),
            activations=round(activations),
            logits=round(logits),
            overhead=round(overhead),
            steady_bytes=round(state.weights + state.gradients + state.optimizer + state.buffers),
            slack=round(_SLACK * peak),
            graph_pool=round(pool),
            offloaded=round(options.offload_layers * (self._moe if params.moe_layers else self._dense)),
            # The "GB" on a data sheet is close to what the driver reports in GiB.
            capacity_bytes=run.platform.memory_gb * GIB,
        )

    def _backward_bytes(self, moe: bool) -> float:
        """A layer's backward pass holds its largest tensor's gradient, and all that it recomputes."""
        sizes = self._activations
        recomputed = sizes.layer(moe=moe)
        if self._options.recompute != "full":
            recomputed -= self._moe if moe else self._dense
        dispatched = sizes.dispatch_buffers() if moe else 0
        return recomputed + sizes.largest(moe=moe) + 2 * sizes.gathered + dispatched

    def _graph_bytes(
        self, rank: int, chunks: tuple[pipeline.Chunk, ...], params: layers.RankParameters
    ) -> tuple[float, float]:
        """What CUDA graphs add, and the activations in their pool."""
        graphs = self._graphs
        if not graphs:
            return 0.0, 0.0
        added = self._schedule.peak(rank, [graphs.buffers(chunk) for chunk in chunks])
        added += graphs.workspace(params.layers, moe=bool(params.moe_layers))
        return added, self._schedule.peak(rank, [graphs.pooled(chunk) for chunk in chunks])

    def _kept(self, chunk: pipeline.Chunk) -> float:
        """Activations that one microbatch leaves in one virtual stage."""
        options, count, hidden = self._options, chunk.dense + chunk.moe, self._activations.hidden
        total = chunk.dense * self._dense + chunk.moe * self._moe + self._bf16_layers(chunk) * self._plain_excess
        per_layer = total / count if count else 0
        # An MTP layer is a layer whose input is made of two normed hidden states.
        mtp = chunk.mtp * ((self._moe if self._model.experts else self._dense) + 4 * hidden)
        if options.recompute == "full" and options.recompute_method == "uniform":
            size = max(options.recompute_layers, 1)
            groups = -(-count // size)
            return (groups + chunk.mtp) * hidden + (min(size, count) - 1) * per_layer
        if options.recompute == "full":
            recomputed = min(options.recompute_layers, count)
            return recomputed * hidden + (count - recomputed) * per_layer + mtp
        # One offloaded layer is always still being copied to the host.
        offloaded = max(0, min(options.offload_layers, count) - 1)
        return (count - offloaded) * per_layer + mtp

    def _bf16_layers(self, chunk: pipeline.Chunk) -> int:
        """How many of its layers stay in BF16, as the first or last of a quantized model."""
        if not self._options.plain_ends:
            return 0
        return min(int(chunk.embedding) + int(chunk.loss), chunk.dense + chunk.moe)

    def _state(self, chunks: tuple[pipeline.Chunk, ...], params: layers.RankParameters) -> _State:
        run, options, per_layer, plain = (
            self._run,
            self._options,
            params.per_layer,
            self._activations.operators.plain_bytes,
        )
        weight = _weight_bytes(run, options)
        bf16_share = sum(map(self._bf16_layers, chunks)) / max(params.layers, 1)
        weight += bf16_share * (plain - weight)
        common, experts = params.linear * weight + params.tables * plain, params.experts * weight
        sharded = options.fsdp or options.torch_fsdp2
        if sharded:  # FSDP holds two units whole: the one in use, and the one that is being gathered
            layer = per_layer.attention + (per_layer.shared + per_layer.experts if params.moe_layers else per_layer.mlp)
            unit = max(layer, per_layer.embedding) if params.tables else layer
            buffers = 2 * unit * (weight + options.grad_bytes)
        elif run.trains_adapter:
            buffers = 0.0
        else:  # Transformer Engine hands autograd one dummy gradient for each shape of weight
            shapes = per_layer.attention
            if params.dense_layers:
                shapes += per_layer.mlp
            if params.moe_layers:
                shapes += per_layer.shared + per_layer.experts / max(self._activations.operators.local_experts, 1)
            buffers = shapes * plain
        # With BF16 gradients, the measured runs of the precision-aware optimizer hold what its master weights save.
        if options.precision_aware and options.grad_bytes == 2 and run.precision == "bf16":
            buffers += 2 * params.stepped
        return _State(
            weights=common / params.copies + experts / params.expert_copies if sharded else common + experts,
            gradients=(params.shard if sharded else params.trained) * options.grad_bytes,
            optimizer=params.stepped * _optimizer_bytes(run, options),
            buffers=buffers,
            step=params.stepped * _step_bytes(options),
        )


def _step_bytes(options: Options) -> int:
    """For one parameter: an FP32 copy of a BF16 gradient, unless a precision-aware optimizer has FP32 moments."""
    return 4 if options.grad_bytes < 4 and not (options.precision_aware and options.moment_bytes == 8) else 0


def _weight_bytes(run: Run, options: Options) -> float:
    """For one parameter of a linear layer."""
    operand = OPERAND_BYTES[run.precision]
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
        return self.needed_bytes > _TIGHT_HOST_SHARE * self.capacity_bytes


def host_memory(run: Run, memory: Memory | None) -> HostMemory | None:
    if not (memory and run.platform.accelerator):
        return None
    return HostMemory(
        offloaded_bytes=memory.offloaded * run.gpus_per_node,
        checkpoint_bytes=run.checkpoint.cost.bytes // run.nodes if run.checkpoint.async_save else 0,
        capacity_bytes=machine_of(run)["hostMemoryGb"] * GIB,
    )
