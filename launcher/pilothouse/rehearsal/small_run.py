"""The values of a run's small copy, and what of the real run they leave untried.

They are built from nothing, so that no folder, bucket, token or webhook of the real run can get into them.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.local.standins import crash
from pilothouse.rehearsal.benchmarks import EXAMPLES
from pilothouse.rehearsal.samples import Sample
from pilothouse.rehearsal.tokenizer import TokenizerCopy
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.task_inputs import REHEARSAL
from pilothouse_pod.spec.engines import has_newer_bridge
from pilothouse_pod.spec.lengths import share_of
from pilothouse_pod.spec.overrides import read_override
from pilothouse_pod.spec.run import Run

STEPS, SAVED_STEP, KILLED_AFTER = 8, 4, 6
LATER_STEPS = 4  # of each phase after the first, which is not killed
LEARNING_RATE = 0.01  # at which a few steps move the weights so far that a resume without them would show
_PLAIN_MODULES = ("core_attn", "mlp", "moe")  # that can be recomputed without Transformer Engine
_KEPT_SECTIONS = ("model", "optimizer", "scheduler", "peft", "dataset", "rng")
# In those sections, the keys that need a GPU, several ranks, the real sizes or the real length.
_LEFT_OUT = re.compile(
    "fp8|fp4|fp16|fus(e|ion)|cuda|graph|offload|parallel|overlap|pipeline|[._]te_|transformer_|attention_backend"
    "|dispatcher|hybridep|deepep|grouped|interleave|recompute|stash|capacity|cp_comm|distribute|meta_device|defer"
    "|num_layers|layer_freq|_groups|group_topk|intermediate_size|lora_rank|max_position|precision_aware|_dtype"
    "|workers|pin_memory|split|cache|_iters|warmup|[._]lr$|optimizer.optimizer"
)


def imports_weights(run: Run) -> bool:
    return not run.phase.parent and bool(run.task != "pretrain" or run.finetune.source or run.checkpoint.pretrained)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What the copy of one real run or phase is made from."""

    run: Run
    config: dict[str, Any]
    tokenizer: TokenizerCopy
    sample: Sample
    split: str = ""  # the kind of parallelism over its two ranks, if it has two
    benchmarks: dict[str, Any] = field(default_factory=dict)  # their settings
    plugin: str = ""


def split_of(run: Run) -> str:
    """One of a phase's own kinds of parallelism, so that a checkpoint passes from one layout to another."""
    model = run.model
    assert model
    if not run.phase.name:
        return ""
    kinds = ["ep"] if model.experts else ["pp", "tp"] if model.window or model.kv_lora_rank else ["cp", "pp", "tp"]
    possible = (kind for kind in kinds if kind != "tp" or model.vocab % 2 == 0)
    return next((kind for kind in possible if getattr(run.layout, kind) > 1), "")


def small_request(phases: Sequence[Inputs], weights: Path | None) -> Request:
    """`weights` are those that the first starts from."""
    first = phases[0].run
    values: dict[str, Any] = {"platform": "local", "training.mode": "train", "training.precision": "bf16"}
    own = [_values(each, weights if each is phases[0] else None) for each in phases]
    if not first.phase.name:
        return Request(name=first.name).with_values(values | own[0], "the rehearsal")
    values["phases"] = []
    for run, entry in zip((each.run for each in phases), own, strict=True):
        links = {"from": run.phase.parent, "inherit": run.checkpoint.inherit} if run.phase.parent else {}
        nested = Request(name="").with_values({"name": run.phase.name, **links, **entry}).documents[0]
        values["phases"].append(json.loads(nested))
    return Request(name=first.phase.programme).with_values(values, "the rehearsal")


def _values(inputs: Inputs, weights: Path | None) -> dict[str, Any]:
    run, sample, is_first = inputs.run, inputs.sample, not inputs.run.phase.parent
    steps = STEPS if is_first else LATER_STEPS
    training = {
        **_kept_settings(run, inputs.tokenizer),
        **sample.values,
        **inputs.benchmarks,
        "modelConfig": json.dumps(inputs.config, indent=2),
        "weights": str(weights) if weights else None,
        "data.tokenizer": str(inputs.tokenizer.folder),
        "steps": steps,
        "sequenceLength": sample.sequence_length,
        "globalBatchSize": (2 if sample.sequence_length <= 256 or inputs.split else 1) * run.sequences_per_pack,
        "validation.interval": steps if sample.validates else 0,
        "checkpoint.interval": SAVED_STEP,
        "export.enabled": bool(run.export.folder) or run.phase.names[-1:] in ((), (run.phase.name,)),
        **({f"parallelism.{inputs.split}": 2} if inputs.split else {}),
        **({"warmupSteps": 1, "learningRate": LEARNING_RATE} if is_first or not run.follows_schedule else {}),
    }
    if inputs.plugin:
        training["plugin"] = inputs.plugin
        if re.search(r"\.lr *[*/]?=[^=]", inputs.plugin) and "learningRate" not in run.asked:  # it sets the rate
            training.pop("learningRate", None)
    kill = {crash.VARIABLE: str(KILLED_AFTER)} if is_first else {}
    env = kill | {"HF_HUB_OFFLINE": "1", "PILOTHOUSE_WEBHOOK_URL": ""}
    env |= {REHEARSAL: str(EXAMPLES)} if run.evaluation.tasks else {}
    return {
        **{f"training.{key}": value for key, value in training.items() if value is not None},
        **({"workload.image": run.image} if has_newer_bridge(run) else {}),  # which chooses the library here
        "workload.gpus": 2 if inputs.split else 1,
        "workload.max_workload_restarts": 1,
        "workload.arguments": _overrides(run)[0],
        "workload.envs": [{"name": name, "value": value} for name, value in env.items()],
    }


