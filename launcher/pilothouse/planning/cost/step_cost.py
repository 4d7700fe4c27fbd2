"""The time of one step: its layers in the pipeline's schedule, then the exchange of gradients and the optimizer."""

import collections
import math
from dataclasses import dataclass
from typing import NamedTuple

from pilothouse.planning import pipeline
from pilothouse.planning.cost import layers
from pilothouse.planning.cost.constants import Constants, constants_for
from pilothouse.planning.cost.layer_time import Pass, Passes, Seconds, overlapped_s, transfer_s
from pilothouse.planning.cost.links import Links, Transfer
from pilothouse.planning.options import options_of
from pilothouse_pod.spec.run import Model, Run

_BUCKET = 40e6  # parameters in one of Megatron's collectives, at the least; it grows by a million for each rank
_CALLS_TO_REFILL = 10  # the host's calls that refill the GPU's empty queue; assumed to be about one layer's
_OPTIMIZER_TRAFFIC = 40  # bytes for each parameter: the norm, clipping, Adam's states both ways, and the cast


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """A step's time, as the busiest pipeline rank spends it."""

    compute_s: float
    communication_s: float
    bubble_s: float
    tokens_per_gpu: float
    host_s: float = 0.0
    forward_s: float = 0.0  # for the same batch with no backward pass

    @property
    def total_s(self) -> float:
        return self.compute_s + self.communication_s + self.bubble_s + self.host_s

    @property
    def shares(self) -> dict[str, float]:
        parts = {"compute": self.compute_s, "links": self.communication_s, "bubble": self.bubble_s, "host": self.host_s}
        return {name: seconds / self.total_s for name, seconds in parts.items()}

    @property
    def rate(self) -> float:
        return self.tokens_per_gpu / self.total_s


class _PassCount(NamedTuple):
    """How often one microbatch passes through one kind of layer in a virtual stage."""

    kind: str  # dense, moe or head
    forwards: float
    backwards: float
    recomputed: float  # the forward passes that the backward ones repeat


def step_cost(run: Run, model: Model) -> StepCost:
    """The run must satisfy the size rules."""
    return StepWork(run, model).cost(constants_for(run))


def layer_seconds(run: Run, model: Model, constants: Constants) -> list[float]:
    """One microbatch through a dense layer, a MoE layer and an output head, with none recomputed in full."""
    passes = Passes(run, model, options_of(run, model), Links(run))
    pairs = (passes.layer(moe=False), passes.layer(moe=True) if model.experts else (), passes.head())
    slowdown = 1 + _straggler_share(run, constants)
    return [sum(one.seconds(constants).total for one in pair) * slowdown for pair in pairs]


def _straggler_share(run: Run, constants: Constants) -> float:
    """The wait for the slowest GPU, as a share of the work."""
    return constants.stragglers * math.log2(max(run.gpus / 8, 1))


