"""A run's settings as flat text, under the names of the chart's values where it has them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pilothouse_pod.records.jsonform import camel_case
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.spec.run import Run

_SHAPE = ("layers", "hidden", "ffn", "heads", "vocab", "experts", "topk")
# Unset, these have a default, so 0 is a value like any other. For the rest, 0 and false mean the same as unset.
_ZERO_IS_A_VALUE = ("learningRate", "minLearningRate", "warmupSteps", "weightDecay", "seed")
_ONCE_WITHOUT_ZERO = _ZERO_IS_A_VALUE[:3]  # in the records of an earlier release


def speed_settings(run: Run) -> dict[str, str]:
    """The settings that decide how long a step takes."""
    values = {
        "platform": run.platform.name,
        "image": run.image,
        "gpus": run.gpus,
        "engine": run.engine,
        "model": run.model and run.model.name,
        **{f"model.{name}": getattr(run.model, name, None) for name in _SHAPE},
        "task": run.task,
        "dpo.lora": run.dpo.lora,
        "precision": run.precision,
        "variant": run.preset and run.preset.variant,
        "globalBatchSize": run.global_batch_size,
        "microBatchSize": run.micro_batch_size,
        "sequenceLength": run.sequence_length,
        **_group("parallelism", run.layout),
        "parallelism.etp": run.layout.etp if run.model and run.model.experts else None,
        **_group("tuning", run.tuning),
        **_group("network", run.network),
        "network.plugin": run.network.plugin_image and run.network.plugin.name,
    }
    return _as_text(values)


def settings(run: Run) -> dict[str, str]:
    """The settings that affect the training, without names and locations, and without those that are off or unset."""
    profilers = [name for name in ("nsys", "pytorch", "memory") if getattr(run.profile, name)]
    values = {
        "mode": run.mode,
        "steps": run.steps,
        "epochs": run.epochs and f"{run.epochs:g}",
        "learningRate": run.learning_rate,
        "minLearningRate": run.min_learning_rate,
        "warmupSteps": None if run.follows_schedule else run.warmup_steps,
        "weightDecay": run.weight_decay,
        "seed": run.seed,
        "schedule": run.schedule,
        **_group("rope", run.rope),
        "decay": run.decay or run.phase.decay,
        "checkpoint.inherit": run.checkpoint.inherit,
        "dpo.beta": run.dpo.beta if run.task == "dpo" else None,
        "data.paths": run.data.paths,
        "data.raw": run.data.raw,
        "data.chat": run.data.chat,
        "data.tokenizer": run.data.tokenizer,
        "data.separator": run.data.separator,
        "data.order": run.data.order if "data.order" in run.asked else None,
        "data.maskDocuments": run.data.mask_documents,
        **_group("validation", run.validation),
        "configSource": run.config_source if run.config_source != "script" else None,
        "plugin": run.plugin,
        "checkpoint.interval": run.checkpoint.interval,
        "checkpoint.async": run.checkpoint.async_save,
        "checkpoint.skipSteps": [*map(str, run.checkpoint.skip_steps)],
        "checkpoint.reshardable": run.checkpoint.reshardable,
        "profile": profilers,
        "sliceSize": run.slice_size,
        "arguments": Redactor({}, run.arguments).tree(run.arguments),  # a run from --recipe is not yet masked
    }
    return speed_settings(run) | _as_text(values)


def zeros_in(flat: Mapping[str, str]) -> dict[str, str]:
    """Those of the settings that an earlier release would have left out of its records."""
    return {key: flat[key] for key in _ONCE_WITHOUT_ZERO if key in flat and not float(flat[key])}


def _group(prefix: str, record: Any) -> dict[str, object]:
    return {f"{prefix}.{camel_case(name)}": value for name, value in dataclasses.asdict(record).items()}


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    texts = {}
    for name, value in values.items():
        if value is None or not (value or name in _ZERO_IS_A_VALUE):
            continue
        if isinstance(value, tuple | list):
            texts[name] = " ".join(value)
        else:
            texts[name] = "true" if value is True else str(value)
    return texts
