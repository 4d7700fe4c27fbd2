"""A model of one step's time: computation, the pipeline's bubble, and the communication that is not hidden.

Its constants are round assumptions, not fits. Only ratios of its results are used: between two layouts to rank them,
and between a layout and a published run to estimate throughput.
"""

from dataclasses import dataclass

from pilothouse.planning import pipeline
from pilothouse.planning.cost import layers
from pilothouse.planning.options import Options, options_of
from pilothouse.planning.placement import Placement, place
from pilothouse.values.tables import link_speeds
from pilothouse_pod.formats.run import Model, Run
from pilothouse_pod.speed.flops import flops_per_token

# Sustained FLOP/s as a multiple of the BF16 peak. Attention and the norms do not speed up with the products.
_SUSTAINED = {"fp32": 0.1, "bf16": 0.7, "nvfp4": 1.5}
_SUSTAINED_FP8 = 1.0
_HALF_SPEED_ROWS = 256  # a matrix product over this many tokens runs at half speed
_EXPOSED = 0.5  # the share of a transfer that computation does not hide
_EXPOSED_INTERLEAVED = 0.1
_HOP_S = 100e-6  # handing a microbatch to the next pipeline stage, before any byte moves
_HOST_BYTES_PER_S = 100e9  # offloaded activations, out and back
# Recomputing a module repeats this share of a layer's forward pass.
_MODULE_SHARE = {"mlp": 0.7, "moe": 0.5, "shared_experts": 0.1, "core_attn": 0.1, "mla_up_proj": 0.1}


@dataclass(frozen=True, kw_only=True)
class StepCost:
    compute_s: float
    communication_s: float
    bubble_s: float
    tokens_per_gpu: float

    @property
    def total_s(self) -> float:
        return self.compute_s + self.communication_s + self.bubble_s

    @property
    def rate(self) -> float:
        return self.tokens_per_gpu / self.total_s


def step_cost(run: Run, model: Model) -> StepCost:
    """The run must keep the size rules."""
    layout, options = run.layout, options_of(run, model)
    links = _Links(run, place(run))
    chunks = pipeline.chunks_of(model, pipeline.split(model, layout, options), layers.dense_layers(run, model))
    microbatches = run.global_batch_size / (run.micro_batch_size * run.dp)
    compute = _compute_s(run, model, options, chunks)
    exchange = _microbatch_exchange_s(run, model, options, links)
    return StepCost(
        compute_s=microbatches * compute,
        communication_s=microbatches * exchange + _gradient_exchange_s(run, model, options, links, microbatches),
        bubble_s=(layout.pp - 1) / layout.vp * (compute + exchange),
        tokens_per_gpu=run.global_batch_size * run.sequence_length / run.gpus,
    )


