"""The time of a layer's forward and backward pass: on the GPU, on the links and on the host."""

from collections.abc import Iterable
from typing import NamedTuple

from pilothouse.planning.cost.constants import Constants
from pilothouse.planning.cost.links import Links, Transfer, machine_of
from pilothouse.planning.cost.operators import OPERAND_BYTES, Operator, Operators, captured_scopes, mix_of
from pilothouse.planning.options import Options
from pilothouse_pod.spec.run import Model, Run

_TILE = 128  # a matrix product's widths are rounded up to whole tiles
_SHARPNESS = 6  # the p of a p-norm: the larger, the more fully computation hides a transfer of about its length


class Seconds(NamedTuple):
    total: float
    communication: float  # of the total, what the GPU waits for links
    host: float  # of the total, what the GPU waits for the host


def overlapped_s(first: float, second: float, sharpness: float = _SHARPNESS) -> float:
    """The time of two things that run side by side. When they are close, each holds the other up a little."""
    return float((first**sharpness + second**sharpness) ** (1 / sharpness))


def _tiled(width: float) -> float:
    return -(-width // _TILE) * _TILE


def _number_format(precision: str) -> str:
    """The name of a precision's peak in platforms.yaml, and of its constant."""
    if precision == "nvfp4":
        return "fp4"
    return "fp8" if precision.startswith("fp8") else "bf16"


def _key_and_value_width(model: Model, tp: int) -> int:
    if model.kv_lora_rank:
        return model.heads * (model.qk_nope_dim + model.qk_rope_dim + model.v_head_dim)
    return 2 * max(model.kv_groups, tp) * model.head_dim


def transfer_s(transfer: Transfer, constants: Constants, speed: float = 1.0) -> float:
    nvlink_s, network_s, calls, hops = transfer
    moving_s = max(nvlink_s / constants.nvlink / speed, network_s / constants.network)
    return moving_s + calls * constants.collective_s + hops * constants.hop_s


class Pass:
    """The work of a layer's forward or backward pass. Only `seconds` uses the fitted constants."""

    def __init__(self, run: Run, options: Options, links: Links) -> None:
        self._run, self._options = run, options
        peaks = machine_of(run)["peakTflops"]
        self._format = _number_format(run.precision)
        self._peak = peaks.get("bf16", peaks["fp8"]) * 1e12
        self._quantized_peak = peaks.get(self._format, peaks["fp8"]) * 1e12
        self._bandwidth, self._operand = links.memory, OPERAND_BYTES[run.precision]
        self.plain_flops = self.quantized_flops = self.depth = self.operand_traffic = self.moved_bytes = 0.0
        self.scores = self.score_flops = self.query_flops = 0.0
        self.kernels = self.calls = self.experts = 0.0
        self.tp = self.cp = self.ep = Transfer()
        self.offload_s = 0.0
        self.waits_for_counts = False

    def add(self, operators: Iterable[Operator], *, backward: bool, captured: set[str]) -> None:
        for scope, calls, _, _, moved, product, scores, share in operators:
            launched = scope not in captured  # by the host, and not by a CUDA graph
            self.kernels += share * calls
            if launched:
                self.calls += share * calls
            self.moved_bytes += share * moved * (1.5 if backward else 1)
            if scores:  # attention's backward pass computes the scores again
                flops = share * 2 * scores.queries * scores.width * (2.5 if backward else 1)
                self.score_flops += flops * scores.keys
                self.query_flops += flops * scores.parts
                self.scores += flops * scores.keys / scores.width
            if not product:
                continue
            rows, inputs, outputs, count, quantized = product
            # Backwards there is a product for the input's gradient, and unless the weight is frozen, one for its own.
            weight_gradient = backward and not self._run.trains_adapter
            products = 2 if weight_gradient else 1
            operand = self._operand if quantized else 2
            flops = share * 2 * rows * _tiled(inputs) * _tiled(outputs) * count * products
            if quantized:
                self.quantized_flops += flops
            else:
                self.plain_flops += flops
            read, written = (outputs, inputs) if backward else (inputs, outputs)
            depth = read
            traffic = (rows * read + inputs * outputs) * operand + 2 * rows * written
            if weight_gradient:
                depth += rows
                traffic += rows * (inputs + outputs) * operand + 2 * inputs * outputs * self._options.grad_bytes
            self.depth += share * depth
            self.operand_traffic += share * count * traffic
            if scope == "moe" and launched and not self._options.fused_experts:
                self.experts += count * calls * products

    def seconds(self, constants: Constants, *, offloaded: bool = False) -> Seconds:
        run, options = self._run, self._options
        share = getattr(constants, self._format) * (
            constants.block_scaling if run.precision in ("fp8_mx", "fp8_sc") else 1
        )
        products = (self.quantized_flops + 2 * constants.tail * self.depth) / (self._quantized_peak * share)
        products += (
            self.plain_flops / (self._peak * constants.bf16)
            + constants.operands * self.operand_traffic / self._bandwidth
        )
        attention = self.score_flops + constants.softmax_width * self.scores + constants.edge_keys * self.query_flops
        fp8_attention = options.fused_experts and not run.tuning.safe_numerics
        attention /= self._peak * constants.attention * (constants.fp8_attention if fp8_attention else 1)
        around = self.moved_bytes / (self._bandwidth * constants.memory) + self.kernels * constants.kernel_s
        busy = compute = products + attention + around * constants.release

        if self.tp.calls:
            tp = transfer_s(self.tp, constants)
            if options.tp_overlap:
                busy += overlapped_s(products + tp * constants.tp_exposed, tp) - products
            else:
                busy += tp
        if self.cp.calls:
            cp = transfer_s(self.cp, constants)
            busy += overlapped_s(attention + cp * constants.cp_exposed, cp) - attention
        if self.ep.calls:
            ep = transfer_s(self.ep, constants, constants.dispatcher if run.tuning.dispatcher else constants.all_to_all)
            # Waiting for the network holds SMs as the data-parallel collectives do.
            contention = self.ep.nvlink_s * constants.ep_exposed + self.ep.network_s * constants.dp_exposed
            busy = overlapped_s(busy + contention, ep) if options.a2a_overlap else busy + ep
        if offloaded:
            busy = overlapped_s(busy, self.offload_s)

        host = (self.calls + self.experts * constants.expert_calls) * constants.call_s * constants.release
        total = overlapped_s(
            busy, host, constants.running_ahead_of_experts if self.waits_for_counts else constants.running_ahead
        )
        return Seconds(total, busy - compute, total - busy)


class Passes:
    """Builds the forward and the backward pass of each kind of layer."""

    def __init__(self, run: Run, model: Model, options: Options, links: Links) -> None:
        self._run, self._model, self._options, self._links = run, model, options, links
        self.operators = Operators(run, model, options)
        self._captured = captured_scopes(run, options)

    def head(self) -> tuple[Pass, Pass]:
        forward, backward = self._pair(self.operators.head())
        forward.tp = backward.tp = self._gather(self.operators.plain_bytes)
        return forward, backward

    def layer(self, *, moe: bool) -> tuple[Pass, Pass]:
        run, model, options, sizes = self._run, self._model, self._options, self.operators
        operators, recomputed = sizes.layer(moe=moe), set(options.recompute_modules)
        forward, backward = self._pair(operators)
        repeated = [one for one in operators if not recomputed.isdisjoint(one.modules)]
        backward.add(repeated, backward=False, captured=self._captured)
        # Outside a graph, each recomputed module costs the host one more call in each direction.
        checkpoints = len({name for one in repeated if one.scope not in self._captured for name in one.modules})

        # Attention and an MLP each gather their input, cast if the run is quantized, and scatter their output.
        # Backwards they gather the input once more, which the product for its gradient hides.
        mlps = 1 if not moe or model.shared_expert_ffn > 0 else 0
        mlp_modules = {"moe", "shared_experts"} if moe else {"mlp"}
        repeated_mlps = mlps if recomputed & mlp_modules else 0
        gather_and_scatter = self._gather((sizes.operand_bytes + sizes.plain_bytes) / 2) * 2
        halves = mlps if model.layer_pattern else 1 + mlps
        forward.tp = gather_and_scatter * halves
        backward.tp = gather_and_scatter * (halves + repeated_mlps)

        # Keys and values go round the ring, and backwards their gradients too.
        # A linear layer instead swaps its tokens for a share of the heads, and back.
        mix, (projected, _, values) = mix_of(model, moe=moe), model.linear_widths
        keys = sum(share * _key_and_value_width(kind, run.layout.tp) for share, kind in mix.attention)
        keys += mix.linear * (projected + values) / run.layout.cp
        forward.cp = self._links.send("CP", sizes.tokens * keys / run.layout.tp * sizes.plain_bytes) * (
            run.layout.cp - 1
        )
        backward.cp = forward.cp * (3 if "core_attn" in recomputed else 2)

        if moe:
            payload, once = sizes.hidden * sizes.imbalance, bool(run.tuning.dispatcher)
            payload *= (model.expert_latent or model.hidden) / model.hidden
            group = run.layout.ep * run.layout.etp
            forward.ep = self._links.all_to_all(group, payload, model.topk, run.layout.etp, once=once) * 2
            backward.ep = forward.ep * (2 if "moe" in recomputed else 1)
            forward.waits_for_counts = backward.waits_for_counts = "moe" not in self._captured
        forward.offload_s = backward.offload_s = sum(one.share * one.kept for one in operators) / self._links.host
        for one in (forward, backward):
            tp_calls = 0 if "attn" in self._captured else one.tp.calls / 2
            one.calls += checkpoints + tp_calls
        return forward, backward

    def _pair(self, operators: list[Operator]) -> tuple[Pass, Pass]:
        forward, backward = (Pass(self._run, self._options, self._links) for _ in range(2))
        forward.add(operators, backward=False, captured=self._captured)
        backward.add(operators, backward=True, captured=self._captured)
        return forward, backward

    def _gather(self, element_bytes: float) -> Transfer:
        return self._links.ring(self._run.layout.tp, 1, self.operators.tokens * self._model.hidden * element_bytes)