class StepWork:
    """All of a step's work. It is counted once, so that the fit can try many constants on it."""

    def __init__(self, run: Run, model: Model) -> None:
        self._run, self._options = run, options_of(run, model)
        layout, options, links = run.layout, self._options, Links(run)
        self._chunks = layers.chunks_for(run, model, options)
        self._schedule = pipeline.schedule_of(run, options)
        passes = Passes(run, model, options, links)
        self._passes = {"head": passes.head()}
        self._counts = {chunk: self._passes_in(chunk, model) for chunk in set(self._chunks)}
        kinds = {count.kind for counts in self._counts.values() for count in counts}
        for kind in kinds - {"head"}:
            self._passes[kind] = passes.layer(moe=kind == "moe")
        self._offloaded = min(options.offload_layers / model.layers, 1)
        self._hop = links.send("PP", passes.operators.hidden)
        distinct_ranks = dict.fromkeys(self._chunks[rank :: layout.pp] for rank in range(layout.pp))
        self._ranks = [collections.Counter(chunks).items() for chunks in distinct_ranks]

        # The first rank ends its backward passes last, so the step waits for its gradients.
        params = layers.RankParameters(run, model, options, self._chunks[:: layout.pp])
        self._optimizer_s = (params.stepped * _OPTIMIZER_TRAFFIC + params.trained * options.grad_bytes) / links.memory
        tied_bytes = params.per_layer.embedding * options.grad_bytes if model.tied_embeddings else 0
        self._tied = links.send("PP", tied_bytes)
        self._sharded = options.fsdp or options.torch_fsdp2

        def rings(common: float, experts: float, size: float) -> list[Transfer]:
            copies = params.copies if self._sharded else run.dp * layout.cp
            groups = ((copies, layout.tp, common), (params.expert_copies, layout.ep * layout.etp, experts))
            units = params.layers if self._sharded else 0  # FSDP sends a layer at a time, and DDP a bucket
            transfers = []
            for ranks, stride, count in groups:
                calls = units or 1 + count / max(_BUCKET, 1e6 * ranks)
                transfers.append(links.ring(ranks, stride, count * size, calls))
            return transfers

        whole = (params.linear + params.tables, params.experts)
        trained = (params.trained, 0.0) if run.trains_adapter else whole
        # MXFP8 weights travel in BF16, as each rank needs them cast in two directions.
        weight = passes.operators.operand_bytes if options.quantized_params and run.precision != "fp8_mx" else 2
        self._scatter = rings(*trained, options.grad_bytes)
        self._gather = rings(*(whole if self._sharded else trained), weight)

    def _passes_in(self, chunk: pipeline.Chunk, model: Model) -> list[_PassCount]:
        options, count = self._options, chunk.dense + chunk.moe
        recomputed = 0.0  # the share of the layers
        if options.recompute == "full" and count:
            recomputed = 1 if options.recompute_method == "uniform" else min(options.recompute_layers / count, 1)
        mtp_kind = "moe" if model.experts else "dense"
        found = []
        for kind, number in (("dense", chunk.dense), ("moe", chunk.moe)):
            passes = number + chunk.mtp if kind == mtp_kind else number
            if passes:
                found.append(_PassCount(kind, passes, passes, number * recomputed))
        heads = chunk.loss + chunk.mtp
        if heads:
            # A deferred gradient of the output layer is computed while the pipeline drains.
            deferred = min(options.deferred_embedding_grads / self._schedule.microbatches, 1) / 2
            found.append(_PassCount("head", heads, heads * (1 - deferred), 0))
        return found

    def cost(self, constants: Constants, *, played: bool = True) -> StepCost:
        """`played` simulates the pipeline's schedule. Otherwise the bubble is that of even stages, which is quicker."""
        run, schedule = self._run, self._schedule
        seconds = {kind: [self._seconds(one, constants) for one in pair] for kind, pair in self._passes.items()}
        # Only the interleaved schedule computes while it sends.
        hop = transfer_s(self._hop, constants)
        blocked = hop * (constants.pp_exposed if schedule.vp > 1 else 1)
        # Train mode's checks for NaN empty the GPU's queue at every loss, and the host must fill it again.
        checking = constants.call_s * constants.release * _CALLS_TO_REFILL if run.mode == "train" else 0
        # For each virtual stage: the seconds forwards and backwards, and of their sum, those for links and the host.
        times: dict[pipeline.Chunk, tuple[float, float, float, float]] = {}
        for chunk, counts in self._counts.items():
            forward = backward = blocked
            check_s = checking if chunk.loss else 0
            links, host = 2 * blocked, check_s
            for kind, forwards, backwards, recomputed in counts:
                forward_pass, backward_pass = seconds[kind]
                forward += forwards * forward_pass.total
                backward += backwards * backward_pass.total + recomputed * forward_pass.total
                links += (forwards + recomputed) * forward_pass.communication + backwards * backward_pass.communication
                host += (forwards + recomputed) * forward_pass.host + backwards * backward_pass.host
            times[chunk] = (forward + check_s, backward, links, host)
        loads = [[sum(times[chunk][part] * n for chunk, n in rank) for part in range(4)] for rank in self._ranks]
        forward, backward, links, host = max(loads, key=lambda load: (load[0] + load[1], load[2]))

        count = schedule.microbatches
        if played:
            bubble = schedule.idle_s([times[chunk][:2] for chunk in self._chunks], hop - blocked)
        else:
            bubble = (schedule.pp - 1) * ((forward + backward) / schedule.vp + 2 * (hop - blocked))
        exchange = self._exchange_s(constants, forward, backward)
        compute = count * (forward + backward - links - host) + self._optimizer_s / constants.memory
        waiting = _straggler_share(run, constants) * count * (forward + backward)
        return StepCost(
            compute_s=compute,
            communication_s=count * links + exchange + waiting,
            bubble_s=bubble,
            host_s=count * host + constants.step_s,
            forward_s=(count + (schedule.pp - 1) / schedule.vp) * forward,
            tokens_per_gpu=run.global_batch_size * run.sequence_length / run.gpus,
        )

    def _exchange_s(self, constants: Constants, forward_s: float, backward_s: float) -> float:
        """What the data-parallel ranks' weights and gradients add to a step, whose microbatches each take this long."""
        options, schedule = self._options, self._schedule
        scatter, gather = (
            sum(transfer_s(each, constants) for each in rings) for rings in (self._scatter, self._gather)
        )

        def exposed(whole_s: float, beside_s: float) -> float:
            return overlapped_s(beside_s + min(whole_s, beside_s) * constants.dp_exposed, whole_s) - beside_s

        if self._sharded:  # FSDP gathers the weights for every pass, and scatters the gradients of every microbatch
            each = exposed(gather, forward_s) + exposed(gather + scatter, backward_s)
            return schedule.microbatches * each + transfer_s(self._tied, constants)
        # Gradients leave during the last backward passes, and weights arrive during the first forward ones.
        window = max(1, min(schedule.group, schedule.microbatches) * (1 - 1 / schedule.vp))
        scatter = exposed(scatter, backward_s * window) if options.grad_overlap else scatter
        gather = exposed(gather, forward_s * window) if options.param_overlap else gather
        return scatter + gather + transfer_s(self._tied, constants)

    def _seconds(self, one: Pass, constants: Constants) -> Seconds:
        """The mean over the layers that are offloaded and those that are not."""
        plain, share = one.seconds(constants), self._offloaded
        if not share:
            return plain
        return Seconds(
            *(a + share * (b - a) for a, b in zip(plain, one.seconds(constants, offloaded=True), strict=True))
        )
