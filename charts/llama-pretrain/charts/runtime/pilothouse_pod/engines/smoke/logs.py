"""The lines that the trainer prints, in Megatron-Bridge's formats."""

import math
import sys
from dataclasses import dataclass
from datetime import datetime

from pilothouse_pod.engines.smoke.config import Config
from pilothouse_pod.records.exit_codes import ConfigError


@dataclass(frozen=True, kw_only=True)
class StepResult:
    step: int
    time_s: float
    lr: float
    loss: float
    grad_norm: float


def print_line(line: str) -> None:
    # Ranks share a pipe, and print() writes the newline separately, which lets their lines interleave.
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def refuse(error: ConfigError) -> int:
    sys.stderr.write(f"smoke: invalid configuration: {error}\n")
    sys.stderr.flush()
    return 2


def step_time_line(config: Config, result: StepResult, world_size: int) -> str:
    attention = 2 * config.hidden * config.head_size * (config.heads + config.groups)
    layer = attention + config.hidden * (config.seq_length + 3 * config.ffn)
    flops = 6 * (config.layers * layer + config.hidden * config.vocab) * config.global_batch * config.seq_length
    tflops_per_gpu = flops / (result.time_s * world_size * 1e12)
    return f"Step Time : {result.time_s:.2f}s GPU utilization: {tflops_per_gpu:.1f}MODEL_TFLOP/s/GPU"


def iteration_line(config: Config, result: StepResult) -> str:
    is_nan = not math.isfinite(result.loss)
    parts = [
        f"[{datetime.now():%Y-%m-%d %H:%M:%S}] iteration {result.step:8d}/{config.train_iters:8d}",
        f"consumed samples: {result.step * config.global_batch:12d}",
        f"elapsed time per iteration (ms): {result.time_s * 1000:.1f}",
        f"learning rate: {result.lr:.6E}",
        f"global batch size: {config.global_batch:5d}",
        *([] if is_nan else [f"lm loss: {result.loss:.6E}"]),
        "loss scale: 1.0",
        f"grad norm: {result.grad_norm:.3f}",
        f"number of skipped iterations: {not math.isfinite(result.grad_norm):3d}",
        f"number of nan iterations: {is_nan:3d}",
    ]
    return "".join(f" {part} |" for part in parts)


def validation_line(step: int, loss: float) -> str:
    perplexity = math.exp(min(20, loss))
    return f" validation loss at iteration {step} | lm loss value: {loss:.6E} | lm loss PPL: {perplexity:.6E} | "
