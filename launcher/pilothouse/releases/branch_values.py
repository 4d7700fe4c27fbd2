"""A branch's values: those of its parent, less what belongs to the parent alone, and where it starts."""

from collections.abc import Collection
from typing import Any

from pilothouse.errors import InputError
from pilothouse.releases.branch_point import Parent, is_within
from pilothouse.values.origins import leaves
from pilothouse_pod.spec.engines import convention_of, has_newer_bridge
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.recipe import Tree
from pilothouse_pod.spec.run import SCHEDULE, WEIGHTS, Origin, Run

_LENGTH = ("steps", "tokens", "epochs")
_DATA = ("data.raw", "data.paths", "data.chat")
_START = ("checkpoint.loadFrom", "checkpoint.branch", "checkpoint.step")
_WEIGHTS = ("weights", "finetune.source", "finetune.import", "checkpoint.pretrained")
_PARENTS_OWN = (
    *_LENGTH,
    *_START,
    *("learningRate", "minLearningRate", "warmupSteps", "schedule", "decay"),
    *("checkpoint.folder", "checkpoint.inherit", "checkpoint.takeOver"),
    *(f"profile.{key}" for key in ("nsys", "pytorch", "memory", "startStep", "endStep", "ranks")),
    *("checkpoint.rollbackId", "checkpoint.changeId", "checkpoint.skipSteps"),
    *("export.folder", "export.step", "finetune.prepared", "finetune.prepareData", "finetune.train", "wandb.name"),
)
_RATE_OVERRIDES = {"optimizer.lr": "learningRate", "optimizer.min_lr": "minLearningRate"}
_OF_A_TASK = (*_DATA, "globalBatchSize", "microBatchSize", "validation.paths", "dpo.beta", "dpo.lora", "export.merge")
_OF_TEXT = ("data.textField", "data.separator", "data.maskDocuments", "data.indexFolder")


def values_for(parent: Parent, origin: Origin, theirs: Tree, asked: Tree) -> Tree:
    """The user's values, `asked`, are then laid over these."""
    run = parent.run
    given = {key: value for key, value in leaves(asked.get("training") or {}) if value is not None}
    if taken := [f"training.{key}" for key in (*_START, *_WEIGHTS) if key in given] or asked.keys() & {"phases"}:
        raise InputError(f"a branch starts from RUN and --step, and is a single run; leave out {', '.join(taken)}")
    task = given.get("task", run.task)
    inherit = _inherit(run, given)
    dropped = {*_PARENTS_OWN, *(_DATA if given.keys() & _DATA else ()), *(_WEIGHTS if inherit == WEIGHTS else ())}
    if task != run.task:
        is_same_data = {task, run.task} == {"sft", "lora"} and not given.keys() & _DATA
        dropped |= {*_OF_A_TASK, *_OF_TEXT} - ({"data.chat"} if is_same_data else set())
        dropped -= {"data.textField", "data.separator"} if run.validation.sets else set()
    if is_within(run.data.index_folder, run.artifacts.folder) or is_within(
        run.data.index_folder, run.checkpoint.folder
    ):
        dropped.add("data.indexFolder")
    if (
        inherit == SCHEDULE and origin.curve and origin.curve.peak is None
    ):  # the trainer's rate, so no floor follows from it
        dropped.remove("minLearningRate")

    own: dict[str, Any] = {
        "checkpoint.loadFrom": f"{run.checkpoint.folder}/{convention_of(run).name_of(origin.step)}",
        "checkpoint.branch": True,
        "checkpoint.inherit": None if inherit == SCHEDULE else inherit,
        "checkpoint.pretrained": None if inherit == WEIGHTS else _base(parent),
        "export.enabled": bool(run.export.folder) and "export.folder" not in given,
        "finetune.folder": run.finetune.folder,
        "data.tokenizer": run.data.tokenizer if inherit == WEIGHTS else None,
    }
    if task == run.task and not given.keys() & _LENGTH:
        own |= _to_the_parents_end(run, origin, given)
    tree = {key: value for key, value in theirs.items() if key != "phase"}
    for key in dropped:
        _put(tree, f"training.{key}", None)
    for key, value in own.items():
        if value:
            _put(tree, f"training.{key}", value)
    _put(tree, "artifacts.folder", None)
    if task == "dpo" and _is_too_old_for_dpo(run):
        _put(tree, "workload.image", None)
    _drop_overrides(tree, [key for key, setting in (run.overridden | _RATE_OVERRIDES).items() if setting in dropped])
    return tree


def _inherit(run: Run, given: dict[str, Any]) -> str:
    is_other = given.get("task", run.task) != run.task or given.get("dpo.lora", run.dpo.lora) != run.dpo.lora
    inherit = str(given.get("checkpoint.inherit", WEIGHTS if is_other else SCHEDULE))
    if is_other and inherit != WEIGHTS:
        raise InputError(
            f"training.checkpoint.inherit={inherit} needs the task of {run.name}, which is {run.task}; use weights"
        )
    if inherit == WEIGHTS and run.trains_adapter:
        raise InputError(
            f"{run.name} saves only an adapter, which no other model can start from; "
            "give its merged export to a new run as training.weights"
        )
    return inherit


def _is_too_old_for_dpo(run: Run) -> bool:
    """Whether its image is NVIDIA's. With PYTHONPATH, the user may bring a newer library."""
    is_nvidias = run.image.startswith("nvcr.io/nvidia/nemo:")
    return is_nvidias and not has_newer_bridge(run) and "PYTHONPATH" not in run.user_env


def _base(parent: Parent) -> str:
    """The very checkpoint that the parent was trained on, where its values name a whole folder."""
    folder, pinned = parent.run.checkpoint.pretrained, parent.ledger.base
    return f"{folder}/{pinned}" if folder and pinned and not folder.rstrip("/").endswith(f"/{pinned}") else folder


def _to_the_parents_end(parent: Run, origin: Origin, given: Collection[str]) -> dict[str, object]:
    step = origin.step
    if origin.last <= step:
        what = f"step {step} is the last of" if origin.last else "this machine cannot tell the length of"
        raise InputError(
            f"{what} {parent.name}, so the branch needs a length; add --set training.tokens=… or training.steps=…"
        )
    if "globalBatchSize" in given or "sequenceLength" in given:
        return {"tokens": str((origin.last - step) * origin.batch * origin.length)}
    return {"steps": origin.last - step}


def _drop_overrides(tree: Tree, keys: list[str]) -> None:
    workload = tree.get("workload") or {}
    for name in ("defaultArguments", "arguments"):
        if keys and workload.get(name):
            workload[name] = [word for word in workload[name] if not assignments([str(word)]).keys() & set(keys)]


def _put(tree: Tree, key: str, value: object) -> None:
    """None removes the key."""
    *parents, leaf = key.split(".")
    for parent in parents:
        tree[parent] = tree = tree.get(parent) or {}
    if value is None:
        tree.pop(leaf, None)
    else:
        tree[leaf] = value
