"""What layers cost one GPU in memory: their parameters, and the activations that they keep for the backward pass."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.planning.cost.operators import Operator, Operators, mix_of, padded_vocab
from pilothouse.planning.options import Options
from pilothouse.planning.pipeline import Chunk, chunks_of, split
from pilothouse_pod.engines.bridge.tuning import lora_rank
from pilothouse_pod.spec.run import Model, Run


@dataclass(frozen=True)
class Parameters:
    """On one GPU, before any sharding over the data-parallel ranks."""

    attention: float
    mlp: float  # of a dense layer
    shared: float  # of a MoE layer: the router and the shared expert
    experts: float  # of a MoE layer
    embedding: float


def dense_layers(run: Run, model: Model) -> int:
    if not model.experts:
        return model.layers
    if asked := re.search("--first_k_dense_replace[ =]([0-9]{1,4})", " ".join(run.arguments)):
        return int(asked[1])
    return max(0, model.layers - model.moe_layers)


def chunks_for(run: Run, model: Model, options: Options) -> tuple[Chunk, ...]:
    """Raises SplitError if the layers do not fall on the run's stages."""
    return chunks_of(model, split(model, run.layout, options), dense_layers(run, model))


def parameters(run: Run, model: Model) -> Parameters:
    tp, h, mix = run.layout.tp, model.hidden, mix_of(model, moe=False)
    projected, convolved, values = model.linear_widths
    attention = sum(share * _attention_parameters(kind, tp) for share, kind in mix.attention)
    attention += mix.linear * (h * (projected + values) + model.conv_width * convolved) / tp
    matrices = 3 if model.gated_mlp else 2
    mlp = mix.mlp * matrices * h * model.ffn / tp
    if model.layer_pattern:  # its MoE layers have no attention, so that counts as part of the others
        attention, mlp = 0, attention + mlp
    expert = matrices * (model.expert_latent or h) * model.expert_ffn
    return Parameters(
        attention=attention,
        mlp=mlp,
        shared=h * (model.experts + 2 * model.expert_latent) + matrices * h * model.shared_expert_ffn / tp,
        experts=expert * model.experts / (run.layout.ep * run.layout.etp),
        embedding=padded_vocab(run, model) * h / tp,
    )


def _attention_parameters(model: Model, tp: int) -> float:
    h, heads = model.hidden, model.heads
    if not model.kv_lora_rank:
        gates = heads if model.attention_interval else 0
        return h * model.head_dim * (2 * (heads + model.kv_groups) + gates) / tp
    down = h * (model.q_lora_rank + model.kv_lora_rank + model.qk_rope_dim)
    indexer = model.q_lora_rank * model.index_heads * model.index_dim + h * (model.index_dim + model.index_heads)
    up_q = (model.q_lora_rank or h) * (model.qk_nope_dim + model.qk_rope_dim)
    up_kv = model.kv_lora_rank * (model.qk_nope_dim + model.v_head_dim)
    return down + indexer + heads * (up_q + up_kv + model.v_head_dim * h) / tp


class RankParameters:
    """The parameters on one GPU of the pipeline rank that has these chunks."""

    def __init__(self, run: Run, model: Model, options: Options, chunks: Sequence[Chunk]) -> None:
        self.per_layer = per_layer = parameters(run, model)
        mtp = sum(chunk.mtp for chunk in chunks)
        self.dense_layers = sum(chunk.dense for chunk in chunks) + (0 if model.experts else mtp)
        self.moe_layers = sum(chunk.moe for chunk in chunks) + (mtp if model.experts else 0)
        self.layers = self.dense_layers + self.moe_layers

        # A rank with an MTP layer needs the embedding too.
        has_input, has_output = chunks[0].embedding or mtp > 0, chunks[-1].loss
        tables = int(has_input) + int(has_output)
        if model.tied_embeddings:
            tables = min(tables, 1)
        self.tables = per_layer.embedding * tables
        self.linear = (
            self.layers * per_layer.attention + self.dense_layers * per_layer.mlp + self.moe_layers * per_layer.shared
        )
        self.linear += mtp * 2 * model.hidden**2 / run.layout.tp
        self.experts = self.moe_layers * per_layer.experts

        # The ranks that share the state. Experts have data-parallel groups of their own.
        self.copies = max(1, run.dp * run.layout.cp // options.optimizer_instances)
        self.expert_copies = max(1, run.gpus // (run.layout.etp * run.layout.ep * run.layout.pp))
        if run.trains_adapter:
            self.trained = self.shard = self.layers * _adapter_parameters(run, model) / run.layout.tp
        else:
            self.trained = self.linear + self.tables + self.experts
            self.shard = (self.linear + self.tables) / self.copies + self.experts / self.expert_copies
        # Those that this GPU's optimizer updates.
        self.stepped = self.shard if options.distributed_optimizer or options.torch_fsdp2 else self.trained


def _adapter_parameters(run: Run, model: Model) -> float:
    """LoRA's, in one layer. A benchmark adapts only the QKV projection, and train mode all but the experts."""
    if not run.safe_start:
        return lora_rank(run) * 2.5 * model.hidden
    mlp = 0 if model.experts else 2 * model.hidden + 3 * model.ffn
    return lora_rank(run) * (4.5 * model.hidden + mlp)


class Activations:
    """Bytes on one GPU for one microbatch."""

    def __init__(self, run: Run, model: Model, options: Options) -> None:
        self.operators = Operators(run, model, options, model.layers / run.layout.pp)
        self.hidden, self._width = self.operators.hidden, model.expert_latent or model.hidden
        self.gathered = self.operators.tokens * model.hidden * self.operators.plain_bytes
        self._layers = {moe: self.operators.layer(moe=moe) for moe in {False, bool(model.experts)}}

    def layer(self, *, moe: bool, recomputed: tuple[str, ...] = ()) -> float:
        freed = set(recomputed)
        return sum(each.share * each.kept for each in self._layers.get(moe, ()) if freed.isdisjoint(each.modules))

    def operators_of(self, *, moe: bool) -> list[Operator]:
        return self._layers[moe]

    def largest(self, *, moe: bool) -> float:
        return max(each.kept for each in self._layers[moe])

    def dispatch_buffers(self) -> float:
        """The tokens of one MoE layer on their way out and back."""
        return 2 * self.operators.routed * self._width * self.operators.plain_bytes

    def logits(self) -> float:
        return sum(each.kept for each in self.operators.head())
