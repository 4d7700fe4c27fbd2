"""Throughput estimates: the modelled speed with its likely range, and the nearest published run."""

import dataclasses
import math
import re
from dataclasses import dataclass

from pilothouse.errors import InputError
from pilothouse.planning import pipeline
from pilothouse.planning.cost import published
from pilothouse.planning.cost.constants import fitted
from pilothouse.planning.cost.layers import dense_layers
from pilothouse.planning.cost.published import PublishedRun
from pilothouse.planning.cost.step_cost import StepCost, step_cost
from pilothouse.planning.options import options_of
from pilothouse.values.tables import link_speeds
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Model, Run
from pilothouse_pod.spec.sizes import default_stages, resized
from pilothouse_pod.telemetry.throughput import flops_per_token

# A published run is near if it is within these factors.
NEAR_GPUS = 16
NEAR_SEQUENCE = 4
MAX_TOKENS = 1e18
SMALL_MOE = 10e9  # active parameters. Below this, the host and the dispatcher decide the speed
_DGX_NETWORK = 50e9  # bytes a second for each GPU, at the least
_REAL_ROUTING_LOW = 0.85  # widens the range downwards; assumed, as no measured run says what uneven routing costs
_TOKEN_COUNT = re.compile(r"([0-9]{1,3}(?:[,_][0-9]{3})+|[0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?) ?([kmbgt]?)")
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


@dataclass(frozen=True, kw_only=True)
class Estimate:
    tokens_per_s_per_gpu: float
    tflops_per_gpu: float
    step_time_s: float
    gpus: int
    anchor: PublishedRun | None  # the nearest published run, for comparison
    quoted: bool = False  # the anchor is this very run, and the speed is NVIDIA's figure
    measured_steps: int = 0  # the speed follows from so many steps of a real run
    low: float = 0.0  # tokens/s/GPU
    high: float = 0.0
    cost: StepCost | None = None  # the model's, also where the speed is quoted

    def train_time_s(self, tokens: int) -> float:
        return tokens / (self.tokens_per_s_per_gpu * self.gpus)

    def gpu_hours(self, tokens: int) -> float:
        return tokens / self.tokens_per_s_per_gpu / 3600


def parse_tokens(text: str) -> int:
    match = _TOKEN_COUNT.fullmatch(text.strip().lower()) if len(text) < 64 else None
    tokens = float(re.sub("[,_]", "", match[1])) * _SUFFIXES[match[2]] if match else 0
    if not 1 <= tokens <= MAX_TOKENS:
        raise InputError(f"--tokens {text!r:.60} is not a count from 1 to 1e18; write 15T, 500B, 1.5e12 or 2000000")
    return round(tokens)


def _near_rows(run: Run) -> list[PublishedRun]:
    """The published runs that are worth comparing with. All are Megatron-Bridge's, of a model's stock shape."""
    if not (engine_of(run).has_script and run.model and run.platform.accelerator):
        return []
    if any(setting.startswith("model.") for setting in run.overridden.values()):
        return []
    return [
        row
        for row in published.rows_for(run.model.name, run.task, run.platform.gpu, run.precision)
        if _factor(row.gpus, run.gpus) <= NEAR_GPUS and _factor(row.seq, run.sequence_length) <= NEAR_SEQUENCE
    ]


def anchor_for(run: Run) -> PublishedRun | None:
    """The published run to compare with: the nearest in its container, and then in its sizes."""
    layout = run.layout

    def distance(row: PublishedRun) -> float:
        ours = (run.gpus, run.global_batch_size, run.micro_batch_size, layout.tp, layout.pp, layout.cp, layout.ep)
        return math.prod(map(_factor, ours, (row.gpus, row.gbs, row.mbs, row.tp, row.pp, row.cp, row.ep)))

    candidates = published.nearest(_near_rows(run), published.container_of(run.image))
    return min(reversed(candidates), key=distance, default=None)  # reversed, since revised rows come last


def why_no_speed(run: Run) -> str:
    """Empty if the speed can be estimated. Call it only for a run whose memory can be."""
    if not engine_of(run).megatron:
        return f"the {run.engine} engine is not a Megatron trainer, and only those were measured"
    return "" if run.platform.accelerator else f"platform {run.platform.name} has no GPU whose speed is known"


