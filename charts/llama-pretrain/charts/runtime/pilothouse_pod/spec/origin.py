"""Where a run begins that goes on from another run's checkpoint."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace

from pilothouse_pod.spec.allocation import Draft, Known
from pilothouse_pod.spec.curve import curve_of
from pilothouse_pod.spec.engines import convention_of, engine_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import WEIGHTS, Curve, Origin, Run

RUN_CONFIG = "run_config.yaml"
_SAVED_AS = {"lr": "learningRate", "min_lr": "minLearningRate", "lr_warmup_iters": "warmupSteps"}
_SAVED = re.compile(rf"(?m)^  ({'|'.join(_SAVED_AS)}): (\d+(?:\.\d*)?(?:e[-+]?\d+)?)$")


def origin_of(parent: Run, step: int) -> Origin:
    batch, length = parent.global_batch_size, parent.sequence_length
    return Origin(step=step, batch=batch, length=length, last=parent.steps, curve=curve_of(parent))


def origin_in(theirs: Mapping[str, str], curve: Curve | None, run: Run, step: int, config: bytes = b"") -> Origin:
    """From the other run's record. One of an earlier release has only the flat settings, and none that was zero.

    `config` is the checkpoint's RUN_CONFIG, which has those, and the rates that the trainer chose.
    """
    saved = {_SAVED_AS[key]: value for key, value in _SAVED.findall(config.decode(errors="replace"))}
    theirs = {**theirs, **saved}
    batch, length, steps = (int(theirs.get(key, 0)) for key in ("globalBatchSize", "sequenceLength", "steps"))
    if not (batch and length and steps):
        return Origin(step=step)
    rate, floor = (float(theirs[key]) if key in theirs else None for key in ("learningRate", "minLearningRate"))
    if curve and curve.peak is None and rate:
        curve = replace(curve, peak=rate, floor=floor or 0.0)
    parent = Run(
        **{
            name: getattr(run, name)
            for name in ("name", "engine", "task", "platform", "model", "gpus", "nodes", "gpus_per_node")
        },
        mode=theirs.get("mode", "train"),
        steps=steps,
        global_batch_size=batch,
        sequence_length=length,
        schedule=theirs.get("schedule", ""),
        learning_rate=rate,
        min_learning_rate=floor,
        warmup_steps=int(theirs["warmupSteps"]) if "warmupSteps" in theirs else None,
        curve=curve,
        arguments=tuple(theirs.get("arguments", "").split()),
    )
    return origin_of(parent, step)


def known_after(parent: Run, step: int) -> Known:
    """What a pod would find in the parent's folder. Nothing, while the parent's length in epochs is no step yet."""
    if not step:
        return Known()
    return Known(settings=settings(parent), origin=origin_of(parent, step), is_foreign=True)


def named_step(run: Run, step: int) -> int:
    """Of the other run's checkpoint, if the values say which. `step` is training.checkpoint.step."""
    checkpoint = run.checkpoint
    folder, name = posixpath.split(posixpath.normpath(checkpoint.load_from))
    if checkpoint.load_from in ("", checkpoint.folder) or folder == checkpoint.folder:
        return 0
    return convention_of(run).step_of(name) or step


def resolve_origin(draft: Draft) -> None:
    run, checkpoint, known = draft.run, draft.run.checkpoint, draft.known
    if known.is_foreign and (run.starts_anew or checkpoint.inherit == WEIGHTS):  # it keeps none of the other's defaults
        draft.allocation = replace(draft.allocation, known=replace(known, settings=None))
    goes_back = draft.get("checkpoint.rollbackId")
    if checkpoint.inherit == WEIGHTS and checkpoint.pretrained:
        if draft.get("checkpoint.step") and not (goes_back or run.phase.parent):
            draft.refuse(
                "with training.checkpoint.inherit=weights, training.checkpoint.step would be one of the new run's; "
                f"name the other's as training.checkpoint.loadFrom={checkpoint.pretrained}/iter_N"
            )
        return
    if (checkpoint.inherit or checkpoint.branch) and not checkpoint.load_from:
        key = "inherit" if checkpoint.inherit else "branch"
        draft.refuse(f"training.checkpoint.{key} goes with training.checkpoint.loadFrom; set that, or unset it")
    if not (checkpoint.load_from and engine_of(run).checkpoints):
        return
    step = named_step(run, 0 if goes_back else draft.get("checkpoint.step") or 0)
    if checkpoint.branch and not (run.phase.parent or step or goes_back):
        draft.refuse(
            "training.checkpoint.branch counts from one step, and training.checkpoint.loadFrom names a whole folder; "
            f"write {checkpoint.load_from}/iter_N, or use `pilothouse branch`"
        )
    draft.set(origin=known.origin or Origin(step=step))
