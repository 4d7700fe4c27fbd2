"""What one layer costs one GPU: its parameters, and the activations that it keeps for the backward pass.

The activations are counted tensor by tensor, as Transformer Engine saves them with fused attention.
"""

import re
from dataclasses import dataclass

from pilothouse.planning.arithmetic import round_up
from pilothouse.planning.options import Options
from pilothouse_pod.formats.run import Model, Run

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


def padded_vocab(run: Run, model: Model) -> int:
    return round_up(model.vocab, 128 * run.layout.tp)


def parameters(run: Run, model: Model) -> Parameters:
    tp, h, heads = run.layout.tp, model.hidden, model.heads
    if model.kv_lora_rank:
        down = h * (model.q_lora_rank + model.kv_lora_rank + model.qk_rope_dim)
        up_q = model.q_lora_rank * (model.qk_nope_dim + model.qk_rope_dim)
        up_kv = model.kv_lora_rank * (model.qk_nope_dim + model.v_head_dim)
        attention = down + heads * (up_q + up_kv + model.v_head_dim * h) / tp
    else:
        attention = 2 * h * model.head_dim * (heads + model.kv_groups) / tp
    matrices = 3 if model.gated_mlp else 2
    return Parameters(
        attention=attention,
        mlp=matrices * h * model.ffn / tp,
        shared=h * model.experts + matrices * h * model.shared_expert_ffn / tp,
        experts=matrices * h * model.expert_ffn * model.experts / (run.layout.ep * run.layout.etp),
        embedding=padded_vocab(run, model) * h / tp,
    )


class Activations:
    """Bytes on one GPU for one microbatch."""

    def __init__(self, run: Run, model: Model, options: Options) -> None:
        self._run, self._model, self._options = run, model, options
        tokens = run.micro_batch_size * run.sequence_length / run.layout.cp
        self._split = tokens / run.layout.tp  # for tensors that TP divides
        self._whole = self._split if run.layout.sequence else tokens  # for those that only sequence parallelism does
        self._plain = 4 if run.precision == "fp32" else 2
        # A product keeps its input only for the weight's gradient, which a frozen weight does not have.
        self._operand = 0 if run.task == "lora" else OPERAND_BYTES[run.precision]
        self.hidden = self._whole * model.hidden * self._plain  # what passes from layer to layer

    def layer(self, *, moe: bool, recomputed: tuple[str, ...] = ()) -> float:
        model = self._model
        # Each half of the layer keeps the input of its norm, the norm's output, and a dropout mask.
        normed = 0 if "layernorm" in recomputed else self._operand
        kept = 2 * (self.hidden + self._whole * model.hidden * (normed + self._options.dropout))
        if self._run.task == "lora":
            kept += self.hidden  # the adapter's input
        kept += self._attention(recomputed)
        if moe:
            return kept + (0 if "moe" in recomputed else self._moe(recomputed))
        return kept + (0 if "mlp" in recomputed else self._split * self._mlp(model.ffn))

    def _attention(self, recomputed: tuple[str, ...]) -> float:
        model, plain = self._model, self._plain
        if model.kv_lora_rank:
            latents = self._whole * (model.q_lora_rank + model.kv_lora_rank) * (plain + self._operand)
            output = model.heads * model.v_head_dim
            inputs = 2 * model.heads * (model.qk_nope_dim + model.qk_rope_dim) + output
            inputs = 0 if "mla_up_proj" in recomputed else inputs
        else:
            latents, output = 0, model.heads * model.head_dim
            keys = max(model.kv_groups, self._run.layout.tp) * model.head_dim
            # Qwen normalises queries and keys, and so keeps them before and after.
            inputs = output + 2 * keys + (output + keys if model.family == "qwen" else 0)
        # The kernel keeps its output. In BF16 the projection keeps that same tensor, and otherwise a quantized copy.
        copy = self._operand if self._operand < plain else 0
        kept_output = self._operand if "core_attn" in recomputed else plain + copy
        return latents + self._split * (inputs * plain + output * kept_output)

    def _mlp(self, width: int, *, keeps_activation: bool = True) -> float:
        """For one token: the input and the output of the activation function."""
        stored = 1 if self._options.fp8_activation_input else self._plain
        return width * ((2 if self._model.gated_mlp else 1) * stored + (self._operand if keeps_activation else 0))

    def _moe(self, recomputed: tuple[str, ...]) -> float:
        """With even routing a rank receives as many tokens as it sends, and with ETP a part of ETP times as many."""
        model = self._model
        router = self.hidden + self._whole * model.experts * 4
        expert = self._run.layout.etp * model.hidden * self._operand
        expert += self._mlp(model.expert_ffn, keeps_activation="moe_act" not in recomputed)
        shared = 0 if "shared_experts" in recomputed else self._mlp(model.shared_expert_ffn)
        return router + self._split * (model.topk * expert + shared)

    def dispatch_buffers(self) -> float:
        """The tokens of one MoE layer on their way out and back."""
        return 2 * self._split * self._model.topk * self._run.layout.etp * self._model.hidden * self._plain

    def logits(self) -> float:
        """Megatron's own cross-entropy keeps an FP32 softmax beside the logits."""
        each = self._plain if self._options.in_place_loss else self._plain + 4
        return self._split * padded_vocab(self._run, self._model) * each