def estimate(run: Run, anchor: PublishedRun | None = None) -> Estimate:
    """The run must satisfy the size rules."""
    assert run.model
    cost = step_cost(run, run.model)
    if not (anchor and _is_published(run, anchor)):
        return modelled(run, cost, anchor)
    if "regression" in anchor.note:  # a fault of that image, which may or may not show here
        found = modelled(run, cost, anchor)
        return dataclasses.replace(found, low=min(found.low, anchor.tokens_per_s_per_gpu))
    return dataclasses.replace(modelled(run, cost, anchor, anchor.tokens_per_s_per_gpu), quoted=True)


def size_class(model: Model) -> str:
    """The key of its range in constants.yaml."""
    if not model.experts:
        return "dense"
    return "small_moe" if model.active_params < SMALL_MOE else "moe"


def modelled(run: Run, cost: StepCost, anchor: PublishedRun | None = None, rate: float = 0.0) -> Estimate:
    assert run.model
    rate_is_quoted = bool(rate)  # then only the cluster is unknown, as it is for a dense model
    rate, experts = rate or cost.rate, bool(run.model.experts)
    low, high = fitted()["range"]["dense" if rate_is_quoted else size_class(run.model)]
    unmeasured = _REAL_ROUTING_LOW if experts and options_of(run, run.model).real_routing else 1
    return Estimate(
        tokens_per_s_per_gpu=rate,
        tflops_per_gpu=rate * flops_of(run) / 1e12,
        step_time_s=cost.tokens_per_gpu / rate,
        gpus=run.gpus,
        anchor=anchor,
        low=rate * low * unmeasured,
        high=rate * high,
        cost=cost,
    )


def _is_published(run: Run, row: PublishedRun) -> bool:
    """Whether NVIDIA ran exactly this benchmark, in this release and on links no faster than these."""
    preset, tuning = run.preset, run.tuning
    assert preset
    theirs, graphs = as_published(run, row), preset.graphs.replace("none", "")
    compared = ("gpus", "global_batch_size", "micro_batch_size", "sequence_length", "layout", "tuning")
    return (
        all(getattr(run, name) == getattr(theirs, name) for name in compared)
        and (tuning.graphs, tuning.graph_scope) == (graphs, preset.graph_scope if graphs else ())
        and (tuning.dispatcher, tuning.safe_numerics, tuning.deterministic) == (preset.dispatcher, False, False)
        and (run.mode, run.config_source, run.arguments) == ("benchmark", "script", ())
        and (run.platform.gpu_name.lower(), published.container_of(run.image)[:5]) == (row.gpu, row.container[:5])
        and (run.nodes == 1 or link_speeds(run.platform.name)[1] >= _DGX_NETWORK)
    )


def as_published(run: Run, row: PublishedRun) -> Run:
    """The published run. The tables leave out recomputation and overlap, so those are taken to be the preset's."""
    model, preset = run.model, run.preset
    assert model and preset
    same_sizes = (row.tp, row.pp) == (preset.tp, preset.pp)
    fsdp = (preset.fsdp and same_sizes) if row.fsdp is None else row.fsdp
    tuning = dataclasses.replace(
        run.tuning,
        fsdp=fsdp,
        recompute_layers=preset.recompute_layers if same_sizes else 0,
        recompute_modules=preset.recompute_modules,
        offload_layers=preset.offload_layers if fsdp else 0,
        a2a_overlap=preset.a2a_overlap,
    )
    sizes = {name: getattr(row, name) for name in ("gpus", "gbs", "mbs", "seq", "tp", "pp", "cp", "vp", "ep")}
    new = resized(dataclasses.replace(run, tuning=tuning, arguments=(), asked=()), etp=preset.etp or row.tp, **sizes)
    count = row.pp * row.vp
    stages = default_stages(run, count)
    if not stages and (model.layers + model.extra_slots) % count:
        stages = pipeline.write_layout(model.layers, model.mtp_layers, count)
    return dataclasses.replace(new, layout=dataclasses.replace(new.layout, stages=stages))


def _factor(a: int, b: int) -> float:
    return max(a, b) / min(a, b)


def flops_of(run: Run) -> float:
    """Model FLOPs for one token, of the model as the overrides leave it."""
    model = run.model
    assert model
    moe_layers = max(0, model.layers - dense_layers(run, model))
    shape = dataclasses.replace(model, mtp_layers=options_of(run, model).mtp_layers, moe_layers=moe_layers)
    return flops_per_token(dataclasses.replace(run, model=shape)) or 0.0
