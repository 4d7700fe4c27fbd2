"""Whether a run can continue from its checkpoints after its values are changed. `update` and the pods both ask."""

import dataclasses
from collections.abc import Iterator, Mapping

from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.schedule import load_folder
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import Profile, Run
from pilothouse_pod.spec.settings import SETTINGS, OnResume, value_in

_NOT_THE_SHAPE = (
    "name",
    "total_params",
    "active_params",
    "layouts",
    "extra_slots",
    "hub_repo",
    "config",
    "max_positions",
    "rope_scaling",
    "topk",
)
# Overrides that decide which tensors a checkpoint holds, or whether they are loaded.
_TENSORS = (
    "peft.dim",
    "peft.target_modules",
    "optimizer.optimizer",
    "optimizer.use_distributed_optimizer",
    "optimizer.use_precision_aware_optimizer",
    "checkpoint.ckpt_format",
    "checkpoint.finetune",
    "checkpoint.load_optim",
)
_NEW_RUN_ADVICE = "deploy it under another name"


def obstacles(old: Run, new: Run, reached: int | None) -> Iterator[str]:
    """A message for each change that rules out resuming. `reached` is the run's current step, if known."""
    if old.owner and old.owner != new.owner and not new.checkpoint.take_over:
        yield f"the checkpoints belong to the owner {old.owner}; add --set training.checkpoint.takeOver=true"
    yield from _changes({"training.engine": (old.engine, new.engine)}, f"whose checkpoints differ; {_NEW_RUN_ADVICE}")
    if old.engine == new.engine and engine_of(old).checkpoints:
        yield from _model_obstacles(old, new)
        yield from _progress_obstacles(old, new, reached)


def is_rollback(old: Run, new: Run) -> bool:
    """A new rollbackId says that going back is meant."""
    return bool(new.checkpoint.step) and new.checkpoint.rollback_id != old.checkpoint.rollback_id


def obstacles_in_place(old: Run, new: Run, reached: int | None) -> Iterator[str]:
    """For a pod, which gets `update` and `rollback` alike as new values."""
    if old.checkpoint.change_id == new.checkpoint.change_id:  # otherwise `update` has checked it
        yield from filter(None, [passed_profile(old.profile, new, reached)])
    if is_rollback(old, new):
        old = dataclasses.replace(old, checkpoint=new.checkpoint)
    yield from obstacles(old, new, reached)


def passed_profile(before: Profile, new: Run, reached: int | None) -> str:
    """Why a profile that is newly asked for would never be taken, or an empty text."""
    if new.profile == before or not new.profile.is_on or new.profile.start_step >= (reached or 0):
        return ""
    return (
        f"training.profile.startStep={new.profile.start_step} has passed, as the run has reached step {reached}; "
        "give a later step, or use `pilothouse profile` while it runs"
    )


def _model_obstacles(old: Run, new: Run) -> Iterator[str]:
    old_model = dataclasses.asdict(old.model) if old.model else {}
    new_model = dataclasses.asdict(new.model) if new.model else {}
    shape = {
        f"the model's {key}": (was, new_model.get(key)) for key, was in old_model.items() if key not in _NOT_THE_SHAPE
    }
    old_overrides, new_overrides = assignments(old.arguments), assignments(new.arguments)
    overrides = {key: (old_overrides.get(key), new_overrides.get(key)) for key in _TENSORS}
    tensors = compared(old, new, OnResume.TENSORS) | shape | overrides
    yield from _changes(tensors, f"so the checkpoint's tensors would not fit; {_NEW_RUN_ADVICE}", most=2)
    origins = compared(old, new, OnResume.ORIGIN)
    yield from _changes(origins, f"but the checkpoint was trained from the old one; {_NEW_RUN_ADVICE}", most=1)


def _progress_obstacles(old: Run, new: Run, reached: int | None) -> Iterator[str]:
    if reached and 0 < new.steps < reached:
        yield (
            f"the run would end at step {new.steps}, but has reached {reached}; "
            "give it more steps, or take the model as it is with `pilothouse export`"
        )
    if load_folder(new, PodFacts()) != new.checkpoint.folder:
        yield "loading would be turned off, so the run would start from step 1; do not change checkpoint.load"
    asked = [(run.checkpoint.step, run.checkpoint.rollback_id) for run in (old, new)]
    if new.checkpoint.step and asked[0] != asked[1]:
        yield (
            f"with training.checkpoint.step={new.checkpoint.step} the run would go back to that step; "
            "use `pilothouse rollback` for that, or add --set training.checkpoint.step=null"
        )
    if engine_of(old).restores_schedule:
        asked_for = {f"training.{key}" for key in (*old.asked, *new.asked)}
        rates = {key: pair for key, pair in compared(old, new, OnResume.SCHEDULE).items() if key in asked_for}
        yield from _changes(
            rates, f"but the {old.engine} engine takes the schedule from its checkpoint; {_NEW_RUN_ADVICE}"
        )


def compared(old: Run, new: Run, rule: OnResume) -> dict[str, tuple[object, object]]:
    """Both runs' values of the settings to which the table gives this rule."""
    settings = [each for each in SETTINGS.values() if each.resume is rule and (each.field or each.ends_in)]
    return {f"training.{each.key}": (value_in(old, each), value_in(new, each)) for each in settings}


def _changes(pairs: Mapping[str, tuple[object, object]], why: str, most: int = 3) -> Iterator[str]:
    found = [
        f"{key} would change from {was or 'unset'} to {now or 'unset'}"
        for key, (was, now) in pairs.items()
        if was != now
    ]
    if found:
        yield f"{' and '.join(found[:most])}, {why}"
