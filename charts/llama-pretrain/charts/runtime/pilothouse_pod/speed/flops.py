"""Model FLOPs, counted as Megatron-Bridge counts them, so that figures compare with NVIDIA's.

A multiply-add is 2 FLOPs, and the backward pass costs twice the forward one. Recomputation is not counted.
"""

from pilothouse_pod.formats.run import Model, Run

_VOCAB_DIVISOR = 128


def flops_per_token(run: Run) -> float | None:
    """None if the run names no model or sequence length, or the model has layers that we cannot count."""
    model, length = run.model, run.sequence_length
    if model is None or not model.modelled or length <= 0:
        return None
    multiple = _VOCAB_DIVISOR * max(run.layout.tp, 1)
    logits = model.hidden * -(-model.vocab // multiple) * multiple
    moe_layers = min(model.moe_layers, model.layers)
    matrices = 3 if model.gated_mlp else 2
    dense = matrices * model.hidden * model.ffn
    sparse = matrices * model.hidden * (model.topk * model.expert_ffn + model.shared_expert_ffn)
    depth = model.layers + model.mtp_layers
    # A multi-token-prediction layer is a copy of the last layer, with a projection, norms and logits of its own.
    mtp = (sparse if moe_layers else dense) + 2 * model.hidden**2 + 3 * model.hidden + logits
    weights = depth * _projections(model) + moe_layers * sparse + (model.layers - moe_layers) * dense
    weights += model.mtp_layers * mtp + logits

    windowed = min(model.window_layers, model.layers) if 0 < model.window < length else 0
    window_span = 2 * model.window - model.window * (model.window - 1) / length
    scores = _score_width(model) * ((depth - windowed) * length + windowed * window_span)
    # LoRA freezes the weights, so the half of their backward pass that gives their gradients is left out.
    return (4 if run.task == "lora" else 6) * weights + 6 * scores


def _projections(model: Model) -> int:
    """Multiply-adds of one token in one layer's attention weights."""
    if not model.kv_lora_rank:
        return 2 * model.hidden * model.head_dim * (model.heads + model.kv_groups)
    query_width = model.heads * (model.qk_nope_dim + model.qk_rope_dim)
    query = model.q_lora_rank * (model.hidden + query_width + 1) if model.q_lora_rank else model.hidden * query_width
    key_value = model.kv_lora_rank * (model.hidden + model.heads * (model.qk_nope_dim + model.v_head_dim) + 1)
    return query + key_value + model.hidden * (model.qk_rope_dim + model.heads * model.v_head_dim)


def _score_width(model: Model) -> float:
    """Multiply-adds of one token for each position of the sequence, of which the causal mask leaves half."""
    if model.kv_lora_rank:
        return model.heads * (model.qk_nope_dim + model.qk_rope_dim + model.v_head_dim) / 2
    return model.heads * model.head_dim
