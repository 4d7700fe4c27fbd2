"""The values of a short trial of the user's run, and of the recipe that the winner becomes."""

import copy
from collections.abc import Mapping
from typing import Any

import yaml

from pilothouse.planning.search.tunings import values_for
from pilothouse.values.inputs import changed_by_helm
from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.recipe import without_secrets
from pilothouse_pod.spec.run import STREAM, Run

Tree = dict[str, Any]
# What belongs to the long run. A trial must not write into its checkpoints, its export or its charts.
_OF_THE_LONG_RUN = (
    *(f"training.{key}" for key in ("tokens", "epochs", "warmupSteps")),
    *(f"training.{key}" for key in ("checkpoint", "validation", "export", "evaluation", "wandb", "profile")),
    *("resilience.onLossSpike", "resilience.maxRollbacks", "workload.max_workload_restarts", "workload.timeLimit"),
    *("notify", "metrics"),
)


def changed(tree: Tree, values: Mapping[str, Any]) -> Tree:
    """A copy with these dotted keys set. None removes a key."""
    tree = copy.deepcopy(tree)
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            if value is not None and not node.get(parent):
                node[parent] = {}
            node = {} if node.get(parent) is None else node[parent]
        if value is None:
            node.pop(leaf, None)
        else:
            node[leaf] = value
    return tree


def trial_values(given: Tree, run: Run, steps: int) -> Tree:
    """`run` as a benchmark of `steps` steps, with the batch, numerics, tuning and routing that it has."""
    values: dict[str, Any] = dict.fromkeys(_OF_THE_LONG_RUN)
    values |= {"training.mode": "benchmark", "training.steps": steps, "training.globalBatchSize": run.global_batch_size}
    keeps_weights = "checkpoint.pretrained" in run.asked
    values["training.checkpoint.pretrained"] = run.checkpoint.pretrained if keeps_weights else None
    # Imported weights and tokenised data are made once, for the trials and for the run itself.
    values["training.finetune.folder"] = run.finetune.folder or None
    if run.data.raw and run.data.order == STREAM:  # a trial does not validate, and would hold nothing out
        values["training.data.heldOut"] = run.data.held_out
    if run.mode == "train" and run.preset:
        values["trial"] = True
        values["training.cudaGraphs"] = values_for(run.tuning)["cudaGraphs"]
    workload = given.get("workload") or {}
    for key in ("defaultArguments", "arguments"):
        values[f"workload.{key}"] = [word for word in workload.get(key) or () if _suits_a_trial(str(word), run)]
    if run.mode == "train" and run.model and run.model.experts and engine_of(run).has_script:
        values["workload.arguments"].insert(0, "model.moe_router_force_load_balancing=false")
    return changed(given, values)


def _suits_a_trial(word: str, run: Run) -> bool:
    """False for an override of the run's length, schedule, validation or checkpoints."""
    key = next(iter(assignments([word])), "")
    setting = run.overridden.get(key, key)
    of_the_long_run = setting == "steps" or setting.startswith(
        ("checkpoint.", "validation.", "scheduler.", "train.exit_")
    )
    return not of_the_long_run or setting == "checkpoint.pretrained"


def recipe_text(given: Tree, values: Mapping[str, Any], heading: str) -> tuple[str, list[str]]:
    """The user's values with the winner's, and the names of the secrets that were left out."""
    masked, left_out, _ = without_secrets(changed(given, values))
    if MASK in str(masked):
        left_out.append("one that is now marked [redacted]")
    return f"# {heading}\n{yaml.dump(masked, Dumper=_ForHelm, allow_unicode=True, width=120)}", left_out


class _ForHelm(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if tag.endswith(":str"):
            if "\n" in value:
                style = "|"
            elif changed_by_helm(value) or value[:1].isdigit():
                style = "'"  # Helm reads more words as numbers and booleans than PyYAML does
        return super().represent_scalar(tag, value, style)
