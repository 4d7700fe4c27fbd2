"""The time of a layer's forward and backward pass: on the GPU, on the links and on the host."""

from collections.abc import Iterable
from typing import NamedTuple

from pilothouse.planning.cost.constants import Constants
from pilothouse.planning.cost.links import Links, Transfer, machine_of
from pilothouse.planning.cost.operators import OPERAND_BYTES, Operator, Operators
from pilothouse.planning.options import Options
from pilothouse_pod.spec.run import Model, Run

_TILE = 128  # a product pays for whole tiles
_SHARPNESS = 6  # of the corner where a transfer starts to outlast the computation that hides it


class Seconds(NamedTuple):
    total: float
    communication: float  # of the total, what the GPU waits for links
    host: float  # and for the host


def slower(first: float, second: float, sharpness: float = _SHARPNESS) -> float:
    """The time of two things that run side by side. When they are close, each holds the other up a little."""
    return float((first**sharpness + second**sharpness) ** (1 / sharpness))


def _tiled(width: float) -> float:
    return -(-width // _TILE) * _TILE


def transfer_s(transfer: Transfer, constants: Constants, speed: float = 1.0) -> float:
    nvlink_s, network_s, calls, hops = transfer
    moving_s = max(nvlink_s / constants.nvlink / speed, network_s / constants.network)
    return moving_s + calls * constants.collective_s + hops * constants.hop_s


class Pass:
    """What one direction of a layer adds up to. Nothing in it depends on the constants."""

    def __init__(self, run: Run, options: Options, links: Links) -> None:
        self._run, self._options = run, options
        peaks = machine_of(run)["peakTflops"]
        self._kind = "fp4" if run.precision == "nvfp4" else "fp8" if run.precision.startswith("fp8") else "bf16"
        self._peak, self._quantized_peak = (peaks.get(name, peaks["fp8"]) * 1e12 for name in ("bf16", self._kind))
        self._bandwidth, self._operand = links.memory, OPERAND_BYTES[run.precision]
        self.plain_flops = self.quantized_flops = self.depth = self.operand_bytes = self.moved_bytes = 0.0
        self.scores = self.score_flops = self.query_flops = 0.0
        self.kernels = self.calls = self.experts = 0.0
        self.tp = self.cp = self.ep = Transfer()
        self.offload_s = 0.0
        self.waits_for_counts = False

    def add(self, operators: Iterable[Operator], *, backward: bool, captured: set[str]) -> None:
        for scope, calls, _, _, moved, product, scores in operators:
            launched = scope not in captured
            self.kernels += calls
            self.calls += calls * launched
            self.moved_bytes += moved * (1.5 if backward else 1)
            if scores:  # whose backward pass works the scores out again
                flops = 2 * scores.queries * scores.width * (2.5 if backward else 1)
                self.score_flops += flops * scores.keys
                self.query_flops += flops * scores.parts
                self.scores += flops * scores.keys / scores.width
            if not product:
                continue
            rows, inputs, outputs, count, quantized = product
            # Backwards there is a product for the input's gradient, and unless the weight is frozen, one for its own.
            trained = backward and self._run.task != "lora"
            operand = self._operand if quantized else 2
            flops = 2 * rows * _tiled(inputs) * _tiled(outputs) * count * (1 + trained)
            if quantized:
                self.quantized_flops += flops
            else:
                self.plain_flops += flops
            read, written = (outputs, inputs) if backward else (inputs, outputs)
            self.depth += read + rows * trained
            traffic = (rows * read + inputs * outputs) * operand + 2 * rows * written
            traffic += trained * (rows * (inputs + outputs) * operand + 2 * inputs * outputs * self._options.grad_bytes)
            self.operand_bytes += count * traffic
            if scope == "moe" and not self._options.fused_experts:
                self.experts += count * calls * (1 + trained) * launched

    def seconds(self, c: Constants, *, offloaded: bool = False) -> Seconds:
        run, options = self._run, self._options
        share = getattr(c, self._kind) * (c.block_scaling if run.precision in ("fp8_mx", "fp8_sc") else 1)
        products = (self.quantized_flops + 2 * c.tail * self.depth) / (self._quantized_peak * share)
        products += self.plain_flops / (self._peak * c.bf16) + c.operands * self.operand_bytes / self._bandwidth
        attention = self.score_flops + c.softmax_width * self.scores + c.edge_keys * self.query_flops
        fp8_attention = options.fused_experts and not run.tuning.safe_numerics
        attention /= self._peak * c.attention * (c.fp8_attention if fp8_attention else 1)
        around = self.moved_bytes / (self._bandwidth * c.memory) + self.kernels * c.kernel_s
        busy = compute = products + attention + around * c.release

        if self.tp.calls:
            tp = transfer_s(self.tp, c)
            busy += slower(products + tp * c.tp_exposed, tp) - products if options.tp_overlap else tp
        if self.cp.calls:
            cp = transfer_s(self.cp, c)
            busy += slower(attention + cp * c.cp_exposed, cp) - attention
        if self.ep.calls:
            ep = transfer_s(self.ep, c, c.dispatcher if run.tuning.dispatcher else c.all_to_all)
            # Waiting for the network holds SMs as the data-parallel collectives do.
            contention = self.ep.nvlink_s * c.ep_exposed + self.ep.network_s * c.dp_exposed
            busy = slower(busy + contention, ep) if options.a2a_overlap else busy + ep
        if offloaded:
            busy = slower(busy, self.offload_s)

        host = (self.calls + self.experts * c.expert_calls) * c.call_s * c.release
        total = slower(busy, host, c.running_ahead_of_experts if self.waits_for_counts else c.running_ahead)
        return Seconds(total, busy - compute, total - busy)


class Passes:
    """Builds the forward and the backward pass of each kind of layer."""

    def __init__(self, run: Run, model: Model, options: Options, links: Links) -> None:
        self._run, self._model, self._options, self._links = run, model, options, links
        self.operators = Operators(run, model, options)
        scopes = {"attn", "mlp", "moe", "moe_router", "moe_preprocess"}
        by_layers = set(run.tuning.graph_scope or scopes) if options.graphs else set()
        self._captured = {*scopes, ""} if options.graphs == "iteration" else by_layers

    def head(self) -> tuple[Pass, Pass]:
        forward, backward = self._pair(self.operators.head())
        forward.tp = backward.tp = self._gather(self.operators.plain)
        return forward, backward

    def layer(self, *, moe: bool) -> tuple[Pass, Pass]:
        run, model, options, each = self._run, self._model, self._options, self.operators
        operators, recomputed = each.layer(moe=moe), set(options.recompute_modules)
        forward, backward = self._pair(operators)
        again = [one for one in operators if not recomputed.isdisjoint(one.modules)]
        backward.add(again, backward=False, captured=self._captured)
        # Each is a call to set up, and one to go back into.
        checkpoints = len({name for one in again if one.scope not in self._captured for name in one.modules})

        # Attention and an MLP each gather their input, cast if the run is quantized, and scatter their output.
        # Backwards they gather the input once more, which the product for its gradient hides.
        blocks = 1 + (not moe or model.shared_expert_ffn > 0)
        both = self._gather((each.operand + each.plain) / 2) * 2
        redone = bool(recomputed & ({"moe", "shared_experts"} if moe else {"mlp"})) * (blocks - 1)
        forward.tp, backward.tp = both * blocks, both * (blocks + redone)
        # Keys and values go round the ring, and backwards their gradients too.
        keys = 2 * max(model.kv_groups, run.layout.tp) * model.head_dim
        keys = keys or model.heads * (model.qk_nope_dim + model.qk_rope_dim + model.v_head_dim)
        forward.cp = self._links.send("CP", each.tokens * keys / run.layout.tp * each.plain) * (run.layout.cp - 1)
        backward.cp = forward.cp * (2 + ("core_attn" in recomputed))
        if moe:
            payload, once = each.hidden * each.imbalance, bool(run.tuning.dispatcher)
            group = run.layout.ep * run.layout.etp
            forward.ep = self._links.all_to_all(group, payload, model.topk, run.layout.etp, once=once) * 2
            backward.ep = forward.ep * (1 + ("moe" in recomputed))
            forward.waits_for_counts = backward.waits_for_counts = "moe" not in self._captured
        forward.offload_s = backward.offload_s = sum(operator.kept for operator in operators) / self._links.host
        for one in (forward, backward):
            one.calls += checkpoints + one.tp.calls / 2 * ("attn" not in self._captured)
        return forward, backward

    def _pair(self, operators: list[Operator]) -> tuple[Pass, Pass]:
        forward, backward = (Pass(self._run, self._options, self._links) for _ in range(2))
        forward.add(operators, backward=False, captured=self._captured)
        backward.add(operators, backward=True, captured=self._captured)
        return forward, backward

    def _gather(self, element_bytes: float) -> Transfer:
        return self._links.ring(self._run.layout.tp, 1, self.operators.tokens * self._model.hidden * element_bytes)
