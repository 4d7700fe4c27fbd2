"""Fitting the constants of the step-time model to measured runs: robust least squares on the logarithm of the speed."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from measured_runs import PLATFORMS, Measured, grouped
from scipy.optimize import least_squares

from pilothouse.planning.cost.constants import Constants, constants_in, release_of
from pilothouse.planning.cost.published import container_of
from pilothouse.planning.cost.step_cost import StepWork

Table = dict[str, Any]  # as constants.yaml
NOISE = 0.04  # an error beyond this weighs by its size, and no longer by its square
# Where the runs say little, a constant stays near its prior: a round guess, and the factor by which it may be off.
HOPPER = {"bf16": (0.72, 1.2), "fp8": (0.65, 1.2), "attention": (0.55, 1.3), "call_s": (200e-6, 1.5)}
BLACKWELL = {**HOPPER, "fp4": (0.5, 1.3)}
RELEASE = (1.0, 1.1)
SHARED = {
    "block_scaling": (0.95, 1.1),
    "tail": (1e6, 2),
    "operands": (0.3, 2),
    "memory": (0.7, 1.3),
    "kernel_s": (10e-6, 2),
    "expert_calls": (0.05, 2),
    "softmax_width": (64, 2),
    "edge_keys": (256, 2),
    "fp8_attention": (1.2, 1.2),
    "running_ahead": (5, 1.5),
    "running_ahead_of_experts": (2, 1.5),
    "nvlink": (0.7, 1.2),
    "network": (0.8, 1.15),
    "all_to_all": (0.7, 1.4),
    "dispatcher": (0.8, 1.4),
    "collective_s": (20e-6, 2),
    "hop_s": (10e-6, 1.5),
    "tp_exposed": (0.4, 1.5),
    "cp_exposed": (0.4, 1.5),
    "ep_exposed": (0.4, 1.5),
    "dp_exposed": (0.2, 1.5),
    "pp_exposed": (0.1, 2),
    "step_s": (0.02, 2),
    "stragglers": (0.003, 2),
}


def fit(runs: Sequence[Measured]) -> Table:
    """Each sweep weighs as much as any other, however many runs it has."""
    priors: dict[tuple[str, ...], tuple[float, float]] = {("shared", name): prior for name, prior in SHARED.items()}
    for gpu in PLATFORMS:
        priors |= {("gpus", gpu, name): prior for name, prior in (HOPPER if gpu == "h100" else BLACKWELL).items()}
    releases = sorted({container_of(each.run.image)[:5] for each in runs if each.run})
    priors |= {("releases", release): RELEASE for release in releases}
    centre, width = np.log(list(priors.values())).T

    def table_of(logs: Any, digits: int = 17) -> Table:
        table: Table = {}
        for (*path, name), value in zip(priors, logs, strict=True):
            section = table
            for key in path:
                section = section.setdefault(key, {})
            section[name] = float(f"{math.exp(value):.{digits}g}")
        return table

    logs = centre
    sweeps = [
        [_Case(each, table_of(logs)) for each in sweep] for sweep in grouped(runs, lambda one: one.sweep).values()
    ]

    def residuals(logs: Any) -> Any:
        table, found = table_of(logs), []
        constants = functools.cache(functools.partial(constants_in, table))
        for sweep in sweeps:
            errors = np.array([case.error(constants(*case.key)) for case in sweep]) / NOISE
            if sweep[0].measured.only_ranks:
                errors -= errors.mean()
            found.append(np.sign(errors) * np.sqrt(2 * (np.hypot(1, errors) - 1) / len(sweep)))
        return np.concatenate([*found, (logs - centre) / width])

    # Simulating a schedule is too slow to repeat for every try, so each round takes what it adds as fixed.
    for _ in range(2):
        for case in itertools.chain.from_iterable(sweeps):
            case.simulate_schedule(constants_in(table_of(logs), *case.key))
        logs = least_squares(residuals, logs, x_scale=width, ftol=1e-3, diff_step=1e-4).x
    return table_of(logs, digits=4)


class _Case:
    def __init__(self, measured: Measured, table: Table) -> None:
        run = measured.run
        assert run and run.model
        self.measured, self.key = measured, (run.platform.gpu, release_of(run, table))
        self._step, self._rate, self._schedule_factor = StepWork(run, run.model), measured.rate, 1.0
        self._even = functools.lru_cache(64)(lambda constants: self._step.cost(constants, played=False).rate)

    def simulate_schedule(self, constants: Constants) -> None:
        self._schedule_factor = self._step.cost(constants).rate / self._even(constants)

    def error(self, constants: Constants) -> float:
        return math.log(self._even(constants) * self._schedule_factor / self._rate)