class _Links:
    def __init__(self, run: Run, placement: Placement) -> None:
        self._nvlink, self._network = link_speeds(run.platform.name)
        self._placement = placement

    def _members_on_nvlink(self, size: int, stride: int) -> int:
        return max(1, min(size, self._placement.nvlink_gpus // stride))

    def ring_s(self, size: int, stride: int, payload: float) -> float:
        """An all-gather or reduce-scatter. The members of one NVLink domain pool their NICs."""
        speed = self._nvlink
        if self._placement.leaves_nvlink(size, stride):
            speed = min(speed, self._network * self._members_on_nvlink(size, stride))
        return payload * (size - 1) / size / speed

    def all_to_all_s(self, size: int, payload: float, copies: int, *, once_per_domain: bool) -> float:
        """Each token goes to `copies` ranks. DeepEP and HybridEP send it once to a domain, and spread it there."""
        domains = size / self._members_on_nvlink(size, 1)
        remote = (domains - 1) * (1 - (1 - 1 / domains) ** copies if once_per_domain else copies / domains)
        return payload * (copies * (size - 1) / size / self._nvlink + remote / self._network)

    def send_s(self, name: str, payload: float) -> float:
        group = self._placement.group(name)
        return payload / (self._network if group.crosses_nvlink else self._nvlink) if group else 0


def _compute_s(run: Run, model: Model, options: Options, chunks: tuple[pipeline.Chunk, ...]) -> float:
    """One microbatch on the busiest pipeline rank."""
    layout = run.layout
    rows = run.micro_batch_size * run.sequence_length / layout.cp
    per_token = flops_per_token(run) or 6.0 * model.active_params
    head = min((4 if run.task == "lora" else 6) * model.vocab * model.hidden, per_token / (2 + model.mtp_layers))
    layer = (per_token - head * (1 + model.mtp_layers)) / (model.layers + model.mtp_layers)
    slowdown = 1 + _HALF_SPEED_ROWS / rows
    if model.experts:
        # About half of a MoE layer's work is in its experts, each of which sees only its own tokens.
        expert_rows = rows / layout.tp * model.topk * layout.ep * layout.etp / model.experts
        slowdown = (slowdown + 1 + _HALF_SPEED_ROWS / expert_rows) / 2
    modules = sum(_MODULE_SHARE.get(name, 0.02) for name in options.recompute_modules if name != "mlp")
    dense_modules = modules + ("mlp" in options.recompute_modules) * _MODULE_SHARE["mlp"]
    loads = [0.0] * layout.pp
    for index, chunk in enumerate(chunks):
        count = chunk.dense + chunk.moe
        repeated = chunk.dense * dense_modules + chunk.moe * modules
        if options.recompute == "full":
            repeated = count if options.recompute_method == "uniform" else min(count, options.recompute_layers)
        # The forward pass is a third of the work.
        loads[index % layout.pp] += (count + chunk.mtp + repeated / 3) * layer + (chunk.loss + chunk.mtp) * head
    speed = run.platform.peak_tflops.get("bf16", 1) * 1e12 * _SUSTAINED.get(run.precision, _SUSTAINED_FP8)
    return max(loads) * rows / layout.tp * slowdown / speed


def _microbatch_exchange_s(run: Run, model: Model, options: Options, links: _Links) -> float:
    layout = run.layout
    tokens = run.micro_batch_size * run.sequence_length / layout.cp
    hidden = tokens * model.hidden * 2
    # Attention and the MLP each gather and scatter the hidden states, forwards and backwards.
    tp = 8 * links.ring_s(layout.tp, 1, hidden)
    # Keys and values go round the ring forwards and backwards, and their gradients once.
    kv = 2 * model.kv_groups * model.head_dim or model.heads * (
        model.qk_nope_dim + model.qk_rope_dim + model.v_head_dim
    )
    cp = 3 * (layout.cp - 1) * (links.send_s("CP", tokens * kv * 2 / layout.tp) + _HOP_S)
    group, copies = layout.ep * layout.etp, model.topk * layout.etp
    ep = 4 * links.all_to_all_s(group, hidden / layout.tp, copies, once_per_domain=bool(run.tuning.dispatcher))
    ep *= (_EXPOSED if options.a2a_overlap else 1) * min(model.moe_layers, model.layers) / layout.pp
    pp = 2 * layout.vp * (links.send_s("PP", hidden / layout.tp) + _HOP_S) if layout.pp > 1 else 0
    # Megatron overlaps the pipeline's transfers with computation only in the interleaved schedule.
    pp *= _EXPOSED_INTERLEAVED if layout.vp > 1 else 1
    offload = options.offload_layers * hidden / layout.tp / _HOST_BYTES_PER_S
    return _EXPOSED * (tp + cp) * model.layers / layout.pp + pp + ep + offload


def _gradient_exchange_s(run: Run, model: Model, options: Options, links: _Links, microbatches: float) -> float:
    if run.task == "lora":
        return 0
    layout, each, dense = run.layout, layers.parameters(run, model), layers.dense_layers(run, model)
    moe = model.layers - dense
    common = (model.layers * each.attention + dense * each.mlp + moe * each.shared + 2 * each.embedding) / layout.pp
    expert_group = layout.ep * layout.etp
    one_byte_s = links.ring_s(run.dp * layout.cp, layout.tp, common) + links.ring_s(
        max(1, run.gpus // (expert_group * layout.pp)), expert_group, moe * each.experts / layout.pp
    )
    if options.fsdp or options.torch_fsdp2:
        # Every microbatch gathers the weights twice and scatters their gradients, layer by layer and so better hidden.
        weight = layers.OPERAND_BYTES[run.precision]
        return _EXPOSED**2 * microbatches * (2 * weight + options.grad_bytes) * one_byte_s
    return _EXPOSED * (2 + options.grad_bytes) * one_byte_s
