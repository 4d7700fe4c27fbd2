"""The smoke engine: a small Llama in plain torch."""

import json
from collections.abc import Sequence

from pilothouse_pod.engines.command import Command, PodFacts
from pilothouse_pod.engines.schedule import load_folder, scheduler_steps, skipped_steps, timeout_minutes
from pilothouse_pod.engines.stage_commands import base_name, data_folder, output_folder, shape_words, weights_folder
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.settings import sent_as_they_are


def command(run: Run, overrides: Sequence[str], facts: PodFacts) -> Command:
    checkpoint = run.checkpoint
    settings: dict[str, object] = {
        "model.tensor_model_parallel_size": run.layout.tp,
        "model.pipeline_model_parallel_size": run.layout.pp,
        "model.seq_length": run.sequence_length,
        "train.train_iters": run.steps,
        "train.global_batch_size": run.global_batch_size,
        "train.micro_batch_size": run.micro_batch_size,
        "mixed_precision": run.precision,
        "optimizer.lr": _default_learning_rate(run),
        "checkpoint.pretrained_checkpoint": weights_folder(run, facts) or None,
        "dataset.blend": json.dumps(run.data.paths) if run.data.paths else None,
        "validation.eval_interval": run.validation.interval or None,
        "validation.eval_iters": run.validation.batches or None,
        "dist.distributed_timeout_minutes": timeout_minutes(run),
        "train.skip_steps": ",".join(map(str, skipped_steps(run, facts))) or None,
    }
    settings |= {key: value for _, key, value in sent_as_they_are(run, "smoke")}
    if run.nodes > 1 and run.mode == "benchmark" and not (run.embedded or _own_model(run, facts)):
        settings["dist.prove_nvlink"] = "true" if run.platform.nodes_per_rack > 1 else None
        settings["dist.prove_network"] = run.network.plugin.name
    if run.task != "pretrain":
        settings["train.task"] = run.task
        settings |= {"dataset.packs": run.data.packs} if run.data.packs else {"dataset.root": data_folder(run)}
    steps = {f"scheduler.{key}": value for key, value in scheduler_steps(run).items()}
    warmup = {"scheduler.lr_warmup_iters": steps.pop("scheduler.lr_warmup_iters")}
    if run.schedule not in ("", "constant"):
        settings |= {"scheduler.lr_decay_style": run.schedule.replace("wsd", "WSD"), **steps}
    if run.curve:
        settings |= {**warmup, "scheduler.lr_begin_iter": round(run.curve.begin) or None}
    if checkpoint.folder:
        settings |= {
            "checkpoint.save": checkpoint.folder,
            "checkpoint.save_interval": checkpoint.interval,
            "checkpoint.async_save": "true" if checkpoint.async_save and not facts.blocking else None,
            "train.exit_signal_handler": "true",
        }
    given = assignments(overrides)
    ours = [f"{key}={value}" for key, value in settings.items() if value is not None and key not in given]
    # Last, so that a restart prefers the run's own checkpoint to the one that an override started it from.
    folder = load_folder(run, facts)
    load = [f"checkpoint.load={folder}"] if folder else []
    unpruned = ["checkpoint.most_recent_k=-1"] if "checkpoint.most_recent_k" in given else []  # pod 0 prunes
    script = run.entrypoint or f"{facts.runtime}/engines/smoke/train.py"
    own = _own_model(run, facts)
    # A real model takes every core. Threads that spin while they wait are many times slower once one core is busy.
    env: dict[str, str | None] = {"OMP_WAIT_POLICY": "PASSIVE"} if own else {}
    return Command(argv=(script, *own, *ours, *overrides, *unpruned, *load), env=env)


def stage_argv(run: Run, stage: str, overrides: Sequence[str], facts: PodFacts) -> tuple[str, ...]:
    """The user's overrides are for the fine-tune. They must not change a base model that other runs share."""
    words = _own_model(run, facts) or shape_words(run)
    if stage == "data":
        words.append(f"model.seq_length={run.sequence_length}")
    elif stage == "export" and run.checkpoint.pretrained:
        words.append(f"--source={base_name(run, facts)}")
    elif run.finetune.source:
        words.append(f"--source={run.finetune.source}")
    if stage == "export":
        words.append(f"--checkpoint={facts.exported}")
        if run.task == "lora" and not run.export.merge:
            words.append("--adapter")
    return (f"{facts.runtime}/engines/smoke/stages.py", stage, output_folder(run, stage, facts), *words)


def _own_model(run: Run, facts: PodFacts) -> list[str]:
    if not (run.model and run.model.config):
        return []
    return [*shape_words(run), f"model.kv_channels={run.model.head_dim}", f"model.hf_config={facts.model}/config.json"]


def _default_learning_rate(run: Run) -> float | None:
    """The trainer's default rate suits the tiny model, and is far too high for a real one."""
    if run.model and run.model.config:
        return 1e-3 if run.task == "lora" or not weights_folder(run) else 5e-5
    return None
