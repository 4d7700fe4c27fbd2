"""What all engines share: the learning-rate schedule, timeouts, the folder to load, and a name for the run."""

import contextlib
import math

from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.records.curve_points import Experiment
from pilothouse_pod.spec.curve import curve_of
from pilothouse_pod.spec.engines import convention_of
from pilothouse_pod.spec.run import Resilience, Run, Span


def scheduler_steps(run: Run) -> dict[str, int]:
    """The run's curve in whole steps, by the keys of Megatron's scheduler."""
    curve = curve_of(run)
    length = max(round(curve.end - curve.begin), 1)
    steps = {"lr_warmup_iters": min(round(curve.warm - curve.begin), length - 1), "lr_decay_iters": length}
    if curve.shape == "wsd":
        steps["lr_wsd_decay_iters"] = max(round(curve.end - curve.falls), 1)
    return steps


def min_learning_rate(run: Run, overridden_rate: str | None) -> float | None:
    """None keeps the recipe's. In pre-training that is a tenth of the recipe's own rate, and may exceed the user's."""
    rate = run.learning_rate
    with contextlib.suppress(ValueError):
        rate = float(overridden_rate or "")
    if run.min_learning_rate is None and rate is not None and run.task == "pretrain":
        return rate / 10
    return run.min_learning_rate


def timeout_minutes(run: Run) -> int | None:
    """The timeout of collectives, in which ranks wait while one of them builds the data index or saves.

    It is longer than the watchdog's limits, so that the watchdog acts first. None keeps the trainer's default, for a
    run that has no data files, no checkpoints and the default limits.
    """
    waits = _longest_waits_s(run.resilience)
    if waits == _longest_waits_s(Resilience()) and not (run.checkpoint.folder or run.data.paths):
        return None
    return math.ceil(max(waits) / 60) + 1


def _longest_waits_s(limits: Resilience) -> tuple[float, float]:
    return limits.startup_timeout_s, limits.step_timeout_s + limits.save_timeout_s


def load_folder(run: Run, facts: PodFacts) -> str:
    """A run resumes from its own checkpoints as soon as it has one."""
    checkpoint = run.checkpoint
    if "checkpoint.loadFrom" in run.asked and not (checkpoint.load_from and checkpoint.folder and facts.resumes):
        return other_checkpoint(run)
    return checkpoint.folder


def other_checkpoint(run: Run) -> str:
    other, step = run.checkpoint.load_from, run.checkpoint.step
    return f"{other}/{convention_of(run).name_of(step)}" if other and step else other


def skipped_steps(run: Run, facts: PodFacts) -> tuple[Span, ...]:
    return tuple(sorted({*run.checkpoint.skip_steps, *facts.skipped}))


def experiment_name(run: Run, experiment: Experiment) -> str:
    """Only a benchmark's has the layout, which a longer run may change."""
    if run.mode == "train":
        return "-".join(filter(None, [run.wandb.name or run.phase.programme or run.name, experiment.branch]))
    layout = run.layout
    sizes = f"tp{layout.tp}_pp{layout.pp}_cp{layout.cp}_vp{layout.vp}_ep{layout.ep}_etp{layout.etp}"
    return run.wandb.name or f"{run.name}_{run.nodes}nodes_{sizes}_{run.micro_batch_size}mbs_{run.global_batch_size}gbs"
