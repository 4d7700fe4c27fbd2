"""Throughput estimates: the nearest published run, corrected by the step-cost model."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.errors import InputError
from pilothouse.planning import pipeline
from pilothouse.planning.cost import published
from pilothouse.planning.cost.layers import dense_layers
from pilothouse.planning.cost.published import Row
from pilothouse.planning.options import options_of
from pilothouse.planning.cost.step_cost import step_cost
from pilothouse.planning.resizing import default_stages, resized
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.run import Run
from pilothouse_pod.speed.flops import flops_per_token

# A published run is near if it is within these factors.
NEAR_GPUS = 16
NEAR_SEQUENCE = 4
MAX_TOKENS = 1e18
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


@dataclass(frozen=True, kw_only=True)
class Estimate:
    tokens_per_s_per_gpu: float
    tflops_per_gpu: float
    step_time_s: float
    gpus: int
    anchor: Row

    def train_time_s(self, tokens: int) -> float:
        return tokens / (self.tokens_per_s_per_gpu * self.gpus)

    def gpu_hours(self, tokens: int) -> float:
        return tokens / self.tokens_per_s_per_gpu / 3600


def parse_tokens(text: str) -> int:
    match = re.fullmatch(
        r"([0-9]{1,3}(?:[,_][0-9]{3})+|[0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?) ?([kmbgt]?)", text.strip().lower()[:64]
    )
    tokens = float(re.sub("[,_]", "", match[1])) * _SUFFIXES[match[2]] if match and len(text) < 64 else 0
    if not 1 <= tokens <= MAX_TOKENS:
        raise InputError(f"--tokens {text!r:.60} is not a count from 1 to 1e18; write 15T, 500B, 1.5e12 or 2000000")
    return round(tokens)


def near_rows(run: Run) -> tuple[list[Row], str]:
    """The published runs that can anchor an estimate, or why there are none."""
    if not engine_of(run).has_script or not run.model:
        return [], f"the published runs are Megatron-Bridge's, and this is the {run.engine} engine"
    if not run.platform.accelerator:
        return [], f"nothing is published for platform {run.platform.name}"
    if any(setting.startswith("model.") for setting in run.overridden.values()):
        return [], f"the overrides change the shape of {run.model.name}"
    what = f"{run.model.name} {run.task} in {run.precision} on {run.platform.gpu.upper()}"
    rows = published.rows_for(run.model.name, run.task, run.platform.gpu, run.precision)
    if not rows:
        return [], f"NVIDIA has published no run of {what}"
    rows = [
        row
        for row in rows
        if _factor(row.gpus, run.gpus) <= NEAR_GPUS and _factor(row.seq, run.sequence_length) <= NEAR_SEQUENCE
    ]
    far = (
        f"no published run of {what} is within {NEAR_GPUS}x of these GPUs and {NEAR_SEQUENCE}x of this sequence length"
    )
    return rows, "" if rows else far


def anchor_for(run: Run, rows: Sequence[Row]) -> Row | None:
    """The container counts before the layout: releases differ by more than the model can correct."""
    layout = run.layout

    def distance(row: Row) -> float:
        ours = (run.gpus, run.global_batch_size, run.micro_batch_size, layout.tp, layout.pp, layout.cp, layout.ep)
        return math.prod(map(_factor, ours, (row.gpus, row.gbs, row.mbs, row.tp, row.pp, row.cp, row.ep)))

    # Revised rows come last.
    return min(reversed(published.nearest(list(rows), published.container_of(run.image))), key=distance, default=None)


def estimate(run: Run, anchor: Row) -> Estimate:
    """The run must keep the size rules."""
    assert run.model
    correction = step_cost(run, run.model).rate / step_cost(as_published(run, anchor), run.model).rate
    rate = anchor.tokens_per_s_per_gpu * correction
    return Estimate(
        tokens_per_s_per_gpu=rate,
        tflops_per_gpu=rate * (flops_per_token(run) or 0) / 1e12,
        step_time_s=run.global_batch_size * run.sequence_length / (rate * run.gpus),
        gpus=run.gpus,
        anchor=anchor,
    )


def as_published(run: Run, row: Row) -> Run:
    """The published run. The tables leave out recomputation and overlap, so those are taken to be the preset's."""
    model, preset = run.model, run.preset
    assert model and preset
    same_sizes = (row.tp, row.pp) == (preset.tp, preset.pp)
    fsdp = preset.fsdp and same_sizes if row.fsdp is None else row.fsdp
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
