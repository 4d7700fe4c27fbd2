"""What NeMo 2.5 and Megatron Core 0.14 cannot apply, and what NVIDIA's scripts decide for a model."""

import re
from collections.abc import Iterator

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.reading import ArgumentRules
from pilothouse_pod.spec.run import Model, Run
from pilothouse_pod.spec.tuning import without_graphs

_BRIDGE = "that is a Megatron-Bridge key"
ARGUMENTS = ArgumentRules(
    refused_keys={
        r"trainer\.(num_nodes|devices)": "the pods decide it; use workload.gpus",
        r"trainer\.strategy\.fsdp": "use training.fsdp, which also changes the checks and the environment",
        r"trainer\.strategy\.ckpt_async_save": (
            "saves are synchronous, so that one on SIGTERM is whole when the trainer exits"
        ),
        r"model\.config\.(\w+_parallel_size|sequence_parallel|pipeline_model_parallel_layout)": (
            "NeMo copies it from trainer.strategy; write trainer.strategy. in place of model.config."
        ),
        r"model\.config\.(fp8\w*|bf16|fp16|params_dtype)": (
            "NeMo copies it from trainer.plugins; use training.precision, "
            "or write trainer.plugins. in place of model.config."
        ),
        r"model\.config\.tp_comm_overlap": (
            "a callback overwrites it; use trainer.callbacks.MegatronCommOverlapCallback.tp_comm_overlap"
        ),
        r"data\.(dataset_root|paths)": "use training.finetune.folder or training.data.paths",
        r"model\.(\w+_parallel_size|seq_length|num_layers|hidden_size)": (
            f"{_BRIDGE}; NeMo 2 has trainer.strategy and model.config"
        ),
        r"train\..*": f"{_BRIDGE}; NeMo 2 has trainer.max_steps, data.global_batch_size and data.micro_batch_size",
    }
)
_OVERRIDE = re.compile(r"[+ ]*(trainer|model|data|optim|log|resume|peft|tokenizer)(\.\w+|\[\d+\])* *=", re.ASCII)


def check(draft: Draft) -> None:
    run, model = draft.run, draft.run.model
    assert model
    tunes = run.task != "pretrain"
    _precision(draft, model)
    _graphs(draft)
    _arguments(draft)
    for what, why in (*_cannot_train(draft, model), *_cannot_export(run, model)):
        draft.refuse(f"the nemo2 engine cannot apply {what}: {why}")
    if tunes and model.family == "deepseek" and not (draft.get("finetune.source") or run.checkpoint.pretrained):
        draft.notice(
            f"{run.finetune.source} holds FP8 weights, which NeMo's importer cannot read; "
            "set training.finetune.source to a BF16 copy"
        )
    if tunes and model.mtp_layers:  # NeMo's fine-tuning recipes leave out the multi-token-prediction layer
        draft.set_in("model", mtp_layers=0)
        draft.set_in("layout", stages=run.layout.stages.replace("m", ""))


def _precision(draft: Draft, model: Model) -> None:
    run = draft.run
    if model.family == "llama4" and run.task != "pretrain" and run.precision in ("fp8_cs", "fp8_mx", "fp8_sc"):
        draft.notice(
            "NVIDIA's script fine-tunes Llama 4 with delayed scaling whatever FP8 recipe is asked for, "
            f"so {run.precision} becomes fp8_ds"
        )
        draft.set(precision="fp8_ds")
    elif run.precision == "fp8_mx" and run.platform.is_hopper:
        draft.refuse(
            f"fp8_mx needs Blackwell GPUs, and {run.platform.name} has {run.platform.gpu_name}; "
            "use fp8_cs, fp8_ds or fp8_sc"
        )


def _graphs(draft: Draft) -> None:
    tuning = draft.run.tuning
    if tuning.graphs == "transformer_engine" or set(tuning.graph_scope) - {"full_iteration"}:
        draft.refuse(
            "the nemo2 engine captures whole layers or the whole iteration; "
            "use training.cudaGraphs=true or full_iteration, and unset training.cudaGraphScope"
        )
    elif tuning.graphs and (tuning.recompute_layers or tuning.recompute_modules or tuning.offload_layers):
        why = "Megatron Core 0.14 allows no CUDA graphs with recomputation or offload"
        without_graphs(draft, why, "turn off training.cudaGraphs, or training.recompute and training.offloadLayers")


def _arguments(draft: Draft) -> None:
    for word in draft.run.arguments:
        override = _OVERRIDE.match(word)
        if not override:
            draft.refuse(
                f'workload.arguments has "{word}"; the nemo2 engine takes key=value, '
                "where the key starts with trainer, model, data, optim, log, resume or peft"
            )
        elif override[1] == "peft" and draft.run.task != "lora":
            draft.refuse(f"the override {word} is for an adapter; set training.task=lora")


def _cannot_train(draft: Draft, model: Model) -> Iterator[tuple[str, str]]:
    run, tuning, checkpoint = draft.run, draft.run.tuning, draft.run.checkpoint
    tunes = run.task != "pretrain"
    if tuning.dispatcher == "hybridep":
        yield "training.moe.dispatcher=hybridep", "Megatron Core 0.14 has only alltoall and deepep"
    elif tuning.dispatcher and not run.platform.is_hopper:
        yield "training.moe.dispatcher=deepep", "NeMo 2.5 supports DeepEP on Hopper, not on Blackwell; use alltoall"
    if tunes and run.layout.cp > 1:
        yield (
            f"cp={run.layout.cp} to a fine-tune",
            "NeMo 2.5 does not pad packed examples for context parallelism; use training.parallelism.cp=1",
        )
    if checkpoint.load_from and not checkpoint.folder:
        yield (
            "training.checkpoint.loadFrom",
            "NeMo 2 resumes only when it also saves; set training.mode=train or training.checkpoint.interval, "
            "or use training.checkpoint.pretrained",
        )
    if tuning.fsdp and (tunes or checkpoint.folder or checkpoint.pretrained):
        yield (
            "FSDP to a run that loads or saves checkpoints",
            "NeMo 2.5.0 lacks FSDP's checkpoint format; set training.fsdp=false, "
            "with training.parallelism that fits the model in memory",
        )
    if draft.get("weights") and model.family == "gpt3":
        yield (
            f"training.weights to {model.name}",
            "NeMo has no importer for it; give a NeMo checkpoint in training.checkpoint.pretrained",
        )
    if run.seed == 0:
        yield "training.seed=0", "NeMo takes only a seed above 0"


def _cannot_export(run: Run, model: Model) -> Iterator[tuple[str, str]]:
    if not run.export.folder:
        return
    # NeMo's exporter for DeepSeek builds the model from the Hub's code, and not from the checkpoint.
    if model.family not in ("llama", "llama4", "mixtral", "qwen"):
        yield f"an export to {model.name}", "it exports Llama 3 and 4, Mixtral and Qwen 3; turn training.export off"
    elif run.task == "lora" and not run.export.merge and not model.family.startswith("llama"):
        yield (
            f"the export of an adapter to {model.name}",
            "NeMo 2.5 writes PEFT adapters only for Llama; set training.export.merge=true",
        )
    for word in run.arguments:
        if model.experts and re.match(r"[+ ]*peft\.target_modules\b.*linear_fc", word):
            yield (
                f"an export with {word}",
                "NeMo 2.5 can neither export nor merge adapters on experts; keep to linear_qkv and linear_proj",
            )
