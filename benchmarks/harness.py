"""What the benchmarks share. Each bench_*.py has `measure() -> list[Figure]`, and run_all.py prints them."""

import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str  # "x" for a ratio
    at_most: float | None  # the target
    detail: str = ""  # what was compared, with the raw numbers


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def interleaved_medians(*actions: Callable[[], object], rounds: int) -> list[float]:
    """Time the actions in turn, so that a change in the machine's load hits all of them alike."""
    samples = [[seconds(action) for action in actions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def program(argv: Sequence[str | Path], **options: Any) -> Callable[[], object]:
    """An action that runs a program to success and drops its output."""
    return lambda: subprocess.run(argv, check=True, capture_output=True, **options)
