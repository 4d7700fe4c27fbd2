"""Whether a deployment is the run that a checkpoint folder holds. The pod and the `pilothouse` command both ask."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping

from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import Run

# Among `Ledger.inputs`: digests of what the settings only name. Each is compared only if both sides have it.
CONFIG, VOCABULARY = "the content of training.modelConfig", "the tokenizer's vocabulary"
DATA_FILES, WEIGHT_FILES = "the content of the data files", "the content of training.weights"
PARENT = "the last checkpoint of the phase before"
_DIGESTS = (CONFIG, VOCABULARY, DATA_FILES, WEIGHT_FILES, PARENT)
_SHAPE = ("model.layers", "model.hidden", "model.ffn", "model.heads", "model.vocab", "model.experts")
_ANOTHER_MODEL = ("engine", "task", "model", *_SHAPE, "weights", "checkpoint.pretrained", "data.tokenizer", VOCABULARY)
_ON_REQUEST = (
    *("data.paths", "data.raw", "data.chat", DATA_FILES, WEIGHT_FILES, CONFIG, "model.topk"),
    *("seed", "globalBatchSize", "sequenceLength", "rope.base", "rope.yarnFactor", "rope.originalLength"),
)
# These may change on any resume, but a run with no steps left would pass the old model off as their result.
_OF_THE_STEPS = (
    *("learningRate", "minLearningRate", "warmupSteps", "weightDecay", "schedule", "decay", "precision", "arguments"),
    *("data.separator", "data.maskDocuments", "data.order", "checkpoint.skipSteps", "plugin"),
)
_SAMPLES, _SAMPLE_BYTES = 4, 16384
_NEW_FOLDER = "for a new run, choose another name or training.checkpoint.folder"
_BRANCH = "to branch from it, also name this folder in training.checkpoint.loadFrom"


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def sample(size: int, read: Callable[[int, int], bytes]) -> str:
    """Of a file, from its size and a few blocks. `read` takes an offset and a length."""
    offsets = (max(size - _SAMPLE_BYTES, 0) * n // (_SAMPLES - 1) for n in range(_SAMPLES))
    return f"{size} {hashlib.sha256(b''.join(read(offset, _SAMPLE_BYTES) for offset in offsets)).hexdigest()}"


def as_parent(checkpoint: str, sample_of_index: str) -> str:
    """The input PARENT, for the checkpoint of that name."""
    return f"{checkpoint} {digest([sample_of_index])}"


def inputs_of(run: Run) -> dict[str, str]:
    """Those that need no file."""
    config = ""
    with contextlib.suppress(ValueError, AttributeError):
        fields = json.loads(run.model.config.removeprefix("\ufeff") if run.model else "")
        config = digest(
            {key: value for key, value in fields.items() if key not in ("transformers_version", "_name_or_path")}
        )
    return {"weights": run.finetune.source, "checkpoint.pretrained": run.checkpoint.pretrained, CONFIG: config}


def changed_inputs(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """A description of each. The record of an earlier release has none, and so shows no change."""
    changed = [key for key in now if before.get(key, now[key]) != now[key]]
    return {
        key: f"{key} has changed" if key in _DIGESTS else _described(key, before, now)
        for key in changed
        if key not in _DIGESTS or (before[key] and now[key])
    }


def steps_when_finished(run: Run, ledger: Ledger) -> int:
    """Other data or another batch may come to a few more steps, which does not make a finished run longer."""
    before = ledger.settings
    steps = int(before.get("steps", 0))
    if run.epochs and ("epochs" in before or not run.steps):
        is_longer = run.epochs > float(before.get("epochs", 0))
    else:
        tokens = steps * int(before.get("globalBatchSize", 0)) * int(before.get("sequenceLength", 0))
        is_longer = (run.steps - 1) * run.global_batch_size * run.sequence_length >= tokens
    return run.steps if is_longer or not steps else min(steps, run.steps or steps)


def refusal(run: Run, ledger: Ledger, inputs: Mapping[str, str], finished_step: int | None) -> tuple[str, str] | None:
    """The differences that rule the deployment out, and the way out. `finished_step` is given if it has finished."""
    now = settings(run)
    before = ledger.comparable(ledger.settings, now)
    if not before:
        return None
    found = {key: _described(key, before, now) for key in before | now if before.get(key) != now.get(key)}
    found = {key: text for key, text in found.items() if key not in run.sources} | changed_inputs(ledger.inputs, inputs)
    if run.model and run.model.config and before.get("model.layers") == now.get("model.layers"):
        found.pop("model", None)  # whose name we make up
    is_asked = run.checkpoint.change_id not in ("", *ledger.change_ids)
    is_shorter = 0 < run.steps < int(before.get("steps", 0))
    overshot = bool(finished_step and run.steps and finished_step > run.steps)
    length = [_described("steps", before, now)] if is_shorter and (overshot or not is_asked) else []

    is_renamed = ledger.name not in ("", run.name) and run.training_stage.trains  # as when two runs share a recipe
    of_another_name = _OF_THE_STEPS if is_renamed else ()

    def listed(*keys: str) -> list[str]:
        return [found[key] for key in keys if key in found]

    if differences := listed(*_ANOTHER_MODEL, "checkpoint.inherit", PARENT):
        what, advice = "another model", f"Restore the old values to go on; {_NEW_FOLDER}."
    elif finished_step and (differences := listed(*_ON_REQUEST, *_OF_THE_STEPS) + length):
        what = f"a run that has done its {finished_step} steps, so nothing would be trained with the new values"
        advice = f"To train it further, make it longer with `pilothouse update`; {_NEW_FOLDER}; {_BRANCH}."
    elif differences := ([] if is_asked else listed(*_ON_REQUEST, *of_another_name) + length):
        what = "a run that differs from this one"
        advice = (
            "To go on with the change, use `pilothouse update`, or set training.checkpoint.changeId to something new; "
            f"{_NEW_FOLDER}; {_BRANCH}."
        )
    else:
        return None
    return f"{run.checkpoint.url or run.checkpoint.folder} holds {what}: {'; '.join(differences)}.", advice


def _described(key: str, before: Mapping[str, str], now: Mapping[str, str]) -> str:
    name = {"arguments": "workload.arguments"}.get(key, key if key.startswith("model.") else f"training.{key}")
    return f"{name} was {before.get(key) or 'unset':.200}, and is {now.get(key) or 'unset':.200}"
