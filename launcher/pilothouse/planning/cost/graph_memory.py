"""The memory that CUDA graphs add, as Megatron Core 0.18 and Transformer Engine capture them."""

from pilothouse.planning.cost.layers import Activations
from pilothouse.planning.cost.operators import Operator, captured_scopes, mix_of
from pilothouse.planning.options import Options
from pilothouse.planning.pipeline import Chunk
from pilothouse_pod.spec.run import Model, Run

# NVIDIA's presets with a graph of the whole iteration, over the mean of the tokens that a rank's experts get.
_CAPACITY = 1.5  # moe_expert_rank_capacity_factor
_STASH = 1.2  # moe_paged_stash_buffer_size_factor_cuda
_UNSTASHED_LAYERS = 2  # the one at work, and the one that is being copied to or from the stash


class GraphMemory:
    """Bytes on one GPU."""

    def __init__(self, run: Run, model: Model, options: Options, sizes: Activations) -> None:
        self._run, self._model, self._options, self._sizes = run, model, options, sizes
        self._captured = captured_scopes(run, options)
        tuning = run.tuning
        has_fixed_shapes = tuning.cutedsl and tuning.dispatcher == "hybridep"
        self._stashes = bool(model.experts) and options.graphs == "iteration" and has_fixed_shapes
        kinds = {False, bool(model.experts)}
        self._buffers = {moe: self._layer_buffers(moe) for moe in kinds}
        self._pooled = {moe: self._kept(self._in_graph(moe)) for moe in kinds}

    def buffers(self, chunk: Chunk) -> float:
        """What one microbatch holds in one virtual stage, beyond the activations of a step without graphs."""
        return self._in_chunk(chunk, self._buffers)

    def pooled(self, chunk: Chunk) -> float:
        """Those of its activations that lie in the graphs' own pool, which nothing outside them can use."""
        return self._in_chunk(chunk, self._pooled)

    def workspace(self, layers: int, *, moe: bool) -> float:
        """What does not grow with the microbatches in flight."""
        if self._stashes and moe:
            padding = (_CAPACITY - 1) * (self._sizes.dispatch_buffers() + self._sizes.largest(moe=True))
            return padding + _UNSTASHED_LAYERS * _CAPACITY * self._kept(self._experts())
        if self._options.graphs != "layers":
            return 0.0
        # The pool has room of its own for one layer's backward pass, and each layer's input and gradient a buffer.
        largest = max((each.kept for each in self._in_graph(moe)), default=0.0)
        copies = 1 if self._is_whole(moe) else 2  # `buffers` has the inputs of whole layers
        return largest + 2 * self._sizes.gathered + copies * layers * self._sizes.hidden

    def _is_whole(self, moe: bool) -> bool:
        return {"attn", "moe" if moe else "mlp"} <= self._captured

    def _in_chunk(self, chunk: Chunk, by_kind: dict[bool, float]) -> float:
        last = by_kind[bool(self._model.experts)]
        return chunk.dense * by_kind[False] + (chunk.moe + chunk.mtp) * last

    def _in_graph(self, moe: bool) -> list[Operator]:
        return [each for each in self._sizes.operators_of(moe=moe) if each.scope in self._captured]

    def _experts(self) -> list[Operator]:
        return [each for each in self._sizes.operators_of(moe=True) if each.scope == "moe"]

    def _kept(self, operators: list[Operator]) -> float:
        freed = set(self._options.recompute_modules)
        return sum(each.share * each.kept for each in operators if freed.isdisjoint(each.modules))

    def _layer_buffers(self, moe: bool) -> float:
        """A layer's graph has its own inputs, and keeps its outputs until its backward pass."""
        run, model, sizes, captured = self._run, self._model, self._sizes, self._captured
        if self._options.graphs != "layers":
            return (_STASH - 1) * self._kept(self._experts()) if self._stashes and moe else 0.0
        total = sizes.hidden if self._is_whole(moe) else 0.0  # its output, of which the next graph keeps a copy
        if "attn" in captured and run.tuning.graphs == "transformer_engine":
            # The attention mask is an input: a byte for each query and key, which the fused kernels never read.
            share = sum(share for share, _ in mix_of(model, moe=moe).attention) if model.layer_pattern else 1
            total += share * sizes.operators.tokens * run.sequence_length
        if moe and "moe_router" in captured and "moe" not in captured:  # the graph ends in the middle of the layer
            tokens = sizes.operators.tokens / run.layout.tp
            total += tokens * model.experts * 5  # probabilities in FP32, and the routing map
            total += sizes.hidden if model.shared_expert_ffn else 0
            if "moe_preprocess" in captured and run.tuning.dispatcher not in ("deepep", "hybridep"):
                # The plain all-to-all first copies each token for each of its experts.
                total += tokens * model.topk * (model.expert_latent or model.hidden) * sizes.operators.plain_bytes
        return total
