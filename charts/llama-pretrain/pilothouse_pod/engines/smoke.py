"""The smoke engine: a tiny Llama in plain torch."""

from collections.abc import Sequence

from pilothouse_pod.engines.command import Command, Site
from pilothouse_pod.engines.overrides import assignments
from pilothouse_pod.engines.schedule import load_folder, skipped_steps, timeout_minutes
from pilothouse_pod.engines.stage_commands import data_folder, output_folder, shape_words, weights_folder
from pilothouse_pod.formats.run import Run


def command(run: Run, overrides: Sequence[str], site: Site) -> Command:
    checkpoint, tunes = run.checkpoint, run.task != "pretrain"
    settings: dict[str, object] = {
        "model.tensor_model_parallel_size": run.layout.tp,
        "model.pipeline_model_parallel_size": run.layout.pp,
        "model.seq_length": run.sequence_length,
        "train.train_iters": run.steps,
        "train.global_batch_size": run.global_batch_size,
        "train.micro_batch_size": run.micro_batch_size,
        "mixed_precision": run.precision,
        "optimizer.lr": run.learning_rate,
        "optimizer.min_lr": run.min_learning_rate,
        "scheduler.lr_warmup_iters": run.warmup_steps,
        "checkpoint.pretrained_checkpoint": weights_folder(run) if tunes else checkpoint.pretrained or None,
        "validation.eval_interval": run.validation.interval or None,
        "validation.eval_iters": run.validation.batches or None,
        "dist.distributed_timeout_minutes": timeout_minutes(run),
        "train.skip_steps": ",".join(map(str, skipped_steps(run, site))) or None,
    }
    if tunes:
        settings |= {"train.task": run.task, "dataset.root": data_folder(run)}
    if checkpoint.folder:
        settings |= {
            "checkpoint.save": checkpoint.folder,
            "checkpoint.save_interval": checkpoint.interval,
            "checkpoint.async_save": "true" if checkpoint.async_save and not site.blocking else None,
            "train.exit_signal_handler": "true",
        }
    given = assignments(overrides)
    ours = [f"{key}={value}" for key, value in settings.items() if value is not None and key not in given]
    # Last, so that a restart prefers the run's own checkpoint to the one that an override started it from.
    load = [f"checkpoint.load={folder}"] if (folder := load_folder(run, site)) else []
    unpruned = ["checkpoint.most_recent_k=-1"] * ("checkpoint.most_recent_k" in given)  # pod 0 does that
    script = run.entrypoint or f"{site.runtime}/trainers/smoke/train.py"
    return Command(argv=(script, *ours, *overrides, *unpruned, *load))


def stage_argv(run: Run, stage: str, overrides: Sequence[str], site: Site) -> tuple[str, ...]:
    """The user's overrides are for the fine-tune. They must not change a base model that other runs share."""
    words = shape_words(run) + ([f"model.seq_length={run.sequence_length}"] if stage == "data" else [])
    return (f"{site.runtime}/trainers/smoke/stages.py", stage, output_folder(run, stage), *words)
