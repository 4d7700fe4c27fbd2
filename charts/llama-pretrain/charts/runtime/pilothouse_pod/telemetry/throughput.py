"""From step times to throughput. The pod's summary and `pilothouse report` both use this, so they agree.

FLOPs are counted as Megatron-Bridge counts them, so that figures compare with NVIDIA's.
"""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse_pod.spec.run import Model, Run

WARM_UP_STEPS = 10
_VOCAB_DIVISOR = 128


def flops_per_token(run: Run) -> float | None:
    """None if the run names no model or sequence length, or the model has layers that we cannot count."""
    model, length = run.model, run.sequence_length
    if model is None or not model.modelled or length <= 0:
        return None
    multiple = _VOCAB_DIVISOR * max(run.layout.tp, 1)
    logits = model.hidden * math.ceil(model.vocab / multiple) * multiple
    moe_layers = min(model.moe_layers, model.layers)
    matrices = 3 if model.gated_mlp else 2
    dense = matrices * model.hidden * model.ffn
    sparse = matrices * (model.expert_latent or model.hidden) * model.topk * model.expert_ffn
    sparse += model.hidden * (matrices * model.shared_expert_ffn + 2 * model.expert_latent)
    dense_layers = model.layer_pattern.count("-") if model.layer_pattern else model.layers - moe_layers
    # A multi-token-prediction layer is a copy of the last layer, with a projection, norms and logits of its own.
    mtp = (sparse if moe_layers else dense) + 2 * model.hidden**2 + 3 * model.hidden + logits
    weights = moe_layers * sparse + dense_layers * dense + model.linear_layers * _linear_layer(model)
    weights += model.mtp_layers * mtp + logits

    windowed = min(model.window_layers, model.layers)
    full, wide = model.attention_layers + model.mtp_layers - windowed, global_attention(model)
    weights += windowed * _projections(model) + full * _projections(wide)
    window_span = 2 * model.window - model.window * (model.window - 1) / length if 0 < model.window < length else length
    scores = _score_width(wide) * full * length + _score_width(model) * windowed * window_span
    # LoRA freezes the weights, so the half of their backward pass that gives their gradients is left out.
    return (4 if run.trains_adapter else 6) * weights + 6 * scores


def global_attention(model: Model) -> Model:
    """The model as if all its attention were that of the layers without a window."""
    head_dim, groups = model.global_head_dim or model.head_dim, model.global_kv_groups or model.kv_groups
    return dataclasses.replace(model, head_dim=head_dim, kv_groups=groups, window_layers=0)


def scan_products(model: Model) -> float:
    """Multiply-adds of one token for each element of a linear layer's state."""
    return 3.5 if model.layer_pattern else 4


def _linear_layer(model: Model) -> float:
    projected, convolved, values = model.linear_widths
    scan = scan_products(model) * values * model.linear_key_dim
    return model.hidden * (projected + values) + model.conv_width * convolved + scan


def _projections(model: Model) -> int:
    """Multiply-adds of one token in one layer's attention weights."""
    if not model.kv_lora_rank:
        gates = model.heads if model.attention_interval else 0
        return model.hidden * model.head_dim * (2 * (model.heads + model.kv_groups) + gates)
    query_width = model.heads * (model.qk_nope_dim + model.qk_rope_dim)
    query = model.q_lora_rank * (model.hidden + query_width + 1) if model.q_lora_rank else model.hidden * query_width
    key_value = model.kv_lora_rank * (model.hidden + model.heads * (model.qk_nope_dim + model.v_head_dim) + 1)
    return query + key_value + model.hidden * (model.qk_rope_dim + model.heads * model.v_head_dim)


def _score_width(model: Model) -> float:
    """Multiply-adds of one token for each position of the sequence, of which the causal mask leaves half."""
    if model.kv_lora_rank:
        return model.heads * (model.qk_nope_dim + model.qk_rope_dim + model.v_head_dim) / 2
    return model.heads * model.head_dim


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Each figure is None where something that it needs is unknown."""

    step_time_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None  # 0 to 1


def warm_up(steps: int) -> int:
    """How many of an attempt's first steps to leave out: they compile kernels, capture graphs and open connections."""
    return min(WARM_UP_STEPS, max(1, steps // 2))


def peak_tflops(run: Run) -> float | None:
    """The platform's dense peak for the run's precision."""
    kind = next((kind for kind in ("bf16", "fp8", "fp4") if kind in run.precision), "")
    return run.platform.peak_tflops.get(kind) or None


def speed(run: Run | None, steady_times_s: Sequence[float], batch: int | None = None) -> Speed:
    """The figures at the median step time. `batch` is the global batch size that the trainer logged, if it did."""
    if not steady_times_s:
        return Speed()
    seconds = statistics.median(steady_times_s)
    tokens = (batch or run.global_batch_size) * run.sequence_length if run else 0
    # DPO's sequences are only as long as their pairs, and the trainer does not say how long that is.
    if run is None or tokens <= 0 or run.gpus <= 0 or run.task == "dpo":
        return Speed(step_time_s=seconds)
    rate = tokens / seconds / run.gpus
    flops, peak = flops_per_token(run), peak_tflops(run)
    tflops = rate * flops / 1e12 if flops else None
    mfu = tflops / peak if tflops and peak else None
    return Speed(step_time_s=seconds, tokens_per_s_per_gpu=rate, tflops_per_gpu=tflops, mfu=mfu)


def figure(value: float) -> str:
    """A number as reports print it: whole from 100 up, and with four significant digits below that."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"


def speed_rows(figures: Speed) -> list[tuple[str, str]]:
    rows = [
        ("Step time", figures.step_time_s, " s"),
        ("Tokens/s/GPU", figures.tokens_per_s_per_gpu, ""),
        ("TFLOP/s/GPU", figures.tflops_per_gpu, ""),
    ]
    known = [(name, figure(value) + unit) for name, value, unit in rows if value is not None]
    return known if figures.mfu is None else [*known, ("MFU", f"{figures.mfu:.1%}")]


def describe(run: Run) -> str:
    """What was trained, and on what, in one line."""
    what = f"{run.model.name} {run.task} {run.precision}".strip() if run.model else f"{run.engine} engine"
    local = run.embedded or not run.platform.accelerator
    unit = "local rank" if local else f"{run.platform.gpu_name} GPU"
    plural = "" if run.gpus == 1 else "s"
    layout = f", {run.layout.label()}" if run.model else ""
    return f"{what} on {run.gpus} {unit}{plural}{layout}"