def _kept_settings(run: Run, tokenizer: TokenizerCopy) -> dict[str, Any]:
    tuning, data = run.tuning, run.data
    modules = [name for name in tuning.recompute_modules if name in _PLAIN_MODULES]
    kept = {
        "task": run.task,
        "trustRemoteCode": run.trust_remote_code,
        "seed": run.seed,
        "schedule": run.schedule or None,
        "decay": (share_of(run.decay) or 0.5) if run.decay else None,
        "weightDecay": run.weight_decay,
        "recompute.layers": min(tuning.recompute_layers, 1) or None,
        "recompute.modules": modules or None,
        "checkpoint.async": run.checkpoint.async_save if run.checkpoint.folder else None,
    }
    if_asked = {
        "numerics": "safe" if tuning.safe_numerics else "preset",
        "data.textField": data.text_field,
        "data.separator": data.separator if tokenizer.name else None,
        "data.heldOut": data.held_out,
        "data.order": data.order,
        "data.maskDocuments": data.mask_documents,
        "data.maxBadRecords": data.max_bad_records,
        "checkpoint.reshardable": run.checkpoint.reshardable,
        "rope.base": run.rope.base,
        "rope.yarnFactor": run.rope.yarn_factor,
        "rope.originalLength": run.rope.original_length,
        "dpo.beta": run.dpo.beta,
        "dpo.lora": run.dpo.lora,
        "export.merge": run.export.merge,
        "tensorboard": run.tensorboard,
    }
    return kept | {key: value for key, value in if_asked.items() if key in run.asked}


def _overrides(run: Run) -> tuple[list[str], list[str]]:
    """The words that the copy keeps, and the keys that it leaves out. An override of a setting is in neither."""
    kept, left_out = [], []
    for word in run.arguments:
        override = None if word.startswith("-") else read_override(word)
        if not override:
            left_out += [word.partition("=")[0]] if word.startswith("--") else []
        elif override.key not in run.overridden:
            applies = override.key.partition(".")[0] in _KEPT_SECTIONS and not _LEFT_OUT.search(override.key)
            if applies and not re.search(r"/|\$\{|\[redacted", override.text):  # a real run's folder, or a secret
                kept.append(word)
            else:
                left_out.append(override.key)
    return kept, left_out


def not_tried(run: Run) -> Iterator[str]:
    tuning, model = run.tuning, run.model
    assert model
    yield f"{run.layout.label()} on {counted(run.gpus, 'GPU')}: the run's memory, speed and network"
    kernels = {
        f"{run.precision} (the copy is in bf16)": run.precision != "bf16",
        "FSDP": tuning.fsdp,
        "CUDA graphs": tuning.graphs,
        "offloading": tuning.offload_layers,
        f"the {tuning.dispatcher} dispatcher": tuning.dispatcher,
        f"the {model.optimizer} optimizer": model.optimizer != "adam",
        "the image's fused kernels": True,
    }
    yield ", ".join(name for name, used in kernels.items() if used)
    if run.config_source == "script":
        yield "NVIDIA's run_script.py: the copy starts from the library"
    if imports_weights(run):
        yield f"the weights in {run.checkpoint.pretrained or run.finetune.source}: the copy imports random ones"
    if imports_weights(run) and model.mtp_layers:
        yield "multi-token prediction, for which transformers makes no weights"
    if run.checkpoint.load_from and not run.phase.parent:
        yield f"resuming from {run.checkpoint.load_from}"
    if left_out := _overrides(run)[1]:
        yield f"the overrides of {', '.join(left_out)}"
    if run.user_env:
        yield f"the variables {', '.join(run.user_env)}"
    yield "the cluster, its queue, storage and alerts; `pilothouse doctor` checks those"
