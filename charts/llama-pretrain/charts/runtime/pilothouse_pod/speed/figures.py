"""From step times to throughput. The pod's summary and `pilothouse report` both use this, so they agree."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse_pod.formats.run import Run
from pilothouse_pod.speed.flops import flops_per_token

WARM_UP_STEPS = 10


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
    if run is None or tokens <= 0 or run.gpus <= 0:
        return Speed(step_time_s=seconds)
    rate = tokens / seconds / run.gpus
    flops, peak = flops_per_token(run), peak_tflops(run)
    tflops = rate * flops / 1e12 if flops else None
    mfu = tflops / peak if tflops and peak else None
    return Speed(step_time_s=seconds, tokens_per_s_per_gpu=rate, tflops_per_gpu=tflops, mfu=mfu)


def figure(value: float) -> str:
    """A number for people: whole from 100 up, and else four significant digits."""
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
    where = f"{run.gpus} local rank" if local else f"{run.gpus} {run.platform.gpu_name} GPU"
    layout = f", {run.layout.label()}" if run.model else ""
    return f"{what} on {where}{'' if run.gpus == 1 else 's'}{layout}"
