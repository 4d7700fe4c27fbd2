"""The operators of one microbatch on one GPU: what each computes, moves, launches and keeps for the backward pass.

Time and memory both follow from these lists. They are Transformer Engine's operators, with fused attention where
Megatron has it. Where layers differ in their attention, the list is that of their mean.
"""

import dataclasses
import math
from typing import NamedTuple

from pilothouse.planning.arithmetic import round_up
from pilothouse.planning.options import Options
from pilothouse_pod.spec.run import Model, Run
from pilothouse_pod.telemetry.throughput import global_attention, scan_products

# Bytes for one element of a matrix product's operand. MXFP8 adds a scale byte to 32 elements, NVFP4 to 16.
OPERAND_BYTES = {
    "fp32": 4,
    "bf16": 2,
    "fp8_cs": 1,
    "fp8_ds": 1,
    "fp8_sc": 1,
    "fp8_mx": 1 + 1 / 32,
    "nvfp4": 0.5 + 1 / 16,
}
_LOAD_SPREAD = 0.25  # assumed: with real routing, the standard deviation of an expert's tokens over their mean
_DELTA_CHUNK, _MAMBA_CHUNK = 64, 128  # the tokens between two states that a scan's kernels write to memory


class Product(NamedTuple):
    """`weights` products of `rows` tokens by a weight of `inputs` x `outputs`."""

    rows: float
    inputs: float
    outputs: float
    weights: int = 1
    quantized: bool = True  # if the run's precision is


class Scores(NamedTuple):
    """Attention, in which each of the `queries` meets `keys` keys."""

    queries: float
    keys: float
    width: int  # of a key and a value together
    parts: int  # the kernels in a row that see a query


class Operator(NamedTuple):
    """Its forward pass. A tensor is counted under the operator that makes it."""

    scope: str  # the CUDA graph scope that captures it
    calls: float  # the host's work, where a linear layer in BF16 is 1
    modules: tuple[str, ...] = ()  # recomputing any of these repeats it, and frees what it keeps
    kept: float = 0.0  # bytes
    moved: float = 0.0  # bytes read and written, apart from a product's operands
    product: Product | None = None
    scores: Scores | None = None
    share: float = 1.0  # of the layers of its kind, those that have it


class Mix(NamedTuple):
    """What one kind of layer has, as shares of such layers."""

    attention: list[tuple[float, Model]]  # each with the model that has only such attention
    linear: float  # Gated DeltaNet or Mamba
    mlp: float  # a dense one


def mix_of(model: Model, *, moe: bool) -> Mix:
    if model.layer_pattern and moe:
        return Mix([], 0, 0)
    if model.layer_pattern:
        others = model.layer_pattern.replace("E", "")
        attention, linear, mlp = (others.count(letter) / len(others) for letter in "*M-")
        return Mix([(attention, model)], linear, mlp)
    linear, mlp = model.linear_layers / model.layers, 0 if moe else 1
    if model.global_head_dim:
        windowed = min(model.window_layers / model.layers, 1)
        local = dataclasses.replace(model, window_layers=model.layers)
        return Mix([(windowed, local), (1 - windowed, global_attention(model))], linear, mlp)
    return Mix([(1 - linear, model)], linear, mlp)


def _in_share(share: float, operators: list[Operator]) -> list[Operator]:
    if share == 1:
        return operators
    return [each._replace(share=share) for each in operators if share]


def captured_scopes(run: Run, options: Options) -> set[str]:
    """Those that run inside CUDA graphs."""
    scopes = {"attn", "mamba", "mlp", "moe", "moe_router", "moe_preprocess"}
    if options.graphs == "iteration":
        return {*scopes, ""}
    return set(run.tuning.graph_scope or scopes) if options.graphs else set()


def padded_vocab(run: Run, model: Model) -> int:
    return round_up(model.vocab, 128 * run.layout.tp)


