"""When to log, validate, save and stop."""

import functools
import signal

import torch

from pilothouse_pod.engines.smoke import checkpoints, logs
from pilothouse_pod.engines.smoke.trainer import Trainer


def run(trainer: Trainer) -> None:
    config, world = trainer.config, trainer.world
    received: list[int] = []
    if config.exit_signal_handler:
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    if config.note is not None:
        _print_once(trainer, f"note: {config.note}")
    if config.load and checkpoints.resume(trainer, config.load):
        _print_once(trainer, f"  successfully loaded checkpoint from {config.load} at iteration {trainer.step}")
    elif config.pretrained:
        checkpoints.load_base_weights(trainer, config.pretrained)
        _print_once(trainer, f"  successfully loaded checkpoint from {config.pretrained} at iteration 0")

    background = checkpoints.BackgroundSaves(trainer, config.save) if config.save and config.async_save else None
    while trainer.step < config.train_iters:
        if any(trainer.step + 1 in span.steps for span in config.skip_steps):
            trainer.step += 1
            continue
        _log_step(trainer, trainer.train_step())
        step, last = trainer.step, trainer.step == config.train_iters
        if config.eval_interval and config.eval_iters and (last or _is_due(step, config.eval_interval)):
            line = logs.validation_line(step, trainer.validation_loss())
            if world.rank == world.size - 1:
                logs.print_line(line)
        # The signal may reach one rank only, and all must stop after the same step.
        signalled = config.exit_signal_handler and world.total(len(received))[0] > 0
        leaving = signalled or _is_due(step, config.exit_interval)
        if config.save and (leaving or last or _is_due(step, config.save_interval)):
            _save(trainer, config.save, background)
        if background:
            background.check(wait=leaving or last)
        if leaving:
            reason = "after receiving SIGTERM." if signalled else f"at iteration {step}"
            _print_once(trainer, f"[exiting program {reason}]")
            return


def _save(trainer: Trainer, root: str, background: checkpoints.BackgroundSaves | None) -> None:
    where = f"iteration {trainer.step:7d} to {root}"
    saved = functools.partial(_print_once, trainer, f"  successfully saved checkpoint from {where}")
    _print_once(trainer, f"saving checkpoint at {where} in torch_dist format")
    if background:
        background.begin(lambda: _print_once(trainer, f"  scheduled an async checkpoint save at {where}"), saved)
    else:
        checkpoints.save(trainer, root)
        saved()


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def _print_once(trainer: Trainer, line: str) -> None:
    if trainer.world.rank == 0:
        logs.print_line(line)


def _log_step(trainer: Trainer, result: logs.StepResult) -> None:
    world = trainer.world
    _print_once(trainer, logs.step_time_line(trainer.config, result, world.size))
    if world.rank == world.size - 1:
        logs.print_line(logs.iteration_line(trainer.config, result))
    if world.device.type == "cuda" and result.step <= 2 and world.mesh.get_local_rank("dp") == 0:
        stats = torch.cuda.memory_stats()
        usage = ""
        for prefix, moment in (("", "current"), ("max-", "peak")):
            for pool in ("allocated", "reserved"):
                gigabytes = stats[f"{pool}_bytes.all.{moment}"] / 1e9
                usage += f" | mem-{prefix}{pool}-gigabytes: {gigabytes:.5g}"
        logs.print_line(f"[Rank {world.rank}] (after {result.step} iterations) memory (GB){usage}")