class Operators:
    def __init__(self, run: Run, model: Model, options: Options, layers: float = 1) -> None:
        """Uneven routing evens out over `layers` layers, where only their sum matters."""
        self._run, self._model, self._options = run, model, options
        layout = run.layout
        self.tokens = run.micro_batch_size * run.sequence_length / layout.cp
        self._own_tokens = self.tokens / layout.tp if layout.sequence else self.tokens  # outside the TP region
        self.plain_bytes = 4 if run.precision == "fp32" else 2  # of an element that is not quantized
        self.operand_bytes = OPERAND_BYTES[run.precision]
        # A product keeps its input only for the weight's gradient, which a frozen weight does not have.
        self._saved_bytes = 0 if run.trains_adapter else self.operand_bytes
        self.hidden = self._own_tokens * model.hidden * self.plain_bytes  # the bytes that pass from layer to layer
        self.local_experts = model.experts // layout.ep
        # Every rank waits for the one with the most tokens: the expected largest of EP normal draws.
        spread = _LOAD_SPREAD / math.sqrt(max(self.local_experts * layers, 1)) if options.real_routing else 0
        self.imbalance = 1 + spread * math.sqrt(2 * math.log(layout.ep))
        self.routed = self.tokens / layout.tp * model.topk * layout.etp * self.imbalance  # tokens for a rank's experts

    def layer(self, *, moe: bool) -> list[Operator]:
        mix, found = mix_of(self._model, moe=moe), []
        for share, model in mix.attention:
            found += _in_share(share, [*self._residual("attn"), *self._attention(model)])
        if mix.linear:
            found += _in_share(mix.linear, self._linear_attention())
        if moe:
            return [*found, *self._residual("moe_router"), *self._moe()]
        return found + _in_share(mix.mlp, [*self._residual("mlp"), *self._mlp("mlp", ("mlp",), self._model.ffn)])

    def head(self) -> list[Operator]:
        """The last norm, the logits and the loss. Megatron's own cross-entropy keeps an FP32 softmax."""
        model, fused = self._model, self._options.in_place_loss
        width = padded_vocab(self._run, model) / self._run.layout.tp
        logits = self.tokens * width
        product = Product(self.tokens, model.hidden, width, quantized=False)
        capping = Operator("", 1.5, kept=logits * self.plain_bytes, moved=6 * logits * self.plain_bytes)
        return [
            Operator("", 0.5, moved=2 * self.hidden),
            Operator("", 1, kept=logits * self.plain_bytes, product=product),
            *([capping] if model.family in ("gemma2", "gemma4") else []),
            Operator("", 3, kept=0 if fused else 4 * logits, moved=logits * (2 * self.plain_bytes if fused else 24)),
        ]

    def _linear(self, scope: str, modules: tuple[str, ...], product: Product, kept: float = 0.0) -> Operator:
        """A quantized product first finds its input's scale, and casts it by rows and by columns."""
        if self.operand_bytes >= self.plain_bytes:
            return Operator(scope, 1, modules, kept, 0, product)
        return Operator(scope, 1.5, modules, kept, product.rows * product.weights * product.inputs * 5, product)

    def _residual(self, scope: str) -> list[Operator]:
        """Around each half of a layer: the sum that is its input, with a dropout mask, and the norm."""
        elements = self._own_tokens * self._model.hidden
        mask = elements if self._options.dropout else 0
        adapter = self.hidden if self._run.trains_adapter and scope == "attn" else 0
        return [
            Operator(scope, 0.5, (), self.hidden + mask + adapter, 3 * self.hidden),
            Operator(scope, 0.5, ("layernorm",), elements * self._saved_bytes, 2 * self.hidden),
            *([Operator(scope, 0.5, (), self.hidden, 2 * self.hidden)] if self._model.post_norms else []),
        ]

    def _attention(self, model: Model) -> list[Operator]:
        run, plain = self._run, self.plain_bytes
        heads = model.heads / run.layout.tp
        if model.kv_lora_rank:
            key, value, before = model.qk_nope_dim + model.qk_rope_dim, model.v_head_dim, self._latent_projections()
        else:
            key, value, before = model.head_dim, model.head_dim, self._projections(model)
        # The causal mask leaves half of the keys.
        windowed = min(model.window_layers, model.layers) / model.layers
        keys = (1 - windowed) * run.sequence_length / 2 + windowed * min(model.window, run.sequence_length / 2)
        scores = Scores(self.tokens * heads, keys, key + value, run.layout.cp)
        output = self.tokens * heads * value
        # The kernel keeps its output. In BF16 the projection keeps that same tensor, and otherwise a quantized copy.
        copies = 1 if self._saved_bytes < plain else 0
        if run.layout.cp > 1:
            copies += 1
        calls = 2 + 2 * (run.layout.cp - 1)
        core = [Operator("attn", calls, ("core_attn",), copies * output * plain, scores=scores)]
        if model.unfused_attention:
            core = self._unfused_attention(scores._replace(keys=run.sequence_length))
        if model.attention_interval:  # the gate keeps attention's output
            core.append(Operator("attn", 0.5, (), output * plain, 3 * output * plain))
        return [
            *before,
            *core,
            self._linear("attn", (), Product(self.tokens, heads * value, model.hidden), output * self._saved_bytes),
        ]

    def _unfused_attention(self, scores: Scores) -> list[Operator]:
        """No mask saves any work, and each step reads and writes every score."""
        model, core, count = self._model, ("core_attn",), scores.queries * scores.keys
        if not model.index_heads:  # in BF16: two products, three steps of capping, and the softmax
            return [Operator("attn", 4, core, 4 * count, 20 * count, scores=scores)]
        # In FP32: two products, a scale, a mask, the softmax and a cast. The indexer's loss does most of it again.
        keys = scores._replace(width=model.qk_nope_dim + model.qk_rope_dim)
        index = Scores(self.tokens * model.index_heads, scores.keys, model.index_dim, 1)  # whole on every TP rank
        queries = Product(self.tokens, model.q_lora_rank, model.index_heads * model.index_dim)
        return [
            self._linear("attn", core, queries, self.tokens * queries.outputs * self.plain_bytes),
            self._linear("attn", core, Product(self.tokens, model.hidden, model.index_dim + model.index_heads)),
            Operator("attn", 8, core, moved=24 * index.queries * index.keys, scores=index),
            Operator("attn", 6, core, moved=32 * count, scores=keys),
            Operator("attn", 6, core, 6 * count, 36 * count, scores=scores),
        ]

    def _linear_attention(self) -> list[Operator]:
        """Gated DeltaNet or Mamba: a projection, a short convolution, a scan by chunks, a gated norm, a projection."""
        model, tp, plain = self._model, self._run.layout.tp, self.plain_bytes
        projected, convolved, values = (self.tokens * width / tp for width in model.linear_widths)
        if model.layer_pattern:  # Mamba's kernel keeps only its input and output, and has FP32 states
            scope, between, states = "mamba", 0.0, 4 * values * model.linear_key_dim / _MAMBA_CHUNK
        else:  # each value head gets its own copy of the queries and keys, and a triangle for each chunk
            scope, states = "attn", plain * values * model.linear_key_dim / _DELTA_CHUNK
            between = (
                convolved + values + self.tokens * model.linear_heads / tp * (2 * model.linear_key_dim + _DELTA_CHUNK)
            )
        scan = Product(self.tokens, model.linear_key_dim, scan_products(model) * values / self.tokens, quantized=False)
        return [
            *self._residual(scope),
            self._linear(scope, (), Product(self.tokens, model.hidden, projected / self.tokens), projected * plain),
            Operator(scope, 2, (), between * plain, 2 * (convolved + between) * plain),
            Operator(scope, 5, (), values * plain, 4 * states + 2 * (convolved + between) * plain, scan),
            Operator(scope, 1, (), values * self._saved_bytes, 3 * values * plain),
            self._linear(scope, (), Product(self.tokens, values / self.tokens, model.hidden)),
        ]

    def _projections(self, model: Model) -> list[Operator]:
        tp = self._run.layout.tp
        queries, keys = model.heads * model.head_dim / tp, max(model.kv_groups / tp, 1) * model.head_dim
        rotated = self.tokens * (queries + keys) * self.plain_bytes
        gates = queries if model.attention_interval else 0
        product = Product(self.tokens, model.hidden, queries + gates + 2 * keys)
        found = [self._linear("attn", (), product, self.tokens * product.outputs * self.plain_bytes)]
        if model.family in ("qwen", "gemma3", "gemma4"):  # which normalise queries and keys, and so keep them twice
            found.append(Operator("attn", 1, (), rotated, 2 * rotated))
        if model.family not in ("gpt3", "nemotronh"):  # RoPE
            found.append(Operator("attn", 1, moved=2 * rotated))
        return found

    def _latent_projections(self) -> list[Operator]:
        model, up = self._model, ("mla_up_proj",)
        heads, latents = model.heads / self._run.layout.tp, model.q_lora_rank + model.kv_lora_rank
        key = model.qk_nope_dim + model.qk_rope_dim
        inputs = self.tokens * heads * (2 * key + model.v_head_dim) * self.plain_bytes
        down = Product(self._own_tokens, model.hidden, latents + model.qk_rope_dim)
        values = Product(self.tokens, model.kv_lora_rank, heads * (model.qk_nope_dim + model.v_head_dim))
        return [
            self._linear("attn", (), down, self._own_tokens * latents * (self.plain_bytes + self._saved_bytes)),
            Operator("attn", 2, moved=2 * self._own_tokens * latents * self.plain_bytes),
            self._linear("attn", up, Product(self.tokens, model.q_lora_rank or model.hidden, heads * key)),
            self._linear("attn", up, values),
            Operator("attn", 1.5, up, inputs, 1.5 * inputs),  # rotates, and puts the keys together
        ]

    def _mlp(self, scope: str, modules: tuple[str, ...], width: float) -> list[Operator]:
        up = Product(self.tokens, self._model.hidden, width / self._run.layout.tp)
        return self._feed_forward(scope, modules, modules, up)

    def _feed_forward(
        self, scope: str, modules: tuple[str, ...], activation_modules: tuple[str, ...], up: Product
    ) -> list[Operator]:
        gates = 2 if self._model.gated_mlp else 1
        elements = up.rows * up.weights * up.outputs
        stored = 1 if self._options.fp8_activation_input else self.plain_bytes
        return [
            self._linear(scope, modules, up._replace(outputs=gates * up.outputs), gates * elements * stored),
            Operator(
                scope, 0.5, activation_modules, elements * self._saved_bytes, (gates + 1) * elements * self.plain_bytes
            ),
            self._linear(scope, modules, up._replace(inputs=up.outputs, outputs=up.inputs)),
        ]

    def _moe(self) -> list[Operator]:
        run, model, moe = self._run, self._model, ("moe",)
        width = model.expert_latent or model.hidden
        scores, routed = self._own_tokens * model.experts * 4, self.routed * width
        up = Product(self.routed / self.local_experts, width, model.expert_ffn / run.layout.etp, self.local_experts)
        experts = self._feed_forward("moe", moe, (*moe, "moe_act"), up)
        if self._options.fused_experts:  # the activation and its cast happen inside the products' kernels
            experts = [experts[0], *(each._replace(moved=0, calls=0) for each in experts[1:])]
        if model.linear_biases:  # which Megatron adds expert by expert, weighs, and joins again
            experts.append(Operator("moe", 2, moe, moved=8 * routed * self.plain_bytes))
        # Tokens are sorted by expert on arrival, and for the plain all-to-all also by rank before they leave.
        sorts = 1 if run.tuning.dispatcher or run.layout.ep == 1 else 2
        sorting = Operator("moe", 2 * sorts, moe, moved=2 * sorts * routed * self.plain_bytes)
        router = Product(self._own_tokens, model.hidden, model.experts, quantized=False)
        shared = self._mlp("moe_router", (*moe, "shared_experts"), model.shared_expert_ffn)
        down, back = Product(self._own_tokens, model.hidden, width), Product(self._own_tokens, width, model.hidden)
        latent = [
            self._linear("moe_router", moe, one, one.rows * one.inputs * self._saved_bytes) for one in (down, back)
        ]
        return [
            Operator("moe_router", 3, moe, self.hidden + scores, self.hidden + 8 * scores, router),
            Operator("moe_preprocess", 2, moe, moved=2 * scores),
            sorting._replace(kept=routed * self._saved_bytes),
            *experts,
            sorting,
            *(latent if model.expert_latent else ()),
            *(shared if model.shared_expert_ffn else ()),
        ]
